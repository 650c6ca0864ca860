// Maths:   `DispatchParams`: exact quantisation with powers of two, and a copy of the routes.
// Traffic: 2 bytes read and 1 written per column; bound by the coding.
// Threads: a task is some whole tokens. The caller copies the routes, which are few.
#include "cpu/simd.h"
#include "cpu/usual.h"
#include "moe/dispatch.h"

namespace csakit {
namespace {

/// A group's steps form one long chain, so each is taken for many groups before the next.
template <int Group>
CSAKIT_INLINE void quantize_row(const DispatchParams& params, uint32_t token) {
  constexpr int kGroups = 512 / Group;
  for (int first = 0; first < params.width; first += kGroups * Group) {
    const int count = lesser(kGroups, (params.width - first) / Group);
    GroupScale groups[kGroups];
    CSAKIT_ROLLED
    for (int i = 0; i < count; ++i) groups[i] = params.scale_of(params.load<Group, Group>(token, first + i * Group));
    CSAKIT_ROLLED
    for (int i = 0; i < count; ++i) {
      const int column = first + i * Group;
      prefetch_ahead(params.hidden.row(token) + 2 * column, 2 * Group);
      params.store(token, column, params.load<Group, Group>(token, column), groups[i]);
    }
  }
}

}  // namespace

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
                   [](const DispatchParams& params, int64_t token) { quantize_row<Group>(params, token); });
  });
  const DispatchParams params = given;  // No store can alias a copy.
  for (int row = 0; row < params.capacity; ++row) {
    for (int route = 0; route < params.routes; ++route) params.copy_route(row, route);
  }
}

}  // namespace csakit
