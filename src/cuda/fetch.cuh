// Brings a short kernel's input as far as L2 while the kernel before it still runs.
#pragma once

#include <cstdint>

#include "cuda/items.cuh"

namespace csakit {
namespace {

/// `FollowPrevious`, which first prefetches the leading `Inputs` addresses. L2 is coherent, so the kernel ahead may yet
/// write them. It gains only where they would come from memory. Most blocks of a large grid start after the wait, where
/// it would just double their requests.
template <int Inputs>
struct FetchAndFollow {
  static constexpr uint32_t kMostBlocks = 1024;

  CSAKIT_HD void operator()([[maybe_unused]] const auto*... addresses) const {
#ifdef __CUDA_ARCH__
    const void* all[] = {addresses...};
    CSAKIT_UNROLL
    for (int i = 0; i < Inputs; ++i) {
      if (kHopper && gridDim.x <= kMostBlocks) asm volatile("prefetch.global.L2 [%0];" ::"l"(all[i]));
    }
    FollowPrevious{}(addresses...);
#endif
  }
};

}  // namespace
}  // namespace csakit
