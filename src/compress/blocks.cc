#include "compress/blocks.h"

#include "compress/planner.h"
#include "csakit/compress_blocks.h"
#include "formats/cache.h"

namespace csakit {
namespace {

BlockState state_of(const Tensor& state, const Tensor& table) {
  return {Rows::of(state), PageTable::of(table, kBlockRowBits), state.shape[0]};
}

}  // namespace

void run(const CompressBlocks& op, const Context& context) {
  const Checker check(op, context);
  const int64_t ratio = op.ape.shape[0];
  const int64_t width = op.norm_weight.shape[0];
  const int64_t fields = (ratio == 4 ? 2 : 1) * width;
  check.require(ratio == 4 || ratio == 128, "ape must have 4 or 128 rows, but is ", op.ape);
  check.require(width == kEntryWidth || width == kIndexWidth, "norm_weight must have 512 or 128 elements, but is ",
                op.norm_weight);
  check.require(op.ape.shape[1] == fields, "ape and the states must have ", fields, " columns, but ape is ", op.ape);
  check.require(op.rows.shape[2] == 2 * fields, "rows must have ", 2 * fields, " columns, but is ", op.rows);
  check.require_range("the batch size", op.rows.shape[0], 0, kMaxPlanTokens);
  check.require_range("the number of new tokens", op.rows.shape[1], 0, ratio);
  check.require(op.eps >= 0, "eps must not be negative, but is ", op.eps);
  launch_on(context, BlockParams{
                         .rows = Rows::of(op.rows),
                         .ape = Rows::of(op.ape),
                         .cos = Rows::of(op.cos),
                         .sin = Rows::of(op.sin),
                         .transform = Rows::of(op.transform),
                         .entries = Rows::of(op.entries),
                         .starts = Ints::of(op.starts),
                         .kv = state_of(op.kv_state, op.kv_table),
                         .score = state_of(op.score_state, op.score_table),
                         .norm_weight = op.norm_weight.data,
                         .norm_dtype = op.norm_weight.dtype,
                         .batch = static_cast<int>(op.rows.shape[0]),
                         .new_tokens = static_cast<int>(op.rows.shape[1]),
                         .ratio = static_cast<int>(ratio),
                         .width = static_cast<int>(width),
                         .eps = static_cast<float>(op.eps),
                     });
}

}  // namespace csakit
