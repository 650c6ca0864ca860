// The sums of weighted entries in attend_sm90.cu, and their way out.
#pragma once

#include "attend/wide_exchange.cuh"

namespace csakit {
namespace {

/// One warpgroup's half of the channels of a task's sums.
template <int Half, bool Clustered>
class Sums {
 public:
  CSAKIT_DEVICE void rescale(const float (&factors)[2]) {
    CSAKIT_UNROLL
    for (int i = 0; i < kTeam; ++i) sums_[i] *= factors[i / 2 % 2];
  }

  /// Starts to add 16 of a tile's entries.
  CSAKIT_DEVICE void add(const Shared& shared, uint32_t tile, int step, uint32_t (&weights)[4], bool first) {
    const TileSlab values = TileSlab::across(shared.entries[tile % 2][Half * kHalfGroups], kGroupBytes);
    CSAKIT_UNROLL
    for (uint32_t& word : weights) cute::warpgroup_fence_operand(word);
    if (step == 0) {
      Product::begin(sums_);
    } else {
      cute::warpgroup_arrive();
    }
    Product::add_transposed(sums_, weights, values + step * 16 * kTileRowBytes, step > 0 || !first);
    if (step == 3) Product::commit();
  }

  CSAKIT_DEVICE void wait() { Product::template wait<0>(sums_); }

  /// Ends a task. The output leaves through this half of its last tile, which stays taken until `release`.
  CSAKIT_DEVICE void store(const AttendParams& params, const HeadMaps& maps, Shared& shared, uint32_t tile,
                           const Task& task, float (&factors)[2]) {
    if (!Clustered && uniform(task.splits) > 1)
      return store_wide_partials(params, task, task.first_head + team_row(), Half * kHalfGroups, sums_);
    const uint32_t thread = fresh_thread_index();
    const auto lane = static_cast<int>(thread % 32);
    const auto warp = uniform(static_cast<int>(thread % kTeam / 32));
    if constexpr (Clustered) {
      if (!Exchange<Half>(shared, task, warp, lane).run(params, sums_, factors)) return;
      tile = 1;  // The messages lie in the other.
    } else {
      named_barrier<1 + Half, kTeam>();  // Every warp's products have read the tile.
    }
    const int first_head = task.first_head + 16 * warp;
    if (first_head >= params.heads) return;
    uint8_t* outgoing = shared.entries[tile % 2][Half * kHalfGroups + warp];
    CSAKIT_UNROLL
    for (int group = 0; group < kHalfGroups; ++group) {
      const bool turns = Half == 1 && group == kHalfGroups - 1 && params.unrotate;
      const float* angles = turns ? params.angles(task.token) + 2 * (lane % 4) : nullptr;
      CSAKIT_UNROLL
      for (int i = 0; i < 4; ++i) {
        float values[8];
        CSAKIT_UNROLL
        for (int j = 0; j < 8; ++j) values[j] = sums_[32 * group + 8 * i + j] * factors[j / 2 % 2];
        if (turns) {
          float mine[2][2];
          CSAKIT_UNROLL
          for (int j = 0; j < 2; ++j) load_floats<2>(angles, DType::kF32, 16 * i + 8 * j, mine[j]);
          CSAKIT_UNROLL
          for (int j = 0; j < 4; ++j) turn_pairs<2>(values + 2 * j, mine[j / 2], -1);
        }
        store_matrices(outgoing + group * 16 * kTileRowBytes + tile_offset(lane % 16, 2 * i + lane / 16),
                       bf16_codes<8>(values).at);
      }
    }
    publish_tile();
    __syncwarp();
    if (lane == 0) cute::SM90_TMA_STORE_4D::copy(&maps.output, outgoing, 0, first_head, Half * kHalfGroups, task.token);
    cute::tma_store_arrive();
  }

  CSAKIT_DEVICE static void release(Shared& shared, uint32_t tile) {
    cute::tma_store_wait<0>();
    shared.emptied[Half].arrive(tile);
  }

 private:
  using Product = Wgmma<cute::bfloat16_t, 256>;

  typename Product::Sums sums_;
};

}  // namespace
}  // namespace csakit
