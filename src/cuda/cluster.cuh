// Hopper's clusters: barriers among their blocks, and reads of each other's shared memory.
#pragma once

#include "cuda/ptx.cuh"

namespace csakit {
namespace {

/// Orders no memory.
CSAKIT_DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
CSAKIT_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

/// Publishes each block's writes to its own shared memory. The usual barrier would wait for global memory as well.
CSAKIT_DEVICE void cluster_barrier() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  cluster_arrive();
  cluster_wait();
}

/// What the cluster's block `rank` holds at this shared address, or zeros unless `valid`. It takes no branch.
CSAKIT_DEVICE float4 load_from_block(const float* address, int rank, bool valid) {
  float4 value{};
  asm volatile(
      "{ .reg .u32 remote; .reg .pred p; setp.ne.u32 p, %6, 0; mapa.shared::cluster.u32 remote, %4, %5;"
      "  @p ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [remote]; }"
      : "+f"(value.x), "+f"(value.y), "+f"(value.z), "+f"(value.w)
      : "r"(shared_address(address)), "r"(rank), "r"(valid ? 1 : 0));
  return value;
}

}  // namespace
}  // namespace csakit
