#include "moe/dispatch.h"

#include "csakit/moe.h"

namespace csakit {

void run(const PrepareDispatch& op, const Context& context) {
  const Checker check(op, context);
  const int64_t tokens = op.hidden.shape[0];
  const int64_t width = op.hidden.shape[1];
  const int64_t capacity = op.codes.shape[0];
  check.require(tokens <= capacity, "hidden has ", tokens, " rows, but codes has room for ", capacity);
  check.require_range("the width of hidden", width, 1, 1 << 24);
  const int64_t words = checked_scale_words(check, "hidden", width, op.group_size, true);
  check.require(op.scales.shape[1] == words, "scales must have ", words, " columns, but is ", op.scales);
  check.require(!op.ids == !op.weights && !op.ids == !op.ids_out && !op.ids == !op.weights_out,
                "ids, weights, ids_out and weights_out must be given together");
  check.require_countable("runs of 16 columns", tokens, width / kDispatchSpan);
  check.require_countable("routes", capacity, greater<int64_t>(op.ids.shape[1], 1));
  if (op.tiled_scales) {
    check.require_range("tile_rows", op.tile_rows, 1, 1 << 24);
    const int64_t needed = ceil_div(tokens, op.tile_rows) * round_up<int64_t>(op.tile_rows, kScaleTile);
    check.require(op.tiled_scales.shape[1] >= needed, "tiled_scales needs room for ", needed, " rows, but has ",
                  op.tiled_scales.shape[1]);
  }
  launch_on(context, DispatchParams{
                         .hidden = Rows::of(op.hidden),
                         .codes = Rows::of(op.codes),
                         .ids = Rows::of(op.ids),
                         .weights = Rows::of(op.weights),
                         .ids_out = Rows::of(op.ids_out),
                         .weights_out = Rows::of(op.weights_out),
                         .scales = GroupScales::of(op.scales, false),
                         .tiled_scales = GroupScales::of(op.tiled_scales, true),
                         .count = Ints::of(op.count),
                         .tokens = static_cast<int>(tokens),
                         .capacity = static_cast<int>(capacity),
                         .width = static_cast<int>(width),
                         .routes = static_cast<int>(op.ids.shape[1]),
                         .group_size = static_cast<int>(op.group_size),
                         .tile_rows = op.tiled_scales ? static_cast<uint32_t>(op.tile_rows) : 0,
                         .weight_scale = static_cast<float>(op.weight_scale),
                         .counted = static_cast<bool>(op.count),
                     });
}

}  // namespace csakit
