// Rounds of small messages among the blocks of a Hopper cluster. A message is a store that tells its receiver.
#pragma once

#include <cstdint>

#include "cuda/ptx.cuh"

namespace csakit {
namespace {

/// Lies in shared memory. In each round every block must hear from every other, and a block's threads must meet at a
/// barrier at least once in two rounds. Then no block gets two rounds ahead of a thread that still waits.
template <int Threads>
class Mail {
 public:
  class Round {
   public:
    CSAKIT_DEVICE Round(uint32_t barrier, uint32_t number) : barrier_(barrier), number_(number) {}

    CSAKIT_DEVICE uint32_t parity() const { return number_ % 2; }

    /// Stores at the same place in the block of that rank.
    CSAKIT_DEVICE void send(int rank, uint2* place, uint2 value) const {
      asm volatile(
          "{ .reg .u32 to, told; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 told, %1, %2;"
          "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [to], {%3, %4}, [told]; }" ::"r"(
              shared_address(place)),
          "r"(barrier_), "r"(rank), "r"(value.x), "r"(value.y)
          : "memory");
    }

    CSAKIT_DEVICE void wait() const {
      asm volatile(
          "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }" ::
              "r"(barrier_),
          "r"(number_ / 2 % 2)
          : "memory");
    }

   private:
    uint32_t barrier_, number_;
  };

  /// All threads call, a barrier of the cluster before the first round.
  CSAKIT_DEVICE void open() {
    rounds_[thread_index()] = 0;
    if (thread_index() >= 2) return;
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(
                     shared_address(&barriers_[thread_index()]))
                 : "memory");
  }

  /// All threads call, a barrier of the block after the last round.
  CSAKIT_DEVICE void close() {
    if (thread_index() >= 2) return;
    asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(shared_address(&barriers_[thread_index()])) : "memory");
  }

  /// All threads call, with the bytes that this block will get. Thread 0 must wait in every round.
  CSAKIT_DEVICE Round begin(int bytes) {
    const uint32_t number = rounds_[thread_index()]++;
    const uint32_t barrier = shared_address(&barriers_[number % 2]);
    if (thread_index() == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
    }
    return {barrier, number};
  }

 private:
  uint64_t barriers_[2];
  uint32_t rounds_[Threads];  ///< Each thread's count, which saves it a register.
};

}  // namespace
}  // namespace csakit
