// Decodes FP8 and FP4 words into the cells of the tile product.
#pragma once

#include <cstdint>

#include "cpu/simd.h"
#include "formats/numbers.h"
#include "formats/vectors.h"

namespace csakit::inline CSAKIT_TARGET {

/// Code number `index` of each word, as if the format had no infinity or NaN.
template <int ExponentBits, int MantissaBits>
CSAKIT_INLINE Floats small_float(Bits words, int index) {
  constexpr int kMagnitudeBits = ExponentBits + MantissaBits;
  constexpr uint32_t kRebias = 128 - (1U << (ExponentBits - 1));
  const Bits top = words << (31 - kMagnitudeBits - index * (kMagnitudeBits + 1));
  const Bits fields = (top >> (8 - ExponentBits)) & (((1U << kMagnitudeBits) - 1) << (23 - MantissaBits));
  const Floats as_normal = as_floats(fields + (kRebias << 23));
  // A subnormal code is worth twice that less the least normal value, which is the smaller for those codes alone.
  const Floats magnitude = smaller(as_normal, multiply_add(as_normal, 2.0F, -power_of_two(kRebias + 1)));
  return as_floats(as_bits(magnitude) | (top & 0x80000000U));
}

/// One cell, from `value(index)`.
template <class Cells>
CSAKIT_INLINE Bits cell_of(int part, const auto& value) {
  if constexpr (Cells::kValues == 1) return as_bits(value(part));
  const Bits first = as_bits(value(2 * part));
  return first >> 16 | as_bits(value(2 * part + 1));
}

#ifdef __AVX512F__
/// E4M3 codes as bf16 times 2^`exponent`, in 16-bit lanes, as if the format had no NaN. The results must be normal. A
/// lane of `low` has its code in the low byte. One of `placed` has it four bits higher, and the sign on top.
CSAKIT_INLINE Bits e4m3_as_bf16(__m512i low, __m512i placed, int exponent = 0) {
  // Subnormal codes look up how far they lie from what a normal one's fields would give.
  const __m512i bias = _mm512_set1_epi16(static_cast<int16_t>((120 + exponent) * 128));
  const __m512i steps = _mm512_zextsi128_si512(_mm_setr_epi16(0, -0x110, -0xA0, -0x70, -0x40, -0x30, -0x20, -0x10));
  const __m512i subnormals = _mm512_maskz_add_epi16(0xFE, bias, steps);
  const __mmask32 subnormal = _mm512_testn_epi16_mask(low, _mm512_set1_epi16(0x78));
  const __m512i fields = _mm512_and_si512(placed, _mm512_set1_epi16(static_cast<int16_t>(0x87F0)));
  const __m512i values = _mm512_add_epi16(fields, _mm512_mask_permutexvar_epi16(bias, subnormal, low, subnormals));
  return Bits(reinterpret_cast<RawBits>(values));
}
#endif

/// Whether every E4M3 code but zero, times this UE8M0 scale, is a normal bf16 value.
CSAKIT_INLINE bool is_moderate(uint32_t scale) { return scale >= 10 && scale <= 246; }

/// A vector's worth of E4M3 codes, times the UE8M0 `scale`, into two vectors of bf16. NaN codes count as numbers.
CSAKIT_INLINE void widen_e4m3(const uint8_t* codes, uint32_t scale, uint32_t* words) {
#ifdef __AVX512F__
  if (is_moderate(scale)) [[likely]] {
    CSAKIT_UNROLLED
    for (int half = 0; half < 2; ++half) {
      const __m512i low = _mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(codes) + half));
      store(words + half * kLanes, e4m3_as_bf16(low, _mm512_slli_epi16(low, 4), static_cast<int>(scale) - 127));
    }
    return;
  }
#endif
  const Bits bytes = load_bits(codes);
  const auto value = [&](int index) { return as_bits(small_float<4, 3>(bytes, index) * power_of_two(scale)); };
  const auto pair = [&](int first) { return value(first) >> 16 | (value(first + 1) & 0xFFFF0000U); };
  store_interleaved(words, pair(0), pair(2));
}

#ifdef __F16C__
/// Two vectors' worth of E4M3 codes, times a UE8M0 `scale` that `is_moderate`, as fp32 cells: the even ones, then the
/// odd ones. A code is an fp16 value 256 times too small, which the CPU converts.
CSAKIT_INLINE void e4m3_as_singles(const uint8_t* codes, uint32_t scale, uint32_t* cells) {
  using Pairs = int16_t __attribute__((vector_size(kVectorBytes / 2)));
  const auto pairs = vectors::read<Pairs>(codes);
  CSAKIT_UNROLLED
  for (int part = 0; part < 2; ++part) {
    const Pairs halves = ((part == 0 ? pairs << 8 : pairs) >> 1) & static_cast<int16_t>(0xBF80);
#ifdef __AVX512F__
    const Floats values(_mm512_maskz_cvtph_ps(0xFFFF, bits_as<__m256i>(halves)));
#else
    const Floats values(_mm256_cvtph_ps(bits_as<__m128i>(halves)));
#endif
    store(cells + part * kLanes, as_bits(values * power_of_two(scale + 8)));
  }
}
#endif

struct E4m3Coding {
  static constexpr int kValues = 4;

  template <class Cells>
  [[nodiscard]] CSAKIT_INLINE Bits cell(Bits words, int part) const {
    Bits cells = numbers<Cells>(words, part);
    // One NaN cell makes the whole product NaN, so the first stands in for all four codes of its word.
    if (part == 0) where((((words & 0x7F7F7F7FU) + 0x01010101U) & 0x80808080U) != 0, cells) = 0xFFFFFFFFU;
    return cells;
  }

 private:
  template <class Cells>
  CSAKIT_INLINE static Bits numbers(Bits words, int part) {
#ifdef __AVX512F__
    if constexpr (Cells::kValues == 2) {
      const auto lanes = reinterpret_cast<__m512i>(raw(words));
      if (part == 0) return e4m3_as_bf16(lanes, _mm512_srai_epi16(_mm512_slli_epi16(lanes, 8), 4));
      return e4m3_as_bf16(_mm512_srli_epi16(lanes, 8), _mm512_srai_epi16(lanes, 4));
    }
#endif
    return cell_of<Cells>(part, [&](int index) { return small_float<4, 3>(words, index); });
  }
};

struct E2m1Coding {
  static constexpr int kValues = 8;

  Floats scale;  ///< Powers of two.

  template <class Cells>
  [[nodiscard]] CSAKIT_INLINE Bits cell(Bits words, int part) const {
    return cell_of<Cells>(part, [&](int index) { return small_float<2, 1>(words, index) * scale; });
  }
};

}  // namespace csakit::inline CSAKIT_TARGET
