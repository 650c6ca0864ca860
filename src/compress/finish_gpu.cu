// Maths:   `EntryWriter`: the norm, RoPE, the Hadamard transform and quantisation of pooled rows.
// Traffic: 2 KB read and 584 B written per 512-wide entry; bound by latency. The record, the row and the weight come in
//          one round, and the angles and the location in a second, during the norm.
// Threads: a block per 512-wide entry, half a warp per 128-wide one.
#include "compress/finish.h"
#include "cuda/items.cuh"
#include "cuda/settle.cuh"
#include "cuda/usual.cuh"

namespace csakit {
namespace {

constexpr int kThreads = 128;

constexpr int channels_per_lane(int width) { return width == kEntryWidth ? 4 : 8; }

/// What holds for every call.
struct EveryFinish {
  CSAKIT_HD static void fix(auto& params, const auto& fix) {
    auto& branch = params.call.branches[0];
    fix(params.call.rounding, Rounding::kServing), fix(branch.pooled.data, nullptr);
    fix(branch.stores, true), fix(branch.hadamard, true);
  }
};

/// fp32 rows and weights, dense int64 locations and an FP8 cache.
template <int Width>
struct UsualFinish {
  CSAKIT_HD static void fix(auto& params, const auto& fix) {
    constexpr EntryLayout kLayout = layout_of(Format::kFp8, Width);
    auto& branch = params.call.branches[0];
    EveryFinish::fix(params, fix);
    fix(params.call.locations.wide, true), fix(params.call.locations.stride, 1);
    fix(branch.rows.dtype, DType::kF32), fix(branch.norm_dtype, DType::kF32), fix(branch.cache.format, Format::kFp8);
    fix(branch.cache.layout.data_bytes, kLayout.data_bytes), fix(branch.cache.layout.scale_bytes, kLayout.scale_bytes);
  }
};

template <int Width, class Usual>
__global__ void __launch_bounds__(kThreads) finish_kernel(const __grid_constant__ FinishParams given) {
  constexpr int kChannels = channels_per_lane(Width);
  constexpr int kLanes = Width / kChannels;
  const FinishParams params = assuming<Usual>(given);
  const int count = params.call.plan.event_count;
  const int event = block_index() * (kThreads / kLanes) + static_cast<int>(threadIdx.x / kLanes);
  const int place = lesser(event, count - 1);
  // A value from each line of the parameters that is first needed after the wait.
  auto locations = reinterpret_cast<uintptr_t>(params.call.locations.data);
  int64_t pages = params.call.branches[0].cache.pages;
  float eps = params.call.eps;
  settle(locations, pages, eps);
  FollowPrevious{}(params.call.plan.events.row(place), params.call.branches[0].rows.row(place));
  // Lanes past the end take part in the warp's shuffles, and store nothing.
  params.finish<Width, kChannels>(place, static_cast<int>(threadIdx.x % kLanes) + (event < count ? 0 : kLanes));
}

template <int Width>
void launch_for(const FinishParams& params, const Context& context) {
  const Grid grid{ceil_div(params.call.plan.event_count, kThreads * channels_per_lane(Width) / Width), kThreads};
  launch_kernel(is_usual<UsualFinish<Width>>(params) ? finish_kernel<Width, UsualFinish<Width>>
                                                     : finish_kernel<Width, EveryFinish>,
                grid, context, params);
}

}  // namespace

template <>
void launch<kTarget>(const FinishParams& params, const Context& context) {
  if (params.call.branches[0].width == kEntryWidth) return launch_for<kEntryWidth>(params, context);
  launch_for<kIndexWidth>(params, context);
}

}  // namespace csakit
