// The operands of the tile product.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cpu/simd.h"

namespace csakit::inline CSAKIT_TARGET {

/// Rows of 32-bit cells or sums. The stride counts those, and is a constant where it can be, which saves registers.
template <class T, class Stride = int64_t>
struct Matrix {
  static_assert(sizeof(T) == 4);

  T* data;
  Stride stride;

  CSAKIT_INLINE T* operator[](int row) const { return data + int64_t{row} * stride; }
  [[nodiscard]] CSAKIT_INLINE Matrix from(int row, int column) const { return {(*this)[row] + column, stride}; }
};

template <class T, int Width>
CSAKIT_INLINE Matrix<T, std::integral_constant<int64_t, Width>> matrix(T (*rows)[Width]) {
  return {rows[0], {}};
}

/// sums[height][vectors * kLanes] = rows[height][depth] * columns[depth][vectors * kLanes], plus the old sums if
/// `adds`.
template <class Left, class Right, class Sums>
struct Product {
  Left rows;
  Right columns;
  Sums sums;
  int height, vectors, depth;
  bool adds;
};

template <class Left, class Right, class Sums>
Product(Left, Right, Sums, int, int, int, bool) -> Product<Left, Right, Sums>;

struct Nothing {
  void operator()(int /*step*/) const {}
};

}  // namespace csakit::inline CSAKIT_TARGET
