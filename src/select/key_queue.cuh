// Brings a warp's keys from global memory into its registers.
#pragma once

#include "select/score_operands.cuh"
#include "select/scores.h"

namespace csakit {
namespace {

/// One warp's keys on their way from global memory. About 32 KB a block are in flight. On an H100 20 KB a
/// multiprocessor saturate the memory, and from 48 KB on even hits in L2 take a microsecond, for every kernel.
template <Format F, int Stages>
struct KeyQueue {
  static constexpr int kStages = Stages;
  static constexpr int kPiecesPerKey = layout_of(F, kIndexWidth).data_bytes / 16;
  static constexpr int kPiecesPerLane = kPiecesPerKey / 4;

  struct Stage {
    uint4 pieces[kKeyRun * kPiecesPerKey];
    uint32_t scales[kKeyRun];
  };
  Stage stages[kStages];

  /// Spreads over the banks both the copies, where lanes take neighbouring pieces, and the reads, where they do not.
  CSAKIT_DEVICE static int place(int piece) { return piece ^ (piece / 8 % kPiecesPerLane); }

  /// Starts to copy the first `count` keys of a run. The others become zeros.
  CSAKIT_DEVICE void fetch(int stage, const Keys& keys, const KeyRun& run, int count, Eviction eviction) {
    if (run.data == nullptr) count = 0;
    const int lane = lane_index();
    const uint8_t* from = run.data + lane / kPiecesPerKey * keys.data_stride + lane % kPiecesPerKey * 16;
    CSAKIT_UNROLL
    for (int first = 0; first < kKeyRun; first += 32 / kPiecesPerKey) {
      copy_async(stages[stage].pieces + place(first * kPiecesPerKey + lane), from + first * keys.data_stride,
                 first + lane / kPiecesPerKey < count, eviction);
    }
    if (F != Format::kBf16 && lane < kKeyRun) {
      copy_async<4>(stages[stage].scales + lane, run.scales + lane * keys.scale_stride, lane < count);
    }
  }

  /// This lane's quarter of a key. An FP8 key's scale is part of the factor.
  CSAKIT_DEVICE Operand<F, 32> take(int stage, int key) const {
    const int quarter = lane_index() % 4;
    IndexCodes<F, 32> codes;
    CSAKIT_UNROLL
    for (int i = 0; i < kPiecesPerLane; ++i) {
      const uint4 piece = stages[stage].pieces[place(key * kPiecesPerKey + quarter * kPiecesPerLane + i)];
      memcpy(codes.words.at + 4 * i, &piece, sizeof(piece));
    }
    if constexpr (F != Format::kBf16) codes.scale = stages[stage].scales[key];
    Operand<F, 32> operand(codes, quarter);
    if constexpr (F == Format::kFp8) operand.factor *= __uint_as_float(codes.scale);
    return operand;
  }
};

}  // namespace
}  // namespace csakit
