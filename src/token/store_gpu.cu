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

template <int Width, int Lanes, class Usual>
__global__ void __launch_bounds__(kThreads) store_kernel(const __grid_constant__ StoreParams given) {
  StoreParams params = assuming<Usual>(given);
  // The compiler should know when a block has one token, and so one location.
  const Item token = Lanes == kThreads ? Item{blockIdx.x, 0, settled_lane<kThreads>(), true}
                                       : Items<kThreads, Lanes>::mine(params.tokens, 1);
  params.rows.data = params.rows.row(token.row);
  params.locations = starting_at(params.locations, token.row);
  params.positions = starting_at(params.positions, token.row);
  if constexpr (Lanes == kThreads) {
    Cache& cache = params.cache;
    settle(params.locations.data, cache.base, cache.page_stride, cache.pages, cache.page_shift);
    if (params.normalizes) settle(params.eps);
    if (params.rotates) settle(params.rope.rows.data, params.rope.rows.stride, params.rope.positions);
  }
  params.store<Width, Width / Lanes>(0, token.lane, token.real, FollowPrevious{params.order});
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

/// SGLang's types, with which the position and the location are the first loads after the wait.
struct TypedWindow {
  CSAKIT_HD static void fix(auto& params, const auto& fix) {
    Window<Format::kFp8, Order::kAfter>::fix(params, fix);
    fix(params.positions.wide, true), fix(params.locations.wide, false);
  }
};

template <int Lanes, class... First>
void launch_wide(const StoreParams& params, const Context& context) {
  launch_with<kEntryWidth, Lanes, First..., Window<Format::kFp8, Order::kAfter>, Window<Format::kFp8, Order::kBeside>,
              Window<Format::kBf16, Order::kAfter>, Window<Format::kBf16, Order::kBeside>>(params, context);
}

}  // namespace

template <>
void launch<kTarget>(const StoreParams& params, const Context& context) {
  if (params.width == kIndexWidth) return launch_with<kIndexWidth, 16>(params, context);
  if (params.tokens <= kFewTokens) return launch_wide<kThreads, TypedWindow>(params, context);
  launch_wide<32>(params, context);
}

}  // namespace csakit
