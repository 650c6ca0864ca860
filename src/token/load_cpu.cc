// Maths:   `LoadParams::load`, a group at a time.
// Traffic: an entry is read and a row written once; bound by memory.
// Threads: a task is some whole tokens.
#include "cpu/threads.h"
#include "token/load.h"

namespace csakit {

template <>
void launch<kTarget>(const LoadParams& params, const Context& context) {
  constexpr int kTaskTokens = 128;
  for_each_index(context.threads, params.tokens, kTaskTokens, [&](int64_t token) {
    for (int channel = 0; channel < kEntryWidth; channel += kEntryGroup) params.load<kEntryGroup>(token, channel);
  });
}

}  // namespace csakit
