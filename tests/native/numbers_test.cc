// Every code of each number format, and every tie between two codes, against the formats' definitions.
#include "formats/numbers.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

namespace csakit {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

/// A binary floating format with subnormals.
struct FloatFormat {
  int mantissa_bits;
  int bias;
  uint32_t largest;  ///< The code of the largest finite value.
  uint32_t sign;

  [[nodiscard]] double value_of(uint32_t code) const {
    const auto exponent = static_cast<int>(code >> mantissa_bits);
    const uint32_t one = 1U << mantissa_bits;
    return std::ldexp(code % one + (exponent > 0 ? one : 0), std::max(exponent, 1) - bias - mantissa_bits);
  }
};

constexpr FloatFormat kE4m3{3, 7, 0x7E, 0x80};
constexpr FloatFormat kBf16{7, 127, 0x7F7F, 0x8000};
constexpr FloatFormat kF16{10, 15, 0x7BFF, 0x8000};

void expect_rounds_to_even(const FloatFormat& format, uint32_t (*encode)(float)) {
  for (uint32_t code = 0; code <= format.largest; ++code) {
    const auto expect = [&](float value, uint32_t wanted) {
      EXPECT_EQ(encode(value), wanted) << "of " << value;
      EXPECT_EQ(encode(-value), wanted | format.sign) << "of " << -value;
    };
    expect(static_cast<float>(format.value_of(code)), code);
    if (code == format.largest || testing::Test::HasFailure()) return;
    const auto tie = static_cast<float>((format.value_of(code) + format.value_of(code + 1)) / 2);
    expect(std::nextafter(tie, 0.0F), code);
    expect(tie, code + code % 2);
    expect(std::nextafter(tie, kInfinity), code + 1);
  }
}

void expect_decodes(const FloatFormat& format, float (*decode)(uint32_t)) {
  for (uint32_t code = 0; code <= format.largest; ++code) {
    ASSERT_EQ(decode(code), format.value_of(code)) << "of code " << code;
    ASSERT_EQ(decode(code | format.sign), -format.value_of(code)) << "of code " << code;
  }
  EXPECT_EQ(decode(format.largest + 1), kInfinity);
  EXPECT_TRUE(std::isnan(decode(format.sign - 1)));
}

TEST(Bf16, RoundsToEven) { expect_rounds_to_even(kBf16, to_bf16); }
TEST(Bf16, DecodesEveryCode) { expect_decodes(kBf16, from_bf16); }
TEST(F16, RoundsToEven) { expect_rounds_to_even(kF16, to_f16); }
TEST(F16, DecodesEveryCode) { expect_decodes(kF16, from_f16); }
TEST(E4m3, RoundsToEven) { expect_rounds_to_even(kE4m3, to_e4m3); }

TEST(Bf16, KeepsInfinityAndHasOneNan) {
  EXPECT_EQ(to_bf16(std::numeric_limits<float>::max()), 0x7F80U);
  EXPECT_EQ(to_bf16(-kInfinity), 0xFF80U);
  for (const uint32_t bits : {0x7F800001U, 0x7FC00000U, 0xFFFFFFFFU}) {
    EXPECT_EQ(to_bf16(std::bit_cast<float>(bits)), 0x7FFFU) << "of bits " << bits;
  }
}

TEST(E4m3, Saturates) {
  for (const float value : {449.0F, 464.0F, 480.0F, 1e30F, kInfinity}) {
    EXPECT_EQ(to_e4m3_pair(value, -value), 0xFE7EU) << "of " << value;
  }
  EXPECT_EQ(to_e4m3_pair(kNan, -kNan), 0x7E7EU);
}

// The compressor rounds 512-wide entries to bf16 first, and so stores 0x70 for the fifth.
TEST(E4m3, CodesTheWorkedExampleFromFp32) {
  constexpr std::array kValues = {3.0F, -1.0F, 0.1F, 1.0625F, 1.064F, -0.0F};
  const uint32_t scale = ue8m0_above(3.0F / kE4m3Max);
  std::array<uint32_t, kValues.size()> codes{};
  std::ranges::transform(kValues, codes.begin(), [&](float value) { return to_e4m3(value / power_of_two(scale)); });
  EXPECT_EQ(scale, 0x78U);
  EXPECT_EQ(codes, (std::array{0x7CU, 0xF0U, 0x55U, 0x70U, 0x71U, 0x80U}));
}

TEST(E2m1, RoundsTiesTowardZeroAndHasNoNegativeZero) {
  constexpr std::array kSizes = {0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
  const auto expect = [](float value, uint32_t wanted) {
    EXPECT_EQ(to_e2m1(value), wanted) << "of " << value;
    EXPECT_EQ(to_e2m1(-value), wanted == 0 ? 0 : wanted | 8U) << "of " << -value;
  };
  for (uint32_t code = 0; code + 1 < kSizes.size(); ++code) {
    const float tie = (kSizes.at(code) + kSizes.at(code + 1)) / 2;
    expect(kSizes.at(code), code);
    expect(tie, code);
    expect(std::nextafter(tie, kInfinity), code + 1);
  }
  for (const float value : {6.0F, 7.0F, 1e30F, kInfinity}) expect(value, 7);
  expect(kNan, 0);
}

TEST(E2m1, ExponentIsThatOfTheQuotient) {
  for (int power = -100; power <= 125; ++power) {
    for (const float mantissa : {4.0F, 5.0F, 6.0F, 7.0F}) {
      const float middle = std::ldexp(mantissa, power);
      for (const float amax : {std::nextafter(middle, 0.0F), middle, std::nextafter(middle, kInfinity)}) {
        ASSERT_EQ(e2m1_exponent(amax), ue8m0_above(amax / kE2m1Max)) << "of " << amax;
      }
    }
  }
}

TEST(Ue8m0, IsTheSmallestPowerOfTwoAbove) {
  for (uint32_t code = 1; code <= 254; ++code) {
    const float power = std::ldexp(1.0F, static_cast<int>(code) - 127);
    ASSERT_EQ(power_of_two(code), power);
    ASSERT_EQ(ue8m0_above(std::nextafter(power, 0.0F)), code);
    ASSERT_EQ(ue8m0_above(power), code);
    ASSERT_EQ(ue8m0_above(std::nextafter(power, kInfinity)), code + 1);
  }
}

}  // namespace
}  // namespace csakit
