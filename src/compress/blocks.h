// A checked `CompressBlocks` call, for host and device.
//
// A back end runs the steps of `BlockRequest` in order, each for all channels. `Math` is that of `Softmax`, with `load`
// and `store` for the channels of one V.
#pragma once

#include <cstdint>

#include "compress/pool.h"
#include "core/dispatch.h"
#include "formats/plan.h"
#include "formats/row.h"

namespace csakit {

inline constexpr int kBlockRowBits = 7;

/// One of the two states, and its table.
struct BlockState {
  Rows rows;
  PageTable table;
  int64_t blocks = 0;

  /// Null for a token without a block.
  CSAKIT_HD float* row(int request, int t) const {
    const int32_t block = table[request].page(t);
    return within(block, blocks) ? rows.row<float>(block, t & ((1 << kBlockRowBits) - 1)) : nullptr;
  }
};

struct BlockParams {
  Rows rows, ape, cos, sin, transform, entries;
  Ints starts;
  BlockState kv, score;
  const void* norm_weight = nullptr;
  DType norm_dtype = DType::kF32;
  int batch = 0, new_tokens = 0, ratio = 0, width = 0;
  float eps = 0;
};

template <int Width, class V, class Math>
class BlockRequest {
 public:
  CSAKIT_HD BlockRequest(const BlockParams& params, int request)
      : params_(params), request_(request), fields_(params.ratio == 4 ? 2 * Width : Width) {
    const int64_t start = params.starts[request];
    if (!within(start, INT32_MAX - 2 * params.ratio)) return;
    start_ = static_cast<int>(start);
    count_ = params.new_tokens;
    group_end_ = (start_ / params.ratio + 1) * params.ratio;
  }

  CSAKIT_HD bool closes() const { return count_ > 0 && group_end_ <= start_ + count_; }

  /// Pools into `pooled` if the group closes, and then stores the new tokens. No other channel is read or written.
  CSAKIT_HD void pool_and_store(int channel, float* pooled) const {
    if (closes()) {
      auto sum = Softmax<V, Math>::empty();
      const Group last = group(group_end_ - params_.ratio);
      if (params_.ratio == 4) {
        sum = sum.merged(piece(group(group_end_ - 8), last, 0, channel));
      } else {
        // Most pieces come from the states alone, and a GPU thread can have the loads of several in flight.
        const int stored = last.values == nullptr ? 0 : start_ & (params_.ratio - 1);
        int first = 0;
        while (first + kPiecesAtOnce * kPieceRows <= stored) {
          CSAKIT_UNROLL
          for (int i = 0; i < kPiecesAtOnce; ++i, first += kPieceRows)
            sum = sum.merged(stored_piece(last, first, channel));
        }
        for (; first < params_.ratio; first += kPieceRows) sum = sum.merged(piece(last, last, first, channel));
      }
      Math::store(pooled + channel, sum.mean());
    }
    for (int t = start_; t < start_ + count_; ++t) {
      float* values = params_.kv.row(request_, t);
      float* scores = params_.score.row(request_, t);
      for (int column = channel; column < fields_; column += Width) {
        if (values != nullptr) Math::store(values + column, new_value(t, column));
        if (scores != nullptr) Math::store(scores + column, new_score(t, column));
      }
    }
  }

  /// By the lanes of a `Row`. Those past its last repeat the work of earlier ones and store nothing.
  template <int N>
  CSAKIT_HD void normalize(const float* pooled, float* normalized, int lane = 0) const {
    using Entry = Row<Width, N>;
    Entry entry = Entry::load(pooled, DType::kF32, lane);
    entry.round_to(DType::kBf16);
    entry.normalize(Entry::load(params_.norm_weight, params_.norm_dtype, lane), params_.eps);
    entry.round_to(DType::kBf16);
    if (lane < Entry::kLanes) store_floats<N>(normalized, DType::kF32, entry.first, entry.v);
  }

  CSAKIT_HD float rotated(const float* normalized, int channel) const {
    const int k = channel - (Width - kRopeWidth);
    if (k < 0) return normalized[channel];
    const float partner = k % 2 == 0 ? -normalized[channel + 1] : normalized[channel - 1];
    return rounded_to(DType::kBf16, normalized[channel] * from_bf16(params_.cos.row<uint16_t>(request_)[k]) +
                                        partner * from_bf16(params_.sin.row<uint16_t>(request_)[k]));
  }

  /// Transforms and stores `Count` channels.
  template <int Count>
  CSAKIT_HD void write(const float* rotated, int first) const {
    float sums[Count] = {};
    constexpr int kRowsAtOnce = Count == 1 ? 64 : 1;
    for (int base = 0; params_.transform && base < Width; base += kRowsAtOnce) {
      CSAKIT_UNROLL
      for (int k = base; k < base + kRowsAtOnce; ++k) {
        const uint16_t* factors = params_.transform.row<uint16_t>(k) + first;
        for (int i = 0; i < Count; ++i) sums[i] += rotated[k] * from_bf16(factors[i]);
      }
    }
    uint16_t* entry = params_.entries.row<uint16_t>(request_) + first;
    const float* results = params_.transform ? sums : rotated + first;
    for (int i = 0; i < Count; ++i) entry[i] = static_cast<uint16_t>(to_bf16(results[i]));
  }

 private:
  static constexpr int kPiecesAtOnce = 5;

  /// The first rows of a group in the states, which hold it in one block each. Both are null if either is missing.
  struct Group {
    const float *values = nullptr, *scores = nullptr;
  };

  CSAKIT_HD Group group(int t) const {
    if (!within(t, start_)) return {};
    const Group rows{params_.kv.row(request_, t), params_.score.row(request_, t)};
    return rows.values != nullptr && rows.scores != nullptr ? rows : Group{};
  }

  CSAKIT_HD V new_value(int t, int column) const {
    return Math::load(params_.rows.row<float>(request_, t - start_) + column);
  }

  CSAKIT_HD V new_score(int t, int column) const {
    return new_value(t, fields_ + column) + Math::load(params_.ape.row<float>(t & (params_.ratio - 1)) + column);
  }

  CSAKIT_HD static const float* row_of(const float* first_row, const BlockState& state, int64_t place) {
    return first_row + place * (state.rows.inner_stride >> 2);
  }

  CSAKIT_HD Softmax<V, Math> stored_piece(const Group& rows, int first, int channel) const {
    V values[kPieceRows];
    V scores[kPieceRows];
    CSAKIT_UNROLL
    for (int i = 0; i < kPieceRows; ++i) {
      values[i] = Math::load(row_of(rows.values + channel, params_.kv, first + i));
      scores[i] = Math::load(row_of(rows.scores + channel, params_.score, first + i));
    }
    return Softmax<V, Math>::of(values, scores);
  }

  /// The first four rows lie in one group, and the others in the same or the next. No branch separates the loads:
  /// an absent row reads the input instead.
  CSAKIT_HD Softmax<V, Math> piece(const Group& early, const Group& late, int first, int channel) const {
    V values[kPieceRows];
    V scores[kPieceRows];
    CSAKIT_UNROLL
    for (int i = 0; i < kPieceRows; ++i) {
      const int t = group_end_ - window_of(params_.ratio) + first + i;
      const int column = channel + (i < 4 ? 0 : fields_ - Width);
      const Group& old = i < 4 ? early : late;
      const int64_t place = t & (params_.ratio - 1);
      const bool fresh = t >= start_;
      const bool present = fresh || old.values != nullptr;
      const float* input = params_.rows.row<float>(request_, greater(t - start_, 0));
      const auto row = [&](const float* stored, const BlockState& state, int field) {
        return fresh || !present ? input + field : row_of(stored, state, place);
      };
      const V value = Math::load(row(old.values, params_.kv, 0) + column);
      const V score = Math::load(row(old.scores, params_.score, fields_) + column);
      const V bias = Math::load(params_.ape.row<float>(place) + column);
      values[i] = present ? value : V(0.0F);
      scores[i] = present ? score + (fresh ? bias : V(0.0F)) : V(-INFINITY);
    }
    return Softmax<V, Math>::of(values, scores);
  }

  const BlockParams& params_;
  int request_, fields_;
  int start_ = 0, count_ = 0, group_end_ = 0;
};

template <Backend B>
void launch(const BlockParams& params, const Context& context);

}  // namespace csakit
