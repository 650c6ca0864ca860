// Maths:   `RopeParams::rotate` and `NormRopeParams::process`, 64 channels at a time.
// Traffic: each channel that changes is read and written once; bound by memory.
// Threads: a task is some whole tokens.
#include "cpu/threads.h"
#include "token/heads.h"

namespace csakit {
namespace {

constexpr int64_t kTaskChannels = 1 << 15;

/// Calls `body(token, head)`.
void for_each_head(const auto& params, int heads, int64_t width, const Context& context, const auto& body) {
  for_each_index(context.threads, params.tokens, ceil_div(kTaskChannels, heads * width), [&](int64_t token) {
    for (int head = 0; head < heads; ++head) body(token, head);
  });
}

}  // namespace

template <>
void launch<kTarget>(const RopeParams& params, const Context& context) {
  for_each_head(params, params.q_heads + params.k_heads, kRopeWidth, context,
                [&](int64_t token, int head) { params.rotate<kRopeWidth>(token, head); });
}

template <>
void launch<kTarget>(const NormRopeParams& params, const Context& context) {
  for_each_head(params, params.heads, params.width, context,
                [&](int64_t token, int head) { params.process<kRopeWidth, kRopeWidth>(token, head); });
}

}  // namespace csakit
