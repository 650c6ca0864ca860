// Maths:   sums = weights * hidden^T for up to 16 tokens, in bf16 with fp32 sums, then the shared epilogue.
// Traffic: the weights once; bound by memory, and then by the epilogue's chain of dependent steps.
// Threads: a block takes 16 weight rows whole, so no sum crosses blocks. Seven warps take turns at 64 columns, each
//          through a queue of its own, while the eighth reads the plan and brings in the state.
#include "compress/project.cuh"
#include "cuda/mma.cuh"
#include "cuda/usual.cuh"

namespace csakit {
namespace {

constexpr int kRows = 16;
constexpr int kStreamWarps = 7;
constexpr int kThreads = 32 * (kStreamWarps + 1);
constexpr int kDepth = kTileRowBytes / 2;

/// One warp's share of the product, for up to 8 * `TokenTiles` tokens. A stage has the weight rows, then the tokens.
template <int TokenTiles, int Stages>
class Stream {
 public:
  CSAKIT_HD static int stage_bytes(int tokens) { return (kRows + tokens) * kTileRowBytes; }

  CSAKIT_DEVICE Stream(const auto& tile, uint8_t* memory)
      : tokens_(tile.projection.params.plan.tokens),
        hidden_size_(tile.projection.params.hidden_size),
        eviction_(tile.projection.eviction),
        queue_(memory + warp_index() * Stages * stage_bytes(tokens_)) {
    const int column = warp_index() * kDepth + lane_index() % 8 * 8;
    CSAKIT_UNROLL
    for (int i = 0; i < kCopies; ++i) {
      const int row = 4 * i + lane_index() / 8;
      const Rows& hidden = tile.projection.params.hidden;
      sources_[i] =
          (i < kRows / 4 ? tile.weights(row) : hidden.row<uint16_t>(lesser(row - kRows, tokens_ - 1))) + column;
    }
  }

  CSAKIT_DEVICE void run(float (&sums)[TokenTiles][4]) const {
    const int first = warp_index() * kDepth;
    int fill = 0;
    int use = 0;
#pragma unroll 1
    for (int offset = 0; first + offset < hidden_size_ + (Stages - 1) * kStride; offset += kStride) {
      fetch(queue_ + fill * stage_bytes(tokens_), offset, hidden_size_ - first - offset);
      fill = fill + 1 == Stages ? 0 : fill + 1;
      if (offset < (Stages - 1) * kStride) continue;
      wait_for_copies<Stages - 1>();
      __syncwarp();
      multiply(queue_ + use * stage_bytes(tokens_), sums);
      use = use + 1 == Stages ? 0 : use + 1;
      __syncwarp();
    }
  }

 private:
  static constexpr int kCopies = (kRows + 8 * TokenTiles) / 4;
  static constexpr int kStride = kStreamWarps * kDepth;

  CSAKIT_DEVICE void fetch(uint8_t* stage, int offset, int remaining) const {
    if (remaining > 0) {
      CSAKIT_UNROLL
      for (int i = 0; i < kCopies; ++i) {
        const int row = 4 * i + lane_index() / 8;
        if (i < kRows / 4 || row < kRows + tokens_) {
          uint8_t* to = stage + tile_offset(row, lane_index() % 8);
          const bool valid = lane_index() % 8 * 8 < remaining;
          i < kRows / 4 ? copy_async(to, sources_[i] + offset, valid, eviction_)
                        : copy_async<16>(to, sources_[i] + offset, valid);
        }
      }
    }
    commit_copies();
  }

  /// Columns past the last token repeat it, and nothing reads their sums.
  CSAKIT_DEVICE void multiply(const uint8_t* stage, float (&sums)[TokenTiles][4]) const {
    const int lane = lane_index();
    CSAKIT_UNROLL
    for (int piece = 0; piece < 8; piece += 4) {
      uint32_t a[2][4];
      load_matrices(stage + tile_offset(lane % 16, piece + lane / 16), a[0]);
      load_matrices(stage + tile_offset(lane % 16, piece + 2 + lane / 16), a[1]);
      CSAKIT_UNROLL
      for (int n = 0; n < TokenTiles; ++n) {
        uint32_t b[4];
        load_matrices(stage + tile_offset(kRows + lesser(8 * n + lane % 8, tokens_ - 1), piece + lane / 8), b);
        warp_mma<DType::kBf16>(sums[n], a[0], b[0], b[1]);
        warp_mma<DType::kBf16>(sums[n], a[1], b[2], b[3]);
      }
    }
  }

  int tokens_, hidden_size_;
  Eviction eviction_;
  uint8_t* queue_;
  const uint16_t* sources_[kCopies];
};

/// A decode step of a ratio-4 layer with fp32 state and FP8 caches. Branch 0 is the 512-wide one, and branch 1 the
/// other.
template <int Index>
struct UsualBranch {
  CSAKIT_HD static void fix(auto& projection, const auto& fix) {
    constexpr int kWidth = Index == 0 ? kEntryWidth : kIndexWidth;
    constexpr EntryLayout kLayout = layout_of(Format::kFp8, kWidth);
    auto& params = projection.params;
    auto& branch = params.branches[Index];
    fix(projection.finishes, true), fix(params.rounding, Rounding::kServing);
    fix(params.plan.ratio, 4), fix(params.plan.decode, true), fix(params.plan.online, false);
    fix_dense_int32(params.locations, fix);
    fix(branch.width, kWidth), fix(branch.halves, 2), fix(branch.stores, true), fix(branch.pooled.data, nullptr);
    fix(branch.state.dtype, DType::kF32), fix(branch.state.inner_stride, 16 * kWidth);
    fix(branch.cache.format, Format::kFp8);
    fix(branch.cache.layout.data_bytes, kLayout.data_bytes), fix(branch.cache.layout.scale_bytes, kLayout.scale_bytes);
  }
};

template <int Ratio, int TokenTiles, int Stages>
struct StreamBlock {
  using Tile = ProjectionTile<Ratio, kRows, kMostStreamedTokens>;

  typename Tile::Shared shared;
  alignas(16) float sums[kStreamWarps][8 * TokenTiles * Tile::kSumStride];

  CSAKIT_DEVICE void run(const Projection& projection, int branch_index) {
    const Tile tile(projection, branch_index);
    const auto await_sums = [] { named_barrier<1, kThreads>(); };
    if (warp_index() < kStreamWarps) {
      project(tile);
      await_sums();
    } else {
      if (lane_index() == 0) tile.clear(shared);
      __syncwarp();
      tile.follow_previous();
      tile.find_jobs(shared, Team::warp());
      __syncwarp();
      if constexpr (Ratio == 4) {
        // A warp is enough, and it holds the state in its registers by the time that the sums come.
        tile.pool(shared, sums[0], Team::warp(), await_sums);
      } else {
        tile.prefetch_state(shared, Team::warp());
        await_sums();
      }
    }
    if constexpr (Ratio != 4) tile.pool(shared, sums[0], Team::block(), [] {});
    tile.conclude(shared, sums[0]);
    tile.end_after_previous();
  }

 private:
  /// Leaves the block's sums in `sums[0]`.
  CSAKIT_DEVICE void project(const Tile& tile) {
    const Stream<TokenTiles, Stages> stream(tile, dynamic_shared<kTileRowBytes>());
    float mine[TokenTiles][4] = {};
    tile.follow_previous();
    stream.run(mine);
    CSAKIT_UNROLL
    for (int n = 0; n < TokenTiles; ++n) Tile::store(sums[warp_index()], 0, 8 * n, mine[n]);
    named_barrier<2, 32 * kStreamWarps>();
    Team{thread_index(), 32 * kStreamWarps}.share(kRows * tile.end, [&](uint32_t task) {
      const int i = task / kRows * Tile::kSumStride + task % kRows;
      float total = sums[0][i];
      CSAKIT_UNROLL
      for (int warp = 1; warp < kStreamWarps; ++warp) total += sums[warp][i];
      sums[0][i] = total;
    });
  }
};

template <int Ratio, int TokenTiles, int Stages>
__global__ void __launch_bounds__(kThreads, 2) stream_kernel(const __grid_constant__ Projection projection) {
  __shared__ StreamBlock<Ratio, TokenTiles, Stages> block;
  block.run(projection, projection.my_branch());
}

// The register cap lets a block run beside the scorer's.
template <int TokenTiles, int Stages>
__global__ void __launch_bounds__(kThreads, 4) usual_stream_kernel(const __grid_constant__ Projection projection) {
  __shared__ StreamBlock<4, TokenTiles, Stages> block;
  if (projection.my_branch() == 0) return block.run(assuming<UsualBranch<0>>(projection), 0);
  block.run(assuming<UsualBranch<1>>(projection), 1);
}

template <int TokenTiles, int Stages>
void stream(const CompressParams& params, const Context& context) {
  Projection projection = Projection::of(params, kRows, kMostStreamedTokens, 1);
  const int stage_bytes = Stream<TokenTiles, Stages>::stage_bytes(params.plan.tokens);
  Grid grid = projection.grid(kThreads, kTileRowBytes + kStreamWarps * Stages * stage_bytes);
  // The memory would be nearly idle while the scorer starts, so the first launch takes some tiles of both branches.
  const int rest = projection.first_branch_tiles * 13 / 16;
  if (params.share == Share::kFirst) projection.first_tile = rest, grid.blocks_y -= rest;
  if (params.share == Share::kRest) grid.blocks_y = rest;
  if (params.branch_count == 1 && params.branches[0].width == kIndexWidth) {
    projection.params.branches[1] = params.branches[0];
    projection.first_branch_tiles = 0;
  }
  if ((projection.first_branch_tiles == 0 || is_usual<UsualBranch<0>>(projection)) &&
      (projection.first_branch_tiles == projection.weight_tiles || is_usual<UsualBranch<1>>(projection))) {
    return launch_kernel(usual_stream_kernel<TokenTiles, Stages>, grid, context, projection);
  }
  with_ratio(params.plan,
             [&]<int Ratio>() { launch_kernel(stream_kernel<Ratio, TokenTiles, Stages>, grid, context, projection); });
  projection.launch_rest(context);
}

}  // namespace

template <>
void stream_weights<kTarget>(const CompressParams& params, const Context& context) {
  if (params.plan.tokens > 8) return stream<2, 3>(params, context);
  // The first launch's few blocks need long queues. Those of the rest would slow the loads of top-k.
  if (params.share == Share::kFirst) return stream<1, 5>(params, context);
  params.share == Share::kRest ? stream<1, 2>(params, context) : stream<1, 3>(params, context);
}

}  // namespace csakit
