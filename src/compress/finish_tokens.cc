#include "compress/finish_tokens.h"

#include <bit>

#include "compress/planner.h"
#include "csakit/compress_tokens.h"

namespace csakit {

void run(const FinishTokens& op, const Context& context) {
  const Checker check(op, context);
  check_plan_kind(check, op.ratio, false);
  check.require(!op.closing != !op.seq_lens, "give either closing or seq_lens");
  const int64_t tokens = op.rows.shape[0];
  const int64_t width = op.rows.shape[1];
  check.require_range("the number of rows", tokens, 0, kMaxPlanTokens);
  check.require_range("the number of closing tokens", op.closing.shape[0], 0, kMaxPlanTokens);
  check.require(kRopeWidth <= width && width <= kWidestTokenRow && std::has_single_bit(static_cast<uint64_t>(width)),
                "the width of rows must be a power of two from 64 to 2048, but is ", width);
  check.require(op.freqs.shape[0] > 0, "freqs is empty");
  check.require(op.eps >= 0, "eps must not be negative, but is ", op.eps);
  launch_on(context, FinishTokenParams{
                         .rows = Rows::of(op.rows),
                         .closing = Rows::of(op.closing),
                         .seq_lens = Ints::of(op.seq_lens),
                         .rope = RopeTable::of(op.freqs),
                         .norm_weight = op.norm_weight.data,
                         .norm_dtype = op.norm_weight.dtype,
                         .count = static_cast<int>(op.closing ? op.closing.shape[0] : tokens),
                         .tokens = static_cast<int>(tokens),
                         .width = static_cast<int>(width),
                         .ratio = static_cast<int>(op.ratio),
                         .eps = static_cast<float>(op.eps),
                     });
}

}  // namespace csakit
