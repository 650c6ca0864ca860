// Decodes FP8 and FP4 words into the cells of the tile product.
#pragma once

#include <cstdint>

#include "cpu/simd.h"
#include "formats/numbers.h"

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
  return (as_bits(value(2 * part)) >> 16) | as_bits(value(2 * part + 1));
}

struct E4m3Coding {
  static constexpr int kValues = 4;

  template <class Cells>
  [[nodiscard]] CSAKIT_INLINE Bits cell(Bits words, int part) const {
    Bits cells = cell_of<Cells>(part, [&](int index) { return small_float<4, 3>(words, index); });
    // One NaN cell makes the whole product NaN, so the first stands in for all four codes of its word.
    if (part == 0) where((((words & 0x7F7F7F7FU) + 0x01010101U) & 0x80808080U) != 0, cells) = 0xFFFFFFFFU;
    return cells;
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
