// Maths:   `EntryWriter`: the norm, RoPE, the Hadamard transform and quantisation of pooled rows.
// Traffic: 2 KB read and 584 B written per 512-wide entry; bound by latency. The record, the row and the weight come in
//          one round, and the angles and the location in a second, during the norm. A few entries need only one round.
// Threads: a block per 512-wide entry, half a warp per 128-wide one.
#include "compress/finish.h"
#include "cuda/items.cuh"
#include "cuda/settle.cuh"
#include "cuda/usual.cuh"

namespace csakit {
namespace {

constexpr int kThreads = 128;
constexpr int kFewBlocks = 256;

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

/// What `UsualFinish` leaves open. Each line of parameters is a cache miss, which a kernel of a microsecond feels.
struct FewEntries {
  uint8_t *events, *rows;
  int64_t event_stride, row_stride;
  void* locations;
  const void* weight;
  RopeTable rope;
  Cache cache;
  int count, tokens, ratio;
  float eps;
  bool decode;

  static FewEntries of(const CompressParams& call) {
    const PlanView& plan = call.plan;
    const BranchParams& branch = call.branches[0];
    return {plan.events.data,   branch.rows.data, plan.events.stride, branch.rows.stride, call.locations.data,
            branch.norm_weight, call.rope,        branch.cache,       plan.event_count,   plan.tokens,
            plan.ratio,         call.eps,         plan.decode};
  }

  CSAKIT_DEVICE FinishParams expanded() const {
    FinishParams params;
    CompressParams& call = params.call;
    BranchParams& branch = call.branches[0];
    call.plan.events = {events, event_stride}, call.plan.tokens = tokens, call.plan.ratio = ratio;
    call.plan.decode = decode, call.locations.data = locations, call.rope = rope, call.eps = eps;
    branch.rows = {rows, row_stride}, branch.norm_weight = weight, branch.cache = cache;
    return params;
  }
};

/// `FinishParams::finish` with all loads in one round. The record is nearly always older than the kernel ahead, so it
/// is read before the wait, as a guess, and again with the data. No record leads outside the arguments.
template <int Width, int N>
CSAKIT_DEVICE void finish_by_guess(FinishParams params, int event, int lane, bool real) {
  using Entry = Row<Width, N>;
  CompressParams& call = params.call;
  BranchParams& branch = call.branches[0];
  const auto* place = call.plan.events.row<volatile uint64_t>(event);  // The length and the row.
  const float* source = branch.rows.row<float>(event) + lane * N;
  const RopeTable rope = call.rope;
  const Ints locations = call.locations;
  settle(branch.cache.base, branch.cache.page_stride, branch.cache.pages, branch.cache.page_shift, call.eps);
#pragma unroll 1
  for (uint64_t guess = *place;;) {
    auto record = bits_as<EventRecord>(ulonglong2{guess, 0});
    call.plan.events = Rows{reinterpret_cast<uint8_t*>(&record)};
    const Window window = params.closing(event);
    // Tables of one row, so that no addressing is left for after the wait.
    call.rope = {Rows{rope.rows.row(clamped<int64_t>(window.seq_len - call.plan.ratio, 0, rope.positions - 1))}, 1};
    call.locations = starting_at(locations, window.last_row);
    call.locations.stride = 0;
    FollowPrevious{}(source, call.rope.at(0) + Entry::first_angle(lane), call.locations.data,
                     static_cast<const float*>(branch.norm_weight) + lane % Entry::kLanes * N);
    const uint64_t actual = *place;
    const auto packed = PackedFloats<N>::load(source, DType::kF32, 0);
    EntryWriter<Width, N> writer(call, branch, window, lane);
    if (!real || !window) writer.store_nothing();
    __syncwarp();  // The loads stay ahead of the comparison.
    if (__all_sync(kWholeWarp, actual == guess) != 0) {
      Entry entry;
      entry.first = lane * N;
      packed.unpack(entry.v);
      return writer.write(event, entry);
    }
    guess = actual;
  }
}

template <int Width>
__global__ void __launch_bounds__(kThreads) few_entries_kernel(const __grid_constant__ FewEntries few) {
  constexpr int kChannels = channels_per_lane(Width);
  constexpr int kLanes = Width / kChannels;
  const int event = block_index() * (kThreads / kLanes) + static_cast<int>(threadIdx.x / kLanes) % (kThreads / kLanes);
  const bool real = kLanes == kThreads || event < few.count;
  finish_by_guess<Width, kChannels>(assuming<UsualFinish<Width>>(few.expanded()), real ? event : few.count - 1,
                                    thread_index() % kLanes, real);
}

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
  using Usual = UsualFinish<Width>;
  if (!is_usual<Usual>(params)) return launch_kernel(finish_kernel<Width, EveryFinish>, grid, context, params);
  if (grid.blocks > kFewBlocks) return launch_kernel(finish_kernel<Width, Usual>, grid, context, params);
  launch_kernel(few_entries_kernel<Width>, grid, context, FewEntries::of(params.call));
}

}  // namespace

template <>
void launch<kTarget>(const FinishParams& params, const Context& context) {
  if (params.call.branches[0].width == kEntryWidth) return launch_for<kEntryWidth>(params, context);
  launch_for<kIndexWidth>(params, context);
}

}  // namespace csakit
