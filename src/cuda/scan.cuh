// A block-wide prefix sum with one barrier. CUB's takes two, which kernels of a few microseconds notice.
#pragma once

#include <cstdint>

#include "cuda/ptx.cuh"

namespace csakit {
namespace {

struct Prefix {
  uint32_t before;  ///< The sum over lower threads.
  uint32_t total;
};

/// The sum over this lane and the lower ones.
CSAKIT_DEVICE uint32_t warp_running_sum(uint32_t running) {
  CSAKIT_UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    asm volatile("{ .reg .u32 lower; .reg .pred p; shfl.sync.up.b32 lower|p, %0, %1, 0, -1; @p add.u32 %0, %0, lower; }"
                 : "+r"(running)
                 : "r"(distance));
  }
  return running;
}

/// Every thread calls. `warp_sums` has a word per warp, and a barrier must pass before it is used again.
template <int Threads>
CSAKIT_DEVICE Prefix block_prefix(uint32_t value, uint32_t* warp_sums) {
  const int lane = lane_index();
  const uint32_t running = warp_running_sum(value);
  if (lane == 31) warp_sums[warp_index()] = running;
  __syncthreads();
  const uint32_t sum = lane < Threads / 32 ? warp_sums[lane] : 0;
  return {__reduce_add_sync(kWholeWarp, lane < warp_index() ? sum : 0) + running - value,
          __reduce_add_sync(kWholeWarp, sum)};
}

}  // namespace
}  // namespace csakit
