// Divides the tokens' lists among blocks by their live lengths, where these may differ a lot.
//
// Maths:   a token's share of the blocks is its share of the tiles, rounded down.
// Traffic: one dependent load, and two sums over the block.
// Threads: one for each token.
#pragma once

#include "attend/gpu.cuh"
#include "cuda/scan.cuh"

namespace csakit {
namespace {

constexpr int kMaxSplits = 32;
constexpr int kMostSharingTokens = 256;

CSAKIT_HD int tile_slots(const AttendParams& params) { return on_wgmma(params) ? kWideTile : kNarrowTile; }

/// Among how many blocks to divide a token's tiles, if there is room for that many.
CSAKIT_HD int splits_for(const AttendParams& params, int tiles, int room) {
  // Halving a wide block's short list saves less than merging its sums costs.
  if (on_wgmma(params) && params.heads > 32 && room < 3 && tiles < 16) return 1;
  const int tiles_each = greater(ceil_div(tiles, clamped(room, 1, kMaxSplits)), 2);
  return greater(ceil_div(tiles, tiles_each), 1);
}

/// The shares of split tokens come first: they are at most `room`, and their numbers place their sums.
__global__ void __launch_bounds__(kMostSharingTokens) share_kernel(const __grid_constant__ AttendParams params) {
  __shared__ uint32_t warp_sums[2][kMostSharingTokens / 32];
  const Partials& partials = params.partials;
  const int token = thread_index();
  follow_previous();
  const int tiles =
      token < params.tokens ? ceil_div(TokenLists(params.lists, token).live_slots(), tile_slots(params)) : 0;
  // Longer lists count as this long, which keeps the products in range.
  const uint32_t weight = lesser(tiles, 1 << 20);
  const uint32_t total = block_prefix<kMostSharingTokens>(weight, warp_sums[0]).total;
  const auto room = static_cast<int>(weight * partials.room / greater(total, 1U));
  const int splits = token < params.tokens ? splits_for(params, tiles, room) : 0;
  const Prefix counts = block_prefix<kMostSharingTokens>(splits > 1 ? splits : splits << 16, warp_sums[1]);
  const uint32_t of_split_tokens = counts.total & 0xFFFF;
  const auto first = static_cast<int>(splits > 1 ? counts.before & 0xFFFF : of_split_tokens + (counts.before >> 16));
  if (token < params.tokens) partials.spans[token] = {first, splits};
  for (int split = 0; split < splits; ++split) partials.shares[first + split] = {token, split, splits};
  const auto used = static_cast<int>(of_split_tokens + (counts.total >> 16));
  for (int share = used + token; share < partials.count; share += kMostSharingTokens) partials.shares[share] = {};
}

}  // namespace
}  // namespace csakit
