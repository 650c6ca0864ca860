#include "token/copy.h"

#include "core/check.h"
#include "csakit/token.h"

namespace csakit {

void run(const CopyEntries& op, const Context& context) {
  const Checker check(op, context);
  const int shift = check.require_power_of_two({nullptr, "page_size"}, op.page_size);
  check.require_range("max_blocks", op.max_blocks, 0, INT32_MAX);
  check.require_countable("entries", op.sources.shape[0], op.source_locations.shape[0]);
  constexpr int64_t kEntryBytes = kCopiedLayout.data_bytes + kCopiedLayout.scale_bytes;
  const auto page_bytes = round_up<int64_t>(op.page_size * kEntryBytes, kCopiedLayout.data_bytes);
  const CopyParams params{
      .from = {Ints::of(op.sources), Ints::of(op.source_locations), page_bytes, shift},
      .to = {Ints::of(op.targets), Ints::of(op.target_locations), op.flat_targets ? kEntryBytes : page_bytes,
             op.flat_targets ? 0 : shift},
      .layers = static_cast<int>(op.sources.shape[0]),
      .entries = static_cast<int>(op.source_locations.shape[0]),
      .max_blocks = op.max_blocks == 0 ? INT32_MAX : op.max_blocks,
  };
  if (params.layers > 0 && params.entries > 0) launch_on(context, params);
}

}  // namespace csakit
