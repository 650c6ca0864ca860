// Maths:   `StoreParams::store`: the norm, RoPE and the cache's coding.
// Traffic: 1024 B read and 583 B written per bf16 row of an FP8 window; bound by memory, or by latency for few tokens.
// Threads: a warp to a 512-wide row, and half a warp to a 128-wide one.
#include "cuda/items.cuh"
#include "cuda/usual.cuh"
#include "token/store.h"

namespace csakit {
namespace {

constexpr int kThreads = 128;

template <int Width>
constexpr int kLanes = Width == kEntryWidth ? 32 : 16;

/// `Fused` rows get the norm and RoPE here, and others have had them.
template <int Width, DType Type, bool Fused, Format F = Format::kFp8>
struct UsualStore {
  CSAKIT_HD static void fix(auto& params, const auto& fix) {
    constexpr EntryLayout kLayout = layout_of(F, Width);
    fix(params.rows.dtype, Type), fix(params.normalizes, Fused), fix(params.rotates, Fused);
    fix(params.cache.format, F), fix(params.cache.layout.data_bytes, kLayout.data_bytes);
    fix(params.cache.layout.scale_bytes, kLayout.scale_bytes);
    if (Fused) fix(params.weight.dtype, Type);
  }
};

template <int Width, class Usual>
__global__ void __launch_bounds__(kThreads) store_kernel(const __grid_constant__ StoreParams given) {
  const StoreParams params = assuming<Usual>(given);
  const Item token = Items<kThreads, kLanes<Width>>::mine(params.tokens, 1);
  const int64_t guess = params.guess_position(token.row);
  if (params.order == Order::kAfter) wait_for_previous();
  release_next();
  params.store<Width, Width / kLanes<Width>>(token.row, guess, token.lane, token.real);
  if (params.order == Order::kBeside && (blockIdx.x | threadIdx.x) == 0) wait_for_previous();
}

template <int Width, class... Fused>
void launch_with(const StoreParams& params, const Context& context) {
  const Grid grid = Items<kThreads, kLanes<Width>>::grid(params.tokens, 1);
  with_usual<Fused..., UsualStore<Width, DType::kF32, false>, UsualStore<Width, DType::kBf16, false>>(
      params, [&]<class Usual>() { launch_kernel(store_kernel<Width, Usual>, grid, context, params); });
}

}  // namespace

template <>
void launch<kTarget>(const StoreParams& params, const Context& context) {
  if (params.width == kIndexWidth) return launch_with<kIndexWidth>(params, context);
  launch_with<kEntryWidth, UsualStore<kEntryWidth, DType::kBf16, true>,
              UsualStore<kEntryWidth, DType::kBf16, true, Format::kBf16>>(params, context);
}

}  // namespace csakit
