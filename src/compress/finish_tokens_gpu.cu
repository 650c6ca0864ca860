// Maths:   the norm and RoPE of the rows whose token closes a group.
// Traffic: each such row is read and written once; bound by latency.
// Threads: a warp to a row, with at least eight channels a lane.
#include "compress/finish_tokens.h"
#include "cuda/ptx.cuh"

namespace csakit {
namespace {

constexpr int kWarps = 4;

template <int Width>
__global__ void __launch_bounds__(32 * kWarps) finish_tokens_kernel(const __grid_constant__ FinishTokenParams params) {
  const int i = block_index() * kWarps + warp_index();
  follow_previous();
  if (i < params.count) params.finish<Width, greater(Width / 32, 8)>(i, lane_index());
}

}  // namespace

template <>
void launch<kTarget>(const FinishTokenParams& params, const Context& context) {
  params.with_width([&]<int Width>() {
    launch_kernel(finish_tokens_kernel<Width>, {ceil_div(params.count, kWarps), 32 * kWarps}, context, params);
  });
}

}  // namespace csakit
