// The warpgroup of attend_sm90.cu that makes the logits and the weights.
#pragma once

#include "attend/wide_queries.cuh"
#include "attend/wide_sums.cuh"

namespace csakit {
namespace {

class Leader {
 public:
  CSAKIT_DEVICE Leader(const AttendParams& params, const HeadMaps& maps, Shared& shared)
      : params_(params), maps_(maps), shared_(shared) {}

  CSAKIT_DEVICE void run() {
    // The follower is busy with the first entries. Without `__syncwarp`, the compiler takes what follows for divergent.
    const QueryLoader queries(params_, maps_, shared_);
    if (team_thread() == 0) queries.start(0);
    __syncwarp();
    queries.finish(0);
    __syncwarp();
    uint32_t tile = 0;
    for (uint32_t round = 0; has_task(round, params_); ++round, ++tile) {
      begin(task_of(round, params_).first_head);
      (params_.rotate ? shared_.queries_rotated : shared_.queries_copied).wait(round);
      Sums<0> sums;
      await(0, tile);
      float factors[2];
      for (bool first = true;; first = false) {
        Logits::Sums logits;
        const auto summary = Words<4>::load(&shared_.listed(tile).summary);
        multiply<0>(tile, logits);
        await(1, tile);
        multiply<1>(tile, logits);
        if (first && round > 0) sums.release(shared_, tile - 1);
        if (first && params_.normalize) {
          shared_.queries_measured.wait(round);
          CSAKIT_UNROLL
          for (int side = 0; side < 2; ++side) logit_factors_[side] = shared_.logit_factors[team_row() + 8 * side];
        }
        const bool last = __any_sync(kWholeWarp, static_cast<Place>(summary.at[2]) == Place::kLast);
        Logits::wait<0>(logits);
        shared_.multiplied.arrive(tile);
        if (last && has_task(round + 1, params_)) {
          shared_.multiplied.wait(tile);  // Every warp has done with the queries.
          if (team_thread() == 0) queries.start(round + 1);
          __syncwarp();
        }
        float rescales[2];
        if (measure(logits, {summary.at[0], summary.at[1]}, rescales) && !first) sums.rescale(rescales);
        Shared::Weights& handed = shared_.weights[tile % 2];
        Words<4> weights[4];
        CSAKIT_UNROLL
        for (int step = 0; step < 4; ++step) {
          weigh(logits + 8 * step, weights[step].at);
          sums.add(shared_, tile, step, weights[step].at, first);
        }
        CSAKIT_UNROLL
        for (int step = 0; step < 4; ++step) weights[step].store(&handed.pieces[step][team_thread()]);
        if (quarter() < 2) handed.rescales[team_row() + 8 * quarter()] = quarter() == 0 ? rescales[0] : rescales[1];
        if (last) find_factors(handed, factors);
        shared_.weighed.arrive(tile);
        if (!last) await(0, tile + 1);
        sums.wait();
        if (last) break;
        shared_.emptied[0].arrive(tile++);
      }
      const Task task = task_of(round, params_);
      sums.store(params_, maps_, shared_, tile, task, factors);
      if (task.splits > 1 || params_.lse || params_.max_logits) store_statistics(task);
      __syncwarp();
    }
    cute::tma_store_wait<0>();
  }

 private:
  using Logits = Wgmma<cute::bfloat16_t, kWideTile>;

  CSAKIT_DEVICE void begin(int first_head) {
    CSAKIT_UNROLL
    for (int side = 0; side < 2; ++side) {
      sinks_[side] = params_.sink_of(lesser(first_head + team_row() + 8 * side, params_.heads - 1));
      softmaxes_[side] = {};
      logit_factors_[side] = params_.scale;
    }
  }

  CSAKIT_DEVICE void await(int half, uint32_t tile) const {
    shared_.filled[half].wait(tile);
    publish_tile();  // Here, because in the loader it would wait for the loads in flight.
  }

  /// Starts the product over one half of the channels.
  template <int Half>
  CSAKIT_DEVICE void multiply(uint32_t tile, Logits::Sums& logits) const {
    const TileSlab queries = TileSlab::at(shared_.queries[Half * kHalfGroups]);
    const TileSlab entries = TileSlab::at(shared_.entries[tile % 2][Half * kHalfGroups]);
    if constexpr (Half == 0) {
      Logits::begin(logits);
    } else {
      cute::warpgroup_arrive();
    }
    CSAKIT_UNROLL
    for (int step = 0; step < 4 * kHalfGroups; ++step) {
      const uint32_t offset = step / 4 * kGroupBytes + step % 4 * 32;
      Logits::add(logits, queries + offset, entries + offset, Half + step > 0);
    }
    Logits::commit();
  }

  /// What logits are measured from: the base, once there is one.
  CSAKIT_DEVICE static float origin_of(const Softmax& softmax) {
    return softmax.base == Softmax().base ? 0 : softmax.base;
  }

  /// Logit i belongs to the head `i / 2 % 2` of the thread's two, and to the entry `i / 4 * 8 + 2 * quarter() + i % 2`.
  /// Leaves the logits relative to the bases. Returns whether any of the warp's bases rose.
  CSAKIT_DEVICE bool measure(Logits::Sums& logits, const Words<2>& present, float (&rescales)[2]) {
    const float origins[2] = {origin_of(softmaxes_[0]), origin_of(softmaxes_[1])};
    CSAKIT_UNROLL
    for (int i = 0; i < 32; ++i) logits[i] = fmaf(logits[i], logit_factors_[i / 2 % 2], -origins[i / 2 % 2]);
    if ((present.at[0] & present.at[1]) != ~0U) {
      CSAKIT_UNROLL
      for (int i = 0; i < 32; ++i) {
        if ((present.at[i / 16] >> 2 * quarter() & 1U << (i % 16 / 4 * 8 + i % 2)) == 0) logits[i] = -INFINITY;
      }
    }
    float tops[4] = {logits[0], logits[1], logits[2], logits[3]};
    CSAKIT_UNROLL
    for (int i = 4; i < 32; ++i) tops[i % 4] = fmaxf(tops[i % 4], logits[i]);
    bool raises = false;
    CSAKIT_UNROLL
    for (int side = 0; side < 2; ++side) {
      Softmax& softmax = softmaxes_[side];
      softmax.top = fmaxf(softmax.top, fmaxf(tops[2 * side], tops[2 * side + 1]) + origins[side]);
      raises = raises || softmax.lags();
      rescales[side] = 1;
    }
    // Usually the bases stand, and a head's four lanes need not compare their logits.
    raises = __any_sync(kWholeWarp, raises);
    if (__builtin_expect(raises, 0)) {
      CSAKIT_UNROLL
      for (int side = 0; side < 2; ++side) {
        rescales[side] = softmaxes_[side].raise(max_of_lanes<4>(softmaxes_[side].top));
        const float shift = origin_of(softmaxes_[side]) - origins[side];
        CSAKIT_UNROLL
        for (int i = 0; i < 16; ++i) logits[i / 2 * 4 + 2 * side + i % 2] -= shift;
      }
    }
    return raises;
  }

  CSAKIT_DEVICE void weigh(const float* logits, uint32_t (&weights)[4]) {
    CSAKIT_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float first = two_to(logits[2 * i]);
      const float second = two_to(logits[2 * i + 1]);
      softmaxes_[i % 2].total += first + second;
      weights[i] = to_bf16_pair(first, second);
    }
  }

  /// What turns the sums into the output.
  CSAKIT_DEVICE void find_factors(Shared::Weights& handed, float (&factors)[2]) {
    CSAKIT_UNROLL
    for (int side = 0; side < 2; ++side) {
      softmaxes_[side].total = sum_of_lanes<4>(softmaxes_[side].total);
      factors[side] = AttendParams::output_factor(softmaxes_[side], sinks_[side]);
    }
    if (quarter() < 2) handed.output_factors[team_row() + 8 * quarter()] = quarter() == 0 ? factors[0] : factors[1];
  }

  CSAKIT_DEVICE void store_statistics(const Task& task) {
    CSAKIT_UNROLL
    for (Softmax& softmax : softmaxes_) softmax.top = max_of_lanes<4>(softmax.top);
    const Softmax softmax = quarter() == 0 ? softmaxes_[0] : softmaxes_[1];
    if (quarter() < 2) store_softmax(params_, task, task.first_head + team_row() + 8 * quarter(), softmax);
  }

  const AttendParams& params_;
  const HeadMaps& maps_;
  Shared& shared_;
  Softmax softmaxes_[2];
  float logit_factors_[2], sinks_[2];
};

}  // namespace
}  // namespace csakit
