// Maths:   `SwigluParams`, with the hardware's approximate exponential and reciprocal.
// Traffic: 4 bytes read and 1 or 2 written per output; bound by memory.
// Threads: eight outputs to a thread, from two 16-byte loads, or four while multiprocessors are idle. With counts,
// which only the GPU knows, a grid that just fills it shares the rows in use evenly, however they are spread over the
// experts.
#include "cuda/fetch.cuh"
#include "cuda/items.cuh"
#include "cuda/scan.cuh"
#include "cuda/settle.cuh"
#include "cuda/usual.cuh"
#include "moe/swiglu.h"

namespace csakit {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;
constexpr int kWarpColumns = 32 * kRun;
/// Blocks of `experts_kernel` that a multiprocessor holds, which leaves a thread 40 registers.
constexpr int kResidentBlocks = 6;
constexpr int64_t kFewOutputs = 1 << 17;
using Runs = Items<kThreads, 1>;

struct GpuMath {
  template <int N>
  CSAKIT_HD static void silu([[maybe_unused]] float (&values)[N]) {
#ifdef __CUDA_ARCH__
    CSAKIT_UNROLL
    for (float& value : values) value *= reciprocal(1 + fast_exp(-value));
#endif
  }
  CSAKIT_HD static float reciprocal(float value) {
#ifdef __CUDA_ARCH__
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
#endif
    return value;
  }
};

template <bool Packed>
struct UsualSwiglu {
  CSAKIT_HD static void fix(auto& params, const auto& fix) {
    fix(params.input.dtype, DType::kBf16), fix(params.limited, true), fix(params.rounds, false);
    fix(params.power_of_two, Packed), fix(params.scales.packed, Packed);
  }
};

template <class Usual>
struct UsualCounts {
  CSAKIT_HD static void fix(auto& params, const auto& fix) {
    Usual::fix(params, fix), fix_dense_int32(params.counts, fix);
  }
};

/// A group of zero stands for no quantisation.
template <int Group, int N, class Wait = NoWait>
CSAKIT_DEVICE void write_run(const SwigluParams& params, uint32_t expert, uint32_t row, int column, bool real,
                             const Wait& wait = {}) {
  if constexpr (Group > 0) {
    params.write_coded<Group, N, GpuMath>(expert, row, column, real, wait);
  } else if (real) {
    params.write_plain<N, GpuMath>(expert, row, column, wait);
  }
}

template <int Group, int N, class Usual>
__global__ void __launch_bounds__(kThreads) dense_kernel(const __grid_constant__ SwigluParams given) {
  SwigluParams params = assuming<Usual>(given);
  const Item run = Runs::mine(params.rows, static_cast<int>(static_cast<uint32_t>(params.width) / N));
  if constexpr (N < kRun) settle(params.limit);
  write_run<Group, N>(params, 0, run.row, run.column * N, run.real, FetchAndFollow<2>{});
}

/// A warp keeps to one strip of columns, and takes every `row_step`th of the rows in use. It adds up the counts by
/// itself, 32 experts at a time.
template <int Group, class Usual>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    experts_kernel(const __grid_constant__ SwigluParams given, uint32_t strips, uint32_t row_step) {
  __shared__ Prefetcher<kThreads> prefetcher;
  const SwigluParams params = assuming<Usual>(given);
  const uint32_t warp = blockIdx.x * kWarps + uniform(warp_index());
  int column = static_cast<int>(warp % strips) * kWarpColumns + lane_index() * kRun;
  uint32_t row = warp / strips;
  if (row >= row_step) return;
  settle(column);
  follow_previous();
  if (params.counts && thread_index() + 32 < params.experts) {
    prefetcher.touch(threadIdx.x, starting_at(params.counts, threadIdx.x + 32).data);
  }
#pragma unroll 1
  for (uint32_t first = 0; first < static_cast<uint32_t>(params.experts); first += 32) {
    const uint32_t mine = first + lane_index();
    const uint32_t count = mine < static_cast<uint32_t>(params.experts) ? params.rows_of(static_cast<int>(mine)) : 0;
    const uint32_t start = warp_running_sum(count) - count;
    const uint32_t total = __reduce_add_sync(kWholeWarp, count);
#pragma unroll 1
    for (; row < total; row += row_step) {
      // Empty experts share their start with the next, so the last one that starts in time owns the row.
      const uint32_t expert = __popc(__ballot_sync(kWholeWarp, start <= row)) - 1;
      write_run<Group, kRun>(params, first + expert, row - lane_value(start, expert),
                             lesser(column, params.width - kRun), column < params.width);
    }
    row -= total;
  }
  drain_copies();
}

template <int Group, int N, class... Usuals>
void launch_dense(const SwigluParams& params, const Context& context) {
  const Grid grid = Runs::grid(params.rows, params.width / N);
  with_usual<Usuals...>(params,
                        [&]<class Usual>() { launch_kernel(dense_kernel<Group, N, Usual>, grid, context, params); });
}

template <int Group, class... Usuals>
void launch_with(const SwigluParams& params, const Context& context) {
  if (params.experts == 1 && !params.counts) {
    const bool few = int64_t{params.rows} * params.width <= kFewOutputs;
    if (few) return launch_dense<Group, kRun / 2, Usuals...>(params, context);
    return launch_dense<Group, kRun, Usuals...>(params, context);
  }
  const int strips = ceil_div(params.width, kWarpColumns);
  const int resident = multiprocessors(context) * kResidentBlocks * kWarps;
  const int row_step = clamped(resident / strips, 1, params.experts * params.rows);
  with_usual<UsualCounts<Usuals>...>(params, [&]<class Usual>() {
    launch_kernel(experts_kernel<Group, Usual>, {ceil_div(strips * row_step, kWarps), kThreads}, context, params,
                  static_cast<uint32_t>(strips), static_cast<uint32_t>(row_step));
  });
}

}  // namespace

template <>
void launch<kTarget>(const SwigluParams& params, const Context& context) {
  if (params.group_size == 0) return launch_with<0, UsualSwiglu<false>>(params, context);
  if (params.group_size == 32) return launch_with<32>(params, context);
  if (params.group_size == 64) return launch_with<64>(params, context);
  launch_with<128, UsualSwiglu<false>, UsualSwiglu<true>>(params, context);
}

}  // namespace csakit
