// Chooses the compressor's kernels. compress/gpu.cuh says how they divide the work.
#include "compress/gpu.cuh"

namespace csakit {
namespace {

/// The widest tile of tokens whose sums are written out whole.
constexpr int kWidestUnpooled = 128;
constexpr int kMostNeighbours = kHopper ? 1 : 2;

int weight_tiles(const BranchParams& branch) { return branch.columns() / kTileWeights; }
int weight_tiles(const CompressParams& params) {
  return weight_tiles(params.branches[0]) + weight_tiles(params.branches[1]);
}

/// The scratch rows of a branch: enough for the sums of blocks that fill the GPU, and twice that for the second branch.
/// They never fall as tokens are added.
int scratch_rows(const CompressParams& params, int branch, const Context& context) {
  const int tokens = params.plan.tokens;
  const int tiles = kMostNeighbours * multiprocessors(context);
  return clamped((1 + branch) * tiles * kWidestUnpooled / weight_tiles(params), tokens, kMostParts * tokens);
}

/// Fills the GPU if it can. In a step the second branch gets the blocks that the first leaves over, since the scorer
/// waits for it.
Tiling tiling_for(const CompressParams& params, int tile_tokens, int neighbours, const Context& context) {
  Tiling tiling{.tokens = tile_tokens, .neighbours = neighbours};
  const int tokens = params.plan.tokens;
  const int steps = ceil_div(params.hidden_size, kStepColumns);
  // A decode that closes long windows is up to a tenth faster if the projection leaves some multiprocessors idle.
  const int idle = kHopper && params.plan.decode && params.plan.ratio != 4 ? multiprocessors(context) / 16 : 0;
  const int blocks = neighbours * (multiprocessors(context) - idle) / ceil_div(tokens, tile_tokens);
  for (int i = 0; i < params.branch_count && !params.batch_invariant && tile_tokens <= kWidestUnpooled; ++i) {
    const bool urgent = i == 1 && params.share != Share::kAll;
    const int wanted =
        urgent ? (blocks - tiling.blocks(params, 0)) / weight_tiles(params.branches[1]) : blocks / weight_tiles(params);
    const int most = lesser(scratch_rows(params, urgent ? 1 : 0, context) / tokens, steps);
    tiling.parts[i] = ceil_div(steps, ceil_div(steps, clamped(wanted, 1, most)));
  }
  tiling.pools = !params.plan.decode && tiling.parts[0] == 1 && tile_tokens >= kWidestUnpooled;
  return tiling;
}

/// The tiling whose blocks move the fewest bytes. Sums that are written out cost three times their size: a
/// multiprocessor writes at half the rate at which it reads, and they are read again.
Tiling choose_tiling(const CompressParams& params, const Context& context) {
  Tiling best;
  int64_t least = INT64_MAX;
  const auto consider = [&](int width, int neighbours = 1) {
    const Tiling tiling = tiling_for(params, width, neighbours, context);
    const int tiles = ceil_div(params.plan.tokens, width);
    const int blocks[] = {tiles * tiling.blocks(params, 0), tiles * tiling.blocks(params, 1)};
    if (params.share != Share::kAll && greater(blocks[0], blocks[1]) > kMostFlags) return;
    const int weights = neighbours * kTileWeights;
    const int64_t read = int64_t{2} * ceil_div(params.hidden_size, tiling.parts[0]) * (weights + width);
    // Most long windows cross tiles that are no multiple of them.
    const int64_t written = tiling.pools && width % params.plan.ratio == 0 ? 0 : 4 * weights * width;
    const int64_t bytes = ceil_div(blocks[0] + blocks[1], neighbours * multiprocessors(context)) * (read + 3 * written);
    if (bytes < least) least = bytes, best = tiling;
  };
  for (int width = 16; width <= kWidestUnpooled; width *= 2) consider(width);
  if constexpr (!kHopper) {
    consider(kWidestUnpooled, kMostNeighbours);
  } else if (!params.plan.decode) {
    for (int width = 160; width <= 256; width += 32) {
      // At ratio 128 the sums that 224 tokens write out always cost more than it saves.
      if (params.plan.ratio == 4 || width != 224) consider(width);
    }
  }
  return best;
}

}  // namespace

template <>
void reserve_scratch<kTarget>(CompressParams& params, const Context& context, Arena& arena) {
  for (int i = 0; i < params.branch_count; ++i) {
    BranchParams& branch = params.branches[i];
    branch.counters = arena.counters() + i * kCountersPerBranch;
    branch.pooled_scratch = arena.take<float>(int64_t{params.plan.event_count} * branch.width);
    if (!params.hidden) continue;
    const int64_t row_bytes = branch.columns() * int64_t{sizeof(float)};
    branch.rows = {arena.take<uint8_t>(scratch_rows(params, i, context) * row_bytes), row_bytes, 0, DType::kF32};
  }
}

template <>
void launch<kTarget>(const CompressParams& params, const Context& context) {
  if (!params.hidden) return launch<kTarget>(RowsWork{params, {}}, context);
  const Tiling tiling = choose_tiling(params, context);
  if (params.share != Share::kRest) project<kTarget>(params, tiling, context);
  if (params.plan.decode) return end_decode<kTarget>(params, tiling, context);
  if (tiling.pools) return launch<kTarget>(RowsWork{params, {tiling.tokens}, true}, context);
  if (tiling.parts[0] > 1) add_parts<kTarget>(params, tiling, context);
  RowsWork work{params, {}, true};
  work.params.hidden = {};
  launch<kTarget>(work, context);
}

}  // namespace csakit
