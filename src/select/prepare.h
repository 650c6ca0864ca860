// A checked `PrepareQueries` call, for host and device.
#pragma once

#include <cstdint>

#include "core/dispatch.h"
#include "formats/angles.h"
#include "select/queries.h"

namespace csakit {

struct PrepareParams {
  Queries queries;
  Rows codes, code_scales, head_weights;
  int64_t tokens = 0;

  /// Prepares `Count` heads, evenly spaced among a token's, and writes them if `store`. Every lane of the head calls.
  template <Format F, int N, int Count = 1, class Wait = NoWait>
  CSAKIT_HD void prepare_heads(int64_t token, int first, int lane = 0, bool store = true, const Wait& wait = {}) const {
    const TokenAngles<Row<kIndexWidth, N>> token_angles(queries.rope, queries.positions, token, lane);
    uint8_t* codes_out = codes.row(token, first) + lane * IndexCodes<F, N>::kBytes;
    float* weight_out = head_weights.row<float>(token) + first;
    const uint8_t* values = queries.values.row(token, first) + lane * N * size_of(queries.values.dtype);
    const uint8_t* weight = queries.weights.row(token) + first * size_of(queries.weights.dtype);
    const int apart = queries.heads / Count;
    wait(values, weight, token_angles.guessed(), codes_out, weight_out);
    RawHead<N> loaded[Count];
    CSAKIT_UNROLL
    for (int i = 0; i < Count; ++i) {
      loaded[i] = {PackedFloats<N>::load(values + i * apart * queries.values.inner_stride, queries.values.dtype, 0),
                   PackedFloats<1>::load(weight, queries.weights.dtype, i * apart)};
    }
    const auto angles = token_angles.load();
    CSAKIT_UNROLL
    for (int i = 0; i < Count; ++i) {
      const QueryHead<F, N> head = queries.finish<F>(loaded[i], angles, lane);
      if (!store) continue;
      head.codes.words.store_aligned(codes_out + i * apart * codes.inner_stride);
      // All lanes store these, which saves a branch.
      if constexpr (F == Format::kFp4) code_scales.row<uint32_t>(token)[first + i * apart] = head.codes.scale;
      weight_out[i * apart] = head.weight;
    }
  }
};

template <Backend B>
void launch(const PrepareParams& params, const Context& context);

}  // namespace csakit
