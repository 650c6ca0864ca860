// Attention for blocks of 64 heads, on wgmma.
//
// Maths:   for each tile of 64 entries E: logits = Q E^T, then sums = sums * rescale + weights E.
// Traffic: a tile's products take 2048 cycles, and read shared memory for 1536. Bringing a tile there takes the same
//          path for about 1400 more if it is FP8. In bf16 it takes 512, but 64 KB a tile are nearly all that L2 gives.
// Threads: a block for each multiprocessor, which takes tasks in turn. One warpgroup loads the entries. The leader
//          makes the logits and the weights, and sums the first 256 channels. The follower sums the others, a softmax
//          later; it also finds the entries and prepares the queries. Thread i of the leader hands its weights to
//          thread i of the follower.
#include "attend/wide_finder.cuh"
#include "attend/wide_leader.cuh"
#include "attend/wide_loader.cuh"

namespace csakit {
namespace {

template <bool Clustered>
CSAKIT_DEVICE void follow(const AttendParams& params, const HeadMaps& maps, Shared& shared, const Lists& plain) {
  const QueryLoader queries(params, maps, shared);
  Finder finder(params, plain, shared, uniform<int>(params.reads_plain()) != 0);
  uint32_t tile = 0;
#pragma unroll 1
  for (uint32_t round = 0; has_task(round, params); ++round) {
    const bool more = !Clustered && has_task(round + 1, params);
    Sums<1, Clustered> sums;
    float factors[2];
    for (bool first = true, last = false; !last; first = false, ++tile) {
      finder.find_through(tile + kRing - 1);
      if (first) shared.multiplied.wait(tile);  // Some thread must wait for each phase of a barrier.
      shared.weighed.wait(tile);
      last = __any_sync(kWholeWarp, shared.listed(tile).summary.place == Place::kLast);
      const Shared::Weights& handed = shared.weights[tile % 2];
      const float rescales[2] = {handed.rescales[team_row()], handed.rescales[team_row() + 8]};
      if (last) factors[0] = handed.output_factors[team_row()], factors[1] = handed.output_factors[team_row() + 8];
      Words<4> weights[4];
      CSAKIT_UNROLL
      for (int step = 0; step < 4; ++step) weights[step] = Words<4>::load(&handed.pieces[step][team_thread()]);
      if (!first && __any_sync(kWholeWarp, rescales[0] != 1 || rescales[1] != 1)) sums.rescale(rescales);
      // This product waits for the leader's next softmax, which leaves the tensor cores idle.
      if (!last) shared.multiplied.wait(tile + 1);
      CSAKIT_UNROLL
      for (int step = 0; step < 4; ++step) sums.add(shared, tile, step, weights[step].at, first);
      sums.wait();
      if (!last) shared.emptied[1].arrive(tile);
    }
    if (more) queries.finish(round + 1);
    sums.store(params, maps, shared, tile - 1, task_of(round, params), factors);
    if (Clustered) return cute::tma_store_wait<0>();
    __syncwarp();
    sums.release(shared, tile - 1);
  }
}

/// A block of a cluster has one task.
template <bool Clustered>
__global__ void __launch_bounds__(3 * kTeam, 1)
    wide_attention_kernel(const __grid_constant__ AttendParams params, const __grid_constant__ HeadMaps maps,
                          const __grid_constant__ Lists plain) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared<kTileAlignment>());
  const int team = uniform(static_cast<int>(threadIdx.x / kTeam));
  if (thread_index() == 0) {
    cute::prefetch_tma_descriptor(&maps.queries);
    cute::prefetch_tma_descriptor(&maps.output);
    shared.init();
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  if (!params.settled_queries || params.partials.shares != nullptr) wait_for_previous();
  if (params.partials.shares != nullptr && uniform(task_of(0, params).splits) == 0) return;
  if (team == 0) {
    set_registers<216, 168>();
    Leader<Clustered>(params, maps, shared).run();
  } else if (team == 1) {
    set_registers<184, 168>();
    follow_previous();  // All else waits for the entries that this team finds.
    follow<Clustered>(params, maps, shared, plain);
  } else {
    set_registers<104, 168>();
    uniform<int>(params.reads_plain()) != 0 ? load_entries<Format::kBf16>(shared) : load_entries<Format::kFp8>(shared);
  }
}

/// A copy takes `box_heads` heads of `box_groups` groups, and leaves each group as an operand tile.
CUtensorMap head_map(const Rows& rows, const AttendParams& params, uint32_t box_heads, uint32_t box_groups) {
  // A dimension of one may have any stride.
  const auto stride = [](int size, int64_t bytes) { return static_cast<uint64_t>(size > 1 ? bytes : 2 * kEntryWidth); };
  return swizzled_map<4>(
      rows.data, {kEntryGroup, static_cast<uint64_t>(params.heads), kGroups, static_cast<uint64_t>(params.tokens)},
      {stride(params.heads, rows.inner_stride), kTileRowBytes, stride(params.tokens, rows.stride)},
      {kEntryGroup, box_heads, box_groups, 1});
}

}  // namespace

template <>
void launch_wide_attention<kTarget>(const AttendParams& params, const Lists& plain, const Context& context) {
  constexpr int kBytes = kTileAlignment + sizeof(Shared);
  static_assert(kBytes <= kSharedBytes);
  const auto kernel = params.partials.clustered ? wide_attention_kernel<true> : wide_attention_kernel<false>;
  // Shares of live lengths are uneven, so each gets a block of its own.
  const int64_t tasks = Task::count<kWideHeads>(params);
  const int64_t blocks = params.partials.shares != nullptr ? tasks : lesser<int64_t>(tasks, multiprocessors(context));
  const HeadMaps maps{head_map(params.queries, params, kWideHeads, kGroups),
                      head_map(params.output, params, 16, kHalfGroups)};
  Grid grid{blocks, 3 * kTeam, kBytes};
  if (params.partials.clustered) {
    grid.blocks = params.partials.count;
    grid.blocks_y = ceil_div(params.heads, kWideHeads);
    grid.cluster = params.partials.splits;
  }
  launch_kernel(kernel, grid, context, params, maps, plain);
}

}  // namespace csakit
