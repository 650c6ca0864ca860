// Divides scoring evenly among the blocks of a fixed grid, from the live lengths and with no planning pass.
//
// Neighbouring rows that see the same keys form a bundle, which reads them once. A bundle's keys are cut into steps.
// Every block sums the steps of all bundles, and takes its own contiguous share.
#pragma once

#include <cstdint>

#include "cuda/scan.cuh"
#include "select/scores.h"

namespace csakit {
namespace {

/// Steps [begin, end) of the bundle of `count` rows from `row`. `extent` is that of its longest row.
struct Segment {
  Extent extent;
  int row, count, begin, end;
};

template <int Threads, int StepKeys>
class ScoreSchedule {
 public:
  /// Calls `score(segment, is last)`, with all threads, for each segment of this block's share. Barriers are up to
  /// `score`. A segment that stops short of its rows' last key comes first.
  CSAKIT_DEVICE void run(const ScoreParams& params, int bundle_rows, bool one_round, const auto& score) {
    int64_t total = one_round ? 0 : count_steps(params, bundle_rows);
    int64_t passed = 0;
    for (int first = 0; first < params.rows; first += Threads) {
      Segment mine{};
      if (first + 32 * warp_index() < params.rows) mine = bundle_of(params, first + thread_index(), bundle_rows);
      if (thread_index() == 0) count_ = has_open_ = 0;
      const Prefix steps = block_prefix<Threads>(mine.end, warp_sums_);
      if (one_round) total = steps.total;
      if (const int whole = mine.end; whole > 0) {
        const int blocks = static_cast<int>(gridDim.x);
        if (one_round && params.rows <= blocks * bundle_rows &&
            total * bundle_rows <= kMostWorkInWholeBlocks * blocks) {
          share_in_whole_blocks(mine, steps);
        } else {
          share_evenly(mine, passed + steps.before, total);
        }
        if (mine.begin < mine.end) {
          if (mine.end < whole) has_open_ = 1;
          segment(mine.end < whole ? 0 : atomicAdd(&count_, 1) + 1) = mine;
        }
      }
      __syncthreads();
      for (int i = uniform(1 - has_open_), last = uniform(count_); i <= last; ++i) {
        Segment next = uniform(segment(i));
        if (bundle_rows == 1) next.count = 1;
        score(next, one_round && i == last);
      }
      passed += steps.total;
      if (one_round) break;
      __syncthreads();
    }
  }

 private:
  /// Starting on a bundle takes as long as several steps. Up to this many steps times queries a block, avoiding a
  /// second start matters more than an even load.
  static constexpr int kMostWorkInWholeBlocks = 32;

  CSAKIT_DEVICE Segment& segment(int i) { return reinterpret_cast<Segment*>(segments_)[i]; }

  /// Cuts a bundle down to this block's part of all `total` steps, `before` of which are ahead of the bundle.
  CSAKIT_DEVICE static void share_evenly(Segment& bundle, int64_t before, int64_t total) {
    // Any rounding serves, as long as neighbouring blocks agree on it.
    const float share = __fdividef(static_cast<float>(total), static_cast<float>(gridDim.x));
    const auto start_of = [&, whole = bundle.end](unsigned block) {
      const auto start = block == gridDim.x ? total : static_cast<int64_t>(share * static_cast<float>(block));
      return static_cast<int>(clamped<int64_t>(start - before, 0, whole));
    };
    bundle.begin = start_of(blockIdx.x);
    bundle.end = start_of(blockIdx.x + 1);
  }

  /// The same, but the bundle gets a whole number of blocks. One that is too short for any joins its neighbour's.
  CSAKIT_DEVICE static void share_in_whole_blocks(Segment& bundle, const Prefix& steps) {
    const float blocks_per_step = __fdividef(static_cast<float>(gridDim.x), static_cast<float>(steps.total));
    const auto block_at = [&](uint32_t step) { return __float2int_rn(static_cast<float>(step) * blocks_per_step); };
    const int first = lesser(block_at(steps.before), static_cast<int>(gridDim.x) - 1);
    const int blocks = greater(block_at(steps.before + bundle.end) - first, 1);
    const auto each = static_cast<int>(ceil_div<uint32_t>(bundle.end, blocks));
    bundle.begin = (block_index() - first) * each;
    bundle.end = bundle.begin < 0 ? bundle.begin : lesser(bundle.begin + each, bundle.end);
  }

  /// The whole bundle if the row is its first, else no steps. A warp calls with 32 adjacent rows.
  CSAKIT_DEVICE static Segment bundle_of(const ScoreParams& params, int index, int bundle_rows) {
    const int row = params.first_row + index;
    Segment bundle{index < params.rows ? params.extent(row) : Extent{-2, 0, 0}, row, 1, 0, 0};
    Extent& extent = bundle.extent;
    if (bundle_rows > 1) {
      const int lane = lane_index();
      const int request = __shfl_up_sync(kWholeWarp, extent.request, 1);
      const int start = __shfl_up_sync(kWholeWarp, extent.start, 1);
      const uint32_t changes = __ballot_sync(kWholeWarp, request != extent.request || start != extent.start) | 1U;
      const bool leads = (__clz(static_cast<int>(changes << (31 - lane)))) % bundle_rows == 0;
      const uint32_t later_leaders = __ballot_sync(kWholeWarp, leads) >> lane >> 1;
      bundle.count = later_leaders != 0 ? __ffs(static_cast<int>(later_leaders)) : 32 - lane;
      for (int distance = 1; distance < bundle_rows; distance *= 2) {
        const int length = __shfl_down_sync(kWholeWarp, extent.length, distance);
        if (distance < bundle.count) extent.length = greater(extent.length, length);
      }
      if (!leads) extent.length = 0;
    }
    bundle.end = ceil_div(extent.length, StepKeys);
    return bundle;
  }

  CSAKIT_DEVICE int64_t count_steps(const ScoreParams& params, int bundle_rows) {
    if (thread_index() == 0) total_ = 0;
    __syncthreads();
    unsigned long long steps = 0;
    for (int first = 0; first < params.rows; first += Threads) {
      steps += __reduce_add_sync(kWholeWarp, bundle_of(params, first + thread_index(), bundle_rows).end);
    }
    if (lane_index() == 0) atomicAdd(&total_, steps);
    __syncthreads();
    return static_cast<int64_t>(total_);
  }

  unsigned long long total_;
  uint32_t warp_sums_[Threads / 32];
  int count_, has_open_;
  int segments_[(Threads + 1) * sizeof(Segment) / sizeof(int)];
};

}  // namespace
}  // namespace csakit
