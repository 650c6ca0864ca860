#include "select/spread.h"

#include "csakit/select.h"

namespace csakit {

void run(const SpreadScores& op, const Context& context) {
  constexpr int64_t kMost = int64_t{1} << 30;
  const Checker check(op, context);
  check.require_range("the number of rows", op.scores.shape[0], 0, kMost);
  check.require_range("the number of keys", op.scores.shape[1], 0, kMost);
  Extents extents;
  extents.lengths = Ints::of(op.ends);
  extents.starts = Ints::of(op.starts);
  extents.width = extents.max_length = static_cast<int>(op.scores.shape[1]);
  extents.ends = true;
  if (extents.width == 0) return;
  launch_on(context, SpreadParams{Rows::of(op.scores), extents, static_cast<int>(op.scores.shape[0]), op.clean});
}

}  // namespace csakit
