// Turns indexer codes into tensor-core operands, and multiplies 16 keys a warp with one query's heads.
//
// A dot product does not mind the order of its channels, so keys and queries only have to agree on one. Lane c of each
// four takes channels 32c to 32c + 31 of a key, which for FP4 is one scale group. Its j-th operand word then meets word
// c of the j-th 16-byte piece of a query head.
#pragma once

#include <cstdint>

#include "cuda/mma.cuh"
#include "formats/cache.h"

#if CSAKIT_HOPPER
#include "cuda/wgmma.cuh"
#endif

namespace csakit {
namespace {

/// FP4 codes become E5M2, whose range holds every group of a row at its own scale, exactly, down to 2^-26 of the
/// largest. Smaller groups are below fp32's precision, and count as zero.
struct Fp4Table {
  uint32_t low, high;  ///< The bytes of the eight magnitudes.
  float factor;        ///< What the bytes must be multiplied by.

  CSAKIT_DEVICE Fp4Table(uint32_t exponents, int group) {
    const uint32_t pairs = __vmaxu2(exponents & 0x00FF00FFU, exponents >> 8 & 0x00FF00FFU);
    const uint32_t top = greater(pairs & 0xFFU, pairs >> 16);
    const uint32_t below = top - (exponents >> 8 * group & 0xFFU);
    // 0, 0.5, 1, 1.5, 2, 3, 4 and 6, times 2^13. A step of the exponent is 4.
    low = below <= 26 ? 0x72706C00U - below * 0x04040400U : 0;
    high = below <= 26 ? 0x7A787674U - below * 0x04040404U : 0;
    factor = power_of_two(top) * 0x1p-13F;
  }

  /// Eight codes become two words: the even ones, then the odd ones.
  CSAKIT_DEVICE void widen(uint32_t codes, uint32_t* bytes) const {
    const uint32_t magnitudes = codes & 0x77777777U;
    const uint32_t first = __byte_perm(low, high, magnitudes);
    const uint32_t second = __byte_perm(low, high, magnitudes >> 16);
    bytes[0] = __byte_perm(first, second, 0x6420) | (codes << 4 & 0x80808080U);
    bytes[1] = __byte_perm(first, second, 0x7531) | (codes & 0x80808080U);
  }
};

/// N channels of a key or a query as the tensor cores take them: bytes on Hopper, 16-bit values for bf16 or elsewhere.
template <Format F, int N>
struct Operand {
  static constexpr int kElementBytes = kHopper && F != Format::kBf16 ? 1 : 2;
  static constexpr int kWords = N * kElementBytes / 4;

  uint32_t words[kWords];
  float factor = 1;  ///< The codes' values are the words' times this, not counting an FP8 scale.

  CSAKIT_DEVICE Operand(const IndexCodes<F, N>& codes, int group) {
    if constexpr (F == Format::kBf16) {
      memcpy(words, &codes.words, sizeof(words));
    } else if constexpr (F == Format::kFp8) {
      from_bytes(codes.words.at);
      if constexpr (!kHopper) factor = 0x1p8F;
    } else {
      const Fp4Table table(codes.scale, group);
      uint32_t bytes[N / 4];
      CSAKIT_UNROLL
      for (int i = 0; i < N / 8; ++i) table.widen(codes.words.at[i], bytes + 2 * i);
      from_bytes(bytes);
      factor = table.factor;
    }
  }

 private:
  /// E5M2 is the high byte of an f16. E4M3, moved down one bit, is the f16 that is 2^8 times smaller.
  CSAKIT_DEVICE void from_bytes(const uint32_t* bytes) {
    CSAKIT_UNROLL
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kHopper) {
        words[i] = bytes[i];
      } else {
        const uint32_t high = i % 2 == 0 ? bytes[i / 2] << 8 : bytes[i / 2];
        const uint32_t magnitudes = high >> 1 & 0x3F803F80U;
        const uint32_t nans = (magnitudes + 0x00800080U) & 0x40004000U;
        words[i] = F == Format::kFp4 ? high & 0xFF00FF00U : (high & 0x80008000U) | magnitudes | nans;
      }
    }
  }
};

/// One query in shared memory: operand tiles of `Heads` rows, padded with zero heads.
template <Format F, int Heads>
struct QueryTile {
  using Key = Operand<F, kIndexWidth / 4>;
  static constexpr int kPieces = Key::kWords;
  static constexpr int kBytes = Heads * kPieces * 16;

  /// Widening FP4 codes fills the integer pipe, so there a saturating product, on the other pipe, takes the place of a
  /// maximum. It is exact, since no product of codes reaches the unit.
  static constexpr bool kSaturates = kHopper && F == Format::kFp4;
  static constexpr float kProductUnit = kSaturates ? 0x1p39F : 1;

  uint8_t* base;

  /// max(0, product) / `kProductUnit`, and 0 for NaN.
  CSAKIT_DEVICE static float rectified(float product) {
    return kSaturates ? __saturatef(product * (1 / kProductUnit)) : fmaxf(product, 0);
  }

  CSAKIT_DEVICE uint8_t* piece(int head, int index) const {
    return base + index / 8 * Heads * kTileRowBytes + tile_offset(head, index % 8);
  }

  /// Stores the channels from `N * lane`.
  template <int N>
  CSAKIT_DEVICE void store(int head, int lane, const Operand<F, N>& operand) const {
    constexpr int kLanesPerQuarter = 32 / N;
    constexpr int kWords = Operand<F, N>::kWords;
    CSAKIT_UNROLL
    for (int i = 0; i < kWords; ++i) {
      reinterpret_cast<uint32_t*>(piece(head, lane % kLanesPerQuarter * kWords + i))[lane / kLanesPerQuarter] =
          operand.words[i];
    }
  }

  /// Lane l brings keys l / 4 and l / 4 + 8. On Hopper, four warps call together, and `meanwhile()` runs beside
  /// the product.
  CSAKIT_DEVICE void multiply(const Key& upper, const Key& lower, float (&sums)[Heads / 2],
                              const auto& meanwhile) const {
    uint32_t a[kPieces / 2][4];
    CSAKIT_UNROLL
    for (int i = 0; i < kPieces; ++i) {
      a[i / 2][i % 2 * 2] = upper.words[i];
      a[i / 2][i % 2 * 2 + 1] = lower.words[i];
    }
#if CSAKIT_HOPPER
    using Byte = std::conditional_t<F == Format::kFp8, cute::float_e4m3_t, cute::float_e5m2_t>;
    using Product = Wgmma<std::conditional_t<F == Format::kBf16, cute::bfloat16_t, Byte>, Heads>;
    const TileSlab first = TileSlab::at(base);
    Product::begin(sums);
    CSAKIT_UNROLL
    for (int step = 0; step < kPieces / 2; ++step) {
      Product::add(sums, a[step], first + step / 4 * Heads * kTileRowBytes + step % 4 * 32, step > 0);
    }
    Product::commit();
    meanwhile();
    Product::template wait<0>(sums);
#else
    meanwhile();
    constexpr DType kType = F == Format::kBf16 ? DType::kBf16 : DType::kF16;
    CSAKIT_UNROLL
    for (float& sum : sums) sum = 0;
    CSAKIT_UNROLL
    for (int step = 0; step < kPieces / 2; step += 2) {
      CSAKIT_UNROLL
      for (int head = 0; head < Heads; head += 8) {
        uint32_t b[4];
        load_matrices(piece(head + lane_index() % 8, 2 * step + lane_index() / 8), b);
        warp_mma<kType>(sums + head / 2, a[step], b[0], b[1]);
        warp_mma<kType>(sums + head / 2, a[step + 1], b[2], b[3]);
      }
    }
#endif
  }
};

}  // namespace
}  // namespace csakit
