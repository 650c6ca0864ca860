// The part of the projection kernels that both CUDA paths share: which tile a block owns, and how its sums leave it.
#pragma once

#include "compress/gpu.cuh"
#include "cuda/mma.cuh"
#include "cuda/settle.cuh"

namespace csakit {
namespace {

static_assert(kStepColumns * 2 == kTileRowBytes);

constexpr int kProjectionThreads = 256;

/// What every block needs first lies together, and needs no division: each line of parameters is a cache miss.
struct Projection {
  struct Branch {
    float* rows;
    uint32_t* flags;  ///< Null unless blocks raise them.
    int columns, steps_per_part;
  };

  Branch branches[2] = {};
  Gate gate;
  int leading_blocks;  ///< Those of the second branch, which come first.
  int tokens, steps;
  int stages = 0;               ///< For Hopper's kernel, as is the next.
  bool shares_weights = false;  ///< Neighbouring blocks have two tiles of the tokens, rather than two of the weights.
  bool constant_weights;
  Tiling tiling;
  CompressParams params;

  Projection(const CompressParams& params, const Tiling& tiling)
      : gate(params.gate),
        leading_blocks(tiling.blocks(params, 1)),
        tokens(params.plan.tokens),
        steps(ceil_div(params.hidden_size, kStepColumns)),
        constant_weights(params.constant_weights),
        tiling(tiling),
        params(params) {
    for (int i = 0; i < params.branch_count; ++i) {
      const BranchParams& branch = params.branches[i];
      branches[i] = {branch.rows.row<float>(0), params.share == Share::kFirst ? branch.counters : nullptr,
                     branch.columns(), ceil_div(steps, tiling.parts[i])};
    }
  }

  /// Along x lie the branches, in each its parts, and in each its tiles of weights. Along y lie the tiles of tokens.
  [[nodiscard]] Grid grid(int shared_bytes) const {
    return {(leading_blocks + tiling.blocks(params, 0)) / tiling.neighbours, kProjectionThreads, shared_bytes,
            ceil_div(tokens, tiling.tokens)};
  }
};

/// One block's tile. It sees each of the two weight matrices as `Groups` groups of rows, and takes the same channels
/// from every group. With a group for each half of a window, a channel's values and gates meet in one block.
template <int Groups, int Tokens>
class ProjectionTile {
 public:
  static constexpr int kGroups = Groups, kTokens = Tokens;
  static constexpr int kChannels = kTileWeights / 2 / Groups;
  /// Sums lie token by token. The padding lets a warp store its fragments without bank conflicts.
  static constexpr int kSumStride = kTileWeights + 4;
  static constexpr int kSumBytes = Tokens * kSumStride * 4;

  const Projection& projection;
  int branch_index;
  Projection::Branch mine;
  int place;  ///< Among the branch's blocks for these tokens.
  int part, first_channel;
  int begin, end;  ///< The tokens.
  int first_step, steps;

  /// Tiles are numbered as `Projection::grid` lays them along x and y.
  CSAKIT_DEVICE ProjectionTile(const Projection& projection, int number, int token_tile)
      : projection(projection),
        branch_index(number < projection.leading_blocks ? 1 : 0),
        mine(projection.branches[branch_index]),
        place(number - (branch_index == 1 ? 0 : projection.leading_blocks)) {
    const int tiles = mine.columns / kTileWeights;  // A power of two.
    part = place >> __popc(tiles - 1);
    first_channel = (place & (tiles - 1)) * kChannels;
    begin = token_tile * Tokens;
    end = lesser(begin + Tokens, projection.tokens);
    first_step = part * mine.steps_per_part;
    steps = lesser(mine.steps_per_part, projection.steps - first_step);
  }

  CSAKIT_DEVICE const BranchParams& branch() const { return projection.params.branches[branch_index]; }
  CSAKIT_HD static int group_rows(int columns) { return columns / 2 / Groups; }

  /// The column of the projected rows that one of the tile's rows gives.
  CSAKIT_DEVICE int column(int row) const {
    return row / kChannels * group_rows(mine.columns) + first_channel + row % kChannels;
  }

  /// The weights of each half of the tile's rows.
  CSAKIT_DEVICE const Rows& matrix(int half) const { return half == 0 ? branch().wkv : branch().wgate; }

  /// Stores a warp's fragment of sums, 16 rows by 8 tokens.
  CSAKIT_DEVICE static void store(float* sums, int row, int token, const float* fragment) {
    float* mine = sums + (token + lane_index() % 4 * 2) * kSumStride + row + lane_index() / 4;
    CSAKIT_UNROLL
    for (int i = 0; i < 4; ++i) mine[i % 2 * kSumStride + i / 2 * 8] = fragment[i];
  }
};

/// Writes tokens' sums to the scratch, a warp for each.
template <class Tile>
struct SumWriter {
  float* first_row;
  int stride;

  CSAKIT_DEVICE explicit SumWriter(const Tile& tile) : stride(tile.mine.columns) {
    const int64_t row = tile.part * tile.projection.tokens + tile.begin;
    first_row = tile.mine.rows + row * stride + tile.column(4 * lane_index());
  }

  CSAKIT_DEVICE void write(const float* sums, int token) const {
    Words<4>::load(sums + token * Tile::kSumStride + 4 * lane_index()).store(first_row + token * stride);
  }
};

/// The end of a block that leaves all its sums to later kernels. `PoolingEnd` is the other.
template <int Tokens>
class PlainEnd {
 public:
  using Tile = ProjectionTile<1, Tokens>;
  static constexpr bool kReadsPlan = false;
  struct Shared {};

  CSAKIT_DEVICE PlainEnd(const Tile& tile, Shared& /*shared*/) : writer_(tile), tokens_(tile.end - tile.begin) {
    settle(writer_.first_row, writer_.stride, tokens_);
  }

  /// `kProjectionThreads` call, once the sums are in shared memory.
  CSAKIT_DEVICE void conclude(const float* sums) const {
    CSAKIT_UNROLL
    for (int first = 0; first < Tokens; first += kProjectionThreads / 32) {
      if (first + warp_index() < tokens_) writer_.write(sums, first + warp_index());
    }
  }

 private:
  SumWriter<Tile> writer_;
  int tokens_;
};

}  // namespace
}  // namespace csakit
