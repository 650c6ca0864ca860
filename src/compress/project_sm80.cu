// Maths:   sums = weights * hidden^T in bf16 with fp32 sums, then the shared epilogue.
// Traffic: few tokens take narrow tiles, so that many blocks read the weights; many are bound by the tensor cores.
//          Every tile shape sums in the same order.
// Threads: warps tile the block's rows and tokens; cp.async keeps a ring of operand tiles full.
#include "compress/project.cuh"
#include "cuda/mma.cuh"

namespace csakit {
namespace {

constexpr int kDepth = kTileRowBytes / 2;

template <int Ratio, int Rows, int Tokens, int Stages, int RowWarps>
struct Product {
  static constexpr int kThreads = 32 * RowWarps * 2;
  static constexpr int kWarpRows = Rows / RowWarps;
  static constexpr int kWarpTokens = Tokens / 2;
  static constexpr int kStageBytes = (Rows + Tokens) * kTileRowBytes;
  static constexpr int kRowsPerCopy = kThreads / 8;
  using Tile = ProjectionTile<Ratio, Rows, Tokens>;
  static constexpr int kBytes = greater(Stages * kStageBytes, Tile::kSumBytes);

  float sums[kWarpRows / 16][kWarpTokens / 8][4] = {};
  const uint16_t* sources[(Rows + Tokens) / kRowsPerCopy];

  CSAKIT_DEVICE explicit Product(const Tile& tile) {
    const CompressParams& params = tile.projection.params;
    CSAKIT_UNROLL
    for (int i = 0; i < (Rows + Tokens) / kRowsPerCopy; ++i) {
      const int row = i * kRowsPerCopy + thread_index() / 8;
      const int token = lesser(tile.first_token + row - Rows, params.plan.tokens - 1);
      sources[i] = i < Rows / kRowsPerCopy ? tile.weights(row) : params.hidden.row<uint16_t>(token);
    }
  }

  CSAKIT_DEVICE void fetch(uint8_t* stage, int step, int hidden_size) const {
    const int column = step * kDepth + thread_index() % 8 * 8;
    if (step * kDepth < hidden_size) {
      CSAKIT_UNROLL
      for (int i = 0; i < (Rows + Tokens) / kRowsPerCopy; ++i) {
        copy_async<16>(stage + tile_offset(i * kRowsPerCopy + thread_index() / 8, thread_index() % 8),
                       sources[i] + column, column < hidden_size);
      }
    }
    commit_copies();
  }

  CSAKIT_DEVICE static int first_row() { return warp_index() % RowWarps * kWarpRows; }
  CSAKIT_DEVICE static int first_token() { return warp_index() / RowWarps * kWarpTokens; }

  CSAKIT_DEVICE void multiply(const uint8_t* stage) {
    const int lane = lane_index();
    CSAKIT_UNROLL
    for (int piece = 0; piece < 8; piece += 4) {
      uint32_t a[kWarpRows / 16][2][4];
      CSAKIT_UNROLL
      for (int m = 0; m < kWarpRows / 16; ++m) {
        load_matrices(stage + tile_offset(first_row() + 16 * m + lane % 16, piece + lane / 16), a[m][0]);
        load_matrices(stage + tile_offset(first_row() + 16 * m + lane % 16, piece + 2 + lane / 16), a[m][1]);
      }
      CSAKIT_UNROLL
      for (int n = 0; n < kWarpTokens / 8; ++n) {
        uint32_t b[4];
        load_matrices(stage + tile_offset(Rows + first_token() + 8 * n + lane % 8, piece + lane / 8), b);
        CSAKIT_UNROLL
        for (int m = 0; m < kWarpRows / 16; ++m) {
          warp_mma<DType::kBf16>(sums[m][n], a[m][0], b[0], b[1]);
          warp_mma<DType::kBf16>(sums[m][n], a[m][1], b[2], b[3]);
        }
      }
    }
  }

  CSAKIT_DEVICE void store(float* to) const {
    CSAKIT_UNROLL
    for (int m = 0; m < kWarpRows / 16; ++m) {
      CSAKIT_UNROLL
      for (int n = 0; n < kWarpTokens / 8; ++n)
        Tile::store(to, first_row() + 16 * m, first_token() + 8 * n, sums[m][n]);
    }
  }
};

template <int Ratio, int Rows, int Tokens, int Stages, int RowWarps>
__global__ void __launch_bounds__(64 * RowWarps, 2) project_kernel(const __grid_constant__ Projection projection) {
  using Kernel = Product<Ratio, Rows, Tokens, Stages, RowWarps>;
  __shared__ typename Kernel::Tile::Shared shared;
  uint8_t* stages = dynamic_shared<kTileAlignment>();
  const typename Kernel::Tile tile(projection);
  const int hidden_size = projection.params.hidden_size;
  const auto stage = [&](int step) { return stages + step % Stages * Kernel::kStageBytes; };
  Kernel product(tile);
  for (int step = 0; step < Stages - 1; ++step) product.fetch(stage(step), step, hidden_size);
  if (thread_index() == 0) tile.clear(shared);
  __syncthreads();
  tile.find_jobs(shared, Team::block());
  __syncthreads();
  tile.prefetch_state(shared, Team::block());
  for (int step = 0; step * kDepth < hidden_size; ++step) {
    wait_for_copies<Stages - 2>();
    __syncthreads();
    product.fetch(stage(step + Stages - 1), step + Stages - 1, hidden_size);
    product.multiply(stage(step));
  }
  __syncthreads();
  auto* sums = reinterpret_cast<float*>(stages);
  product.store(sums);
  __syncthreads();
  tile.pool(shared, sums, Team::block(), [] {});
  tile.conclude(shared, sums);
  tile.end_after_previous();
}

template <int Ratio, int Rows, int Tokens, int Stages, int RowWarps>
void project(const CompressParams& params, const Context& context) {
  using Kernel = Product<Ratio, Rows, Tokens, Stages, RowWarps>;
  static_assert(kTileAlignment + Kernel::kBytes + sizeof(typename Kernel::Tile::Shared) <= kSharedBytes);
  const Projection projection = Projection::of(params, Rows, Tokens, 1);
  launch_kernel(project_kernel<Ratio, Rows, Tokens, Stages, RowWarps>,
                projection.grid(Kernel::kThreads, kTileAlignment + Kernel::kBytes), context, projection);
  projection.launch_rest(context);
}

}  // namespace

template <>
void multiply_tiles<kTarget>(const CompressParams& params, const Context& context) {
  with_ratio(params.plan, [&]<int Ratio>() {
    if (params.plan.tokens <= 512) return project<Ratio, 32, 64, 6, 2>(params, context);
    project<Ratio, 128, 128, 2, 4>(params, context);
  });
}

}  // namespace csakit
