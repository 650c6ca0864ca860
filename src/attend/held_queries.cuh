// The queries of 16 heads in a warp's registers, for attend_sm80.cu.
#pragma once

#include "attend/gpu.cuh"

namespace csakit {
namespace {

constexpr int kQuerySteps = kEntryWidth / 16;
constexpr int kFirstRopeStep = kQuerySteps - kRopeWidth / 16;

/// The left operands of the logits' product, for 16 channels each.
struct HeldQueries {
  uint32_t steps[kQuerySteps][4];

  /// A lane's part of a row of the rotary table.
  struct Angles {
    float of[kRopeWidth / 8][2];

    CSAKIT_DEVICE void load(const float* row) {
      CSAKIT_UNROLL
      for (int i = 0; i < kRopeWidth / 8; ++i) load_floats<2>(row, DType::kF32, 8 * i + 2 * quarter(), of[i]);
    }
  };

  /// Folds in the rotation, and gives what turns each side's products into logits.
  CSAKIT_DEVICE void prepare(const AttendParams& params, const Angles& angles, float (&factors)[2]) {
    factors[0] = factors[1] = params.scale;
    if (params.normalize) {
      float squares[4] = {};
      CSAKIT_UNROLL
      for (int i = 0; i < 4 * kQuerySteps; ++i) squares[i % 4] = add_squares<1>({steps[i / 4][i % 4]}, squares[i % 4]);
      CSAKIT_UNROLL
      for (int side = 0; side < 2; ++side)
        factors[side] = params.logit_factor(sum_of_lanes<4>(squares[side] + squares[side + 2]));
    }
    if (params.rotate) {
      CSAKIT_UNROLL
      for (int i = 0; i < kRopeWidth / 4; ++i) {
        uint32_t& pair = steps[kFirstRopeStep + i / 4][i % 4];
        pair = rotated<1>({pair}, angles.of[i / 2]).at[0];
      }
    }
  }
};

}  // namespace
}  // namespace csakit
