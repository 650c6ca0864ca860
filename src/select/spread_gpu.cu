// Traffic: a row's scores are read and written once, unless it starts at key 0; bound by memory.
// Threads: a block to a row. It moves chunks from the last to the first, so no score is overwritten before it is read.
#include "cuda/ptx.cuh"
#include "select/spread.h"

namespace csakit {
namespace {

constexpr int kThreads = 256;
constexpr int kPerThread = 8;

__global__ void __launch_bounds__(kThreads) spread_kernel(const __grid_constant__ SpreadParams params) {
  follow_previous();
  const Extent extent = params.extents[block_index()];
  auto* row = params.scores.row<float>(block_index());
  for (int end = extent.start > 0 ? extent.length : 0; end > 0; end -= kThreads * kPerThread) {
    const int first = end - kThreads * kPerThread + thread_index();
    float held[kPerThread];
    CSAKIT_UNROLL
    for (int i = 0; i < kPerThread; ++i) held[i] = first + i * kThreads >= 0 ? row[first + i * kThreads] : 0;
    __syncthreads();
    CSAKIT_UNROLL
    for (int i = 0; i < kPerThread; ++i) {
      if (first + i * kThreads >= 0) row[extent.start + first + i * kThreads] = held[i];
    }
  }
  if (!params.clean) return;
  Team::block().share(params.extents.width - extent.length,
                      [&](int spare) { row[spare < extent.start ? spare : spare + extent.length] = -INFINITY; });
}

}  // namespace

template <>
void launch<kTarget>(const SpreadParams& params, const Context& context) {
  launch_kernel(spread_kernel, {params.rows, kThreads}, context, params);
}

}  // namespace csakit
