// Maths:   the steps of `BlockRequest`.
// Traffic: the new rows are copied, and a closing window is read once; bound by latency.
// Threads: a block to a request and a thread to a channel. The first warp normalises.
#include "compress/blocks.h"
#include "cuda/ptx.cuh"
#include "formats/cache.h"

namespace csakit {
namespace {

struct ScalarMath {
  CSAKIT_DEVICE static float max(float a, float b) { return fmaxf(a, b); }
  CSAKIT_DEVICE static float exp(float x) { return fast_exp(x); }
  CSAKIT_DEVICE static float load(const float* address) {
    __builtin_assume(__isGlobal(address));
    return *address;
  }
  CSAKIT_DEVICE static void store(float* address, float x) { *address = x; }
};

template <int Width>
__global__ void __launch_bounds__(Width, 1) blocks_kernel(const __grid_constant__ BlockParams params) {
  __shared__ __align__(16) float pooled[Width];
  __shared__ __align__(16) float normalized[Width];
  __shared__ float rotated[Width];
  const int channel = thread_index();
  follow_previous();
  const BlockRequest<Width, float, ScalarMath> request(params, block_index());
  request.pool_and_store(channel, pooled);
  if (!request.closes()) return;
  __syncthreads();
  if (warp_index() == 0) request.template normalize<greater(Width / 32, 8)>(pooled, normalized, lane_index());
  __syncthreads();
  rotated[channel] = request.rotated(normalized, channel);
  __syncthreads();
  request.template write<1>(rotated, channel);
}

}  // namespace

template <>
void launch<kTarget>(const BlockParams& params, const Context& context) {
  launch_kernel(params.width == kEntryWidth ? blocks_kernel<kEntryWidth> : blocks_kernel<kIndexWidth>,
                {params.batch, params.width}, context, params);
}

}  // namespace csakit
