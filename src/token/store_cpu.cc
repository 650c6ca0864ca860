// Maths:   `StoreParams::store`: the norm, RoPE and the cache's coding.
// Traffic: a row is read and an entry written once; bound by the coding.
// Threads: one to a token.
#include "cpu/threads.h"
#include "token/store.h"

namespace csakit {

template <>
void launch<kTarget>(const StoreParams& params, const Context& context) {
  constexpr int kTaskTokens = 64;
  for_each_index(context.threads, params.tokens, kTaskTokens, [&](int64_t token) {
    if (params.width == kEntryWidth) return params.store<kEntryWidth, kEntryWidth>(token);
    params.store<kIndexWidth, kIndexWidth>(token);
  });
}

}  // namespace csakit
