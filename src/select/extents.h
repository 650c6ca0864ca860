// Which keys or scores each row has, for host and device. Scoring and top-k read lengths only through this.
#pragma once

#include <cstdint>

#include "core/check.h"
#include "core/views.h"

namespace csakit {

/// `length` items from `start`, of one request.
struct Extent {
  int request = 0;
  int start = 0;
  int length = 0;

  CSAKIT_HD bool operator==(const Extent& other) const {
    return request == other.request && start == other.start && length == other.length;
  }
};

struct Extents {
  Ints lengths, starts, requests;
  int width = 0;       ///< The items that exist; `start + length` is clamped to it.
  int max_length = 0;  ///< At most `width`.
  int rows_per_request = 1;
  bool ends = false;  ///< Whether `lengths` includes the start.

  CSAKIT_HD Extent operator[](int row) const {
    // Narrowing at once keeps the rest in 32 bits, and most calls skip the division: a GPU waits for all of this.
    const int start = narrowed(starts.value_or(row, 0));
    const int length = narrowed(lengths.value_or(row, width));
    int request = row;
    if (requests) {
      request = narrowed(requests[row]);
    } else if (rows_per_request > 1) {
      request = row / rows_per_request;
    }
    if (start < 0 || start >= width) return {request, 0, 0};
    return {request, start, clamped(ends ? length - start : length, 0, lesser(width - start, max_length))};
  }

 private:
  CSAKIT_HD static int narrowed(int64_t value) {
    return value < 0 ? -1 : static_cast<int>(lesser<int64_t>(value, INT32_MAX));
  }
};

}  // namespace csakit
