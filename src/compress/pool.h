// The per-channel softmax that pools a window, for host and device.
//
// A window is cut into pieces of eight indices. Pieces merge pairwise, neighbours first, and an online state joins
// last, so the order of sums depends on the window alone. `Math` supplies `max` and `exp` for the value type V, which
// is a float on a GPU and a vector of channels on a CPU.
#pragma once

#include <cfloat>

#include "core/portable.h"

namespace csakit {

inline constexpr int kPieceRows = 8;

template <class V, class Math>
struct Softmax {
  V max;    ///< The largest score; finite even if no row has weight.
  V sum;    ///< The sum of exp(score - max).
  V total;  ///< The values, summed with those weights.

  /// A row that is absent has the value 0 and the score -infinity.
  CSAKIT_HD static Softmax of(const V (&values)[kPieceRows], const V (&scores)[kPieceRows]) {
    Softmax piece = empty();
    CSAKIT_UNROLL
    for (const V& score : scores) piece.max = Math::max(piece.max, score);
    CSAKIT_UNROLL
    for (int k = 0; k < kPieceRows; ++k) {
      const V weight = Math::exp(scores[k] - piece.max);
      piece.sum = piece.sum + weight;
      piece.total = piece.total + weight * values[k];
    }
    return piece;
  }

  CSAKIT_HD static Softmax empty() { return {V(-FLT_MAX), V(0.0F), V(0.0F)}; }

  /// From the three fields of an online state row.
  CSAKIT_HD static Softmax stored(const V& max, const V& sum, const V& mean) {
    return {Math::max(max, V(-FLT_MAX)), sum, mean * sum};
  }

  /// The same bits in either order.
  CSAKIT_HD Softmax merged(const Softmax& other) const {
    const V top = Math::max(max, other.max);
    const V mine = Math::exp(max - top);
    const V theirs = Math::exp(other.max - top);
    return {top, sum * mine + other.sum * theirs, total * mine + other.total * theirs};
  }

  /// The sum is at least 1 unless no row has weight, and then the mean is 0.
  CSAKIT_HD V mean() const { return total / Math::max(sum, V(1.0F)); }
};

}  // namespace csakit
