// Maths:   `LoadParams::load`.
// Traffic: 584 B read and 1024 B written per bf16 row; bound by memory.
// Threads: a warp to an entry.
#include "cuda/items.cuh"
#include "token/load.h"

namespace csakit {
namespace {

constexpr int kThreads = 128;
constexpr int kChannels = kEntryWidth / 32;
using Entries = Items<kThreads, 32>;

__global__ void __launch_bounds__(kThreads) load_kernel(const __grid_constant__ LoadParams params) {
  const Item token = Entries::mine(params.tokens, 1);
  follow_previous();
  if (token.real) params.load<kChannels>(token.row, token.lane * kChannels);
}

}  // namespace

template <>
void launch<kTarget>(const LoadParams& params, const Context& context) {
  launch_kernel(load_kernel, Entries::grid(params.tokens, 1), context, params);
}

}  // namespace csakit
