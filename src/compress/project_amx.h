// The projection on AMX.
//
// Maths:   rows^T = [wkv; wgate] * hidden^T. AMX reads the weights as they lie, so only the tokens are transposed.
//          Each sum runs through the whole hidden size in order, so a row has the same bits in any batch.
// Traffic: a task reads its weights and its tokens once, from beyond L2. Prefetching the weights gains nothing.
// Threads: all pack a chunk of tokens. Then a task is a block of those by a block of channels, whose sums stay in L2.
#pragma once

#include <cstdint>

#include "compress/project.h"
#include "cpu/amx.h"
#include "cpu/packing.h"
#include "cpu/threads.h"

namespace csakit::inline CSAKIT_TARGET {

class AmxProjection {
 public:
  AmxProjection(const CompressParams& params, int threads)
      : params_(params),
        depth_(round_up(params.hidden_size / 2, kLanes)),
        chunk_(round_up(clamped(params.plan.tokens, 1, kMaxChunk), kPanelTokens)),
        threads_(threads),
        tokens_(chunk_) {
    while (channels_ < lesser(kMaxChannels, chunk_ / 2)) channels_ *= 2;
    // Large, square tasks read the least, but each thread needs several to even out the load.
    while (tasks(chunk_) < 2 * int64_t{threads} && tokens_ > kPanelTokens) {
      if (tokens_ >= channels_) {
        tokens_ = round_up(tokens_ / 2, kPanelTokens);
      } else {
        channels_ /= 2;
      }
    }
  }

  [[nodiscard]] int64_t scratch_bytes() const {
    return 4 * (packed_cells() + threads_for(threads_, tasks(chunk_)) * sum_cells());
  }

  void run() const {
    const int slices = ceil_div(depth_, kSliceCells);
    for (int first = 0; first < params_.plan.tokens; first += chunk_) {
      const int tokens = lesser(chunk_, params_.plan.tokens - first);
      const int vectors = ceil_div(tokens, kLanes);
      for_each_task(threads_, int64_t{vectors} * slices, [&](int64_t task, int /*thread*/) {
        pack(first, tokens, static_cast<int>(task / slices) * kLanes, static_cast<int>(task % slices) * kSliceCells);
      });
      const int parts = ceil_div(tokens, tokens_);
      for_each_task(threads_, tasks(tokens), [&](int64_t task, int thread) {
        const Channels channels(params_, static_cast<int>(task / parts) * channels_);
        const int begin = static_cast<int>(task % parts) * tokens_;
        const int count = lesser(tokens_, tokens - begin);
        multiply(channels.weights, begin, ceil_div(count, kLanes), sums_of(thread));
        scatter(sums_of(thread), channels.sums, first + begin, count);
      });
    }
  }

 private:
  // Measured on Sapphire Rapids. A slice of a panel takes 32 KiB.
  static constexpr int kPanelTokens = 2 * kLanes;
  static constexpr int kSliceCells = 256;
  static constexpr int kLongChunk = 128;
  static constexpr int kMaxChunk = 512;
  static constexpr int kMaxChannels = 128;

  using Pack = Packing<AmxCells, Bf16Coding, kLanes>;
  using CellRow = uint32_t[kPanelTokens];
  using SumRow = float[kPanelTokens];

  [[nodiscard]] int64_t tasks(int tokens) const {
    return int64_t{Channels::count(params_) / channels_} * ceil_div(tokens, tokens_);
  }

  [[nodiscard]] int64_t packed_cells() const { return int64_t{chunk_} * depth_; }
  [[nodiscard]] int64_t sum_cells() const { return int64_t{tokens_} * channels_; }
  [[nodiscard]] int bytes_from(int word) const { return 2 * params_.hidden_size - 4 * word; }

  /// `[cell][token]`, for the panel that holds this token of the chunk.
  [[nodiscard]] CellRow* panel_of(int token) const {
    return reinterpret_cast<CellRow*>(params_.scratch) + int64_t{token / kPanelTokens} * depth_;
  }

  /// `[panel][channel][token]`.
  [[nodiscard]] SumRow* sums_of(int thread) const {
    return reinterpret_cast<SumRow*>(params_.scratch + 4 * (packed_cells() + thread * sum_cells()));
  }

  /// One slice of a vector of the chunk's tokens.
  void pack(int first, int tokens, int token, int begin) const {
    for (int word = begin; word < lesser(begin + kSliceCells, depth_); word += kLanes) {
      Pack::columns(params_.hidden.row(first + token) + 4 * word, params_.hidden.stride, tokens - token,
                    bytes_from(word), kPlainWords, matrix(panel_of(token)).from(word, token % kPanelTokens));
    }
  }

  void multiply(const Rows& weights, int begin, int vectors, SumRow* sums) const {
    const AmxCells cells;
    // A long chunk is not in L2, so each slice of a panel arrives beside the product of the one before.
    const int lines = chunk_ >= kLongChunk ? 2 * kLanes * AmxCells::kRows / channels_ : 0;
    const auto add = [&](const auto& rows, int word, int depth) {
      for (int vector = 0; vector < vectors; vector += 2) {
        const Product product{rows,
                              matrix(panel_of(begin + vector * kLanes) + word),
                              matrix(sums + vector / 2 * channels_),
                              channels_,
                              lesser(2, vectors - vector),
                              depth,
                              word > 0};
        const CellRow* next =
            vector + 2 < vectors ? panel_of(begin + (vector + 2) * kLanes) + word : panel_of(begin) + word + depth;
        AmxCells::multiply(product, [line = reinterpret_cast<const uint8_t*>(next), lines](int /*d*/) mutable {
          for (int i = 0; i < lines; ++i, line += kLineBytes) prefetch<1>(line);
        });
      }
    };
    const Matrix<const uint32_t> rows{weights.row<const uint32_t>(0), weights.stride / 4};
    const int whole = params_.hidden_size / 2 / kLanes * kLanes;
    for (int word = 0; word < whole; word += kSliceCells)
      add(rows.from(0, word), word, lesser(kSliceCells, whole - word));
    if (whole == depth_) return;
    // A tile would reach past the end of a row, so the rest is copied.
    alignas(kLineBytes) uint32_t rest[kMaxChannels][kLanes];
    for (int i = 0; i < channels_; ++i) Pack::row(rows[i] + whole, bytes_from(whole), kPlainWords, rest[i]);
    add(matrix(rest), whole, kLanes);
  }

  void scatter(const SumRow* sums, const Rows& rows, int first, int tokens) const {
    for (int token = 0; token < tokens; token += kLanes) {
      for (int channel = 0; channel < channels_; channel += kLanes) {
        Bits square[kLanes];
        CSAKIT_UNROLLED
        for (int i = 0; i < kLanes; ++i) {
          square[i] = load_bits(sums[token / kPanelTokens * channels_ + channel + i] + token % kPanelTokens);
        }
        transpose(square);
        CSAKIT_UNROLLED
        for (int i = 0; i < kLanes; ++i) {
          if (token + i < tokens) store(rows.row<float>(first + token + i) + channel, as_floats(square[i]));
        }
      }
    }
  }

  const CompressParams& params_;
  int depth_, chunk_, threads_;
  int tokens_, channels_ = AmxCells::kRows;  ///< A task's.
};

}  // namespace csakit::inline CSAKIT_TARGET
