// A checked `FinishTokens` call, for host and device.
#pragma once

#include <cstdint>

#include "core/dispatch.h"
#include "formats/plan.h"
#include "formats/row.h"

namespace csakit {

inline constexpr int kWidestTokenRow = 2048;

struct FinishTokenParams {
  Rows rows, closing;
  Ints seq_lens;
  RopeTable rope;
  const void* norm_weight = nullptr;
  DType norm_dtype = DType::kF32;
  int count = 0;  ///< Records, or the requests of a decode.
  int tokens = 0, width = 0, ratio = 0;
  float eps = 0;

  /// Every lane of the row calls. Lanes past its last repeat the work of earlier ones and store nothing.
  template <int Width, int N>
  CSAKIT_HD void finish(int i, int lane = 0) const {
    using Entry = Row<Width, N>;
    const TokenRecord token = seq_lens ? TokenRecord{i} : *closing.row<TokenRecord>(i);
    const int64_t length = seq_lens.value_or(i, int64_t{token.position} + 1);
    if (length <= 0 || (length & (ratio - 1)) != 0 || !within(token.row, tokens)) return;
    const auto angles = Entry::load_angles(rope.at(length - ratio), lane);
    Entry entry = Entry::load(rows.row(token.row), rows.dtype, lane);
    entry.normalize(Entry::load(norm_weight, norm_dtype, lane), eps);
    entry.round_to(rows.dtype);
    entry.rotate(angles);
    if (lane < Entry::kLanes) store_floats<N>(rows.row(token.row), rows.dtype, entry.first, entry.v);
  }

  /// Calls `body.template operator()<width>()`.
  template <int Width = kRopeWidth>
  void with_width(const auto& body) const {
    if (width == Width) return body.template operator()<Width>();
    if constexpr (Width < kWidestTokenRow) with_width<2 * Width>(body);
  }
};

template <Backend B>
void launch(const FinishTokenParams& params, const Context& context);

}  // namespace csakit
