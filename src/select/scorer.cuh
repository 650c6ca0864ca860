// Maths:   score = key scale * sum over heads of weight * max(0, query . key).
// Traffic: each key is read once per bundle of up to 16 queries, and 4 B are written per score. One query is bound by
//          memory (132 B against 16 kFLOP a key); a full bundle by the tensor cores.
// Threads: a block per multiprocessor. The bundle's queries lie in shared memory. In each step every warp takes 16 keys
//          through a queue of its own into registers, so the loop over steps has no block-wide barrier.
#pragma once

#include "select/first_loads.cuh"
#include "select/key_queue.cuh"
#include "select/ranking.h"
#include "select/score_schedule.cuh"

namespace csakit {
namespace {

constexpr int kMaxBundle = 16;
constexpr int kQueryLanes = 8;
static_assert(kKeyRun == kMaximaSpan, "a warp's keys give one maximum");

/// A turn takes `Turn` steps. Reading a query's weights loads shared memory as much as its product, so a bundle is
/// faster if two steps share them.
/// The loads of `Batch` queries are in flight together.
template <Format F, int Heads, int Turn = 1, int Batch = 1>
class Scorer {
  static_assert(Batch == 1 || Turn == 2, "a thread keeps its head through a batch");

 public:
  // Four warpgroups hide each other's epilogues. Wider operands leave room for only two.
  static constexpr int kWarps = kHopper && F != Format::kBf16 ? 16 : 8;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kStepKeys = kKeyRun * kWarps;
  using Tile = QueryTile<F, Heads>;
  using Queue = KeyQueue<F, F == Format::kFp4 ? 2 : Turn>;

  struct Shared {
    Queue queues[kWarps];
    float4 weights[kMaxBundle][Heads / 16][4];  ///< In the order that a lane's sums have.
    int lengths[kMaxBundle];
    ScoreSchedule<kThreads, kStepKeys> schedule;
    FirstLoads<kStepKeys> first_loads;
  };

  static constexpr int shared_bytes(int bundle_rows) {
    return kTileAlignment + bundle_rows * Tile::kBytes + static_cast<int>(sizeof(Shared));
  }

  CSAKIT_DEVICE Scorer(const ScoreParams& params, int bundle_rows, Eviction eviction)
      : params_(params),
        tiles_(dynamic_shared<kTileAlignment>()),
        shared_(*reinterpret_cast<Shared*>(tiles_ + bundle_rows * Tile::kBytes)),
        eviction_(eviction),
        waited_(params.order == Order::kAfter) {}

  CSAKIT_DEVICE Shared& shared() const { return shared_; }

  CSAKIT_DEVICE void score(const Segment& segment, bool last) {
    const Extent& extent = segment.extent;
    const Keys& keys = params_.keys;
    const int warp = uniform(warp_index());
    Queue& queue = shared_.queues[warp];
    const int first = segment.begin * kStepKeys + warp * kKeyRun;
    const int end = lesser(segment.end * kStepKeys, extent.length);
    // The keys from here on may not have been written yet.
    const int unwritten = waited_ ? INT32_MAX : (extent.length - 1) / kKeyRun * kKeyRun;

    // A Hopper product needs all four of its warps. One without keys multiplies leftovers and stores nothing.
    const int steps = ceil_div(end - first + (kHopper ? warp % 4 * kKeyRun : 0), kStepKeys);
    // The next kernels start this many steps early. Long rows keep the memory to themselves for longer, unless top-k
    // has a use for the time.
    int lead = extent.length > 65536 ? kShortLead : kLead;
    if (last && steps <= lead) release_next();

    // Each lane finds the keys of one of the next 32 steps, and asks for the page of one of the 32 after those.
    const auto page_of = [&](int column) { return column < end ? keys.page(extent, column) : -1; };
    int32_t my_page = page_of(first + lane_index() * kStepKeys);
    KeyRun my_run;
    const auto fetch = [&](uint32_t step) {
      const int column = first + static_cast<int>(step) * kStepKeys;
      if (step % 32 == 0) {
        my_run = keys.run(my_page, column + lane_index() * kStepKeys);
        my_page = page_of(column + (32 + lane_index()) * kStepKeys);
      }
      const KeyRun run{lane_value(my_run.data, step), lane_value(my_run.scales, step)};
      if (column < lesser(end, unwritten)) queue.fetch(step % Queue::kStages, keys, run, end - column, eviction_);
      commit_copies();
    };
    stage_queries(segment, [&] {
      CSAKIT_UNROLL
      for (int step = 0; step < Queue::kStages; ++step) fetch(step);
    });

    const int row = segment.row - params_.first_row;
    const Outputs outputs{params_.row_scores(segment.row, extent), params_.maxima.row(row), segment.count};
    if (kHopper && Turn == 1 && suits_preview(extent.length) && params_.previewed && last) {
      lead = kLead;
      const int column = first + (steps - 1 - lane_index()) * kStepKeys;
      if (lane_index() < lesser(lead, steps) && column < end) {
        reinterpret_cast<float*>(outputs.maxima)[column / kMaximaSpan] = -INFINITY;
      }
    }
    for (int step = 0; step < steps; step += Turn) {
      const int column = first + step * kStepKeys;
      const int stage = Turn == 2 ? 0 : static_cast<int>(static_cast<uint32_t>(step) % Queue::kStages);
      if (last && steps - step <= lead) release_next();
      if (Turn == 1 && __builtin_expect(column == unwritten, 0)) {
        const KeyRun run = keys.run(page_of(column), column);
        wait_for_previous();
        waited_ = true;
        queue.fetch(stage, keys, run, end - column, eviction_);
        commit_copies();
        wait_for_copies<0>();
      }
      wait_for_copies<Queue::kStages - Turn>();
      __syncwarp();
      const auto take = [&](int i) {
        return KeyPair{queue.take(stage + i, lane_index() / 4), queue.take(stage + i, lane_index() / 4 + 8)};
      };
      const KeyPair early = take(0);
      const KeyPair late = Turn == 2 ? take(1) : early;
      __syncwarp();
      CSAKIT_UNROLL
      for (int i = 0; i < Turn; ++i) fetch(step + Queue::kStages + i);
      score_keys(outputs, column, early, late, Turn == 2 && step + 1 < steps);
    }
  }

 private:
  static constexpr int kLead = 4, kShortLead = 2;

  struct KeyPair {
    typename Tile::Key upper, lower;
  };

  /// The bundle's rows of scores and of maxima.
  struct Outputs {
    uint8_t *scores, *maxima;
    int count;
  };

  CSAKIT_DEVICE void stage_queries(const Segment& segment, const auto& meanwhile) const {
    constexpr int kChannels = kIndexWidth / kQueryLanes;
    const Queries& queries = params_.queries;
    const int lane = lane_index() % kQueryLanes;
    // Every warp takes at least one turn, for the sake of `meanwhile`. One without a head repeats the last.
    const int slots = segment.count * Heads;
    constexpr int kRound = kThreads / kQueryLanes;
#pragma unroll 1
    for (int base = 0; base < slots; base += Batch * kRound) {
      const int first = base + static_cast<int>(threadIdx.x / kQueryLanes);
      const int head = first % Heads;
      QueryHead<F, kChannels> sources[Batch];
      CSAKIT_UNROLL
      for (int j = 0; j < Batch; ++j) {
        const int row = segment.row + lesser(first + j * kRound, slots - 1) / Heads;
        sources[j] = queries.head<F, kChannels>(row, lesser(head, queries.heads - 1), lane, [&] {
          if (base > 0 || j < Batch - 1) return;
          // The last segment's products are done. The barrier also keeps the query's loads ahead of all those of keys.
          __syncthreads();
          meanwhile();
        });
      }
      CSAKIT_UNROLL
      for (int j = 0; j < Batch; ++j) {
        if (first + j * kRound >= slots) break;
        const int query = (first + j * kRound) / Heads;
        if (head >= queries.heads) sources[j] = {};  // Padding.
        const Operand<F, kChannels> operand(sources[j].codes, lane * kChannels / 32);
        Tile{tiles_ + query * Tile::kBytes}.store(head, lane, operand);
        auto* weights = reinterpret_cast<float*>(&shared_.weights[query][head / 16][head % 8 / 2]);
        if (lane == 0) weights[head / 8 % 2 * 2 + head % 2] = sources[j].weight * operand.factor * Tile::kProductUnit;
      }
    }
    if (thread_index() < segment.count) {
      const int row = segment.row + thread_index();
      shared_.lengths[thread_index()] = segment.count == 1 ? segment.extent.length : params_.extent(row).length;
    }
#if CSAKIT_HOPPER
    publish_tile();
#endif
    __syncthreads();
  }

  /// This lane's part of the sums over heads, for its upper and its lower key.
  CSAKIT_DEVICE float2 lane_sums(int query, const KeyPair& keys, const auto& weights_at, const auto& meanwhile) const {
    float products[Heads / 2];
    Tile{tiles_ + query * Tile::kBytes}.multiply(keys.upper, keys.lower, products, meanwhile);
    float sums[2] = {};
    CSAKIT_UNROLL
    for (int i = 0; i < Heads / 16; ++i) {
      const float4 weights = weights_at(i);
      CSAKIT_UNROLL
      for (int half = 0; half < 2; ++half) {
        const float* mine = products + 8 * i + 2 * half;
        sums[half] = fmaf(weights.x, Tile::rectified(mine[0]), sums[half]);
        sums[half] = fmaf(weights.y, Tile::rectified(mine[1]), sums[half]);
        sums[half] = fmaf(weights.z, Tile::rectified(mine[4]), sums[half]);
        sums[half] = fmaf(weights.w, Tile::rectified(mine[5]), sums[half]);
      }
    }
    return {sums[0], sums[1]};
  }

  /// Even lanes get the upper key's sum over half of the heads, and odd lanes the lower key's.
  CSAKIT_DEVICE static float half_sum(float2 sums) {
    const bool odd = lane_index() % 2 != 0;
    return (odd ? sums.y : sums.x) + partner_value(odd ? sums.x : sums.y, 1);
  }

  /// The first two lanes of each four end with the early step's scores, and the others with the late one's.
  CSAKIT_DEVICE void score_keys(const Outputs& outputs, int column, const KeyPair& early, const KeyPair& late,
                                bool both) const {
    const bool odd = lane_index() % 2 != 0;
    const bool second = lane_index() % 4 >= 2;
    const bool mine = both || !second;
    if (Turn == 2 && second) column += kStepKeys;
    const int key = column + lane_index() / 4 + (odd ? 8 : 0);
    const float factor =
        second ? (odd ? late.lower.factor : late.upper.factor) : (odd ? early.lower.factor : early.upper.factor);
    uint8_t* score_at = outputs.scores + static_cast<uint32_t>(key) * sizeof(float);
    uint8_t* maximum_at = outputs.maxima + static_cast<uint32_t>(column) / (kMaximaSpan / sizeof(uint32_t));
    const auto store = [&](float sum, int length) {
      const float score = sum * factor;
      if (mine && key < length) *reinterpret_cast<float*>(score_at) = score;
      if (params_.maxima) {
        const uint32_t rank = key < length ? rank_of(score) : 0;
        uint32_t top = __reduce_max_sync(kWholeWarp, Turn == 2 && second ? 0 : rank);
        if constexpr (Turn == 2) {
          const uint32_t later = __reduce_max_sync(kWholeWarp, second ? rank : 0);
          if (second) top = later;
        }
        const bool writes = lane_index() == 0 || (both && lane_index() == 2);
        if (writes && column < length) *reinterpret_cast<float*>(maximum_at) = score_of(top);
      }
    };
    const auto next_row = [&] { score_at += params_.scores.stride, maximum_at += params_.maxima.stride; };
    const auto stored_weights = [&](int query, int i) { return shared_.weights[query][i][lane_index() % 4]; };
    if constexpr (Turn == 1) {
#pragma unroll 1
      for (int query = 0; query < outputs.count; ++query, next_row()) {
        const int length = shared_.lengths[query];
        const float sum = half_sum(lane_sums(query, early, [&](int i) { return stored_weights(query, i); }, [] {}));
        store(sum + partner_value(sum, 2), length);
      }
    } else {
      // A query's scores are gathered and stored beside the next one's first product.
      float2 of_early{};
      float2 of_late{};
      int length = 0;
      const auto finish = [&] {
        const float sums[2] = {half_sum(of_early), half_sum(of_late)};
        store((second ? sums[1] : sums[0]) + partner_value(second ? sums[0] : sums[1], 2), length);
        next_row();
      };
#pragma unroll 1
      for (int query = 0; query < outputs.count; ++query) {
        float4 weights[Heads / 16] = {};
        const auto held = [&](int i) { return weights[i]; };
        of_early = lane_sums(query, early, held, [&] {
          CSAKIT_UNROLL
          for (int i = 0; i < Heads / 16; ++i) weights[i] = stored_weights(query, i);
          if (query > 0) finish();
          length = shared_.lengths[query];
        });
        if (both) of_late = lane_sums(query, late, held, [] {});
      }
      finish();
    }
  }

  const ScoreParams& params_;
  uint8_t* tiles_;
  Shared& shared_;
  Eviction eviction_;
  bool waited_;
};

}  // namespace
}  // namespace csakit
