// Maths:   `DispatchParams`: exact quantisation with powers of two, and a copy of the routes.
// Traffic: 2 bytes read and 1 written per column; bound by the coding.
// Threads: a task is some whole tokens. The caller copies the routes, which are few.
#include "cpu/simd.h"
#include "cpu/usual.h"
#include "moe/dispatch.h"

namespace csakit {

template <>
void launch<kTarget>(const DispatchParams& given, const Context& context) {
  constexpr int kTaskColumns = 1 << 15;
  const auto options = [](auto& params, const auto& fix) {
    fix(params.counted, false);
    fix(params.tile_rows, 0U);
  };
  const int grain = ceil_div(kTaskColumns, given.width);
  with_group(given.group_size, [&]<int Group>() {
    for_each_usual(given, options, context.threads, given.tokens, grain,
                   [](const DispatchParams& params, int64_t token) {
                     for (int column = 0; column < params.width; column += Group) {
                       prefetch_ahead(params.hidden.row(token) + 2 * column, 2 * Group);
                       params.quantize<Group, Group>(token, column);
                     }
                   });
  });
  const DispatchParams params = given;  // No store can alias a copy.
  for (int row = 0; row < params.capacity; ++row) {
    for (int route = 0; route < params.routes; ++route) params.copy_route(row, route);
  }
}

}  // namespace csakit
