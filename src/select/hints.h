// The schedule and the plan that other packages' kernels read, for host and device.
#pragma once

#include <cstdint>

#include "core/dispatch.h"
#include "core/views.h"

namespace csakit {

/// Row lengths in, pairs of int32 out.
struct Hint {
  Ints lengths;
  Rows entries;
  int rows = 0;

  CSAKIT_HD int length(int row) const { return static_cast<int>(clamped<int64_t>(lengths[row], 0, INT32_MAX)); }
  CSAKIT_HD void set(int entry, int first, int second) const {
    entries.row<int32_t>(entry)[0] = first;
    entries.row<int32_t>(entry)[1] = second;
  }
};

struct ScheduleParams : Hint {
  static constexpr uint32_t kUnitKeys = 256;

  /// A row, and the units of those before it.
  struct Cursor {
    int row = 0;
    uint32_t before = 0;
  };

  uint32_t parts = 0;
  bool remainder_last = false;

  CSAKIT_HD uint32_t units(int row) const { return ceil_div<uint32_t>(length(row), kUnitKeys); }

  /// The first unit of a part.
  CSAKIT_HD uint32_t start_of(uint32_t part, uint32_t total) const {
    const uint32_t remainder = total % parts;
    const uint32_t longer_parts =
        remainder_last ? remainder - lesser(parts - part, remainder) : lesser(part, remainder);
    return part * (total / parts) + longer_parts;
  }

  /// Moves the cursor on to the row that holds unit `start`, and writes the part's entry.
  CSAKIT_HD void write(int part, uint32_t start, Cursor& cursor) const {
    for (; cursor.row < rows; ++cursor.row) {
      const uint32_t count = units(cursor.row);
      if (start - cursor.before < count) return set(part, cursor.row, static_cast<int>(start - cursor.before));
      cursor.before += count;
    }
    set(part, rows, 0);
  }
};

struct TopkPlanParams : Hint {
  static constexpr int kLeastThreshold = 32768;
  static constexpr int kLevels = 6;

  /// SGLang gives rows above a threshold to clusters of blocks, which pays as long as there are few such rows.
  struct Level {
    int threshold, most_rows;
  };

  int fixed_threshold = -1;

  CSAKIT_HD static constexpr Level level(int i) {
    constexpr Level kTable[kLevels] = {{64 << 10, 30},  {96 << 10, 45},   {128 << 10, 60},
                                       {192 << 10, 80}, {256 << 10, 112}, {384 << 10, 128}};
    return kTable[i];
  }

  /// Adds a row to the counts of those above each level.
  CSAKIT_HD void tally(int row, int (&above)[kLevels]) const {
    const int size = length(row);
    CSAKIT_UNROLL
    for (int i = 0; i < kLevels; ++i) above[i] += size > level(i).threshold ? 1 : 0;
  }

  /// The lowest level from which on none has too many rows above it, or else the highest.
  CSAKIT_HD int threshold(const int (&above)[kLevels]) const {
    int chosen = level(0).threshold;
    CSAKIT_UNROLL
    for (int i = 0; i < kLevels; ++i) {
      if (above[i] > level(i).most_rows) chosen = level(lesser(i + 1, kLevels - 1)).threshold;
    }
    return fixed_threshold < 0 ? chosen : greater(fixed_threshold, int{kLeastThreshold});
  }
};

template <Backend B>
void launch(const ScheduleParams& params, const Context& context);
template <Backend B>
void launch(const TopkPlanParams& params, const Context& context);

}  // namespace csakit
