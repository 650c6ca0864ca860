#include "moe/routes.h"

#include "core/check.h"
#include "csakit/moe.h"

namespace csakit {

void run(const HashRoute& op, const Context& context) {
  const Checker check(op, context);
  check.require_range("the number of experts per token", op.ids.shape[1], op.table.shape[1], kMaxRoutes);
  check.require_range("the number of experts", op.logits.shape[1], 0, 1 << 30);
  check.require(op.epsilon >= 0, "epsilon must not be negative, but is ", op.epsilon);
  check.require_countable("tokens", op.ids.shape[0], 1);
  const HashParams params{
      .logits = Rows::of(op.logits),
      .table = Rows::of(op.table),
      .weights = Rows::of(op.weights),
      .ids = Rows::of(op.ids),
      .token_ids = Ints::of(op.token_ids),
      .tokens = op.ids.shape[0],
      .vocabulary = op.table.shape[0],
      .experts = static_cast<int>(op.logits.shape[1]),
      .routed = static_cast<int>(op.table.shape[1]),
      .routes = static_cast<int>(op.ids.shape[1]),
      .shared_weight = static_cast<float>(op.shared_weight),
      .epsilon = static_cast<float>(op.epsilon),
  };
  if (params.tokens > 0 && params.routes > 0) launch_on(context, params);
}

void run(const MaskRoutes& op, const Context& context) {
  const Checker check(op, context);
  check.require_countable("routes", op.ids.shape[0], op.ids.shape[1]);
  const MaskParams params{
      .ids = Rows::of(op.ids),
      .count = Ints::of(op.count),
      .fixed_count = op.fixed_count,
      .tokens = op.ids.shape[0],
      .routes = static_cast<int>(op.ids.shape[1]),
  };
  if (params.tokens > 0 && params.routes > 0) launch_on(context, params);
}

}  // namespace csakit
