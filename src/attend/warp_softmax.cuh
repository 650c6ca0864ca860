// The softmax of a warp that makes the weights of 16 heads, in both paths' wide kernels.
//
// Values lie as in `warp_mma`: a lane has the heads `quad()` and `quad() + 8`, which are its two sides.
#pragma once

#include "attend/gpu.cuh"

namespace csakit {
namespace {

/// For tiles of `Entries`. Logit i belongs to the side `i / 2 % 2` and the entry `i / 4 * 8 + 2 * quarter() + i % 2`.
template <int Entries>
class WarpSoftmax {
 public:
  static constexpr int kLogits = Entries / 2;

  /// Turns products into logits, relative to the bases. `present` has a bit for each entry. Returns whether any of the
  /// warp's bases rose.
  CSAKIT_DEVICE bool measure(float (&logits)[kLogits], const float (&factors)[2], const Words<Entries / 32>& present,
                             float (&rescales)[2]) {
    const float origins[2] = {origin_of(sides_[0]), origin_of(sides_[1])};
    CSAKIT_UNROLL
    for (int i = 0; i < kLogits; ++i) logits[i] = fmaf(logits[i], factors[i / 2 % 2], -origins[i / 2 % 2]);
    if ((present.at[0] & present.at[Entries / 32 - 1]) != ~0U) {
      CSAKIT_UNROLL
      for (int i = 0; i < kLogits; ++i) {
        if ((present.at[i / 16] >> 2 * quarter() & 1U << (i % 16 / 4 * 8 + i % 2)) == 0) logits[i] = -INFINITY;
      }
    }
    float tops[4] = {logits[0], logits[1], logits[2], logits[3]};
    CSAKIT_UNROLL
    for (int i = 4; i < kLogits; ++i) tops[i % 4] = fmaxf(tops[i % 4], logits[i]);
    bool raises = false;
    CSAKIT_UNROLL
    for (int side = 0; side < 2; ++side) {
      Softmax& softmax = sides_[side];
      softmax.top = fmaxf(softmax.top, fmaxf(tops[2 * side], tops[2 * side + 1]) + origins[side]);
      raises = raises || softmax.lags();
      rescales[side] = 1;
    }
    // Usually the bases stand, and a head's four lanes need not compare their logits.
    raises = __any_sync(kWholeWarp, raises);
    if (__builtin_expect(raises, 0)) {
      CSAKIT_UNROLL
      for (int side = 0; side < 2; ++side) {
        rescales[side] = sides_[side].raise(max_of_lanes<4>(sides_[side].top));
        const float shift = origin_of(sides_[side]) - origins[side];
        CSAKIT_UNROLL
        for (int i = 0; i < kLogits / 2; ++i) logits[i / 2 * 4 + 2 * side + i % 2] -= shift;
      }
    }
    return raises;
  }

  /// Eight measured logits become the left operand for 16 entries.
  CSAKIT_DEVICE Words<4> weigh(const float* logits) {
    Words<4> weights;
    CSAKIT_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float first = two_to(logits[2 * i]);
      const float second = two_to(logits[2 * i + 1]);
      sides_[i % 2].total += first + second;
      weights.at[i] = to_bf16_pair(first, second);
    }
    return weights;
  }

  /// Ends the softmax, and gives what turns each side's sums into the output.
  CSAKIT_DEVICE void finish(const float (&sinks)[2], float (&factors)[2]) {
    CSAKIT_UNROLL
    for (int side = 0; side < 2; ++side) {
      sides_[side].total = sum_of_lanes<4>(sides_[side].total);
      factors[side] = AttendParams::output_factor(sides_[side], sinks[side]);
    }
  }

  /// After `finish`: the whole softmax of the first side in a quad's first lane, and of the second in the others.
  CSAKIT_DEVICE Softmax whole() {
    CSAKIT_UNROLL
    for (Softmax& side : sides_) side.top = max_of_lanes<4>(side.top);
    return quarter() == 0 ? sides_[0] : sides_[1];
  }

  /// After `finish`. `head` is that of the lane's first side.
  CSAKIT_DEVICE void store(const AttendParams& params, const Task& task, int head) {
    if (task.splits == 1 && !params.lse && !params.max_logits) return;
    const Softmax softmax = whole();
    if (quarter() < 2) store_softmax(params, task, head + 8 * quarter(), softmax);
  }

 private:
  /// What logits are measured from: the base, once there is one.
  CSAKIT_DEVICE static float origin_of(const Softmax& softmax) {
    return softmax.base == Softmax().base ? 0 : softmax.base;
  }

  Softmax sides_[2];
};

}  // namespace
}  // namespace csakit
