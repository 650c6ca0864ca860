// Lists all scores from a threshold up, which needs no histogram. If they are at least k, the k best are among them,
// wherever the threshold came from.
#pragma once

#include <cstdint>

#include "select/block_select.cuh"

namespace csakit {
namespace {

/// Lies in shared memory.
template <int Threads>
class Shortlist {
 public:
  using Scores = ScoreArray<Threads>;
  /// The next level has room for the scores of this many maxima.
  static constexpr int kMost = Scores::kCapacity / kMaximaSpan;

  /// Lists the indices of a full array's scores from `range.low` up, and sets the range's top. Returns their number,
  /// or 0, having listed none, if that is less than k or more than `kMost`. A barrier must follow.
  CSAKIT_DEVICE int list(const Scores& scores, int k, ScoreRange& range, PickList picks) {
    uint32_t below = 0;
    float top = -INFINITY;
    CSAKIT_UNROLL
    for (int i = Scores::kMostQuads - 1; i >= 0; --i) {
      const float4 quad = scores.my_quad(i);
      top = max_or_nan(top, largest(quad));
      // Gathers the differences' signs. A NaN has none.
      for (const float score : {quad.w, quad.z, quad.y, quad.x}) {
        below = __funnelshift_l(__float_as_uint(score - range.low), below, 1);
      }
    }
    const uint32_t rank = __reduce_max_sync(kWholeWarp, rank_of(top));
    if (lane_index() == 0) warp_tops_[warp_index()] = rank;
    const Prefix prefix = block_prefix<Threads>(__popc(~below), warp_sums_);
    const auto count = static_cast<int>(prefix.total);
    if (count < k || count > kMost) return 0;
    range.top = score_of(__reduce_max_sync(kWholeWarp, warp_tops_[threadIdx.x % (Threads / 32)]));
    picks.put_bits(~below, scores.my_first(), prefix.before);
    return count;
  }

 private:
  uint32_t warp_sums_[Threads / 32], warp_tops_[Threads / 32];
};

}  // namespace
}  // namespace csakit
