// Maths:   `Queries::prepare`: RoPE, the Hadamard transform and quantisation of each head.
// Traffic: 256 or 512 bytes read and 68 to 256 written per head; bound by the transform's shuffles.
// Threads: one to a token.
#include "cpu/threads.h"
#include "select/queries.h"

namespace csakit {

template <>
void launch<kTarget>(const PrepareParams& params, const Context& context) {
  constexpr int kTaskHeads = 256;
  const int heads = params.queries.heads;
  with_format(params.queries.format, [&]<Format F>() {
    for_each_index(context.threads, params.tokens, ceil_div(kTaskHeads, heads), [&](int64_t token) {
      for (int head = 0; head < heads; ++head) params.prepare_head<F, kIndexWidth>(token, head);
    });
  });
}

}  // namespace csakit
