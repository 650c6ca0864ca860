#include "token/load.h"

#include "core/check.h"
#include "csakit/token.h"
#include "formats/cache_check.h"

namespace csakit {

void run(const LoadEntries& op, const Context& context) {
  const Checker check(op, context);
  check.require_countable("rows", op.rows.shape[0], 1);
  const LoadParams params{
      .cache = checked_cache(check, {nullptr, "cache"}, op.cache, Format::kFp8, kEntryWidth, op.page_size),
      .locations = Ints::of(op.locations),
      .rows = Rows::of(op.rows),
      .tokens = op.rows.shape[0],
  };
  if (params.tokens > 0) launch_on(context, params);
}

}  // namespace csakit
