// Maths:   RoPE, the Hadamard transform and quantisation of each head, as `Queries::finish` has them.
// Traffic: 256 B read and 68 to 260 B written per bf16 head; bound by memory, or by latency for few tokens.
// Threads: eight lanes per head, which takes the fewest shuffles, or more for a shorter chain while SMs are idle.
#include "cuda/items.cuh"
#include "cuda/usual.cuh"
#include "select/queries.h"

namespace csakit {
namespace {

constexpr int kThreads = 128;
constexpr int kFewHeads = 2048;

struct UsualQueries {
  CSAKIT_HD static void fix(auto& params, const auto& fix) {
    fix(params.queries.values.dtype, DType::kBf16), fix(params.queries.weights.dtype, DType::kBf16);
    fix(params.queries.heads, 64), fix(params.queries.hadamard, true);
  }
};

template <Format F, int Lanes, class Usual>
__global__ void __launch_bounds__(kThreads) prepare_queries_kernel(const __grid_constant__ PrepareParams given) {
  const PrepareParams params = assuming<Usual>(given);
  const Item head = Items<kThreads, Lanes>::mine(params.tokens, params.queries.heads);
  params.prepare_head<F, kIndexWidth / Lanes>(head.row, head.column, head.lane, head.real, FollowPrevious{});
}

template <Format F, int Lanes, class Usual>
void launch_with(const PrepareParams& params, const Context& context) {
  const Grid grid = Items<kThreads, Lanes>::grid(params.tokens, params.queries.heads);
  launch_kernel(prepare_queries_kernel<F, Lanes, Usual>, grid, context, params);
}

}  // namespace

template <>
void launch<kTarget>(const PrepareParams& params, const Context& context) {
  with_format(params.queries.format, [&]<Format F>() {
    if (!is_usual<UsualQueries>(params)) return launch_with<F, 8, AnyOptions>(params, context);
    const int64_t heads = params.tokens * params.queries.heads;
    if (heads <= kFewHeads) return launch_with<F, 32, UsualQueries>(params, context);
    if (heads <= 2 * kFewHeads) return launch_with<F, 16, UsualQueries>(params, context);
    launch_with<F, 8, UsualQueries>(params, context);
  });
}

}  // namespace csakit
