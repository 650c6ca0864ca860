// Maths:   RoPE, the Hadamard transform and quantisation of each head, as `Queries::finish` has them.
// Traffic: 256 B read and 68 to 260 B written per bf16 head; bound by memory, or by latency for few tokens.
// Threads: eight lanes per head, which takes the fewest shuffles, or more for a shorter chain while SMs are idle.
//          Among many tokens a lane takes several heads, which share its angles and addresses.
#include "cuda/fetch.cuh"
#include "cuda/items.cuh"
#include "cuda/usual.cuh"
#include "select/prepare.h"

namespace csakit {
namespace {

constexpr int kThreads = 128;
constexpr int kUsualHeads = 64;

template <Format F>
struct UsualQueries {
  CSAKIT_HD static void fix(auto& params, const auto& fix) {
    fix(params.queries.values.dtype, DType::kBf16), fix(params.queries.weights.dtype, DType::kBf16);
    fix(params.queries.heads, kUsualHeads), fix(params.queries.hadamard, true);
    fix(params.queries.values.inner_stride, 2 * kIndexWidth);
    fix(params.codes.inner_stride, layout_of(F, kIndexWidth).data_bytes);
  }
};

template <Format F, int Lanes, int Count, class Usual>
__global__ void __launch_bounds__(kThreads) prepare_queries_kernel(const __grid_constant__ PrepareParams given) {
  const PrepareParams params = assuming<Usual>(given);
  Item head = Items<kThreads, Lanes>::mine(params.tokens, params.queries.heads / Count);
  if constexpr (!std::is_same_v<Usual, AnyOptions>) {
    // The compiler should know that a token fills whole blocks.
    constexpr uint32_t kBlocks = kUsualHeads / Count * Lanes / kThreads;
    const uint32_t first = blockIdx.x % kBlocks * (kThreads / Lanes) + threadIdx.x / Lanes;
    head = {blockIdx.x / kBlocks, static_cast<int>(first), head.lane, true};
  }
  params.prepare_heads<F, kIndexWidth / Lanes, Count>(head.row, head.column, head.lane, head.real,
                                                      FetchAndFollow<Count == 1 ? 1 : 0>{});
}

template <Format F, int Lanes, int Count = 1, class Usual = UsualQueries<F>>
void launch_with(const PrepareParams& params, const Context& context) {
  const Grid grid = Items<kThreads, Lanes>::grid(params.tokens, params.queries.heads / Count);
  launch_kernel(prepare_queries_kernel<F, Lanes, Count, Usual>, grid, context, params);
}

}  // namespace

template <>
void launch<kTarget>(const PrepareParams& params, const Context& context) {
  with_format(params.queries.format, [&]<Format F>() {
    if (!is_usual<UsualQueries<F>>(params)) return launch_with<F, 8, 1, AnyOptions>(params, context);
    if (params.tokens <= 32) return launch_with<F, 32>(params, context);
    if (params.tokens <= 64) return launch_with<F, 16>(params, context);
    if (params.tokens <= 256) return launch_with<F, 8>(params, context);
    if (params.tokens <= 2048) return launch_with<F, 8, 2>(params, context);
    launch_with<F, 8, 4>(params, context);
  });
}

}  // namespace csakit
