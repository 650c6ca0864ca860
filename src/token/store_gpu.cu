// Maths:   `StoreParams::store`: the norm, RoPE and the cache's coding.
// Traffic: 1024 B read and 583 B written per bf16 row of an FP8 window; bound by memory, or by latency for few tokens.
// Threads: half a warp to a 128-wide row. A 512-wide one takes a warp, or a block while multiprocessors are idle.
#include "cuda/items.cuh"
#include "cuda/settle.cuh"
#include "cuda/usual.cuh"
#include "token/store.h"

namespace csakit {
namespace {

constexpr int kThreads = 128;
constexpr int kFewTokens = 256;

/// `Fused` rows get the norm and RoPE here, and others have had them.
template <int Width, DType Type, bool Fused, Format F = Format::kFp8, Order O = Order::kAfter>
struct UsualStore {
  CSAKIT_HD static void fix(auto& params, const auto& fix) {
    constexpr EntryLayout kLayout = layout_of(F, Width);
    fix(params.rows.dtype, Type), fix(params.normalizes, Fused), fix(params.rotates, Fused);
    fix(params.cache.format, F), fix(params.cache.layout.data_bytes, kLayout.data_bytes);
    fix(params.cache.layout.scale_bytes, kLayout.scale_bytes), fix(params.order, O);
    if (Fused) fix(params.weight.dtype, Type);
  }
};

/// `StoreParams::store` of a block's token, with no addressing left for after the wait. The position and the location
/// are nearly always older than the kernel ahead, so they are read before the wait, as a guess, and again with the row.
template <int N>
CSAKIT_DEVICE void store_by_guess(StoreParams params) {
  using Entry = Row<kEntryWidth, N>;
  const int lane = static_cast<int>(threadIdx.x % Entry::kLanes);
  const uint8_t* source = params.rows.row(blockIdx.x) + lane * N * size_of(params.rows.dtype);
  const uint8_t* factors = params.weight.data + lane * N * size_of(params.weight.dtype);
  int64_t position = params.positions.unbranched(blockIdx.x);
  int64_t location = params.locations.unbranched(blockIdx.x);
  settle(params.eps);
#pragma unroll 1
  for (;;) {
    // A cache of that one entry, or of none.
    Cache one = params.cache;
    const int64_t page = location >> one.page_shift;
    one.base = params.cache.data(page, one.entry_of(location));
    one.layout.data_bytes = static_cast<int>(params.cache.scales(page, one.entry_of(location)) - one.base);
    one.pages = params.cache.holds(location) ? 1 : 0, one.page_shift = 0;
    const float* table_row = params.rope.at(position);
    settle(one.base, one.layout.data_bytes);
    FollowPrevious{params.order}(source, factors, table_row + Entry::first_angle(lane));
    const auto packed = EarlyFloats<N>::load(source, params.rows.dtype, 0);
    const auto packed_weight = EarlyFloats<N>::load(factors, params.weight.dtype, 0);
    const auto angles = Entry::load_angles(table_row, lane);
    const int64_t guesses[] = {position, location};
    position = params.positions.unbranched(blockIdx.x);
    location = params.locations.unbranched(blockIdx.x);
    __syncwarp();  // The loads stay ahead of the comparison.
    if (__all_sync(kWholeWarp, position == guesses[0] && location == guesses[1]) != 0) {
      return store_entry(one, 0, params.entry_of<kEntryWidth, N>(packed, packed_weight, angles, lane));
    }
  }
}

template <int Width, int Lanes, class Usual>
__global__ void __launch_bounds__(kThreads) store_kernel(const __grid_constant__ StoreParams given) {
  StoreParams params = assuming<Usual>(given);
  if (Lanes == kThreads && params.normalizes && params.rotates) {
    store_by_guess<kEntryWidth / kThreads>(params);
  } else {
    const Item token = Items<kThreads, Lanes>::mine(params.tokens, 1);
    if (Lanes >= 32 && !token.real) return;
    // No addressing is left between the wait and the loads.
    params.rows.data = params.rows.row(token.row);
    params.locations = starting_at(params.locations, token.row);
    params.positions = starting_at(params.positions, token.row);
    params.store<Width, Width / Lanes>(0, token.lane, Lanes >= 32 || token.real, FollowPrevious{params.order});
  }
  if (params.order == Order::kBeside && (blockIdx.x | threadIdx.x) == 0) wait_for_previous();
}

template <int Width, int Lanes, class... Fused>
void launch_with(const StoreParams& params, const Context& context) {
  const Grid grid = Items<kThreads, Lanes>::grid(params.tokens, 1);
  with_usual<Fused..., UsualStore<Width, DType::kF32, false>, UsualStore<Width, DType::kBf16, false>>(
      params, [&]<class Usual>() { launch_kernel(store_kernel<Width, Lanes, Usual>, grid, context, params); });
}

template <Format F, Order O>
using Window = UsualStore<kEntryWidth, DType::kBf16, true, F, O>;

/// SGLang's types, with which the position and the location take one load each.
struct TypedWindow {
  CSAKIT_HD static void fix(auto& params, const auto& fix) {
    Window<Format::kFp8, Order::kAfter>::fix(params, fix);
    fix(params.positions.wide, true), fix(params.positions.stride, 1), fix_dense_int32(params.locations, fix);
  }
};

template <int Lanes>
void launch_wide(const StoreParams& params, const Context& context) {
  launch_with<kEntryWidth, Lanes, TypedWindow, Window<Format::kFp8, Order::kAfter>,
              Window<Format::kFp8, Order::kBeside>, Window<Format::kBf16, Order::kAfter>,
              Window<Format::kBf16, Order::kBeside>>(params, context);
}

}  // namespace

template <>
void launch<kTarget>(const StoreParams& params, const Context& context) {
  if (params.width == kIndexWidth) return launch_with<kIndexWidth, 16>(params, context);
  if (params.tokens <= kFewTokens) return launch_wide<kThreads>(params, context);
  launch_wide<32>(params, context);
}

}  // namespace csakit
