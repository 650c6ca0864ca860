// Maths:   `SwigluParams`, with the hardware's approximate exponential and reciprocal.
// Traffic: 4 bytes read and 1 or 2 written per output; bound by memory.
// Threads: eight outputs to a thread, from two 16-byte loads. With counts, which only the GPU knows, a grid that just
// fills it shares the rows in use evenly, however they are spread over the experts.
#include "cuda/items.cuh"
#include "cuda/scan.cuh"
#include "cuda/usual.cuh"
#include "moe/swiglu.h"

namespace csakit {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;
constexpr int kWarpColumns = 32 * kRun;
/// Blocks of `experts_kernel` that a multiprocessor holds, which leaves a thread 40 registers.
constexpr int kResidentBlocks = 6;
using Runs = Items<kThreads, 1>;

struct GpuMath {
  CSAKIT_HD static void silu([[maybe_unused]] float (&values)[kRun]) {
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

/// A group of zero stands for no quantisation.
template <int Group>
CSAKIT_DEVICE void write_run(const SwigluParams& params, uint32_t expert, uint32_t row, int column, bool real) {
  if constexpr (Group > 0) {
    params.write_coded<Group, kRun, GpuMath>(expert, row, column, real);
  } else if (real) {
    params.write_plain<kRun, GpuMath>(expert, row, column);
  }
}

template <int Group, class Usual>
__global__ void __launch_bounds__(kThreads) dense_kernel(const __grid_constant__ SwigluParams given) {
  const SwigluParams params = assuming<Usual>(given);
  const Item run = Runs::mine(params.rows, params.width / kRun);
  follow_previous();
  write_run<Group>(params, 0, run.row, run.column * kRun, run.real);
}

/// A warp keeps to one strip of columns, and takes every `row_step`th of the rows in use.
template <int Group, class Usual>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    experts_kernel(const __grid_constant__ SwigluParams given, uint32_t strips, uint32_t row_step) {
  __shared__ uint32_t warp_sums[kWarps];
  __shared__ uint32_t starts[kThreads];
  const SwigluParams params = assuming<Usual>(given);
  const uint32_t warp = blockIdx.x * kWarps + warp_index();
  const int column = static_cast<int>(warp % strips) * kWarpColumns + lane_index() * kRun;
  const bool working = warp / strips < row_step;
  uint32_t row = warp / strips;
  follow_previous();
#pragma unroll 1
  for (uint32_t first = 0; first < static_cast<uint32_t>(params.experts); first += kThreads) {
    const uint32_t mine = first + threadIdx.x;
    const int count = mine < static_cast<uint32_t>(params.experts) ? params.rows_of(static_cast<int>(mine)) : 0;
    // Its barrier also keeps `starts` from changing under the last round's readers.
    const Prefix prefix = block_prefix<kThreads>(count, warp_sums);
    starts[threadIdx.x] = prefix.before;
    __syncthreads();
#pragma unroll 1
    for (; working && row < prefix.total; row += row_step) {
      // Empty experts share their start with the next, so the last one that starts in time owns the row.
      uint32_t started = 0;
      CSAKIT_UNROLL
      for (int i = 0; i < kWarps; ++i) started += starts[32 * i + lane_index()] <= row ? 1 : 0;
      const uint32_t expert = __reduce_add_sync(kWholeWarp, started) - 1;
      write_run<Group>(params, first + expert, row - starts[expert], lesser(column, params.width - kRun),
                       column < params.width);
    }
    row -= prefix.total;
  }
}

template <int Group, class... Usuals>
void launch_with(const SwigluParams& params, const Context& context) {
  with_usual<Usuals...>(params, [&]<class Usual>() {
    if (params.experts == 1 && !params.counts) {
      return launch_kernel(dense_kernel<Group, Usual>, Runs::grid(params.rows, params.width / kRun), context, params);
    }
    const int strips = ceil_div(params.width, kWarpColumns);
    const int resident = multiprocessors(context) * kResidentBlocks * kWarps;
    const int row_step = clamped(resident / strips, 1, params.experts * params.rows);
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
