// Maths:   RoPE, the Hadamard transform and quantisation of each head, as `Queries::prepare` has them.
// Traffic: 256 B read and 68 to 260 B written per bf16 head; bound by memory.
// Threads: eight lanes per head.
#include "cuda/ptx.cuh"
#include "select/queries.h"

namespace csakit {
namespace {

constexpr int kThreads = 128;
constexpr int kLanes = 8;

template <Format F>
__global__ void __launch_bounds__(kThreads) prepare_queries_kernel(const __grid_constant__ PrepareParams params) {
  const auto heads = static_cast<uint32_t>(params.queries.heads);
  const auto count = static_cast<uint32_t>(params.tokens * heads);
  const uint32_t wanted = blockIdx.x * (kThreads / kLanes) + threadIdx.x / kLanes;
  // Lanes past the end still take part in the warp's shuffles.
  const uint32_t head = lesser(wanted, count - 1);
  follow_previous();
  params.prepare_head<F, kIndexWidth / kLanes>(head / heads, static_cast<int>(head % heads), lane_index() % kLanes,
                                               wanted < count);
}

}  // namespace

template <>
void launch<kTarget>(const PrepareParams& params, const Context& context) {
  const int64_t blocks = ceil_div<int64_t>(params.tokens * params.queries.heads, kThreads / kLanes);
  with_format(params.queries.format,
              [&]<Format F>() { launch_kernel(prepare_queries_kernel<F>, {blocks, kThreads}, context, params); });
}

}  // namespace csakit
