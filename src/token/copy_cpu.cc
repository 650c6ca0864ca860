// Traffic: 584 bytes read and written per entry and layer; bound by memory.
// Threads: a task is some entries of one layer or two.
#include <cstring>

#include "cpu/threads.h"
#include "token/copy.h"

namespace csakit {

template <>
void launch<kTarget>(const CopyParams& params, const Context& context) {
  constexpr int kTaskEntries = 256;
  for_each_index(context.threads, int64_t{params.layers} * params.entries, kTaskEntries, [&](int64_t i) {
    const EntryPlace from = params.from.place(i / params.entries, i % params.entries);
    const EntryPlace to = params.to.place(i / params.entries, i % params.entries);
    if (from.data == nullptr || to.data == nullptr) return;
    memmove(to.data, from.data, kCopiedLayout.data_bytes);
    memmove(to.scales, from.scales, kCopiedLayout.scale_bytes);
  });
}

}  // namespace csakit
