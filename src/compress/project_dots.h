// The projection of a few tokens, as dot products.
//
// Maths:   the hidden size lies across the lanes, which are added at the end. So a row's bits differ from the tile
//          product's, but do not depend on the threads.
// Traffic: one read of the weights, as they lie and from end to end, which is what memory serves fastest.
// Threads: the caller packs the tokens. Then a task is a block of channels.
#pragma once

#include <cstdint>

#include "compress/project.h"
#include "cpu/packing.h"
#include "cpu/product.h"
#include "cpu/threads.h"

namespace csakit::inline CSAKIT_TARGET {

template <class Cells>
class DotProjection {
 public:
  explicit DotProjection(const CompressParams& params)
      : params_(params), bytes_(2 * params.hidden_size), steps_(ceil_div(bytes_, kVectorBytes)) {}

  /// Measured on Zen 5: with more tokens, the tile product is faster.
  static bool suits(const CompressParams& params) {
    return !params.batch_invariant && params.plan.tokens <= 12 * Cells::kValues;
  }

  [[nodiscard]] int64_t scratch_bytes() const { return int64_t{sizeof(Step)} * steps_ * params_.plan.tokens; }

  void run(int threads) const {
    const int tokens = params_.plan.tokens;
    const int tiles = ceil_div(tokens, kTokens);
    const auto start = [&](int tile) { return tile * tokens / tiles; };
    for (int tile = 0; tile < tiles; ++tile) pack(start(tile), start(tile + 1) - start(tile));
    for_each_task(threads, Channels::count(params_) / kTaskChannels, [&](int64_t task, int /*thread*/) {
      for (int channel = 0; channel < kTaskChannels; channel += kChannels) {
        const Channels channels(params_, static_cast<int>(task) * kTaskChannels + channel);
        for (int tile = 0; tile < tiles; ++tile) {
          multiply(channels, start(tile), start(tile + 1) - start(tile), tile, tiles);
        }
      }
    });
  }

 private:
  // A tile of sums fills the registers.
  static constexpr int kChannels = 4;
  static constexpr int kTokens = kRegisters == 32 ? 6 : 3;
  static constexpr int kTaskChannels = 64;

  using Pack = Packing<Cells, Bf16Coding, kLanes>;
  /// The cells of one vector of a token's words.
  using Step = uint32_t[Pack::kDepth];

  /// `[step][token]`, for the tile that starts at this token.
  [[nodiscard]] Step* packed(int first) const {
    return reinterpret_cast<Step*>(params_.scratch) + int64_t{first} * steps_;
  }

  void pack(int first, int count) const {
    Step* cells = packed(first);
    for (int offset = 0; offset < bytes_; offset += kVectorBytes) {
      for (int i = 0; i < count; ++i) {
        Pack::row(params_.hidden.row(first + i) + offset, bytes_ - offset, kPlainWords, *cells++);
      }
    }
  }

  /// Each of the `tiles` that share these channels also fetches its part of the next ones, in memory order.
  template <int Count = kTokens>
  [[gnu::noinline]] void multiply(const Channels& channels, int first, int count, int tile, int tiles) const {
    if constexpr (Count > 1) {
      if (count < Count) return multiply<Count - 1>(channels, first, count, tile, tiles);
    }
    const Rows weights = channels.weights;
    const Step* cells = packed(first);
    Tile<Cells, Count, kChannels> sums;
    const auto add = [&](int offset, int bytes) __attribute__((always_inline)) {
      CSAKIT_UNROLLED
      for (int part = 0; part < Pack::kParts; ++part) {
        CSAKIT_UNROLLED
        for (int j = 0; j < kChannels; ++j) {
          const Bits cell = Bf16Coding().cell<Cells>(load_bits(weights.row(j) + offset, bytes), part);
          CSAKIT_UNROLLED
          for (int i = 0; i < Count; ++i) sums.add(i, j, load(cells[i] + part * kLanes), cell);
        }
      }
      cells += Count;
    };
    const int whole = bytes_ / kVectorBytes * kVectorBytes;
    const int pace = ceil_div(kChannels * kVectorBytes, tiles);
    const uint8_t* next = weights.row(kChannels) + int64_t{tile} * steps_ * pace;
    for (int offset = 0; offset < whole; offset += kVectorBytes, next += pace) {
      prefetch<kChannels * kVectorBytes / kLineBytes, Level::kL1>(next);
      add(offset, kVectorBytes);
    }
    if (whole < bytes_) add(whole, bytes_ - whole);
    CSAKIT_UNROLLED
    for (int i = 0; i < Count * kChannels; ++i) {
      const Floats lanes(sums.at[i / kChannels][i % kChannels]);
      channels.sums.row<float>(first + i / kChannels)[i % kChannels] = reduce(lanes);
    }
  }

  const CompressParams& params_;
  int bytes_, steps_;
};

}  // namespace csakit::inline CSAKIT_TARGET
