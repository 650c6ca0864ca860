// Maths:   `RopeParams::rotate` and `NormRopeParams::process`.
// Traffic: each channel that changes is read and written once; bound by memory, or by latency for few tokens.
// Threads: eight channels to a lane, so a bf16 access is 16 bytes and a warp's are adjacent. RoPE takes eight lanes a
// head, and the norm a warp. While multiprocessors are idle the norm takes a block of two warps, which sums alike.
#include "cuda/fetch.cuh"
#include "cuda/items.cuh"
#include "cuda/settle.cuh"
#include "cuda/usual.cuh"
#include "token/heads.h"

namespace csakit {
namespace {

constexpr int kThreads = 128;
constexpr int kChannels = 8;
constexpr int kSpan = 32 * kChannels;
constexpr int kFewHeads = 256, kFewHeadsThreads = 64;
using RopeItems = Items<kThreads, kRopeWidth / kChannels>;
using NormItems = Items<kThreads, 32>;

struct UsualRope {
  CSAKIT_HD static void fix(auto& params, const auto& fix) {
    fix(params.q.dtype, DType::kBf16), fix(params.aligned, true);
  }
};

template <bool Normalizes, bool Weighted>
struct UsualNorm {
  CSAKIT_HD static void fix(auto& params, const auto& fix) {
    fix(params.input.dtype, DType::kBf16), fix(params.output.dtype, DType::kBf16), fix(params.width, kEntryWidth);
    fix(params.normalizes, Normalizes), fix(params.weighted, Weighted);
    if (Weighted) fix(params.weight.dtype, DType::kBf16);
  }
};

/// With SGLang's positions.
struct UsualKey {
  CSAKIT_HD static void fix(auto& params, const auto& fix) {
    UsualNorm<true, true>::fix(params, fix), fix(params.heads, 1);
    fix(params.positions.wide, true), fix(params.positions.stride, 1);
  }
};

template <class Usual>
__global__ void __launch_bounds__(kThreads) rope_kernel(const __grid_constant__ RopeParams given) {
  const RopeParams params = assuming<Usual>(given);
  const Item head = RopeItems::mine(params.tokens, params.q_heads + params.k_heads);
  if (head.real) params.rotate<kChannels>(head.row, head.column, head.lane, FollowPrevious{});
}

template <class Usual>
__global__ void __launch_bounds__(kThreads) norm_rope_kernel(const __grid_constant__ NormRopeParams given) {
  const NormRopeParams params = assuming<Usual>(given);
  const Item head = NormItems::mine(params.tokens, params.heads);
  if (head.real) params.process<kSpan, kChannels>(head.row, head.column, head.lane, FetchAndFollow<2>{});
}

template <class Usual>
__global__ void __launch_bounds__(kFewHeadsThreads) few_heads_kernel(const __grid_constant__ NormRopeParams given) {
  NormRopeParams params = assuming<Usual>(given);
  const int lane = settled_lane<kFewHeadsThreads>();
  settle(params.eps, params.rope.rows.data, params.rope.rows.stride, params.rope.positions);
  if (params.weighted) settle(params.weight.data);
  params.process<kSpan, kSpan / kFewHeadsThreads>(blockIdx.y, block_index(), lane, FollowPrevious{});
}

}  // namespace

template <>
void launch<kTarget>(const RopeParams& params, const Context& context) {
  const Grid grid = RopeItems::grid(params.tokens, params.q_heads + params.k_heads);
  with_usual<UsualRope>(params, [&]<class Usual>() { launch_kernel(rope_kernel<Usual>, grid, context, params); });
}

template <>
void launch<kTarget>(const NormRopeParams& params, const Context& context) {
  with_usual<UsualNorm<true, false>, UsualKey, UsualNorm<true, true>, UsualNorm<false, false>>(
      params, [&]<class Usual>() {
        if (params.tokens * params.heads > kFewHeads) {
          return launch_kernel(norm_rope_kernel<Usual>, NormItems::grid(params.tokens, params.heads), context, params);
        }
        const Grid grid{
            .blocks = params.heads, .threads = kFewHeadsThreads, .blocks_y = static_cast<int>(params.tokens)};
        launch_kernel(few_heads_kernel<Usual>, grid, context, params);
      });
}

}  // namespace csakit
