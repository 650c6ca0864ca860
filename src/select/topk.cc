#include "select/topk.h"

#include "csakit/select.h"

namespace csakit {
namespace {

constexpr int64_t kMaxPool = 4096;

TopkParams resolve(const Topk& op, const Context& context, Arena& arena) {
  const Checker check(op, context);
  const int64_t rows = op.scores.shape[0];
  const int64_t width = op.scores.shape[1];
  check.require_range("k", op.k, 1, kMaxTopk);
  check.require_range("pool", op.pool, 1, kMaxPool);
  check.require_range("the width of scores", width, 0, kMaxRowLength / op.pool);
  check.require(!op.page_table || !op.offsets, "give page_table or offsets, not both");
  const int64_t columns = op.k * op.pool + (op.seq_lens ? op.pool - 1 : 0);
  check.require(op.indices.shape[1] == columns, "indices must have ", columns, " columns, but is ", op.indices);
  TopkParams params{
      .scores = Rows::of(op.scores),
      .maxima = {},
      .indices = Rows::of(op.indices),
      .positions = Rows::of(op.positions),
      .extents = {.lengths = Ints::of(op.lengths),
                  .starts = Ints::of(op.starts),
                  .requests = Ints::of(op.requests),
                  .width = static_cast<int>(width),
                  .max_length = static_cast<int>(width),
                  .rows_per_request = rows_per_request(check, rows, op.page_table, op.requests)},
      .table = PageTable::of(op.page_table, check.require_power_of_two({nullptr, "page_size"}, op.page_size)),
      .offsets = Ints::of(op.offsets),
      .seq_lens = Ints::of(op.seq_lens),
      .rows = static_cast<int>(rows),
      .k = static_cast<int>(op.k),
      .pool = static_cast<int>(op.pool),
      .columns = static_cast<int>(columns),
  };
  dispatch(context, [&]<Backend B>() { reserve_scratch<B>(params, context, arena); });
  return params;
}

}  // namespace

int64_t workspace_bytes(const Topk& op, const Context& context) {
  Arena arena;
  resolve(op, context, arena);
  return arena.needed();
}

void run(const Topk& op, const Context& context) {
  Arena arena(op.workspace);
  const TopkParams params = resolve(op, context, arena);
  if (params.rows > 0) launch_on(context, params);
}

}  // namespace csakit
