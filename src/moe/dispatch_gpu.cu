// Maths:   `DispatchParams`: exact quantisation with powers of two, and a copy of the routes.
// Traffic: 2 bytes read and 1 written per column; bound by memory.
// Threads: the first blocks quantise, 16 columns to a thread. The others take a route to a thread.
#include "cuda/items.cuh"
#include "cuda/usual.cuh"
#include "moe/dispatch.h"

namespace csakit {
namespace {

constexpr int kThreads = 256;
using Jobs = Items<kThreads, 1>;

struct UsualDispatch {
  CSAKIT_HD static void fix(auto& params, const auto& fix) {
    fix(params.tile_rows, 0U), fix(params.counted, false), fix(params.scales.packed, true);
    fix(params.scales.word_stride, 4);
  }
};

template <int Group, class Usual>
__global__ void __launch_bounds__(kThreads)
    dispatch_kernel(const __grid_constant__ DispatchParams given, uint32_t value_blocks) {
  const DispatchParams params = assuming<Usual>(given);
  if (blockIdx.x < value_blocks) {
    const Item span = Jobs::mine(params.tokens, params.width / kDispatchSpan);
    follow_previous();
    params.quantize<Group, kDispatchSpan>(span.row, span.column * kDispatchSpan, span.real);
  } else {
    const Item route = Jobs::mine(params.capacity, params.routes, blockIdx.x - value_blocks);
    follow_previous();
    if (route.real) params.copy_route(route.row, route.column);
  }
}

}  // namespace

template <>
void launch<kTarget>(const DispatchParams& params, const Context& context) {
  const int64_t value_blocks = Jobs::grid(params.tokens, params.width / kDispatchSpan).blocks;
  const Grid grid{value_blocks + Jobs::grid(params.capacity, params.routes).blocks, kThreads};
  with_group(params.group_size, [&]<int Group>() {
    with_usual<UsualDispatch>(params, [&]<class Usual>() {
      launch_kernel(dispatch_kernel<Group, Usual>, grid, context, params, static_cast<uint32_t>(value_blocks));
    });
  });
}

}  // namespace csakit
