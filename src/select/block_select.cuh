// One block finds the k largest of the scores in its shared memory, exactly, and lists them in ascending order of
// index.
//
// One histogram over the scores' values nearly always leaves the k-th in a bin of a few, which are compared in pairs.
// Where it does not, or scores are not finite, at most four histograms over their ranks narrow it down.
// With 16 warps an instruction takes a block 8 cycles, so the usual path is written for their count: 8 a score.
#pragma once

#include <bit>
#include <cstdint>

#include "core/portable.h"
#include "cuda/scan.cuh"
#include "formats/numbers.h"
#include "select/ranking.h"

namespace csakit {
namespace {

/// Scores in shared memory, in quads. Threads read runs of quads, so those are spread over the banks.
struct ScoreArray {
  float4* quads;

  CSAKIT_DEVICE float4& quad(uint32_t i) const { return quads[i ^ (i >> 3 & 7)]; }
  CSAKIT_DEVICE float& operator[](uint32_t i) const { return reinterpret_cast<float*>(&quad(i >> 2))[i & 3]; }
};

/// The scores to select from: `per_thread` quads for every thread, padded with -infinity. That loses even its ties,
/// having the highest indices. The first `skipped` are padding too.
struct Candidates {
  ScoreArray scores;
  int per_thread, skipped;
  float my_top;  ///< The largest score that this thread stored, or NaN if it stored one.
  float floor;   ///< At least k scores reach this.
};

template <int Threads>
class BlockSelect {
 public:
  /// A thread keeps a bit for each of its scores.
  static constexpr int kMostQuads = 8;

  /// Call once, before the first `select`.
  CSAKIT_DEVICE void prepare() { my_bins() = {}; }

  /// Writes the picks after the last read of the scores, and returns a score that they all reach.
  CSAKIT_DEVICE float select(const Candidates& candidates, int k, int32_t* picks) {
    // The k-th is unlikely to lie far below the least of the threads' largest scores. Masked scores say nothing.
    const uint32_t my_top = rank_of(candidates.my_top);
    const Bounds tops = block_bounds(candidates.my_top != -INFINITY ? my_top : UINT32_MAX, my_top);
    const float low = candidates.floor != -INFINITY ? candidates.floor : score_of(tops.low);
    const Run run{candidates, candidates.per_thread * thread_index()};
    Cut cut = cut_by_score(run, k, low, score_of(tops.high));
    if (__builtin_expect(cut.count > greater(cut.wanted, kPairwise), 0)) cut = cut_by_rank(run, cut);
    if (cut.count > cut.wanted && cut.count <= kPairwise) keep_best_by_pairs(run, cut);

    const Prefix counts = block_prefix<Threads>(__popc(cut.above) | __popc(cut.within) << 16, warp_sums_);
    const int room = greater(cut.wanted - static_cast<int>(counts.before >> 16), 0);
    uint32_t mine = room > 0 ? cut.within : 0;
    while (__builtin_expect(__popc(mine) > room, 0)) take_highest(mine);
    mine |= cut.above;
    int32_t* end = picks + (counts.before & 0xFFFFU) + (cut.wanted - room) + __popc(mine);
#pragma unroll 1
    while (mine != 0) *--end = 4 * run.first + take_highest(mine);
    return cut.low;
  }

 private:
  static constexpr int kBins = 4 * Threads;
  static constexpr int kBinBits = std::countr_zero(unsigned{kBins});
  static constexpr int kPairwise = 32;
  static constexpr int kUnknown = INT32_MAX;

  struct Bounds {
    uint32_t low, high;
  };

  /// The k-th score lies in a range that starts at `low`, and `wanted` of the `count` scores there are among the k. Two
  /// masks say which of a thread's scores are above the range and which within it.
  struct Cut {
    float low;
    int wanted, count;
    uint32_t above, within;
  };

  /// The bin of the k-th. `kBins` stands for all that lies below the histogram.
  struct alignas(16) Bin {
    int index, wanted, count;
  };

  /// One thread's quads.
  struct Run {
    const Candidates& candidates;
    int first;

    /// Calls `visit(bit, rank)` for each score. Padding at the start has rank 0, below every score.
    CSAKIT_DEVICE void each_rank(const auto& visit) const {
#pragma unroll 1
      for (int i = 0; i < candidates.per_thread; ++i) {
        const float4 quad = candidates.scores.quad(first + i);
        const float scores[] = {quad.x, quad.y, quad.z, quad.w};
        CSAKIT_UNROLL
        for (int e = 0; e < 4; ++e) visit(4 * i + e, 4 * (first + i) + e < candidates.skipped ? 0 : rank_of(scores[e]));
      }
    }
  };

  CSAKIT_DEVICE static int take_highest(uint32_t& mask) {
    int bit;
    asm("bfind.u32 %0, %1;" : "=r"(bit) : "r"(mask));
    mask ^= 1U << bit;
    return bit;
  }

  CSAKIT_DEVICE uint4& my_bins() { return reinterpret_cast<uint4*>(bins_)[thread_index()]; }

  CSAKIT_DEVICE Bounds block_bounds(uint32_t low, uint32_t high) {
    const uint2 mine{__reduce_min_sync(kWholeWarp, low), __reduce_max_sync(kWholeWarp, high)};
    if (lane_index() == 0) warp_bounds_[warp_index()] = mine;
    if (thread_index() == 0) pair_count_ = 0;
    __syncthreads();
    const uint2 theirs = warp_bounds_[threadIdx.x % (Threads / 32)];
    return {__reduce_min_sync(kWholeWarp, theirs.x), __reduce_max_sync(kWholeWarp, theirs.y)};
  }

  /// Once every thread has counted into the bins, which run from the top down, finds the `wanted`-th and clears them.
  CSAKIT_DEVICE Bin find_bin(int wanted) {
    __syncthreads();
    const uint4 quad = my_bins();
    my_bins() = {};
    const int second = static_cast<int>(quad.x + quad.y);
    const int third = second + static_cast<int>(quad.z);
    const int sum = third + static_cast<int>(quad.w);
    const Prefix prefix = block_prefix<Threads>(sum, warp_sums_);
    const int left = wanted - static_cast<int>(prefix.before);
    if (left > 0 && left <= sum) {
      const int index = 4 * thread_index();
      found_ = {index, left, static_cast<int>(quad.x)};
      if (left > static_cast<int>(quad.x))
        found_ = {index + 1, left - static_cast<int>(quad.x), static_cast<int>(quad.y)};
      if (left > second) found_ = {index + 2, left - second, static_cast<int>(quad.z)};
      if (left > third) found_ = {index + 3, left - third, static_cast<int>(quad.w)};
    }
    __syncthreads();
    const int below = wanted - static_cast<int>(prefix.total);
    return below > 0 ? Bin{kBins, below, kUnknown} : found_;
  }

  /// Bins of one width reach from the top to a little below `low`. The width is a power of two, which makes both a
  /// score's bin and a bin's edges exact.
  CSAKIT_DEVICE Cut cut_by_score(const Run& run, int k, float low, float top) {
    constexpr float kWhole = 0x1.8p23F;  // Adding it leaves no fraction.
    const float depth = max_or_nan(1.25F * (top - low), max_or_nan(fabsf(top) * 0x1p-10F, 0x1p-100F));
    if (__builtin_expect(!(depth < 0x1p100F), 0)) return {-INFINITY, k, kUnknown, 0, UINT32_MAX};
    const uint32_t exponent = ue8m0_above(depth) - kBinBits;
    const float per_width = power_of_two(254 - exponent);
    const float top_bin = __fmaf_rd(top, per_width, kWhole);
    const int quads = run.candidates.per_thread;
    float scores[kMostQuads][4];
    CSAKIT_UNROLL
    for (int i = 0; i < kMostQuads; ++i) {
      if (i > 0 && i >= quads) break;
      const float4 quad = run.candidates.scores.quad(run.first + i);
      memcpy(scores[i], &quad, sizeof(quad));
      CSAKIT_UNROLL
      for (const float score : scores[i]) {
        const uint32_t bin = __float_as_uint(top_bin) - __float_as_uint(__fmaf_rd(score, per_width, kWhole));
        atomicAdd(&bins_[lesser(bin, uint32_t{kBins})], 1U);
      }
    }
    const Bin bin = find_bin(k);
    const float width = power_of_two(exponent);
    const float high = (top_bin - (kWhole - 1) - static_cast<float>(bin.index)) * width;
    Cut cut{bin.index < kBins ? high - width : -INFINITY, bin.wanted, bin.count, 0, 0};
    CSAKIT_UNROLL
    for (int i = 0; i < 4 * kMostQuads; ++i) {
      if (i > 0 && i % 4 == 0 && i / 4 >= quads) break;
      mark_if_reaching(cut.above, 1U << i, scores[i / 4][i % 4], high);
      mark_if_reaching(cut.within, 1U << i, scores[i / 4][i % 4], cut.low);
    }
    cut.within ^= cut.above;
    return cut;
  }

  CSAKIT_DEVICE static void mark_if_reaching(uint32_t& mask, uint32_t bit, float score, float edge) {
    asm("{ .reg .pred p; setp.ge.f32 p, %1, %2; @p add.u32 %0, %0, %3; }"
        : "+r"(mask)
        : "f"(score), "f"(edge), "r"(bit));
  }

  /// Narrows a cut until its scores are all wanted, few, or equal.
  CSAKIT_DEVICE Cut cut_by_rank(const Run& run, Cut cut) {
    while (cut.count > greater(cut.wanted, kPairwise)) {
      Bounds mine{UINT32_MAX, 0};
      uint32_t real = 0;
      run.each_rank([&](int bit, uint32_t rank) {
        if ((cut.within >> bit & 1U) == 0 || rank == 0) return;
        mine = {lesser(mine.low, rank), greater(mine.high, rank)};
        real |= 1U << bit;
      });
      __syncthreads();  // The last bounds have been read.
      const Bounds bounds = block_bounds(mine.low, mine.high);
      if (bounds.low == bounds.high) return {cut.low, cut.wanted, kUnknown, cut.above, real};
      const int shift = greater(32 - kBinBits - __clz(static_cast<int>(bounds.high - bounds.low)), 0);
      const auto bin_of = [&](int bit, uint32_t rank) {
        return (real >> bit & 1U) != 0 ? static_cast<int>((bounds.high - rank) >> shift) : kBins;
      };
      run.each_rank([&](int bit, uint32_t rank) { atomicAdd(&bins_[bin_of(bit, rank)], 1U); });
      const Bin bin = find_bin(cut.wanted);
      cut = {cut.low, bin.wanted, bin.count, cut.above, 0};
      run.each_rank([&](int bit, uint32_t rank) {
        if (bin_of(bit, rank) < bin.index) cut.above |= 1U << bit;
        if (bin_of(bit, rank) == bin.index) cut.within |= 1U << bit;
      });
    }
    return cut;
  }

  /// Leaves within the cut only the scores that fewer than `wanted` others there beat.
  CSAKIT_DEVICE void keep_best_by_pairs(const Run& run, Cut& cut) {
    const auto key_of = [&](int index) { return uint64_t{~rank_of(run.candidates.scores[index])} << 32 | index; };
#pragma unroll 1
    for (uint32_t rest = cut.within; rest != 0;) {
      pairs_[atomicAdd(&pair_count_, 1)] = key_of(4 * run.first + take_highest(rest));
    }
    __syncthreads();
    // A warp takes its scores one at a time, with a lane for each rival.
    const uint64_t rival = lane_index() < cut.count ? pairs_[lane_index()] : UINT64_MAX;
    const uint32_t in_warp = static_cast<uint32_t>(rival) - 4 * (run.first - lane_index() * run.candidates.per_thread);
    const bool ours = lane_index() < cut.count && in_warp < 128 * run.candidates.per_thread;
#pragma unroll 1
    for (uint32_t lanes = __ballot_sync(kWholeWarp, ours); lanes != 0;) {
      const uint64_t key = lane_value(rival, take_highest(lanes));
      const uint32_t bit = static_cast<uint32_t>(key) - 4 * run.first;
      if (__popc(__ballot_sync(kWholeWarp, rival < key)) >= cut.wanted && bit < 32) cut.within &= ~(1U << bit);
    }
  }

  alignas(16) uint32_t bins_[kBins + 1];  ///< The last takes the scores outside the range, which saves a branch.
  Bin found_;
  uint64_t pairs_[kPairwise];
  uint2 warp_bounds_[Threads / 32];
  uint32_t warp_sums_[Threads / 32];
  int pair_count_;
};

}  // namespace
}  // namespace csakit
