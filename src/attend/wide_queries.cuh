// Brings the queries of attend_sm90.cu into shared memory, and folds in their norm and rotation.
#pragma once

#include "attend/wide.cuh"

namespace csakit {
namespace {

/// For a whole warpgroup. Heads past the last are zeros.
class QueryLoader {
 public:
  CSAKIT_DEVICE QueryLoader(const AttendParams& params, const HeadMaps& maps, Shared& shared)
      : params_(params), maps_(maps), shared_(shared) {}

  /// For one thread.
  CSAKIT_DEVICE void start(uint32_t round) const {
    const Task task = task_of(round, params_);
    cute::SM90_TMA_LOAD_4D::copy(
        &maps_.queries, shared_.queries_copied.arrive_with_bytes(round, sizeof(shared_.queries)),
        static_cast<uint64_t>(Eviction::kNormal), shared_.queries, 0, task.first_head, 0, task.token);
  }

  /// The norms are taken while the first product runs.
  CSAKIT_DEVICE void finish(uint32_t round) const {
    float squares[4] = {};
    if (params_.rotate) {
      float angles[2][8];
      const float* row = params_.angles(task_of(round, params_).token);
      CSAKIT_UNROLL
      for (int turn = 0; turn < 2; ++turn) load_floats<8>(row, DType::kF32, 8 * piece_of(turn), angles[turn]);
      shared_.queries_copied.wait(round);
      CSAKIT_UNROLL
      for (int i = 0; i < 4; ++i) {
        const auto rotary = Words<4>::load(piece(kRopeGroup, i));
        squares[i] = add_squares(rotary, 0);
        rotated(rotary, angles[i % 2]).store(piece(kRopeGroup, i));
      }
      shared_.queries_rotated.arrive(round);
    }
    if (!params_.normalize) return;
    shared_.queries_copied.wait(round);
#pragma unroll 1
    for (int group = 0; group < (params_.rotate ? kRopeGroup : kGroups); ++group) {
      CSAKIT_UNROLL
      for (int i = 0; i < 4; ++i) squares[i] = add_squares(Words<4>::load(piece(group, i)), squares[i]);
    }
    const float sums[2] = {sum_of_lanes<4>(squares[0] + squares[1]), sum_of_lanes<4>(squares[2] + squares[3])};
    const float factor = params_.logit_factor(quarter() == 0 ? sums[0] : sums[1]);
    if (quarter() < 2) shared_.logit_factors[team_row() + 8 * quarter()] = factor;
    shared_.queries_measured.arrive(round);
  }

 private:
  /// Number i of the thread's four in a group: two of each of its rows.
  CSAKIT_DEVICE uint8_t* piece(int group, int i) const {
    return shared_.queries[group] + tile_offset(team_row(), piece_of(i % 2)) + i / 2 * 8 * kTileRowBytes;
  }

  const AttendParams& params_;
  const HeadMaps& maps_;
  Shared& shared_;
};

}  // namespace
}  // namespace csakit
