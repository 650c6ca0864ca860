// Indexer queries, for host and device. They come raw or prepared, and read the same either way.
#pragma once

#include <cstdint>

#include "core/check.h"
#include "core/dispatch.h"
#include "core/views.h"
#include "csakit/select.h"
#include "formats/cache.h"
#include "formats/row.h"

namespace csakit {

/// One lane's N channels of a head, and the head's weight. An FP8 head's scale is part of the weight.
template <Format F, int N>
struct QueryHead {
  IndexCodes<F, N> codes;
  float weight = 0;
};

template <int N>
struct RawHead {
  PackedFloats<N> values;
  PackedFloats<1> weight;
};

struct Queries {
  struct Nothing {
    CSAKIT_HD void operator()() const {}
  };

  Rows values, scales, weights;
  Ints positions;
  RopeTable rope;
  int heads = 0;
  float weight_scale = 1;
  Format format = Format::kFp8;
  bool raw = false, hadamard = false;

  /// Every lane of the head calls. `meanwhile()` runs once the loads have been asked for.
  template <Format F, int N, class Meanwhile = Nothing>
  CSAKIT_HD QueryHead<F, N> head(int64_t token, int index, int lane = 0, const Meanwhile& meanwhile = {}) const {
    if (raw) return prepare<F, N>(token, index, lane, meanwhile);
    using Codes = IndexCodes<F, N>;
    QueryHead<F, N> head;
    head.codes.words = decltype(Codes::words)::load(values.row(token, index) + lane * Codes::kBytes);
    if constexpr (F == Format::kFp4) head.codes.scale = scales.row<uint32_t>(token)[index];
    head.weight = weights.row<float>(token)[index];
    meanwhile();
    return head;
  }

  template <Format F, int N, class Meanwhile = Nothing>
  CSAKIT_HD QueryHead<F, N> prepare(int64_t token, int index, int lane = 0, const Meanwhile& meanwhile = {}) const {
    const int64_t position = positions[token];
    const RawHead<N> loaded{PackedFloats<N>::load(values.row(token, index), values.dtype, lane * N),
                            PackedFloats<1>::load(weights.row(token), weights.dtype, index)};
    const auto angles = Row<kIndexWidth, N>::load_angles(rope.at(position), lane);
    meanwhile();
    return finish<F>(loaded, angles, lane);
  }

  template <Format F, int N>
  CSAKIT_HD QueryHead<F, N> finish(const RawHead<N>& loaded, const typename Row<kIndexWidth, N>::Angles& angles,
                                   int lane) const {
    Row<kIndexWidth, N> row;
    row.first = lane * N;
    float weight = 0;
    loaded.values.unpack(row.v);
    loaded.weight.unpack(&weight);
    row.rotate(angles);
    if constexpr (F == Format::kFp4) row.round_to(values.dtype);
    if (hadamard) row.hadamard();
    if constexpr (F == Format::kFp4) row.round_to(values.dtype);
    QueryHead<F, N> head{IndexCodes<F, N>::of(row), weight * weight_scale};
    if constexpr (F == Format::kFp8) head.weight *= bits_as<float>(head.codes.scale);
    return head;
  }
};

Queries resolve_raw(const Checker& check, const RawQueries& raw, const Tensor& freqs, Format format, bool hadamard,
                    int64_t max_heads = kMaxIndexHeads);

/// The format that a tensor of codes stands for. Checks its width, and that `scales` is given for FP4 alone.
Format format_of_codes(const Checker& check, const char* name, const Tensor& codes, const Tensor& scales);

}  // namespace csakit
