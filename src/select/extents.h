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
};

struct Extents {
  Ints lengths, starts, requests;
  int width = 0;       ///< The items that exist; `start + length` is clamped to it.
  int max_length = 0;  ///< At most `width`.
  int rows_per_request = 1;

  CSAKIT_HD Extent operator[](int row) const {
    const int64_t start = starts.value_or(row, 0);
    const int64_t length = lengths.value_or(row, width);
    const int64_t request = requests ? clamped<int64_t>(requests[row], -1, INT32_MAX) : row / rows_per_request;
    if (!within(start, width)) return {static_cast<int>(request), 0, 0};
    return {static_cast<int>(request), static_cast<int>(start),
            static_cast<int>(clamped<int64_t>(length, 0, lesser<int64_t>(width - start, max_length)))};
  }
};

/// How many rows share each row of the page table, where `requests` does not say.
inline int rows_per_request(const Checker& check, int64_t rows, const Tensor& page_table, const Tensor& requests) {
  check.require_range("the number of rows", rows, 0, int64_t{1} << 30);
  check.require(page_table || !requests, "requests needs a page_table");
  if (requests || !page_table || rows == 0) return INT32_MAX;
  const int64_t batch = page_table.shape[0];
  check.require(batch > 0 && rows % batch == 0, "page_table has ", batch, " rows, which does not divide the ", rows,
                " rows of the call; give requests");
  return static_cast<int>(rows / batch);
}

}  // namespace csakit
