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

/// What the host knows about a launch's schedule.
struct ScheduleKind {
  int bundle_rows;
  bool one_round;  ///< Whether a block has a thread for every row.
  /// Whether bundles are single rows and the grid has a block for every step that they can have. It then takes that.
  bool direct;
  /// Whether the kernel ahead may not have ended. Lengths are nearly always older than that one, so the share is worked
  /// out first and checked after the wait. Needs `one_round`.
  bool guess;
};

template <int Threads, int StepKeys>
class ScoreSchedule {
 public:
  /// Calls `score(segment, is last)`, with all threads, for each segment of this block's share. If it guesses, it calls
  /// `wait(first segment)` before. Barriers are up to `score`. A segment that stops short of its rows' last key comes
  /// first.
  CSAKIT_DEVICE void run(const ScoreParams& params, ScheduleKind kind, const auto& wait, const auto& score) {
    int64_t total = kind.one_round ? 0 : count_steps(params, kind.bundle_rows);
    int64_t passed = 0;
    for (int first = 0; first < params.rows; first += Threads) {
      Segment next{};
      int i = 0;
      int last = 0;
      if (kind.direct) {
        if (kind.guess) wait(own_step(params));
        next = own_step(params);
        if (next.begin * StepKeys >= next.extent.length) return;
      } else {
        if (!kind.one_round && skips_round(first, passed, total)) continue;
        const Extent own = extent_of(params, first + thread_index());
        const uint32_t steps = share_round(params, kind, first, own, passed, total);
        if (kind.guess) {
          kind.guess = false;
          wait(uniform(has_open_ + count_ > 0 ? segment(1 - has_open_) : Segment{}));
          if (uniform(__syncthreads_or(extent_of(params, thread_index()) != own)) != 0) {
            first -= Threads;
            continue;
          }
        }
        passed += steps;
        i = uniform(1 - has_open_), last = uniform(count_);
      }
      for (; i <= last; ++i) {
        if (!kind.direct) next = uniform(segment(i));
        if (kind.bundle_rows == 1) next.count = 1;
        score(next, kind.one_round && i == last);
      }
      if (kind.one_round) break;
      __syncthreads();
    }
  }

 private:
  /// Starting on a second bundle takes as long as this many steps, so a block may have as many more to avoid that.
  static constexpr int kStartSteps = 3;
  /// With at most this many steps a block, none can have many more, and a barrier to find out does not pay.
  static constexpr uint32_t kFewSteps = 5;

  CSAKIT_DEVICE Segment& segment(int i) { return reinterpret_cast<Segment*>(segments_)[i]; }

  CSAKIT_DEVICE static Segment own_step(const ScoreParams& params) {
    const auto steps = ceil_div<uint32_t>(params.extents.max_length, StepKeys);
    const int row = params.first_row + static_cast<int>(blockIdx.x / steps);
    const auto step = static_cast<int>(blockIdx.x % steps);
    return {uniform(params.extent(row)), row, 1, step, step + 1};
  }

  /// Passes the round of rows from `first`, if the block is known to have no share in it.
  CSAKIT_DEVICE bool skips_round(int first, int64_t& passed, int64_t total) const {
    if (first >= Threads * Threads) return false;
    const int64_t after = passed + uniform(round_steps_[first / Threads]);
    if (after > start_of(blockIdx.x, total) && passed < start_of(blockIdx.x + 1, total)) return false;
    passed = after;
    return true;
  }

  /// Lists the block's segments among the rows from `first`, and returns the steps of all those rows.
  CSAKIT_DEVICE uint32_t share_round(const ScoreParams& params, const ScheduleKind& kind, int first, const Extent& own,
                                     int64_t passed, int64_t total) {
    Segment mine{};
    if (first + 32 * warp_index() < params.rows)
      mine = bundle_of(params, first + thread_index(), own, kind.bundle_rows);
    if (thread_index() == 0) count_ = has_open_ = 0;
    const Prefix steps = block_prefix<Threads>(mine.end, warp_sums_);
    if (kind.one_round) total = steps.total;
    const int whole = mine.end;
    bool evenly = !kind.one_round || params.rows > static_cast<int>(gridDim.x) * kind.bundle_rows;
    if (!evenly) {
      const int excess = whole > 0 ? share_in_whole_blocks(mine, steps) : 0;
      evenly = steps.total > kFewSteps * gridDim.x && __syncthreads_or(excess > kStartSteps) != 0;
    }
    if (whole > 0) {
      if (evenly) share_evenly(mine, whole, passed + steps.before, total);
      if (mine.begin < mine.end) {
        if (mine.end < whole) has_open_ = 1;
        segment(mine.end < whole ? 0 : atomicAdd(&count_, 1) + 1) = mine;
      }
    }
    __syncthreads();
    return uniform(steps.total);
  }

  /// Where a block's part of all steps starts. Any rounding serves, as long as neighbouring blocks agree on it.
  CSAKIT_DEVICE static int64_t start_of(unsigned block, int64_t total) {
    const float share = __fdividef(static_cast<float>(total), static_cast<float>(gridDim.x));
    return block == gridDim.x ? total : static_cast<int64_t>(share * static_cast<float>(block));
  }

  /// Cuts a bundle's `steps` down to this block's part of all `total`, `before` of which are ahead of the bundle.
  CSAKIT_DEVICE static void share_evenly(Segment& bundle, int steps, int64_t before, int64_t total) {
    bundle.begin = static_cast<int>(clamped<int64_t>(start_of(blockIdx.x, total) - before, 0, steps));
    bundle.end = static_cast<int>(clamped<int64_t>(start_of(blockIdx.x + 1, total) - before, 0, steps));
  }

  /// The same, but the bundle gets a whole number of blocks. One that is too short for any joins its neighbour's.
  /// Returns how many steps more than the average its blocks then have.
  CSAKIT_DEVICE static int share_in_whole_blocks(Segment& bundle, const Prefix& steps) {
    const float blocks_per_step = __fdividef(static_cast<float>(gridDim.x), static_cast<float>(steps.total));
    const auto block_at = [&](uint32_t step) { return __float2int_rn(static_cast<float>(step) * blocks_per_step); };
    const int first = lesser(block_at(steps.before), static_cast<int>(gridDim.x) - 1);
    const int blocks = block_at(steps.before + bundle.end) - first;
    const auto each = static_cast<int>(ceil_div<uint32_t>(bundle.end, greater(blocks, 1)));
    bundle.begin = (block_index() - first) * each;
    bundle.end = bundle.begin < 0 ? bundle.begin : lesser(bundle.begin + each, bundle.end);
    return blocks > 0 ? each - __float2int_rn(__fdividef(1, blocks_per_step)) : each;
  }

  CSAKIT_DEVICE static Extent extent_of(const ScoreParams& params, int index) {
    return index < params.rows ? params.extent(params.first_row + index) : Extent{-2, 0, 0};
  }

  /// The whole bundle if the row is its first, else no steps. A warp calls with 32 adjacent rows.
  CSAKIT_DEVICE static Segment bundle_of(const ScoreParams& params, int index, const Extent& own, int bundle_rows) {
    Segment bundle{own, params.first_row + index, 1, 0, 0};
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
    round_steps_[thread_index()] = 0;
    __syncthreads();
    unsigned long long steps = 0;
#pragma unroll 1
    for (int first = 0; first < params.rows; first += Threads) {
      const int index = first + thread_index();
      const uint32_t of_warp =
          __reduce_add_sync(kWholeWarp, bundle_of(params, index, extent_of(params, index), bundle_rows).end);
      if (lane_index() == 0 && first < Threads * Threads) atomicAdd(&round_steps_[first / Threads], of_warp);
      steps += of_warp;
    }
    if (lane_index() == 0) atomicAdd(&total_, steps);
    __syncthreads();
    return uniform(static_cast<int64_t>(total_));
  }

  unsigned long long total_;
  uint32_t round_steps_[Threads];  ///< Of the first rounds, which a block can skip if it has no share in them.
  uint32_t warp_sums_[Threads / 32];
  int count_, has_open_;
  int segments_[(Threads + 1) * sizeof(Segment) / sizeof(int)];
};

}  // namespace
}  // namespace csakit
