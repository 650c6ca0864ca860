// The blocks that select from one row together: one alone, or a cluster on Hopper. Each holds a part of the row.
//
// A block first works out its own bounds, bins or counts. A team's methods then join those, with all threads calling.
#pragma once

#include <cstdint>

#include "cuda/cluster.cuh"
#include "cuda/mail.cuh"
#include "cuda/scan.cuh"
#include "formats/row.h"
#include "select/topk.h"

namespace csakit {
namespace {

/// The most scores that are compared in pairs.
constexpr int kPairwise = 32;

struct Bounds {
  uint32_t low, high;
};

struct OneBlock {
  static constexpr bool kAlone = true;

  CSAKIT_DEVICE static int number() { return block_index(); }
  CSAKIT_DEVICE static int rank() { return 0; }
  CSAKIT_DEVICE static int blocks() { return 1; }
  CSAKIT_DEVICE static void barrier() { __syncthreads(); }

  CSAKIT_DEVICE void open() {}
  CSAKIT_DEVICE void close() {}
  CSAKIT_DEVICE void prepare() {}
  CSAKIT_DEVICE Bounds join(Bounds bounds) { return bounds; }
  CSAKIT_DEVICE uint4 sum_bins(const uint4* quads, int quad) {
    __syncthreads();
    return quads[quad];
  }
  CSAKIT_DEVICE int count_before(Prefix prefix, const uint64_t* /*rivals*/, int /*count*/) {
    return static_cast<int>(prefix.before);
  }
  CSAKIT_DEVICE const uint64_t* all_rivals(const uint64_t* mine, int /*count*/) { return mine; }
  CSAKIT_DEVICE void note_picks(int /*begin*/, int /*end*/) {}
  CSAKIT_DEVICE int2 my_columns(const TopkParams& params) const { return {0, params.columns}; }
};

/// Up to 16 blocks, a power of two. They mail each other what they have: a barrier and then remote loads take two
/// or three times as long.
template <int Threads>
class Cluster {
 public:
  static constexpr bool kAlone = false;
  static constexpr int kMostBlocks = 16;
  /// A block's bins count as at most this, so that a sum fits 16 bits. k must be less.
  static constexpr uint32_t kMostInBin = 4095;

  CSAKIT_DEVICE static int number() { return block_index() >> (31 - __clz(blocks())); }
  CSAKIT_DEVICE static int rank() { return block_index() & (blocks() - 1); }
  CSAKIT_DEVICE static int blocks() {
    int count;
    asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(count));
    return count;
  }
  CSAKIT_DEVICE static void barrier() { cluster_barrier(); }

  template <class T>
  CSAKIT_DEVICE static const T& in_block(const T& mine, int rank) {
    const T* theirs;
    asm("mapa.u64 %0, %1, %2;" : "=l"(theirs) : "l"(&mine), "r"(rank));
    return *theirs;
  }

  /// Call once, a barrier before any other method.
  CSAKIT_DEVICE void open() { mail_.open(); }
  CSAKIT_DEVICE void close() { mail_.close(); }

  /// Call a barrier before `all_rivals`.
  CSAKIT_DEVICE void prepare() {
    if (thread_index() < kPairwise) rivals_[thread_index()] = 0;
    if (thread_index() == 0) rival_count_ = 0;
  }

  CSAKIT_DEVICE Bounds join(Bounds bounds) {
    const auto round = mail_.begin(blocks() * 8);
    if (thread_index() < blocks()) round.send(thread_index(), &bounds_[rank()], uint2{bounds.low, bounds.high});
    round.wait();
    const uint2 theirs = bounds_[lane_index() & (blocks() - 1)];
    return {__reduce_min_sync(kWholeWarp, theirs.x), __reduce_max_sync(kWholeWarp, theirs.y)};
  }

  /// One quad of the sum of all blocks' bins. Each block adds up a share of them.
  CSAKIT_DEVICE uint4 sum_bins(const uint4* quads, int quad) {
    const int share_bits = __clz(blocks()) - __clz(Threads);
    const int share = 1 << share_bits;
    __syncthreads();
    const uint4 mine = quads[quad];
    const auto scatter = mail_.begin(Threads * 8);
    scatter.send(quad >> share_bits, &parts_[rank() * share + (quad & (share - 1))],
                 uint2{halves(mine.x, mine.y), halves(mine.z, mine.w)});
    const auto gather = mail_.begin(Threads * 8);
    // Each quad of the share is summed twice, for half of the blocks each time.
    if (thread_index() < 2 * share) {
      const int index = thread_index() & (share - 1);
      uint2 sum{};
      scatter.wait();
      CSAKIT_UNROLL
      for (int block = 0; block < kMostBlocks; ++block) {
        const uint2 part = block < blocks() ? parts_[block * share + index] : uint2{};
        sum = {sum.x + part.x, sum.y + part.y};
      }
      CSAKIT_UNROLL
      for (int i = 0; i < kMostBlocks; i += 2) {
        if (i < blocks()) gather.send(i + (thread_index() >> share_bits), &sums_[rank() * share + index], sum);
      }
    }
    gather.wait();
    const uint2 sum = sums_[quad];
    return {sum.x & 0xFFFFU, sum.x >> 16, sum.y & 0xFFFFU, sum.y >> 16};
  }

  /// The sum over lower threads of the team. The block's list of rivals, of `count` in the team, goes along.
  CSAKIT_DEVICE int count_before(Prefix prefix, const uint64_t* rivals, int count) {
    const auto round = mail_.begin(blocks() * 8 * (count + 1));
    uint2* const totals = totals_[round.parity()];
    if (thread_index() < blocks()) round.send(thread_index(), &totals[rank()], uint2{prefix.total, 0});
    each_slot(count, [&](int block) {
      round.send(block, &lists_[rank()][lane_index()], bits_as<uint2>(rivals[lane_index()]));
    });
    round.wait();
    const uint32_t total = lane_index() < rank() ? totals[lane_index()].x : 0;
    return static_cast<int>(prefix.before + __reduce_add_sync(kWholeWarp, total));
  }

  /// Joins the lists that came with `count_before`. All are padded with zeros.
  CSAKIT_DEVICE const uint64_t* all_rivals(const uint64_t* /*mine*/, int count) {
    each_slot(count, [&](int block) {
      const auto key = bits_as<uint64_t>(lists_[block][lane_index()]);
      if (key != 0) rivals_[atomicInc(&rival_count_, UINT32_MAX)] = key;
    });
    __syncthreads();
    return rivals_;
  }

  /// Each thread says which of the team's picks it has.
  CSAKIT_DEVICE void note_picks(int begin, int end) {
    if (thread_index() == 0) picks_.x = begin;
    if (thread_index() == Threads - 1) picks_.y = end;
  }

  /// The output columns that this block writes: those of its picks. The last one takes all others.
  CSAKIT_DEVICE int2 my_columns(const TopkParams& params) const {
    return {picks_.x * params.pool, rank() == blocks() - 1 ? params.columns : picks_.y * params.pool};
  }

 private:
  CSAKIT_DEVICE static uint32_t halves(uint32_t low, uint32_t high) {
    return lesser(low, uint32_t{kMostInBin}) | lesser(high, uint32_t{kMostInBin}) << 16;
  }

  /// Shares out the first `count` slots of each block's list: a block to a warp, and a slot to a lane.
  CSAKIT_DEVICE static void each_slot(int count, const auto& body) {
    CSAKIT_UNROLL
    for (int first = 0; first < kMostBlocks; first += Threads / 32) {
      if (first + warp_index() < blocks() && lane_index() < count) body(first + warp_index());
    }
  }

  Mail<Threads> mail_;
  alignas(16) uint64_t rivals_[kPairwise];
  uint2 bounds_[kMostBlocks], totals_[2][kMostBlocks], lists_[kMostBlocks][kPairwise];
  uint2 parts_[Threads], sums_[Threads];
  int2 picks_;
  uint32_t rival_count_;
};

}  // namespace
}  // namespace csakit
