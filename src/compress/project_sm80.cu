// Maths:   sums = weights * hidden^T in bf16 with fp32 sums. Every tile shape sums a part in the same order.
// Traffic: a decode reads the weights once. A prefill is bound by L2, so there a block takes two tiles of the
//          weights, which moves 48 KB in a step where two blocks would move 64.
// Threads: four warps share each tile's rows and two its tokens. cp.async keeps a ring of operands full, and a warp
//          loads the fragments of one slice of 16 columns while it multiplies those of the last.
#include "compress/pooling_end.cuh"

namespace csakit {
namespace {

constexpr int kRingBytes = 96 << 10;

/// Multiplies `Tiles` neighbouring tiles of the weights by one of the tokens.
template <class Tile, int Tiles>
class Product {
 public:
  CSAKIT_DEVICE explicit Product(const Tile& tile)
      : memory_(dynamic_shared<kTileRowBytes>()),
        hidden_stride_(kRowsPerCopy * tile.projection.params.hidden.stride),
        rounds_(tile.steps * kRoundsPerStep),
        tokens_(tile.end - tile.begin - copied_row()) {
    const CompressParams& params = tile.projection.params;
    const int column = tile.first_step * kStepColumns + thread_index() % kPieces * 8;
    columns_ = lesser((tile.first_step + tile.steps) * kStepColumns, params.hidden_size) - column;
    hidden_ = params.hidden.row(tile.begin + copied_row()) + 2 * column;
    CSAKIT_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int row = i * kRowsPerCopy + copied_row();
      const int channel = tile.column(row % (kTileWeights / 2)) + i * kRowsPerCopy / kTileWeights * Tile::kChannels;
      weights_[i] = tile.matrix(i * kRowsPerCopy % kTileWeights / (kTileWeights / 2)).row(channel) + 2 * column;
    }
    CSAKIT_UNROLL
    for (int round = 0; round < kRingRounds; ++round) fetch(round, round);
  }

  /// Ends with a barrier, after which the ring's memory is free.
  CSAKIT_DEVICE void run() {
    Fragments fragments[2];
    wait_for_copies<kRingRounds - 1>();
    __syncthreads();
    load(fragments[0], 0, 0);
    int place = 0;
#pragma unroll 1
    for (int round = 0; round < rounds_; ++round) {
      CSAKIT_UNROLL
      for (int slice = 1; slice < kPieces / 2; ++slice) {
        load(fragments[slice % 2], place, slice);
        multiply(fragments[1 - slice % 2]);
      }
      // Past this barrier the next round has landed, and every warp has read this one.
      wait_for_copies<kRingRounds - 2>();
      __syncthreads();
      const int next = place + 1 == kRingRounds ? 0 : place + 1;
      load(fragments[0], next, 0);
      fetch(round + kRingRounds, place);
      multiply(fragments[1]);
      place = next;
    }
    wait_for_copies<0>();
    __syncthreads();
  }

  /// The sums take the place of the operands.
  CSAKIT_DEVICE float* sums_memory() const { return reinterpret_cast<float*>(memory_); }

  CSAKIT_DEVICE void store_sums(int tile) const {
    CSAKIT_UNROLL
    for (int m = 0; m < kWarpRows / 16; ++m) {
      CSAKIT_UNROLL
      for (int n = 0; n < kWarpTokens / 8; ++n) {
        Tile::store(sums_memory(), first_row() + 16 * m, first_token() + 8 * n, sums_[tile][m][n]);
      }
    }
  }

 private:
  static constexpr int kTokens = Tile::kTokens;
  static constexpr int kWarpRows = kTileWeights / 4;
  static constexpr int kWarpTokens = kTokens / 2;
  static constexpr int kStageBytes = (Tiles * kTileWeights + kTokens) * kTileRowBytes;
  /// With two tiles the ring holds only two steps, so it turns by halves of them.
  static constexpr int kRoundsPerStep = Tiles;
  static constexpr int kRingRounds = kRingBytes / kStageBytes * kRoundsPerStep;
  static constexpr int kPieces = 8 / kRoundsPerStep;  ///< Of a row, in a round.
  static constexpr int kRowsPerCopy = kProjectionThreads / kPieces;

  struct Fragments {
    uint32_t rows[Tiles][kWarpRows / 16][4];
    uint32_t tokens[ceil_div(kWarpTokens, 16)][4];
  };

  /// Where eight lanes write two half rows, those must be four apart to lie in different banks.
  CSAKIT_DEVICE static int copied_row() {
    const int row = static_cast<int>(threadIdx.x / kPieces);
    return kPieces == 8 ? row : (row & ~7) | (row & 1) << 2 | (row & 6) >> 1;
  }
  CSAKIT_DEVICE static int first_row() { return warp_index() % 4 * kWarpRows; }
  CSAKIT_DEVICE static int first_token() { return warp_index() / 4 * kWarpTokens; }

  /// A piece of a row, at a place in the ring. Rows that are a multiple of eight apart share a swizzle.
  CSAKIT_DEVICE uint8_t* operand(uint32_t place, int row, int piece) const {
    return memory_ +
           (place / kRoundsPerStep * kStageBytes + (tile_offset(row, piece) ^ place % kRoundsPerStep * kPieces * 16));
  }

  CSAKIT_DEVICE void fetch(int round, int place) const {
    const int column = round * kPieces * 8;
    uint8_t* to = operand(place, copied_row(), thread_index() % kPieces);
    const auto copy = [&](int row, const uint8_t* from, bool present) {
      copy_async<16>(to + row * kTileRowBytes, from + 2 * column, present && column < columns_);
    };
    CSAKIT_UNROLL
    for (int i = 0; i < 4; ++i) copy(i * kRowsPerCopy, weights_[i], true);
    CSAKIT_UNROLL
    for (int i = 0; i < ceil_div(kTokens, kRowsPerCopy); ++i) {
      if (kTokens < kRowsPerCopy && copied_row() >= kTokens) break;
      copy((4 + i) * kRowsPerCopy, hidden_ + i * hidden_stride_, i * kRowsPerCopy < tokens_);
    }
    commit_copies();
  }

  CSAKIT_DEVICE void load(Fragments& to, int place, int slice) const {
    constexpr int kTogether = lesser(kWarpTokens, 16);
    const int lane = lane_index();
    const uint8_t* rows = operand(place, first_row() + lane % 16, 2 * slice + lane / 16);
    const uint8_t* tokens =
        operand(place, first_token() + (lane / 16 * 8 + lane % 8) % kTogether, 2 * slice + lane / 8 % 2);
    CSAKIT_UNROLL
    for (int tile = 0; tile < Tiles; ++tile) {
      CSAKIT_UNROLL
      for (int m = 0; m < kWarpRows / 16; ++m) {
        load_matrices(rows + (tile * kTileWeights + 16 * m) * kTileRowBytes, to.rows[tile][m]);
      }
    }
    CSAKIT_UNROLL
    for (int n = 0; n < kWarpTokens; n += 16) {
      load_matrices(tokens + (Tiles * kTileWeights + n) * kTileRowBytes, to.tokens[n / 16]);
    }
  }

  CSAKIT_DEVICE void multiply(const Fragments& from) {
    CSAKIT_UNROLL
    for (int tile = 0; tile < Tiles; ++tile) {
      CSAKIT_UNROLL
      for (int m = 0; m < kWarpRows / 16; ++m) {
        CSAKIT_UNROLL
        for (int n = 0; n < kWarpTokens / 8; ++n) {
          const uint32_t* b = from.tokens[n / 2] + n % 2 * 2;
          warp_mma<DType::kBf16>(sums_[tile][m][n], from.rows[tile][m], b[0], b[1]);
        }
      }
    }
  }

  uint8_t* memory_;
  const uint8_t *weights_[4], *hidden_;  ///< This thread's first pieces.
  int64_t hidden_stride_;
  int rounds_;
  int tokens_, columns_;  ///< How many there are from this thread's first on.
  float sums_[Tiles][kWarpRows / 16][kWarpTokens / 8][4] = {};
};

template <class End, int Tiles>
__global__ void __launch_bounds__(kProjectionThreads, 1) project_kernel(const __grid_constant__ Projection projection) {
  using Tile = End::Tile;
  static_assert(Tile::kSumBytes + sizeof(typename End::Shared) <= kRingBytes);
  Tile tile(projection, Tiles * block_index(), static_cast<int>(blockIdx.y));
  Product<Tile, Tiles> product(tile);
  product.run();
  // The ring leaves no room for what the end shares, so it comes after it.
  float* sums = product.sums_memory();
  auto& shared = *reinterpret_cast<End::Shared*>(sums + Tile::kTokens * Tile::kSumStride);
  const End end(tile, shared);
  CSAKIT_UNROLL
  for (int i = 0; i < Tiles; ++i) {
    __syncthreads();
    product.store_sums(i);
    if constexpr (End::kReadsPlan) {
      if (i == 0) end.template prepare<kProjectionThreads>(thread_index());
    }
    __syncthreads();
    // Both tiles pool the same windows.
    End::kReadsPlan ? end.conclude(sums) : End(tile, shared).conclude(sums);
    tile.first_channel += Tile::kChannels;
  }
}

}  // namespace

template <>
void project<kTarget>(const CompressParams& params, const Tiling& tiling, const Context& context) {
  const Projection projection(params, tiling);
  with_end(params.plan, tiling, [&]<class End>() {
    auto* kernel = project_kernel<End, 1>;
    if constexpr (End::Tile::kTokens == 128) {
      if (tiling.neighbours == 2) kernel = project_kernel<End, 2>;
    }
    launch_kernel(kernel, projection.grid(kTileRowBytes + kRingBytes), context, projection);
  });
}

}  // namespace csakit
