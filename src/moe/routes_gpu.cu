// Maths:   `HashParams`: the normalised sqrt(softplus) of the logits that a table picks.
// Traffic: a row of the table and a few scattered logits per token; bound by their latency.
// Threads: a lane to a route, with 8 or 32 lanes to a token.
#include "csakit/moe.h"
#include "cuda/items.cuh"
#include "cuda/settle.cuh"
#include "cuda/usual.cuh"
#include "formats/row.h"
#include "moe/routes.h"

namespace csakit {
namespace {

constexpr int kThreads = 128;
constexpr int kFewRoutes = 8;

template <int Lanes>
__global__ void __launch_bounds__(kThreads) hash_kernel(const __grid_constant__ HashParams params) {
  const Item token = Items<kThreads, Lanes>::mine(params.tokens, 1);
  // The token's id, its expert and the logit are three loads in a chain. The first two are guessed before the wait, so
  // that all three can be asked for at once after it.
  const int64_t guessed_token_id = params.token_ids.unbranched(token.row);
  const int32_t guessed_id = params.entry(guessed_token_id, token.lane);
  follow_previous();
  const int64_t token_id = params.token_ids.unbranched(token.row);
  int32_t id = params.entry(guessed_token_id, token.lane);
  float logit = params.logit(token.row, guessed_id);
  if (token_id != guessed_token_id || id != guessed_id) [[unlikely]] {
    id = params.entry(token_id, token.lane);
    logit = params.logit(token.row, id);
  }

  if (params.epsilon == 0) {
    float largest = logit;
    CSAKIT_UNROLL
    for (int distance = 1; distance < Lanes; distance *= 2) largest = fmaxf(largest, partner_value(largest, distance));
    logit = HashParams::raised(logit, largest);
  }
  // Idle lanes work on 0 and write nothing of it, which keeps the warp off the slow paths of division and the root.
  const bool known = params.is_expert(id);
  const float x = known ? logit : 0;
  const float score = sqrtf(softplus(fmaxf(x, 0), expf(-fabsf(x))));
  float sum = known ? score : 0;
  CSAKIT_UNROLL
  for (int distance = 1; distance < Lanes; distance *= 2) sum += partner_value(sum, distance);
  if (token.real && token.lane < params.routes) params.write(token.row, token.lane, id, score, sum);
}

struct UsualMask {
  CSAKIT_HD static void fix(auto& params, const auto& fix) { fix(params.count.wide, false); }
};

template <class Usual>
__global__ void __launch_bounds__(kThreads) mask_kernel(const __grid_constant__ MaskParams given) {
  MaskParams params = assuming<Usual>(given);
  const Item route = Items<kThreads, 1>::mine(params.tokens, params.routes);
  if (!route.real) return;
  int32_t* id = params.ids.row<int32_t>(route.row) + route.column;
  settle(id, params.fixed_count);
  follow_previous();
  if (route.row >= params.first_masked()) *id = -1;
}

template <int Lanes>
void launch_with(const HashParams& params, const Context& context) {
  launch_kernel(hash_kernel<Lanes>, Items<kThreads, Lanes>::grid(params.tokens, 1), context, params);
}

}  // namespace

template <>
void launch<kTarget>(const HashParams& params, const Context& context) {
  if (params.routes <= kFewRoutes) return launch_with<kFewRoutes>(params, context);
  launch_with<kMaxRoutes>(params, context);
}

template <>
void launch<kTarget>(const MaskParams& params, const Context& context) {
  const Grid grid = Items<kThreads, 1>::grid(params.tokens, params.routes);
  with_usual<UsualMask>(params, [&]<class Usual>() { launch_kernel(mask_kernel<Usual>, grid, context, params); });
}

}  // namespace csakit
