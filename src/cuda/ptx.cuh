// Single instructions, by name.
#pragma once

#include <cstdint>

#include "core/portable.h"
#include "cuda/launch.cuh"
#include "formats/numbers.h"

#define CSAKIT_DEVICE __device__ __forceinline__

namespace csakit {
namespace {

constexpr unsigned kWholeWarp = 0xFFFFFFFFU;

CSAKIT_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
CSAKIT_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }
CSAKIT_DEVICE int block_threads() { return static_cast<int>(blockDim.x); }
CSAKIT_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % 32); }
CSAKIT_DEVICE int warp_index() { return static_cast<int>(threadIdx.x / 32); }

/// The value that lane `lane % 32` holds.
template <class T>
CSAKIT_DEVICE T lane_value(T value, uint32_t lane) {
  uint32_t words[sizeof(T) / 4];
  memcpy(words, static_cast<const void*>(&value), sizeof(T));
  CSAKIT_UNROLL
  for (uint32_t& word : words) word = __shfl_sync(kWholeWarp, word, static_cast<int>(lane));
  memcpy(static_cast<void*>(&value), words, sizeof(T));
  return value;
}

/// Tells the compiler that the whole warp holds one value, which it can then keep out of the threads' registers.
template <class T>
CSAKIT_DEVICE T uniform(T value) {
  return lane_value(value, 0);
}

/// Returns once the kernel before this one has ended and its writes can be seen.
CSAKIT_DEVICE void wait_for_previous() {
  if constexpr (kHopper) asm volatile("griddepcontrol.wait;" ::: "memory");
}

/// Lets the next kernel start, once every block has said so or ended.
CSAKIT_DEVICE void release_next() {
  if constexpr (kHopper) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

/// How most kernels begin.
CSAKIT_DEVICE void follow_previous() {
  wait_for_previous();
  release_next();
}

CSAKIT_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// The block's dynamic shared memory, from a multiple of `Alignment` bytes. Allow that many extra beyond 16.
template <int Alignment = 16>
CSAKIT_DEVICE uint8_t* dynamic_shared() {
  extern __shared__ __align__(16) uint8_t memory[];
  return Alignment == 16 ? memory : memory + (0 - shared_address(memory)) % Alignment;
}

/// Starts a copy of 4, 8 or 16 bytes to shared memory. Unless `valid`, it reads nothing and writes zeros.
template <int Bytes>
CSAKIT_DEVICE void copy_async(void* to, const void* from, bool valid) {
  const int size = valid ? Bytes : 0;
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(size)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(shared_address(to)), "l"(from), "r"(size),
                 "n"(Bytes)
                 : "memory");
  }
}

/// How long L2 keeps what a load brings in. Data that is read once should go first: otherwise a step's weights and keys
/// push out its scores, its small tensors and its instructions.
enum class Eviction : uint64_t { kNormal = 0x1000000000000000, kFirst = 0x12F0000000000000 };

/// Only Hopper takes the hint: ptxas 13.0 can turn this form into an illegal instruction, and the portable path is
/// also compiled by drivers. After a change, no LDGSTS in the SASS may have both a `[R+UR]` address and a descriptor.
CSAKIT_DEVICE void copy_async(void* to, const void* from, bool valid, Eviction eviction) {
  if constexpr (!kHopper) return copy_async<16>(to, from, valid);
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(shared_address(to)), "l"(from),
               "r"(valid ? 16 : 0), "l"(static_cast<uint64_t>(eviction))
               : "memory");
}

CSAKIT_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until at most `Pending` of this thread's committed groups of copies are in flight.
template <int Pending>
CSAKIT_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

/// Brings words into L1 without waiting for them, by copying them to shared memory that nothing reads. On an H100 the
/// prefetch instructions do not shorten a chain of small loads, and a thread would wait for a plain load.
template <int Slots>
class Prefetcher {
 public:
  /// Each slot serves once, and those past the last do nothing. The rest of the word's line goes as far as L2.
  CSAKIT_DEVICE void touch(uint32_t slot, const void* word) {
    if (slot >= Slots) return;
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4;" ::"r"(shared_address(sink_ + slot)), "l"(word)
                 : "memory");
  }

 private:
  uint32_t sink_[Slots];
};

/// Waits for all of this thread's copies. A block that has prefetched calls this before it ends.
CSAKIT_DEVICE void drain_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// Some of a block's threads, which share a list of tasks.
struct Team {
  int index, size;

  CSAKIT_DEVICE static Team block() { return {thread_index(), block_threads()}; }

  CSAKIT_DEVICE void share(int tasks, const auto& body) const {
#pragma unroll 1
    for (int task = index; task < tasks; task += size) body(task);
  }
};

/// A barrier among `Threads` threads, whose warps may reach it at different places in the code.
template <int Id, int Threads>
CSAKIT_DEVICE void named_barrier() {
  asm volatile("barrier.sync %0, %1;" ::"n"(Id), "n"(Threads) : "memory");
}

/// The larger value, or NaN if either is.
CSAKIT_DEVICE float max_or_nan(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

/// e^x to about two units in the last place of x. Results too small to be normal are zero.
CSAKIT_DEVICE float fast_exp(float x) { return two_to(x * kLog2E); }

/// Adds one, publishing the writes that precede it and seeing those of earlier arrivals. Wraps to zero at `count`.
/// Returns whether this was the last arrival.
CSAKIT_DEVICE bool arrive_last(uint32_t* counter, uint32_t count) {
  uint32_t before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(count - 1)
               : "memory");
  return before == count - 1;
}

}  // namespace
}  // namespace csakit
