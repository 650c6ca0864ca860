// Maths:   `HashParams`: the normalised sqrt(softplus) of the logits that a table picks.
// Traffic: a row of the table and a few scattered logits per token; bound by their latency.
// Threads: a task is some blocks of tokens. A block's logits are gathered first, so that the maths runs on vectors.
#include <algorithm>

#include "cpu/simd.h"
#include "cpu/threads.h"
#include "csakit/moe.h"
#include "moe/routes.h"

namespace csakit {
namespace {

constexpr int kBlockTokens = 32;
constexpr int kTaskBlocks = 16;

void route_block(const HashParams& params, int64_t first, int tokens) {
  const int routes = params.routes;
  int32_t ids[kBlockTokens * kMaxRoutes];
  float scores[kBlockTokens * kMaxRoutes];
  for (int token = 0; token < tokens; ++token) {
    const int64_t token_id = params.token_ids[first + token];
    for (int route = 0; route < routes; ++route) ids[token * routes + route] = params.entry(token_id, route);
  }
  for (int token = 0; token < tokens; ++token) {
    float largest = -FLT_MAX;
    for (int i = token * routes; i < (token + 1) * routes; ++i) {
      scores[i] = params.logit(first + token, ids[i]);
      largest = greater(largest, scores[i]);
    }
    for (int i = token * routes; params.epsilon == 0 && i < (token + 1) * routes; ++i) {
      scores[i] = HashParams::raised(scores[i], largest);
    }
  }
  for (int i = 0; i < tokens * routes; i += kLanes) {
    const Floats x = as_floats(load_bits(scores + i, 4 * (tokens * routes - i)));
    store(scores + i, softplus(larger(0.0F, x), exponential(smaller(x, -x))));
  }
  for (int i = 0; i < tokens * routes; ++i) scores[i] = params.is_expert(ids[i]) ? sqrtf(scores[i]) : 0;
  for (int token = 0; token < tokens; ++token) {
    const int start = token * routes;
    float sum = 0;
    for (int route = 0; route < routes; ++route) sum += scores[start + route];
    for (int route = 0; route < routes; ++route) {
      params.write(first + token, route, ids[start + route], scores[start + route], sum);
    }
  }
}

}  // namespace

template <>
void launch<kTarget>(const HashParams& params, const Context& context) {
  for_each_index(context.threads, ceil_div<int64_t>(params.tokens, kBlockTokens), kTaskBlocks, [&](int64_t block) {
    const int64_t first = block * kBlockTokens;
    route_block(params, first, static_cast<int>(lesser<int64_t>(kBlockTokens, params.tokens - first)));
  });
}

template <>
void launch<kTarget>(const MaskParams& params, const Context& /*context*/) {
  const int64_t first = clamped<int64_t>(params.first_masked(), 0, params.tokens);
  // Dense rows are filled as one.
  const int64_t run = params.ids.stride == int64_t{4} * params.routes ? params.tokens - first : 1;
  for (int64_t token = first; token < params.tokens; token += run) {
    std::fill_n(params.ids.row<int32_t>(token), run * params.routes, -1);
  }
}

}  // namespace csakit
