// Traffic: the lengths, once from L2 and again from L1; bound by latency.
// Threads: one block. For the schedule each thread sums a run of rows, and then each finds one part's start: the run by
//          bisection, the row by walking it. For the plan a thread takes every `kThreads`-th row.
//
// Neither kernel lets the next one start early: other packages' kernels may read a hint before they wait.
#include <bit>

#include "cuda/scan.cuh"
#include "cuda/usual.cuh"
#include "select/hints.h"

namespace csakit {
namespace {

constexpr int kThreads = 256;
constexpr int kMostThreads = 1024;

struct DenseLengths {
  CSAKIT_HD static void fix(auto& params, const auto& fix) { fix_dense_int32(params.lengths, fix); }
};

/// `first_step` is the largest power of two below the number of runs, or zero for one run.
template <int Threads, class Usual>
__global__ void __launch_bounds__(Threads)
    schedule_kernel(const __grid_constant__ ScheduleParams given, int run_rows, int first_step) {
  const ScheduleParams params = assuming<Usual>(given);
  __shared__ uint32_t warp_sums[Threads / 32];
  __shared__ uint32_t before[Threads];
  const int first = thread_index() * run_rows;
  const int end = lesser(first + run_rows, params.rows);
  wait_for_previous();
  uint32_t units = 0;
#pragma unroll 4
  for (int row = first; row < end; ++row) units += params.units(row);
  const Prefix sums = block_prefix<Threads>(units, warp_sums);
  before[thread_index()] = sums.before;
  __syncthreads();
  Team{thread_index(), Threads}.share(static_cast<int>(params.parts) + 1, [&](int part) {
    const uint32_t start = params.start_of(part, sums.total);
    int run = 0;
    for (int step = first_step; step > 0; step /= 2) {
      if (before[run + step] <= start) run += step;
    }
    ScheduleParams::Cursor cursor{start < sums.total ? run * run_rows : params.rows, before[run]};
    params.write(part, start, cursor);
  });
}

template <int Threads>
void launch_schedule(const ScheduleParams& params, const Context& context) {
  const int run_rows = greater(ceil_div(params.rows, Threads), 1);
  const int runs = greater(ceil_div(params.rows, run_rows), 1);
  const auto first_step = static_cast<int>(std::bit_floor(static_cast<unsigned>(runs - 1)));
  launch_kernel(
      is_usual<DenseLengths>(params) ? schedule_kernel<Threads, DenseLengths> : schedule_kernel<Threads, AnyOptions>,
      {1, Threads}, context, params, run_rows, first_step);
}

template <int Threads>
__global__ void __launch_bounds__(Threads) topk_plan_kernel(const __grid_constant__ TopkPlanParams params) {
  constexpr int kLevels = TopkPlanParams::kLevels;
  __shared__ uint32_t warp_sums[2][Threads / 32];  // Taking turns, so that a round needs one barrier.
  __shared__ int above[kLevels];
  const Team block{thread_index(), Threads};
  if (thread_index() < kLevels) above[thread_index()] = 0;
  __syncthreads();
  wait_for_previous();
  int mine[kLevels] = {};
  block.share(params.rows, [&](int row) { params.tally(row, mine); });
  CSAKIT_UNROLL
  for (int i = 0; i < kLevels; ++i) {
    if (mine[i] != 0) atomicAdd(above + i, mine[i]);
  }
  __syncthreads();
  const int threshold = params.threshold(above);
  int count = 0;
  for (int base = 0; base < params.rows; base += Threads) {
    const int row = base + thread_index();
    const int length = row < params.rows ? params.length(row) : 0;
    const Prefix longer = block_prefix<Threads>(length > threshold ? 1 : 0, warp_sums[base / Threads % 2]);
    if (length > threshold) params.set(1 + count + static_cast<int>(longer.before), row, length);
    count += static_cast<int>(longer.total);
  }
  if (thread_index() == 0) params.set(0, threshold, count);
  block.share(params.rows - count, [&](int spare) { params.set(1 + count + spare, 0, 0); });
}

}  // namespace

template <>
void launch<kTarget>(const ScheduleParams& params, const Context& context) {
  params.rows <= kThreads ? launch_schedule<kThreads>(params, context) : launch_schedule<kMostThreads>(params, context);
}

template <>
void launch<kTarget>(const TopkPlanParams& params, const Context& context) {
  if (params.rows <= kThreads) return launch_kernel(topk_plan_kernel<kThreads>, {1, kThreads}, context, params);
  launch_kernel(topk_plan_kernel<kMostThreads>, {1, kMostThreads}, context, params);
}

}  // namespace csakit
