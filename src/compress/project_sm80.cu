// Maths:   sums = weights * hidden^T in bf16 with fp32 sums. Every tile shape sums a part in the same order.
// Traffic: a decode reads the weights once; a prefill is bound by the tensor cores.
// Threads: four warps share the block's rows and two its tokens; cp.async keeps a ring of operand tiles full.
#include "compress/pooling_end.cuh"

namespace csakit {
namespace {

template <class Tile>
class Product {
 public:
  static constexpr int kTokens = Tile::kTokens;
  static constexpr int kStageBytes = (kTileWeights + kTokens) * kTileRowBytes;
  static constexpr int kStages = kTokens == 128 ? 3 : 4;
  static constexpr int kBytes = kStages * kStageBytes;

  CSAKIT_DEVICE explicit Product(const Tile& tile)
      : tile_(tile),
        memory_(dynamic_shared<kTileRowBytes>()),
        weights_{tile.matrix(0).row(tile.column(copied_row())), tile.matrix(1).row(tile.column(copied_row()))},
        hidden_(tile.projection.params.hidden.template row<uint8_t>(tile.begin + copied_row())) {
    for (int step = 0; step < kStages - 1; ++step) fetch(step);
  }

  /// Leaves this block's sums in shared memory. A barrier must follow.
  CSAKIT_DEVICE float* run() {
#pragma unroll 1
    for (int step = 0; step < tile_.steps; ++step) {
      wait_for_copies<kStages - 2>();
      __syncthreads();
      fetch(step + kStages - 1);
      // Unrolled, the widest tile would load more operands ahead than it has registers for.
#pragma unroll 1
      for (int piece = 0; piece < 8; piece += 2) multiply(stage(step), piece);
    }
    __syncthreads();  // The sums take the place of the operands.
    auto* to = reinterpret_cast<float*>(memory_);
    CSAKIT_UNROLL
    for (int m = 0; m < kWarpRows / 16; ++m) {
      CSAKIT_UNROLL
      for (int n = 0; n < kWarpTokens / 8; ++n) {
        Tile::store(to, first_row() + 16 * m, first_token() + 8 * n, sums_[m][n]);
      }
    }
    return to;
  }

 private:
  static constexpr int kWarpRows = kTileWeights / 4;
  static constexpr int kWarpTokens = kTokens / 2;
  static constexpr int kRowsPerCopy = kProjectionThreads / 8;
  static_assert(kRowsPerCopy == kTileWeights / 4);

  CSAKIT_DEVICE static int copied_row() { return static_cast<int>(threadIdx.x / 8); }
  CSAKIT_DEVICE static int first_row() { return warp_index() % 4 * kWarpRows; }
  CSAKIT_DEVICE static int first_token() { return warp_index() / 4 * kWarpTokens; }
  CSAKIT_DEVICE uint8_t* stage(uint32_t step) const { return memory_ + step % kStages * kStageBytes; }

  CSAKIT_DEVICE void fetch(int step) const {
    const int column = (tile_.first_step + step) * kStepColumns + lane_index() % 8 * 8;
    uint8_t* to = stage(step) + tile_offset(copied_row(), lane_index() % 8);
    const CompressParams& params = tile_.projection.params;
    const auto copy = [&](int row, const uint8_t* from, bool present) {
      copy_async<16>(to + row * kTileRowBytes, from + 2 * column, present && column < params.hidden_size);
    };
    if (step < tile_.steps) {
      const int64_t rows_apart = tile_.column(kRowsPerCopy) - tile_.column(0);
      CSAKIT_UNROLL
      for (int i = 0; i < 2; ++i) {
        copy(2 * i * kRowsPerCopy, weights_[i], true);
        copy((2 * i + 1) * kRowsPerCopy, weights_[i] + rows_apart * tile_.matrix(i).stride, true);
      }
      CSAKIT_UNROLL
      for (int token = 0; token < kTokens; token += kRowsPerCopy) {
        if (kTokens < kRowsPerCopy && copied_row() >= kTokens) break;
        copy(kTileWeights + token, hidden_ + token * params.hidden.stride,
             tile_.begin + token + copied_row() < tile_.end);
      }
    }
    commit_copies();
  }

  /// Takes two of a row's eight pieces. Rows that are a multiple of eight apart share a swizzle, and so an address.
  CSAKIT_DEVICE void multiply(const uint8_t* operands, int piece) {
    constexpr int kTogether = lesser(kWarpTokens, 16);
    const int lane = lane_index();
    const uint8_t* rows = operands + first_row() * kTileRowBytes + tile_offset(lane % 16, piece + lane / 16);
    const uint8_t* tokens = operands + (kTileWeights + first_token()) * kTileRowBytes +
                            tile_offset((lane / 16 * 8 + lane % 8) % kTogether, piece + lane / 8 % 2);
    uint32_t a[kWarpRows / 16][4];
    CSAKIT_UNROLL
    for (int m = 0; m < kWarpRows / 16; ++m) load_matrices(rows + 16 * m * kTileRowBytes, a[m]);
    uint32_t b[4];
    CSAKIT_UNROLL
    for (int n = 0; n < kWarpTokens / 8; ++n) {
      if (n % 2 == 0) load_matrices(tokens + 8 * n * kTileRowBytes, b);
      CSAKIT_UNROLL
      for (int m = 0; m < kWarpRows / 16; ++m)
        warp_mma<DType::kBf16>(sums_[m][n], a[m], b[n % 2 * 2], b[n % 2 * 2 + 1]);
    }
  }

  const Tile& tile_;
  uint8_t* memory_;
  const uint8_t *weights_[2], *hidden_;  ///< The first rows that this thread copies.
  float sums_[kWarpRows / 16][kWarpTokens / 8][4] = {};
};

template <class End>
__global__ void __launch_bounds__(kProjectionThreads, 2) project_kernel(const __grid_constant__ Projection projection) {
  using Tile = End::Tile;
  const Tile tile(projection);
  float* sums = Product(tile).run();
  // The stages leave no room for what the end shares, so it comes after them.
  const End end(tile, *reinterpret_cast<End::Shared*>(sums + Tile::kTokens * Tile::kSumStride));
  __syncthreads();
  end.prepare();
  __syncthreads();
  end.conclude(sums);
}

}  // namespace

template <>
void project<kTarget>(const CompressParams& params, const Tiling& tiling, const Context& context) {
  with_end(params.plan, tiling, [&]<class End>() {
    constexpr int kBytes = kTileRowBytes + Product<typename End::Tile>::kBytes;
    static_assert(kBytes <= kSharedBytes &&
                  kTileRowBytes + End::Tile::kSumBytes + sizeof(typename End::Shared) <= kBytes);
    const Projection projection(params, tiling);
    launch_kernel(project_kernel<End>, projection.grid(kBytes), context, projection);
  });
}

}  // namespace csakit
