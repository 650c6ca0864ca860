#include "select/queries.h"

namespace csakit {

template <>
void launch<kTarget>(const PrepareParams& params, const Context& context) {
  const int heads = params.queries.heads;
  const int64_t count = params.tokens * heads;
  with_format(params.queries.format, [&]<Format F>() {
#pragma omp parallel for num_threads(context.threads) if (count > 256)
    for (int64_t i = 0; i < count; ++i) params.prepare_head<F, kIndexWidth>(i / heads, static_cast<int>(i % heads));
  });
}

}  // namespace csakit
