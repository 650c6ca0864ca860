// Maths:   `RopeParams::rotate` and `NormRopeParams::process`, 64 channels at a time.
// Traffic: each channel that changes is read and written once; bound by memory.
// Threads: a task is some whole tokens.
#include "cpu/threads.h"
#include "token/heads.h"

namespace csakit {
namespace {

constexpr int64_t kTaskChannels = 1 << 15;

/// Calls `body(token, head, position)`.
void for_each_head(const auto& params, int heads, int64_t width, const Context& context, const auto& body) {
  for_each_index(context.threads, params.tokens, ceil_div(kTaskChannels, heads * width), [&](int64_t token) {
    const int64_t position = params.positions[token];
    for (int head = 0; head < heads; ++head) body(token, head, position);
  });
}

}  // namespace

template <>
void launch<kTarget>(const RopeParams& params, const Context& context) {
  for_each_head(params, params.q_heads + params.k_heads, kRopeWidth, context,
                [&](int64_t token, int head, int64_t position) { params.rotate<kRopeWidth>(token, head, position); });
}

template <>
void launch<kTarget>(const NormRopeParams& params, const Context& context) {
  for_each_head(params, params.heads, params.width, context, [&](int64_t token, int head, int64_t position) {
    params.process<kRopeWidth, kRopeWidth>(token, head, position);
  });
}

}  // namespace csakit
