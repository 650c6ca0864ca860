// A checked scoring call, and the addressing of its keys, for host and device.
#pragma once

#include <cstdint>

#include "core/check.h"
#include "core/dispatch.h"
#include "core/gate.h"
#include "core/views.h"
#include "formats/cache.h"
#include "select/extents.h"
#include "select/queries.h"

namespace csakit {

/// From any multiple of this on, that many keys of a row lie evenly spaced in memory.
inline constexpr int kKeyRun = 16;

/// Where a run of keys starts. Null for a page outside the cache.
struct KeyRun {
  const uint8_t* data = nullptr;
  const uint8_t* scales = nullptr;  ///< Four bytes a key. Not for bf16.
};

struct Keys {
  Cache cache;      ///< For contiguous keys, `base` is the first key and the page stride that of a key.
  PageTable table;  ///< Absent for contiguous keys.
  Rows scales;      ///< Contiguous keys only.
  int data_stride = 0, scale_stride = 0;  ///< Bytes from one key of a run to the next.

  /// The first step of addressing, which reads the table.
  CSAKIT_HD int32_t page(const Extent& extent, int column) const {
    return table ? table[extent.request].page(column) : extent.start + column;
  }
  /// The second, which reads nothing.
  CSAKIT_HD KeyRun run(int32_t page, int column) const {
    if (!within(page, cache.pages)) return {};
    const int entry = cache.entry_of(column);
    return {cache.data(page, entry), table ? cache.scales(page, entry) : scales.row(page)};
  }
};

struct ScoreParams {
  Queries queries;
  Keys keys;
  Extents extents;
  Rows scores;  ///< fp32. Row 0 belongs to `first_row`.
  Rows maxima;  ///< GPU only, and optional: the largest of every `kMaximaSpan` scores.
  int first_row = 0, rows = 0;
  int unscored_length = 0;  ///< Rows no longer than this are left out.
  /// `kBeside`: the kernel before is still writing the last key of each row.
  Order order = Order::kAfter;
  Gate gate;            ///< Optional, with `kBeside`: the inputs are ready only once it opens.
  bool by_key = false;  ///< Whether a row's scores begin at the column of its start.
  bool clean = false;
  bool previewed = false;  ///< Top-k starts early, and must find -infinity for the maxima that are still to come.
  int64_t columns = 0;     ///< Of `scores`, for `clean`.

  /// Sets a row's columns in [begin, end) that get no score to -infinity. Each of `lanes` callers does its share.
  CSAKIT_HD void clean_columns(int row, int64_t begin, int64_t end, int lane = 0, int lanes = 1) const {
    const Extent scored = extent(row);
    const int64_t first = by_key ? scored.start : 0;
    float* out = scores.row<float>(row);
    end = lesser(end, columns);
    for (int64_t i = begin + lane; i < lesser(end, first); i += lanes) out[i] = -INFINITY;
    for (int64_t i = greater(begin, first + scored.length) + lane; i < end; i += lanes) out[i] = -INFINITY;
  }

  CSAKIT_HD uint8_t* row_scores(int row, const Extent& extent) const {
    return scores.row(row - first_row) + (by_key ? extent.start * int64_t{sizeof(float)} : 0);
  }

  /// A row's extent, empty if it is left out.
  CSAKIT_HD Extent extent(int row) const {
    Extent extent = extents[row];
    if (extent.length <= unscored_length) extent.length = 0;
    return extent;
  }
};

/// Everything but the outputs, for rows of at most `max_length` keys. The queries are `inputs`' own unless given.
ScoreParams resolve(const Checker& check, const IndexInputs& inputs, int64_t max_length);
ScoreParams resolve(const Checker& check, const IndexInputs& inputs, int64_t max_length, const Queries& queries);

template <Backend B>
void launch(const ScoreParams& params, const Context& context);

}  // namespace csakit
