// Hopper's clusters: barriers among their blocks.
#pragma once

#include "cuda/ptx.cuh"

namespace csakit {
namespace {

/// Publishes each block's writes to its own shared memory. The usual barrier would wait for global memory as well.
CSAKIT_DEVICE void cluster_barrier() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

}  // namespace
}  // namespace csakit
