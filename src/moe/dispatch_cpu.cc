// Maths:   `DispatchParams`: exact quantisation with powers of two, and a copy of the routes.
// Traffic: 2 bytes read and 1 written per column; bound by the coding.
// Threads: a task is some whole tokens. The caller copies the routes, which are few.
#include "cpu/threads.h"
#include "moe/dispatch.h"

namespace csakit {

template <>
void launch<kTarget>(const DispatchParams& params, const Context& context) {
  constexpr int kTaskColumns = 1 << 15;
  with_group(params.group_size, [&]<int Group>() {
    for_each_index(context.threads, params.tokens, ceil_div(kTaskColumns, params.width), [&](int64_t token) {
      for (int column = 0; column < params.width; column += Group) params.quantize<Group, Group>(token, column);
    });
  });
  for (int row = 0; row < params.capacity; ++row) {
    for (int route = 0; route < params.routes; ++route) params.copy_route(row, route);
  }
}

}  // namespace csakit
