// Maths:   sums = weights * hidden^T in bf16 with fp32 sums, then the shared epilogue. Weights are the left operand, so
//          that a product can be as narrow as 64 tokens.
// Traffic: a decode reads the weights once. A prefill is bound by the tensor cores; pairs of blocks share their
//          copies of the hidden states, or L2 would be the bound.
// Threads: a warpgroup per 64 weight rows; one thread keeps a ring of operand tiles full. With few tiles, the blocks of
//          a cluster split the hidden size, and each adds up the sums of its own segment of the tokens in a fixed
//          order.
#include <cutlass/arch/barrier.h>

#include <cute/arch/copy_sm90_tma.hpp>

#include "compress/project.cuh"
#include "cuda/cluster.cuh"
#include "cuda/tensor_map.cuh"
#include "cuda/wgmma.cuh"

namespace csakit {
namespace {

constexpr int kDepth = kTileRowBytes / 2;
constexpr int kRows = 128;
constexpr int kMaxStages = 8;
constexpr int kMaxSplit = 8;

struct Sources {
  CUtensorMap hidden;
  CUtensorMap weights[2][2];  ///< By branch: wkv, then wgate.
  int stages;
  int steps, steps_per_part;
};

template <int Ratio, int Tokens>
class Product {
 public:
  static constexpr int kThreads = 2 * kRows;
  static constexpr int kStageBytes = (kRows + Tokens) * kTileRowBytes;
  /// The blocks that share a tile of hidden states.
  static constexpr int kSharing = Tokens == 256 ? 2 : 1;
  using Tile = ProjectionTile<Ratio, kRows, Tokens>;
  using Mma = Wgmma<cute::bfloat16_t, Tokens>;

  struct Barriers {
    uint64_t full[kMaxStages], empty[kMaxStages];
  };

  CSAKIT_DEVICE Product(const Tile& tile, const Sources& sources, Barriers& barriers)
      : tile_(tile), sources_(sources), barriers_(barriers), memory_(dynamic_shared<kTileAlignment>()) {
    first_step_ = block_index() * sources.steps_per_part;
    steps_ = lesser(sources.steps_per_part, sources.steps - first_step_);
  }

  /// One thread calls.
  CSAKIT_DEVICE void prepare() const {
    for (const CUtensorMap* map : {&sources_.hidden, maps(), maps() + 1}) cute::prefetch_tma_descriptor(map);
#pragma unroll 1
    for (int stage = 0; stage < sources_.stages; ++stage) {
      Full::init(&barriers_.full[stage], 1);
      Empty::init(&barriers_.empty[stage], kThreads / 32 * kSharing);
    }
    cutlass::arch::fence_barrier_init();
  }

  /// One thread calls.
  CSAKIT_DEVICE void start() const {
#pragma unroll 1
    for (int step = 0; step < lesser(steps_, sources_.stages); ++step) fetch(step, step);
  }

  /// Leaves this block's sums in shared memory. A barrier must follow.
  CSAKIT_DEVICE float* run() const {
    typename Mma::Sums sums;
    const int group = uniform(thread_index() / 128);
    int stage = 0, phase = 0, last_stage = 0, last_phase = 0;
    for (int step = 0; step < steps_; ++step) {
      const TileSlab a = TileSlab::at(buffer(stage)) + group * 64 * kTileRowBytes;
      const TileSlab b = TileSlab::at(buffer(stage)) + kRows * kTileRowBytes;
      Full::wait(&barriers_.full[stage], phase);
      Mma::begin(sums);
      CSAKIT_UNROLL
      for (int i = 0; i < 4; ++i) Mma::add(sums, a + 32 * i, b + 32 * i, step + i > 0);
      Mma::commit();
      Mma::template wait<1>(sums);
      if (step > 0) refill(last_stage, last_phase, step - 1 + sources_.stages);
      last_stage = stage, last_phase = phase;
      if (++stage == sources_.stages) stage = 0, phase ^= 1;
    }
    Mma::template wait<0>(sums);
    __syncthreads();  // The sums take the place of the operands.
    auto* to = reinterpret_cast<float*>(memory_);
    CSAKIT_UNROLL
    for (int n = 0; n < Tokens / 8; ++n) Tile::store(to, 16 * warp_index(), 8 * n, sums + 4 * n);
    return to;
  }

 private:
  using Full = cutlass::arch::ClusterTransactionBarrier;
  using Empty = cutlass::arch::ClusterBarrier;

  CSAKIT_DEVICE const CUtensorMap* maps() const { return sources_.weights[tile_.branch_index]; }
  CSAKIT_DEVICE uint8_t* buffer(int stage) const { return memory_ + stage * kStageBytes; }

  CSAKIT_DEVICE void fetch(int stage, int step) const {
    constexpr auto kHint = static_cast<uint64_t>(Eviction::kNormal);
    const int column = (first_step_ + step) * kDepth;
    uint64_t* full = &barriers_.full[stage];
    Full::arrive_and_expect_tx(full, kStageBytes);
    for (int i = 0; i < 2; ++i) {
      cute::SM90_TMA_LOAD_3D::copy(maps() + i, full, static_cast<uint64_t>(tile_.projection.eviction),
                                   buffer(stage) + i * kRows / 2 * kTileRowBytes, column, tile_.first_channel, 0);
    }
    const int token = blockIdx.y % kSharing * (Tokens / kSharing);
    uint8_t* to = buffer(stage) + (kRows + token) * kTileRowBytes;
    if constexpr (kSharing == 1) {
      cute::SM90_TMA_LOAD_3D::copy(&sources_.hidden, full, kHint, to, column, tile_.first_token, 0);
    } else {
      cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&sources_.hidden, full, (1 << kSharing) - 1, kHint, to, column,
                                             tile_.first_token + token, 0);
    }
  }

  /// This warp has finished with a stage. Once all have, in every block that shares it, it takes a later step.
  CSAKIT_DEVICE void refill(int stage, int phase, int step) const {
    if (step >= steps_) return;
    if constexpr (kSharing == 1) {
      if (lane_index() == 0) Empty::arrive(&barriers_.empty[stage]);
    } else {
      Empty::arrive(&barriers_.empty[stage], lane_index() % kSharing, lane_index() < kSharing);
    }
    // The last warpgroup's products end last, so its thread waits least.
    if (thread_index() == kThreads - 32) {
      Empty::wait(&barriers_.empty[stage], phase);
      fetch(stage, step);
    }
    __syncwarp();
  }

  const Tile& tile_;
  const Sources& sources_;
  Barriers& barriers_;
  uint8_t* memory_;
  int first_step_, steps_;
};

/// Replaces this block's sums for its own segment by those of the whole cluster.
template <class Tile>
CSAKIT_DEVICE void gather_sums(const Tile& tile, float* sums) {
  const int split = static_cast<int>(gridDim.x);
#pragma unroll 2
  for (int token = tile.begin + warp_index(); token < tile.end; token += block_threads() / 32) {
    float* mine = sums + (token - tile.first_token) * Tile::kSumStride + 4 * lane_index();
    float4 parts[kMaxSplit];
    CSAKIT_UNROLL
    for (int part = 0; part < kMaxSplit; ++part) parts[part] = load_from_block(mine, part, part < split);
    Floats<4> total = bits_as<Floats<4>>(parts[0]);
    CSAKIT_UNROLL
    for (int part = 1; part < kMaxSplit; ++part) total = total + bits_as<Floats<4>>(parts[part]);
    total.store(mine);
  }
}

// A lean block has so few registers that it fits beside the scorer's. Its epilogue spills, which scoring hides.
template <int Ratio, int Tokens, bool Lean>
__global__ void __launch_bounds__(2 * kRows, Lean            ? 4
                                             : Tokens == 256 ? 1
                                                             : 2)
    project_kernel(const __grid_constant__ Projection projection, const __grid_constant__ Sources sources) {
  using Kernel = Product<Ratio, Tokens>;
  __shared__ typename Kernel::Tile::Shared shared;
  __shared__ typename Kernel::Barriers barriers;
  const typename Kernel::Tile tile(projection);
  const Kernel product(tile, sources, barriers);
  const bool split = gridDim.x > 1;
  const bool producer = thread_index() == Kernel::kThreads - 32;

  if (producer) product.prepare(), tile.clear(shared);
  if constexpr (Kernel::kSharing > 1) cluster_barrier();
  __syncthreads();
  tile.follow_previous();
  if (producer) product.start();
  tile.find_jobs(shared, Team::block());
  __syncthreads();
  tile.prefetch_state(shared, Team::block());

  float* sums = product.run();
  if (split) {
    cluster_barrier();
    gather_sums(tile, sums);
    cluster_arrive();
  }
  __syncthreads();
  tile.pool(shared, sums, Team::block(), [] {});
  tile.conclude(shared, sums);
  if (split) cluster_wait();  // No block may end while another reads its sums.
  tile.end_after_previous();
}

/// Larger clusters would put two blocks on some multiprocessors, and leave the scorer no room there.
constexpr int kLeanSplit = 4;

template <int Ratio, int Tokens, bool Lean = false>
void project(const CompressParams& params, const Context& context) {
  using Kernel = Product<Ratio, Tokens>;
  const int tokens = params.plan.tokens;
  const int tiles = Projection::columns_of(params) / kRows * ceil_div(tokens, Tokens);
  const int steps = ceil_div(params.hidden_size, kDepth);
  const int most_parts = params.batch_invariant || Kernel::kSharing > 1 ? 1 : Lean ? kLeanSplit : kMaxSplit;
  const int steps_per_part = ceil_div(steps, clamped(multiprocessors(context) / tiles, 1, most_parts));
  const int split = ceil_div(steps, steps_per_part);
  // Clusters need not fit the GPU evenly, so two of their blocks must fit a multiprocessor.
  const int stages = ((Lean ? 144 : split > 1 ? 96 : 192) << 10) / Kernel::kStageBytes;
  const Projection projection = Projection::of(params, kRows, Tokens, split);
  Sources sources{.hidden = tile_map(params.hidden, params.hidden_size, tokens, 1, Tokens / Kernel::kSharing),
                  .weights = {},
                  .stages = stages,
                  .steps = steps,
                  .steps_per_part = steps_per_part};
  for (int i = 0; i < params.branch_count; ++i) {
    const BranchParams& branch = params.branches[i];
    const auto map = [&](const Rows& matrix) {
      return tile_map(matrix, params.hidden_size, branch.width, branch.halves, Kernel::Tile::kChannels);
    };
    sources.weights[i][0] = map(branch.wkv);
    sources.weights[i][1] = map(branch.wgate);
  }
  Grid grid = projection.grid(Kernel::kThreads,
                              kTileAlignment + greater(stages * Kernel::kStageBytes, Kernel::Tile::kSumBytes));
  grid.cluster = split;
  grid.cluster_y = Kernel::kSharing;
  launch_kernel(project_kernel<Ratio, Tokens, Lean>, grid, context, projection, sources);
  projection.launch_rest(context);
}

}  // namespace

template <>
void multiply_tiles<kTarget>(const CompressParams& params, const Context& context) {
  const int tokens = params.plan.tokens;
  const int wide_tiles = Projection::columns_of(params) / kRows * ceil_div(tokens, 256);
  const int narrow_tiles = Projection::columns_of(params) / kRows * ceil_div(tokens, 64);
  if (params.beside_scorer && narrow_tiles <= multiprocessors(context)) return project<4, 64, true>(params, context);
  with_ratio(params.plan, [&]<int Ratio>() {
    if (tokens <= 64) return project<Ratio, 64>(params, context);
    if (2 * wide_tiles <= multiprocessors(context)) return project<Ratio, 128>(params, context);
    project<Ratio, 256>(params, context);
  });
}

}  // namespace csakit
