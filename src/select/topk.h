// A checked top-k call, and how a row's picks become its output, for host and device.
#pragma once

#include <cstdint>

#include "core/arena.h"
#include "core/dispatch.h"
#include "core/views.h"
#include "select/extents.h"

namespace csakit {

struct TopkParams {
  Rows scores;  ///< fp32 or bf16. Row 0 belongs to `first_row`.
  Rows maxima;  ///< GPU only, and optional: the largest `rank_of` of every `kMaximaSpan` scores.
  Rows indices, positions;
  Extents extents;
  PageTable table;
  Ints offsets, seq_lens;
  int first_row = 0, rows = 0;
  int k = 0, pool = 1, columns = 0;
  bool scored = false;         ///< The kernel before is this call's scorer: the maxima are filled and the starts spent.
  bool release_early = false;  ///< The kernel after belongs to this call and runs `Order::kBeside`.

  /// The row's first score.
  template <class T>
  CSAKIT_HD const T* row_scores(int row, const Extent& extent) const {
    return scores.row<T>(row - first_row) + (scored ? 0 : extent.start);
  }

  /// Writes one output column. `picks` holds the row's positions in ascending order; it is not read for a row of k
  /// scores or fewer.
  CSAKIT_HD void write_column(int row, const Extent& extent, const int32_t* picks, int column) const {
    const int64_t position = position_in(row, extent.length, picks, column);
    int64_t index = position;
    if (position >= 0) index = table ? table.location(extent.request, position) : position + offsets.value_or(row, 0);
    indices.row<int32_t>(row)[column] = static_cast<int32_t>(index);
    if (positions) positions.row<int32_t>(row)[column] = static_cast<int32_t>(position);
  }

 private:
  CSAKIT_HD int64_t position_in(int row, int length, const int32_t* picks, int column) const {
    const int count = lesser(length, k);
    const int pick = pool == 1 ? column : column / pool;
    if (pick < count) return int64_t{length > k ? picks[pick] : pick} * pool + (column - pick * pool);
    const int past = column - count * pool;
    return seq_lens && past < greater<int64_t>(seq_lens[row], 0) % pool ? int64_t{length} * pool + past : -1;
  }
};

/// Takes what makes the back end faster, if the arena has it.
template <Backend B>
void reserve_scratch(TopkParams& params, const Context& context, Arena& arena);

template <Backend B>
void launch(const TopkParams& params, const Context& context);

}  // namespace csakit
