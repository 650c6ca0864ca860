// Opens and passes a `Gate`, on Hopper. Each block has words of its own, so that closing needs no counter.
//
// The next call's kernels may come to the gate as soon as this call's have all released theirs. So a side must be
// closed by then, or they would take it for open.
#pragma once

#include "core/gate.h"
#include "cuda/ptx.cuh"

namespace csakit {
namespace {

enum class GateSide : uint8_t { kCompressor, kScorer };

/// No counter takes this value, so the kernels that still use the workspace cannot open a gate by chance.
constexpr uint32_t kGateOpen = 0xC5A0F00DU;

/// A block's threads call, after `wait_for_previous`. One store opens both sides of a pair.
CSAKIT_DEVICE void open_gate(Gate gate) {
  constexpr uint64_t kBoth = uint64_t{kGateOpen} << 32 | kGateOpen;
  if (thread_index() >= Gate::kPairs) return;
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(gate.words + 2 * threadIdx.x), "l"(kBoth) : "memory");
}

CSAKIT_DEVICE bool is_open(const uint32_t* word) {
  uint32_t value;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value == kGateOpen;
}

/// Every thread of a grid of at most `Gate::kPairs` blocks calls, once.
CSAKIT_DEVICE void pass_gate(Gate gate, GateSide side) {
  const uint32_t pair = (threadIdx.x * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  if (pair < Gate::kPairs) {
    uint32_t* const word = gate.words + 2 * pair + static_cast<int>(side);
    while (!is_open(word)) {
    }
    if constexpr (kHopper) asm volatile("fence.acquire.gpu;" ::: "memory");
    *word = 0;
  }
  __syncthreads();
}

/// Waits until both sides are closed again, for a gate that has been opened. `Gate::kPairs` threads call.
CSAKIT_DEVICE void await_closed(Gate gate) {
  while (is_open(gate.words + 2 * threadIdx.x) | is_open(gate.words + 2 * threadIdx.x + 1)) {
  }
  __syncthreads();
}

}  // namespace
}  // namespace csakit
