// The warpgroup of attend_sm90.cu that makes the logits and the weights.
#pragma once

#include "attend/warp_softmax.cuh"
#include "attend/wide_queries.cuh"
#include "attend/wide_sums.cuh"

namespace csakit {
namespace {

template <bool Clustered>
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
      Sums<0, Clustered> sums;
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
        if (!Clustered && last && has_task(round + 1, params_)) {
          shared_.multiplied.wait(tile);  // Every warp has done with the queries.
          if (team_thread() == 0) queries.start(round + 1);
          __syncwarp();
        }
        float rescales[2];
        if (softmax_.measure(logits, logit_factors_, {summary.at[0], summary.at[1]}, rescales) && !first)
          sums.rescale(rescales);
        Shared::Weights& handed = shared_.weights[tile % 2];
        Words<4> weights[4];
        CSAKIT_UNROLL
        for (int step = 0; step < 4; ++step) {
          weights[step] = softmax_.weigh(logits + 8 * step);
          sums.add(shared_, tile, step, weights[step].at, first);
        }
        CSAKIT_UNROLL
        for (int step = 0; step < 4; ++step) weights[step].store(&handed.pieces[step][team_thread()]);
        if (quarter() < 2) handed.rescales[team_row() + 8 * quarter()] = quarter() == 0 ? rescales[0] : rescales[1];
        if (last) {
          softmax_.finish(sinks_, factors);
          if (quarter() < 2)
            handed.output_factors[team_row() + 8 * quarter()] = quarter() == 0 ? factors[0] : factors[1];
        }
        shared_.weighed.arrive(tile);
        if (!last) await(0, tile + 1);
        sums.wait();
        if (last) break;
        shared_.emptied[0].arrive(tile++);
      }
      const Task task = task_of(round, params_);
      if constexpr (Clustered) {
        const Softmax whole = softmax_.whole();
        if (quarter() < 2) shared_.softmaxes[team_row() + 8 * quarter()] = whole;
      }
      sums.store(params_, maps_, shared_, tile, task, factors);
      if (Clustered) break;
      softmax_.store(params_, task, task.first_head + team_row());
      __syncwarp();
    }
    cute::tma_store_wait<0>();
  }

 private:
  using Logits = Wgmma<cute::bfloat16_t, kWideTile>;

  CSAKIT_DEVICE void begin(int first_head) {
    softmax_ = {};
    CSAKIT_UNROLL
    for (int side = 0; side < 2; ++side) {
      sinks_[side] = params_.sink_of(lesser(first_head + team_row() + 8 * side, params_.heads - 1));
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

  const AttendParams& params_;
  const HeadMaps& maps_;
  Shared& shared_;
  WarpSoftmax<kWideTile> softmax_;
  float logit_factors_[2], sinks_[2];
};

}  // namespace
}  // namespace csakit
