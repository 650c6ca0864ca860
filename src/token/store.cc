#include "token/store.h"

#include "core/check.h"
#include "csakit/token.h"
#include "formats/cache_check.h"

namespace csakit {

StoreParams resolve(const Checker& check, const StoreEntries& op) {
  check.require(op.rows.shape[1] == kEntryWidth || op.rows.shape[1] == kIndexWidth,
                "rows must be 512 or 128 wide, but is ", op.rows);
  check.require(!op.freqs == !op.positions, "freqs and positions must be given together");
  check.require(op.eps >= 0, "eps must not be negative, but is ", op.eps);
  check.require_countable("rows", op.rows.shape[0], 1);
  const auto width = static_cast<int>(op.rows.shape[1]);
  const StoreParams params{
      .rows = Rows::of(op.rows),
      .weight = Rows::of(op.weight),
      .locations = Ints::of(op.locations),
      .positions = Ints::of(op.positions),
      .rope = RopeTable::of(op.freqs),
      .cache = checked_cache(check, {nullptr, "cache"}, op.cache, op.format, width, op.page_size),
      .tokens = op.rows.shape[0],
      .width = width,
      .eps = static_cast<float>(op.eps),
      .normalizes = static_cast<bool>(op.weight),
      .rotates = static_cast<bool>(op.freqs),
  };
  check.require(params.tokens == 0 || !params.rotates || params.rope.positions > 0, "freqs is empty");
  return params;
}

void run(const StoreEntries& op, const Context& context) {
  const StoreParams params = resolve(Checker(op, context), op);
  if (params.tokens > 0) launch_on(context, params);
}

}  // namespace csakit
