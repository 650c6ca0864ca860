// What the three warpgroups of attend_sm90.cu share. A block numbers its tiles in one sequence, across its tasks.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/copy_sm90_tma.hpp>

#include "attend/gpu.cuh"
#include "cuda/tensor_map.cuh"
#include "cuda/wgmma.cuh"

namespace csakit {
namespace {

constexpr int kTeam = 128;
constexpr int kGroupBytes = 64 * kTileRowBytes;

constexpr int kHalfGroups = kGroups / 2;
/// More than the tiles that can be under way at once.
constexpr uint32_t kRing = 4;

/// How far one warpgroup has come, in tiles or tasks. Waiting for one of the few before the first returns at once.
class Progress {
 public:
  CSAKIT_DEVICE void init(int threads) {
    for (uint64_t& barrier : barriers_) Barrier::init(&barrier, threads);
  }
  CSAKIT_DEVICE void arrive(uint32_t number) { Barrier::arrive(&barriers_[number % kRing]); }
  /// Counts twice: at once, and when the thread's copies have landed.
  CSAKIT_DEVICE void arrive_with_copies(uint32_t number) {
    cutlass::arch::cpasync_barrier_arrive_noinc(&barriers_[number % kRing]);
    arrive(number);
  }
  /// Returns the barrier to which the copy engine must report that many bytes.
  CSAKIT_DEVICE uint64_t* arrive_with_bytes(uint32_t number, uint32_t bytes) {
    Barrier::arrive_and_expect_tx(&barriers_[number % kRing], bytes);
    return &barriers_[number % kRing];
  }
  CSAKIT_DEVICE const uint64_t* barrier(uint32_t number) const { return &barriers_[number % kRing]; }
  CSAKIT_DEVICE void wait(uint32_t number) { Barrier::wait(&barriers_[number % kRing], number / kRing % 2); }

 private:
  using Barrier = cutlass::arch::ClusterTransactionBarrier;
  uint64_t barriers_[kRing];
};

/// The queries and the output, as the copy engine sees them: `[token, group, head, channel]`.
struct HeadMaps {
  CUtensorMap queries, output;
};

/// Of a tile, in its task.
enum class Place : uint8_t { kInner, kLast, kPastEnd };

struct alignas(16) Summary {
  uint16_t present[4];
  Place place;
};

struct Shared {
  uint8_t queries[kGroups][kGroupBytes];
  uint8_t entries[2][kGroups][kGroupBytes];
  struct Weights {
    uint4 pieces[4][kTeam];
    float rescales[kWideHeads];
    float output_factors[kWideHeads];  ///< With a task's last tile.
  } weights[2];
  struct Listed {
    EntryAddress entries[kWideTile];
    Summary summary;
  } lists[2 * kRing];
  float logit_factors[kWideHeads];
  Softmax softmaxes[kWideHeads];  ///< The finished ones, in a cluster.
  /// Each half of a tile's channels is filled and emptied by itself.
  Progress found, filled[2], emptied[2], multiplied, weighed, queries_copied, queries_rotated, queries_measured;
  Progress received;  ///< For each warp whose sums this block finishes.

  CSAKIT_DEVICE Listed& listed(uint32_t tile) { return lists[tile % (2 * kRing)]; }

  CSAKIT_DEVICE void init() {
    for (Progress* each : {&found, emptied, emptied + 1, &multiplied, &weighed, &queries_rotated, &queries_measured}) {
      each->init(kTeam);
    }
    for (Progress& half : filled) half.init(2 * kTeam);
    queries_copied.init(1), received.init(1);
  }
};

CSAKIT_DEVICE int team_thread() { return static_cast<int>(threadIdx.x % kTeam); }
/// A thread has the rows `team_row()` and `team_row() + 8` of the 64, be they heads or entries.
CSAKIT_DEVICE int team_row() { return static_cast<int>(threadIdx.x % kTeam / 32 * 16 + threadIdx.x % 32 / 4); }

/// The piece of a line that a lane of a quad takes first or second. Neighbouring quads start in different halves of
/// the banks.
CSAKIT_DEVICE int piece_of(int turn) { return (4 * turn + quarter()) ^ (team_row() % 2 * 4); }

/// Only clusters have a grid of two dimensions, in which y is the group of heads.
CSAKIT_DEVICE uint32_t block_number() { return blockIdx.x * gridDim.y + blockIdx.y; }

/// A block takes one task in each round.
CSAKIT_DEVICE bool has_task(uint32_t round, const AttendParams& params) {
  return round * gridDim.x * gridDim.y + block_number() < Task::count<kWideHeads>(params);
}
CSAKIT_DEVICE Task task_of(uint32_t round, const AttendParams& params) {
  return Task::number<kWideHeads>(round * gridDim.x + block_number(), params);
}

}  // namespace
}  // namespace csakit
