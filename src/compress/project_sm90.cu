// Maths:   sums = weights * hidden^T in bf16 with fp32 sums. Weights are the left operand, so that a product can be as
//          narrow as 16 tokens.
// Traffic: a decode reads the weights once. If they are constant, a block fills its shared memory with them while the
//          kernel ahead still runs. With more tokens L2 and then the tensor cores are the bound, and pairs of blocks
//          share their copies of the weights or the hidden states, whichever are larger.
// Threads: a warpgroup per 64 weight rows. One more warp keeps the weights of a ring of stages coming, and another the
//          hidden states. A block that pools has two more, which read the plan meanwhile.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // For tiles of 160 and 224 tokens.

#include <cutlass/arch/barrier.h>

#include <cute/arch/copy_sm90_tma.hpp>

#include "compress/pooling_end.cuh"
#include "cuda/cluster.cuh"
#include "cuda/gate.cuh"
#include "cuda/tensor_map.cuh"
#include "cuda/wgmma.cuh"

namespace csakit {
namespace {

constexpr int kPlanThreads = 64;
constexpr uint16_t kBothBlocks = 0b11;
constexpr int kMaxStages = 12;
constexpr int kWeightBytes = kTileWeights * kTileRowBytes;

struct Sources {
  CUtensorMap hidden;
  CUtensorMap weights[2][2];  ///< By branch: wkv, then wgate.
};

/// The same shared address. ptxas cannot see through it, and so does not work it out again at every use.
template <class T>
CSAKIT_DEVICE T* held(T* shared) {
  return static_cast<T*>(__cvta_shared_to_generic(uniform(shared_address(shared))));
}

template <class Tile>
class Product {
 public:
  static constexpr int kTokens = Tile::kTokens;
  static constexpr int kHiddenBytes = kTokens * kTileRowBytes;
  static constexpr int kStageBytes = kWeightBytes + kHiddenBytes;
  /// The blocks that share a tile of one operand.
  static constexpr int kSharing = kTokens >= 128 ? 2 : 1;
  using Mma = Wgmma<cute::bfloat16_t, kTokens>;

  struct Barriers {
    uint64_t full, empty;
    uint64_t landed;  ///< Counts the paced weights alone.
  };

  struct Shared {
    Barriers stages[kMaxStages];
    uint64_t followed;  ///< Completes once the kernel ahead has ended.
  };

  CSAKIT_DEVICE static bool shares_weights(const Projection& projection) {
    return kSharing > 1 && projection.shares_weights;
  }

  /// A barrier must follow.
  CSAKIT_DEVICE Product(const Tile& tile, const Sources& sources, Shared& shared)
      : tile_(tile),
        sources_(sources),
        barriers_(held(shared.stages)),
        followed_(&shared.followed),
        memory_(held(dynamic_shared<kTileAlignment>())),
        stages_(tile.projection.stages) {
    if (thread_index() == kProjectionThreads) {
      for (const CUtensorMap* map : {maps(), maps() + 1, &sources.hidden}) cute::prefetch_tma_descriptor(map);
    }
    if (thread_index() < stages_) {
      Barriers& mine = barriers_[thread_index()];
      Full::init(&mine.full, 2);
      Empty::init(&mine.empty, kProjectionThreads / 32 * kSharing);
      Full::init(&mine.landed, 1);
      if (thread_index() == 0) Empty::init(followed_, 1);
      cutlass::arch::fence_barrier_init();
    }
  }

  /// One thread calls. Long queues would slow the kernels that still run, or the other branch's blocks, so the first
  /// round of stages can be paced: `early_window` of them are in flight until the kernel ahead has ended.
  CSAKIT_DEVICE void load_weights(bool paced, int early_window) const {
    constexpr int kLateWindow = 3;
    const int first_round = paced ? lesser(stages_, tile_.steps) : 0;
    const auto window = [&] { return Empty::test_wait(followed_, 0, 1) ? kLateWindow : early_window; };
#pragma unroll 1
    for (int step = 0, landed = 0; landed < first_round;) {
      if (step < first_round && step - landed < window()) {
        fetch_weights(step, step, &barriers_[step].landed), ++step;
      } else {
        Full::wait(&barriers_[landed].landed, 0);
        Full::arrive(&barriers_[landed++].full);
      }
    }
    fill(first_round, [&](int stage, int step) { fetch_weights(stage, step, &barriers_[stage].full); });
  }

  /// One thread calls, once the kernel ahead has ended.
  CSAKIT_DEVICE void load_hidden() const {
    constexpr auto kHint = static_cast<uint64_t>(Eviction::kNormal);
    const bool shared = kSharing > 1 && !shares_weights(tile_.projection);
    const int token = shared ? block_index() % kSharing * (kTokens / kSharing) : 0;
    Empty::arrive(followed_);
    fill(0, [&](int stage, int step) {
      uint64_t* full = &barriers_[stage].full;
      uint8_t* to = buffer(stage) + kWeightBytes + token * kTileRowBytes;
      Full::arrive_and_expect_tx(full, kHiddenBytes);
      if (!shared) {
        cute::SM90_TMA_LOAD_3D::copy(&sources_.hidden, full, kHint, to, column(step), tile_.begin, 0);
      } else {
        cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&sources_.hidden, full, kBothBlocks, kHint, to, column(step),
                                               tile_.begin + token, 0);
      }
    });
  }

  /// Both warpgroups call.
  CSAKIT_DEVICE void multiply(typename Mma::Sums& sums) const {
    const TileSlab origin = TileSlab::at(memory_);
    const int to_mine = uniform(thread_index() / 128) * 64 * kTileRowBytes;
    const int refilled = tile_.steps - stages_;
    int stage = 0, phase = 0, last_stage = 0;
#pragma unroll 1
    for (int step = 0; step < tile_.steps; ++step) {
      const TileSlab a = origin + stage * kStageBytes + to_mine;
      const TileSlab b = origin + stage * kStageBytes + kWeightBytes;
      Full::wait(&barriers_[stage].full, phase);
      Mma::begin(sums);
      CSAKIT_UNROLL
      for (int i = 0; i < 4; ++i) Mma::add(sums, a + 32 * i, b + 32 * i, step + i > 0);
      Mma::commit();
      Mma::template wait<1>(sums);
      // The step before is done. Its stage is free once every warp has said so, in every block that shares it.
      const bool frees = step > 0 && step <= refilled && lane_index() < kSharing;
      if constexpr (kSharing == 1) {
        if (frees) Empty::arrive(&barriers_[last_stage].empty);
      } else {
        Empty::arrive(&barriers_[last_stage].empty, lane_index() % kSharing, frees);
      }
      last_stage = stage;
      if (++stage == stages_) stage = 0, phase ^= 1;
    }
    Mma::template wait<0>(sums);
  }

  /// The sums take the place of the operands.
  CSAKIT_DEVICE float* sums_memory() const { return reinterpret_cast<float*>(memory_); }

 private:
  using Full = cutlass::arch::ClusterTransactionBarrier;
  using Empty = cutlass::arch::ClusterBarrier;

  CSAKIT_DEVICE const CUtensorMap* maps() const { return sources_.weights[tile_.branch_index]; }
  CSAKIT_DEVICE uint8_t* buffer(int stage) const { return memory_ + stage * kStageBytes; }
  CSAKIT_DEVICE int column(int step) const { return (tile_.first_step + step) * kStepColumns; }

  /// Calls `fetch(stage, step)` as the stages come free. `first` is at most their number.
  CSAKIT_DEVICE void fill(int first, const auto& fetch) const {
    int stage = first, phase = 1;
#pragma unroll 1
    for (int step = first; step < tile_.steps; ++step, ++stage) {
      if (stage == stages_) stage = 0, phase ^= 1;
      if (step >= stages_) Empty::wait(&barriers_[stage].empty, phase);
      fetch(stage, step);
    }
  }

  CSAKIT_DEVICE void fetch_weights(int stage, int step, uint64_t* barrier) const {
    const bool shared = shares_weights(tile_.projection);
    const auto hint = static_cast<uint64_t>(gridDim.y == 1 && !shared ? Eviction::kFirst : Eviction::kNormal);
    Full::arrive_and_expect_tx(barrier, kWeightBytes);
    const auto half = [&](int i) { return buffer(stage) + i * kWeightBytes / 2; };
    if (shared) {
      const int i = block_index() % 2;
      return cute::SM90_TMA_LOAD_MULTICAST_3D::copy(maps() + i, barrier, kBothBlocks, hint, half(i), column(step),
                                                    tile_.first_channel, 0);
    }
    for (int i = 0; i < 2; ++i) {
      cute::SM90_TMA_LOAD_3D::copy(maps() + i, barrier, hint, half(i), column(step), tile_.first_channel, 0);
    }
  }

  const Tile& tile_;
  const Sources& sources_;
  Barriers* barriers_;
  uint64_t* followed_;
  uint8_t* memory_;
  int stages_;
};

// With 16 tokens, a block has so few registers that it fits beside the scorer's or top-k's.
template <class End>
__global__ void __maxnreg__(End::Tile::kTokens == 16 ? 40 : 168)
    project_kernel(const __grid_constant__ Projection projection, const __grid_constant__ Sources sources) {
  using Tile = End::Tile;
  using Kernel = Product<Tile>;
  __shared__ typename End::Shared for_end;
  __shared__ typename Kernel::Shared for_product;
  const bool gated = projection.gate.words != nullptr;
  if (gated) release_next();
  const int paired = Kernel::shares_weights(projection) ? 1 : 0;
  const int token_tile = static_cast<int>((blockIdx.y << paired) + (blockIdx.x & paired));
  const Tile tile(projection, block_index() >> paired, token_tile);
  const Kernel product(tile, sources, for_product);
  const End end(tile, for_end);
  if constexpr (Kernel::kSharing > 1) cluster_barrier();
  __syncthreads();

  const bool in_step = tile.mine.flags != nullptr;
  const int loader = uniform(warp_index()) - kProjectionThreads / 32;
  typename Kernel::Mma::Sums sums;
  if (loader < 0) {
    follow_previous();
    if (gated && block_index() == 0) open_gate(projection.gate);
    product.multiply(sums);
  } else if (loader == 0) {
    if (!projection.constant_weights) wait_for_previous();
    // In a step the scorer needs the second branch first, and the kernels ahead are chains of small loads.
    const bool paced = projection.constant_weights || (in_step && tile.branch_index == 0);
    if (cute::elect_one_sync() != 0) product.load_weights(paced, in_step ? 1 : 2);
  } else if (!End::kReadsPlan || loader == 1) {
    follow_previous();
    if (cute::elect_one_sync() != 0) product.load_hidden();
  } else if constexpr (End::kReadsPlan) {
    follow_previous();
    end.template prepare<kPlanThreads>(thread_index() % kPlanThreads);
  }
  __syncwarp();
  __syncthreads();
  if (loader < 0) {
    CSAKIT_UNROLL
    for (int n = 0; n < Tile::kTokens / 8; ++n)
      Tile::store(product.sums_memory(), 16 * warp_index(), 8 * n, sums + 4 * n);
  }
  __syncthreads();
  if (loader < 0) end.conclude(product.sums_memory());
  if (!in_step) return;
  __syncthreads();
  if (thread_index() == 0) raise_flag(tile.mine.flags + (tile.place * (gridDim.y << paired) + token_tile));
}

/// The shared memory for a block's stages. Where more would gain little, it leaves room for a neighbour: the scorer,
/// the layer's other compressor, or the next call, which can then set itself up in advance.
int ring_bytes(const CompressParams& params, int tile_tokens) {
  if (params.beside_scorer && tile_tokens == 16) return 160 << 10;
  const bool one_of_two = params.branch_count == 1 && params.plan.ratio == 4;
  const bool halved = one_of_two ? tile_tokens <= 64 : tile_tokens <= 32 && !params.constant_weights;
  return (halved ? 104 : 200) << 10;
}

}  // namespace

template <>
void project<kTarget>(const CompressParams& params, const Tiling& tiling, const Context& context) {
  with_end(params.plan, tiling, [&]<class End>() {
    using Tile = End::Tile;
    using Kernel = Product<Tile>;
    const int tokens = params.plan.tokens;
    Projection projection(params, tiling);
    projection.shares_weights = Kernel::kSharing > 1 && ceil_div(tokens, Tile::kTokens) % 2 == 0 &&
                                tokens < params.branches[0].columns() + params.branches[1].columns();
    const int copied_tokens = Tile::kTokens / (projection.shares_weights ? 1 : Kernel::kSharing);
    Sources sources{tile_map(params.hidden, params.hidden_size, tokens, 1, copied_tokens), {}};
    for (int i = 0; i < params.branch_count; ++i) {
      const BranchParams& branch = params.branches[i];
      const auto map = [&](const Rows& matrix) {
        return tile_map(matrix, params.hidden_size, Tile::group_rows(branch.columns()), Tile::kGroups, Tile::kChannels);
      };
      sources.weights[i][0] = map(branch.wkv);
      sources.weights[i][1] = map(branch.wgate);
    }
    projection.stages = lesser(lesser(ring_bytes(params, Tile::kTokens) / Kernel::kStageBytes, kMaxStages),
                               projection.branches[0].steps_per_part);
    Grid grid = projection.grid(kTileAlignment + greater(projection.stages * Kernel::kStageBytes, Tile::kSumBytes));
    grid.threads += 64 + (End::kReadsPlan ? kPlanThreads : 0);
    grid.cluster = Kernel::kSharing;
    if (projection.shares_weights) grid.blocks *= 2, grid.blocks_y /= 2;
    launch_kernel(project_kernel<End>, grid, context, projection, sources);
  });
}

}  // namespace csakit
