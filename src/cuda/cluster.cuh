// Hopper's clusters: barriers among their blocks.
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

}  // namespace
}  // namespace csakit
