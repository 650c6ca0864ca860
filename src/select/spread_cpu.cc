// Traffic: a row's scores are read and written once, unless it starts at key 0; bound by memory.
// Threads: one to a row.
#include <algorithm>

#include "cpu/threads.h"
#include "select/spread.h"

namespace csakit {

template <>
void launch<kTarget>(const SpreadParams& params, const Context& context) {
  constexpr int kTaskScores = 1 << 16;
  const int width = params.extents.width;
  for_each_index(context.threads, params.rows, ceil_div(kTaskScores, width), [&](int64_t index) {
    const Extent extent = params.extents[static_cast<int>(index)];
    auto* row = params.scores.row<float>(index);
    if (extent.start > 0) memmove(row + extent.start, row, extent.length * sizeof(float));
    if (!params.clean) return;
    std::fill(row, row + extent.start, -INFINITY);
    std::fill(row + extent.start + extent.length, row + width, -INFINITY);
  });
}

}  // namespace csakit
