// A block, or a team of them, finds the k largest of the scores in its shared memory, exactly, and lists them in
// ascending order of index.
//
// One histogram over the scores' values nearly always leaves the k-th in a bin of a few, which are compared in pairs.
// Where it does not, or scores are not finite, at most four histograms over their ranks narrow it down.
// The time goes into instructions, so the usual path is written for their count: five a score, on the full-rate pipe.
#pragma once

#include <bit>
#include <cstdint>

#include "core/portable.h"
#include "cuda/scan.cuh"
#include "formats/numbers.h"
#include "select/ranking.h"
#include "select/score_array.cuh"
#include "select/select_team.cuh"

namespace csakit {
namespace {

/// Where the histogram looks for the k-th score. A wrong `low` costs only time, but no score may exceed `top`.
struct ScoreRange {
  float low = 0, top = 0;
  bool known = false;
};

template <int Threads, class Blocks>
class BlockSelect {
 public:
  using Scores = ScoreArray<Threads>;

  /// Call once, a barrier before the first `select`.
  CSAKIT_DEVICE void prepare() {
    my_bins() = {};
    team_.open();
  }

  /// Call once, a barrier after the last `select`.
  CSAKIT_DEVICE void close() { team_.close(); }

  /// Lists the index of each of the block's picks at its place among the team's, and narrows the range to the picks'.
  /// They may overwrite the scores, of which the team has `count`. A warp reads only its own. A barrier must follow.
  CSAKIT_DEVICE void select(const Scores& scores, int count, int k, ScoreRange& range, PickList picks) {
    if (thread_index() < kPairwise) rivals_[thread_index()] = 0;
    if (thread_index() == 0) rival_count_ = 0;
    team_.prepare();
    Cut cut = scores.with_run([&]<int Run>() { return cut_by_score<Run>(scores, count, k, range); });
    if (__builtin_expect(cut.count > greater(cut.wanted, kPairwise), 0)) cut = cut_by_rank(scores, cut);
    const int rivals = cut.count > cut.wanted ? cut.count : 0;
    enter_rivals(scores, rivals > 0 ? cut.within : 0);
    uint32_t mine = cut.above | cut.within;
    int before = team_.count_before(block_prefix<Threads>(__popc(mine), warp_sums_), rivals_, rivals);
    drop_losers(scores, team_.all_rivals(rivals_, rivals), rivals, cut.wanted, mine, before);
    team_.note_picks(before, before + __popc(mine));
    picks.put_bits(mine, scores.my_first(), before);
  }

  /// A range that holds the k largest of a full array. A barrier must follow.
  CSAKIT_DEVICE ScoreRange range_of_best(const Scores& scores, int count, int k) {
    ScoreRange range;
    cut_by_score<Scores::kMostQuads>(scores, count, k, range);
    return range;
  }

  CSAKIT_DEVICE const Blocks& team() const { return team_; }

 private:
  static constexpr int kBins = 4 * Threads;
  static constexpr int kBinBits = std::countr_zero(unsigned{kBins});

  /// The k-th score lies in a range, and `wanted` of the `count` scores there are among the k. Two masks say which of a
  /// thread's scores are above the range and which within it.
  struct Cut {
    int wanted, count;
    uint32_t above, within;
  };

  /// The bin of the k-th.
  struct alignas(16) Bin {
    int index, wanted, count;
  };

  CSAKIT_DEVICE static int take_highest(uint32_t& mask) {
    const int bit = highest_bit(mask);
    mask ^= 1U << bit;
    return bit;
  }

  /// a * b + c, clamped to [0, 1].
  CSAKIT_DEVICE static float saturated(float a, float b, float c) {
    float result;
    asm("fma.rn.sat.f32 %0, %1, %2, %3;" : "=f"(result) : "f"(a), "f"(b), "f"(c));
    return result;
  }

  CSAKIT_DEVICE static int before_block(const Scores& scores) { return Blocks::rank() * 4 * scores.run * Threads; }
  CSAKIT_DEVICE static uint32_t whole_run(const Scores& scores) { return UINT32_MAX >> (32 - 4 * scores.run); }

  /// The first thread has the highest.
  CSAKIT_DEVICE uint4& my_bins() { return reinterpret_cast<uint4*>(bins_)[Threads - 1 - thread_index()]; }

  CSAKIT_DEVICE Bounds team_bounds(uint32_t low, uint32_t high) {
    const uint2 mine{__reduce_min_sync(kWholeWarp, low), __reduce_max_sync(kWholeWarp, high)};
    if (lane_index() == 0) warp_bounds_[warp_index()] = mine;
    __syncthreads();
    const uint2 theirs = warp_bounds_[threadIdx.x % (Threads / 32)];
    return team_.join({__reduce_min_sync(kWholeWarp, theirs.x), __reduce_max_sync(kWholeWarp, theirs.y)});
  }

  /// The k-th is unlikely to lie far below the least of the threads' largest scores, or of the warps' if those are
  /// many.
  template <int Run>
  CSAKIT_DEVICE ScoreRange guess_range(const float4 (&quads)[Run], int count, int k) {
    float my_top = largest(quads[0]);
    CSAKIT_UNROLL
    for (int i = 1; i < Run; ++i) my_top = max_or_nan(my_top, largest(quads[i]));
    uint32_t rank = rank_of(my_top);
    const int tops = count / (4 * Run);
    if (!Blocks::kAlone && tops >= 16 * k) rank = __reduce_max_sync(kWholeWarp, rank);
    // Masked scores say nothing.
    const Bounds bounds = team_bounds(rank != rank_of(-INFINITY) ? rank : UINT32_MAX, rank);
    const float low = score_of(bounds.low);
    const float top = score_of(bounds.high);
    return {fmaf(low - top, count < 3 * k ? 1.0F : (2 * tops >= k ? 0.0F : 0.25F), low), top, true};
  }

  /// Adds the scores in the threads' masks to the rivals. Each thread enters one. More come in runs, so the warp then
  /// takes a mask at a time.
  CSAKIT_DEVICE void enter_rivals(const Scores& scores, uint32_t mask) {
    bool enters = mask != 0;
    uint32_t index = scores.my_first() + highest_bit(mask & -mask);
    mask &= mask - 1;
#pragma unroll 1
    for (uint32_t lanes = __ballot_sync(kWholeWarp, mask != 0);;) {
      if (enters) {
        rivals_[atomicInc(&rival_count_, UINT32_MAX)] =
            uint64_t{rank_of(scores[index])} << 32 | ~(index + before_block(scores));
      }
      if (lanes == 0) return;
      const int lane = take_highest(lanes);
      enters = (lane_value(mask, lane) >> lane_index() & 1U) != 0;
      index = (32 * warp_index() + lane) * 4 * scores.run + lane_index();
    }
  }

  /// Once every thread has counted into the bins, finds the `wanted`-th from the top and clears them.
  CSAKIT_DEVICE Bin find_bin(int wanted) {
    const auto quad =
        bits_as<int4>(team_.sum_bins(reinterpret_cast<const uint4*>(bins_), Threads - 1 - thread_index()));
    my_bins() = {};
    const int two = quad.w + quad.z;
    const int three = two + quad.y;
    const int left = wanted - static_cast<int>(block_prefix<Threads>(three + quad.x, warp_sums_).before);
    const int index = kBins - 1 - 4 * thread_index();
    Bin bin{index, left, quad.w};
    if (left > quad.w) bin = {index - 1, left - quad.w, quad.z};
    if (left > two) bin = {index - 2, left - two, quad.y};
    if (left > three) bin = {index - 3, left - three, quad.x};
    if (left > 0 && left <= three + quad.x) found_ = bin;
    __syncthreads();
    return found_;
  }

  /// Bins of one width span the range, and bin 0 takes all below it. Rounding does no harm: a higher score never gets
  /// a lower bin, and the cut compares bins, not scores. It goes up, so that a plateau of zeros has no positive scores
  /// in its bin.
  template <int Run>
  CSAKIT_DEVICE Cut cut_by_score(const Scores& scores, int count, int k, ScoreRange& range) {
    constexpr float kWhole = 0x1.8p23F;  // Adding it leaves no fraction.
    constexpr float kTopBin = kBins - 2;
    float4 quads[Run];
    CSAKIT_UNROLL
    for (int i = 0; i < Run; ++i) quads[i] = scores.my_quad(i);
    if (!range.known) range = guess_range(quads, count, k);
    // The least depth keeps `offset` within half a bin of its exact value.
    const float depth = max_or_nan(range.top - range.low, max_or_nan(fabsf(range.top) * (kBins * 0x1p-21F), 0x1p-100F));
    if (__builtin_expect(!(depth < 0x1p100F), 0)) {
      Blocks::barrier();  // The bounds have been read.
      return {k, INT32_MAX, 0, whole_run(scores)};
    }
    const float scale = __fdividef(kBins - 6, depth);
    const float offset = fmaf(-range.top, scale, kWhole + kTopBin);
    float bins[4 * Run];  // Each plus kWhole.
    memcpy(bins, quads, sizeof(bins));
    CSAKIT_UNROLL
    for (float& bin : bins) {
      bin = __fmaf_ru(bin, scale, offset);
      // A subnormal number's bits are an integer: here the bin's offset in bytes.
      const uint32_t bytes = __float_as_uint(saturated(bin, 0x1p-147F, -kWhole * 0x1p-147F));
      atomicAdd(reinterpret_cast<uint32_t*>(reinterpret_cast<uint8_t*>(bins_) + bytes), 1U);
    }
    const Bin found = find_bin(k);
    const float edge = static_cast<float>(found.index);
    range.low = fmaf(edge - (kTopBin + 2), depth * (1.0F / (kBins - 6)), range.top);
    range.known = found.index > 0;

    // A score gives a digit of two bits: 2 above the bin, 1 within it. Floats gather 8 digits each.
    const float middle = fmaf(edge, -0.5F, 0.5F - kWhole / 2);
    float digits[2][2] = {{kWhole, kWhole}, {kWhole, kWhole}};
    CSAKIT_UNROLL
    for (int i = 0; i < 4 * Run; ++i) {
      float& sum = digits[i % 2][i / 16];
      sum = fmaf(saturated(bins[i], 0.5F, middle), static_cast<float>(2 << (i & 14)), sum);
    }
    const uint32_t even = __byte_perm(__float_as_uint(digits[0][0]), __float_as_uint(digits[0][1]), 0x5410);
    const uint32_t odd = __byte_perm(__float_as_uint(digits[1][0]), __float_as_uint(digits[1][1]), 0x5410);
    const uint32_t above = (even >> 1 & 0x55555555U) | (odd & 0xAAAAAAAAU);
    const uint32_t within = (even & 0x55555555U) | (odd << 1 & 0xAAAAAAAAU);
    return {found.wanted, found.count, above, found.index > 0 ? within : whole_run(scores) ^ above};
  }

  /// Calls `visit(bit, score)` for each of this thread's scores in the mask.
  CSAKIT_DEVICE static void each_score(const Scores& scores, uint32_t mask, const auto& visit) {
#pragma unroll 1
    while (mask != 0) {
      const int first = highest_bit(mask) & ~3;
      const uint32_t four = mask >> first;
      mask ^= four << first;
      const float4 quad = scores.my_quad(first / 4);
      const float values[] = {quad.x, quad.y, quad.z, quad.w};
      CSAKIT_UNROLL
      for (int e = 0; e < 4; ++e) {
        if ((four >> e & 1U) != 0) visit(1U << (first + e), values[e]);
      }
    }
  }

  /// Narrows a cut until its scores are all wanted, or few.
  CSAKIT_DEVICE Cut cut_by_rank(const Scores& scores, Cut cut) {
    do {
      float low = NAN;
      float high = -INFINITY;
      each_score(scores, cut.within,
                 [&](uint32_t /*bit*/, float score) { low = fminf(low, score), high = max_or_nan(high, score); });
      const Bounds bounds = team_bounds(rank_of(low), rank_of(high));
      if (bounds.low == bounds.high) return keep_first(cut);
      const int shift = greater(32 - kBinBits - __clz(static_cast<int>(bounds.high - bounds.low)), 0);
      const auto bin_of = [&](float score) { return static_cast<int>((rank_of(score) - bounds.low) >> shift); };
      each_score(scores, cut.within, [&](uint32_t /*bit*/, float score) { atomicAdd(&bins_[bin_of(score)], 1U); });
      const Bin found = find_bin(cut.wanted);
      Cut narrower{found.wanted, found.count, cut.above, 0};
      each_score(scores, cut.within, [&](uint32_t bit, float score) {
        if (bin_of(score) > found.index) narrower.above |= bit;
        if (bin_of(score) == found.index) narrower.within |= bit;
      });
      cut = narrower;
    } while (cut.count > greater(cut.wanted, kPairwise));
    return cut;
  }

  /// Of equal scores, the first are wanted.
  CSAKIT_DEVICE Cut keep_first(Cut cut) {
    const int room = cut.wanted - team_.count_before(block_prefix<Threads>(__popc(cut.within), tie_sums_), rivals_, 0);
    if (room <= 0) cut.within = 0;
    if (__popc(cut.within) > greater(room, 0)) {
      int bits = 0;
      CSAKIT_UNROLL
      for (int step = 16; step > 0; step /= 2) bits += __popc(cut.within << (32 - bits - step)) <= room ? step : 0;
      cut.within &= (1U << bits) - 1;
    }
    return {cut.wanted, cut.wanted, cut.above, cut.within};
  }

  /// Takes the rivals that `wanted` others beat out of this thread's picks, and out of its count of those before.
  CSAKIT_DEVICE static void drop_losers(const Scores& scores, const uint64_t* keys, int rivals, int wanted,
                                        uint32_t& mine, int& before) {
    constexpr int kTogether = 4;
    const uint64_t key = keys[lane_index()];
    int ahead = 0;
#pragma unroll 1
    for (int first = 0; first < rivals; first += kTogether) {
      CSAKIT_UNROLL
      for (int i = 0; i < kTogether; ++i) ahead += keys[first + i] > key ? 1 : 0;
    }
    const bool loses = lane_index() < rivals && ahead >= wanted;
    const int warp_scores = 32 * 4 * scores.run;
    const int in_warp =
        static_cast<int>(~static_cast<uint32_t>(key)) - before_block(scores) - warp_index() * warp_scores;
    before -= __popc(__ballot_sync(kWholeWarp, loses && in_warp < 0));
#pragma unroll 1
    for (uint32_t lanes = __ballot_sync(kWholeWarp, loses && in_warp >= 0 && in_warp < warp_scores); lanes != 0;) {
      const int bit = lane_value(in_warp, take_highest(lanes)) - 4 * scores.run * lane_index();
      if (bit < 0) --before;
      if (static_cast<uint32_t>(bit) < 32) mine &= ~(1U << bit);
    }
  }

  alignas(16) uint32_t bins_[kBins];
  Bin found_;
  alignas(16) uint64_t rivals_[kPairwise];  ///< Rank, then index, in a key that is larger for the better.
  uint2 warp_bounds_[Threads / 32];
  uint32_t warp_sums_[Threads / 32], tie_sums_[Threads / 32];
  uint32_t rival_count_;
  Blocks team_;
};

}  // namespace
}  // namespace csakit
