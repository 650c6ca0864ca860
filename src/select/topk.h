// A checked top-k call, and how a row's picks become its output, for host and device.
#pragma once

#include <cstdint>

#include "core/arena.h"
#include "core/dispatch.h"
#include "core/views.h"
#include "select/extents.h"

namespace csakit {

/// Where one row's picks go, and how they are mapped.
struct TopkOutput {
  int32_t *indices, *positions;
  PageList pages;
  uint32_t offset;
  int length, k, pool, tail;
  bool paged;

  struct Column {
    int32_t index, position;
  };

  /// `pick(i)` is the row's i-th position in ascending order. A row of k scores or fewer does not ask.
  template <class Pick>
  CSAKIT_HD Column find(int column, const Pick& pick) const {
    const int count = lesser(length, k);
    const int i = pool == 1 ? column : column / pool;
    int position = -1;
    if (i < count) {
      position = (length > k ? pick(i) : i) * pool + (column - i * pool);
    } else if (column - count * pool < tail) {
      position = length * pool + (column - count * pool);
    }
    const int32_t index = paged ? pages.location(greater(position, 0)) : static_cast<int32_t>(position + offset);
    return {position >= 0 ? index : -1, position};
  }

  CSAKIT_HD void store(int column, Column found) const {
    indices[column] = found.index;
    if (positions != nullptr) positions[column] = found.position;
  }

  template <class Pick>
  CSAKIT_HD void write(int column, const Pick& pick) const {
    store(column, find(column, pick));
  }
};

struct TopkParams {
  Rows scores;  ///< fp32 or bf16. Row 0 belongs to `first_row`.
  Rows maxima;  ///< GPU only, and optional: the largest of every `kMaximaSpan` scores.
  Rows indices, positions;
  Extents extents;
  PageTable table;
  Ints offsets, seq_lens;
  int first_row = 0, rows = 0;
  int k = 0, pool = 1, columns = 0;
  bool aligned = false;        ///< GPU only: every row can be read in whole loads of four scores.
  bool scored = false;         ///< The kernel before is this call's scorer: the maxima are filled and the starts spent.
  bool release_early = false;  ///< The kernel after belongs to this call and runs `Order::kBeside`.
  bool previews = false;       ///< The scorer's `previewed`.

  /// The row's first score.
  template <class T>
  CSAKIT_HD const T* row_scores(int row, const Extent& extent) const {
    return scores.row<T>(row - first_row) + (scored ? 0 : extent.start);
  }

  CSAKIT_HD TopkOutput output(int row, const Extent& extent) const {
    const int tail = seq_lens ? static_cast<int>(greater<int64_t>(seq_lens[row], 0) % pool) : 0;
    return {indices.row<int32_t>(row),
            positions ? positions.row<int32_t>(row) : nullptr,
            table[extent.request],
            static_cast<uint32_t>(offsets.value_or(row, 0)),
            extent.length,
            k,
            pool,
            tail,
            static_cast<bool>(table)};
  }
};

/// Takes what makes the back end faster, if the arena has it.
template <Backend B>
void reserve_scratch(TopkParams& params, const Context& context, Arena& arena);

template <Backend B>
void launch(const TopkParams& params, const Context& context);

}  // namespace csakit
