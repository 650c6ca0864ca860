// Maths:   `Queries::prepare`: RoPE, the Hadamard transform and quantisation of each head.
// Traffic: 256 or 512 bytes read and 68 to 256 written per head; bound by the transform's shuffles.
// Threads: one to a token.
#include "cpu/simd.h"
#include "cpu/usual.h"
#include "select/prepare.h"

namespace csakit {

template <>
void launch<kTarget>(const PrepareParams& given, const Context& context) {
  constexpr int kTaskHeads = 256;
  const auto options = [](auto& params, const auto& fix) {
    fix(params.queries.values.dtype, DType::kBf16);
    fix(params.queries.hadamard, true);
  };
  const int grain = ceil_div(kTaskHeads, given.queries.heads);
  with_format(given.queries.format, [&]<Format F>() {
    for_each_usual(given, options, context.threads, given.tokens, grain,
                   [](const PrepareParams& params, int64_t token) {
                     const Rows& values = params.queries.values;
                     for (int head = 0; head < params.queries.heads; ++head) {
                       prefetch_ahead(values.row(token, head), kIndexWidth * size_of(values.dtype));
                       params.prepare_heads<F, kIndexWidth>(token, head);
                     }
                   });
  });
}

}  // namespace csakit
