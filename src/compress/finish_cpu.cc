// Maths:   `EntryWriter`: the norm, RoPE, the Hadamard transform and quantisation of pooled rows.
// Traffic: a row read and an entry written for each group that closes.
// Threads: one to an entry.
#include "compress/finish.h"
#include "cpu/threads.h"

namespace csakit {

template <>
void launch<kTarget>(const FinishParams& given, const Context& context) {
  constexpr int kTaskEvents = 64;
  for_each_index(context.threads, given.call.plan.event_count, kTaskEvents, [&](int64_t index) {
    const auto event = static_cast<int>(index);
    if (!given.closing(event)) return;
    // It always stores. Unless GCC sees that in a copy, it warns of angles that were never loaded.
    FinishParams params = given;
    params.call.branches[0].stores = true;
    if (params.call.branches[0].width == kEntryWidth) return params.finish<kEntryWidth, kEntryWidth>(event);
    params.finish<kIndexWidth, kIndexWidth>(event);
  });
}

}  // namespace csakit
