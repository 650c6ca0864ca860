// Chooses top-k's blocks and clusters from the shape of a call.
#include <bit>

#include "csakit/select.h"
#include "select/row_maxima.cuh"
#include "select/topk_kernel.cuh"

namespace csakit {
namespace {

/// Plain picks through a page table, for aligned rows that start at column 0 and have dense int32 lengths.
struct UsualTopk {
  CSAKIT_HD static void fix(auto& params, const auto& fix) {
    fix(params.pool, 1), fix(params.seq_lens.data, nullptr), fix(params.offsets.data, nullptr);
    fix(params.table.present, true), fix(params.aligned, true);
    fix(params.extents.starts.data, nullptr), fix_dense_int32(params.extents.lengths, fix);
    fix(params.extents.requests.data, nullptr);
  }
};

/// Whether the device can run the kernel in clusters of more than the 8 blocks that all can.
template <class... Args>
bool allow_cluster(void (*kernel)(Args...), const Grid& grid, const Context& context) {
  const DeviceScope scope(context);
  const cudaLaunchConfig_t config{dim3(grid.cluster), dim3(grid.threads), 0, nullptr, nullptr, 0};
  int most = 0;
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  check_cuda(cudaOccupancyMaxPotentialClusterSize(&most, kernel, &config));
  return grid.cluster <= most;
}

/// Returns false, having launched nothing, if the device has no cluster of that many blocks.
template <int Threads, class T, class Usual, class Blocks = OneBlock>
bool launch_topk(const TopkParams& params, const Context& context, int blocks = 1) {
  static_assert(ScoreArray<512>::kCapacity >= 4 * kMaxTopk);
  static_assert(dynamic_bytes<Threads, T, Blocks>(kMaxTopk) + sizeof(RowPlan<T>) + sizeof(Guess) +
                    sizeof(BlockSelect<Threads, OneBlock>) <=
                kSharedBytes);
  constexpr int kHalfMultiprocessor = 110 << 10;  // With the static memory.
  const auto kernel = topk_kernel<Threads, T, Usual, Blocks>;
  Grid grid{.blocks = int64_t{params.rows} * blocks,
            .threads = Threads,
            .shared_bytes = dynamic_bytes<Threads, T, Blocks>(params.k),
            .cluster = blocks};
  // Single blocks that start early all go to the first multiprocessor with room, unless each takes most of it.
  if (kHopper && blocks == 1 && params.rows > 1 && params.rows <= multiprocessors(context)) {
    grid.shared_bytes = greater(grid.shared_bytes, kHalfMultiprocessor);
  }
  if (blocks > 8 && !allow_cluster(kernel, grid, context)) return false;
  launch_kernel(kernel, grid, context, params);
  return true;
}

/// Gives each row a cluster, if there are few and they are long. Returns whether it did.
template <class Usual>
bool launch_clusters(const TopkParams& params, const Context& context) {
  constexpr int kSmall = ScoreArray<256>::kCapacity;
  const int longest = params.extents.max_length;
  if (longest <= kSmall || params.k > kSmall / 4) return false;
  // In a step, many clusters delay the kernels that start beside them by more than they gain.
  if (params.release_early && params.rows > 8) return false;
  const auto room = static_cast<int>(std::bit_floor<uint32_t>(multiprocessors(context) / params.rows));
  const auto whole = static_cast<int>(std::bit_ceil<uint32_t>(longest) / kSmall);
  // Over more than half of the multiprocessors, some blocks share one. That pays only if it saves a level, and not
  // beside a scorer. Nor does a pair of blocks beat one of twice the size.
  constexpr int kMost = Cluster<256>::kMostBlocks;
  const int blocks = lesser(clamped(room / 2, params.scored ? 0 : lesser(room, whole), 2 * whole), kMost);
  if (blocks < 2 || (whole == 2 && blocks == 2 && !params.scored)) return false;
  if (blocks >= whole) return launch_topk<256, float, Usual, Cluster<256>>(params, context, blocks);
  // Only the smaller blocks have room to start beside a scorer's. For many rows `maxima_kernel` is as fast.
  if (params.scored || 2 * blocks < whole || (params.maxima && blocks < kMost)) return false;
  return launch_topk<512, float, Usual, Cluster<512>>(params, context, blocks);
}

template <class T, class Usual>
void launch_for(const TopkParams& params, const Context& context) {
  const int longest = params.extents.max_length;
  const bool few = params.rows <= multiprocessors(context);
  if constexpr (kHopper && sizeof(T) == 4) {
    if (launch_clusters<Usual>(params, context)) return;
  }
  // Each warp repeats a level's fixed work, so the smallest block wins, unless it takes more levels.
  if constexpr (sizeof(T) == 4) {
    // It is compiled for any options only, which usual calls make up for once they need a second wave of blocks.
    const int least_rows = (std::is_same_v<Usual, AnyOptions> ? 1 : 4) * multiprocessors(context);
    if (params.rows > least_rows && greater(longest, 4 * params.k) <= ScoreArray<128>::kCapacity) {
      launch_topk<128, T, AnyOptions>(params, context);
      return;
    }
  }
  const int spans = greater(params.k * kMaximaSpan, few && params.maxima ? longest / kMaximaSpan : 0);
  // With a multiprocessor to itself, a larger block saves a level, or streams a long row faster.
  const bool one_level = longest > ScoreArray<256>::kCapacity && longest <= ScoreArray<512>::kCapacity;
  const bool larger = few && !params.maxima && (one_level || longest >= 65536);
  const bool small = spans <= ScoreArray<256>::kCapacity && !larger;
  if (params.maxima && !params.scored) {
    launch_maxima<T, Usual>(params, small ? ScoreArray<256>::kCapacity : ScoreArray<512>::kCapacity, context);
  }
  if (small) {
    launch_topk<256, T, Usual>(params, context);
  } else {
    launch_topk<512, T, Usual>(params, context);
  }
}

}  // namespace

template <>
void reserve_scratch<kTarget>(TopkParams& params, const Context& context, Arena& arena) {
  if (params.extents.max_length <= 32768 || params.rows > multiprocessors(context)) return;
  const int64_t row_bytes = round_up(params.extents.max_length, 4 * kMaximaSpan) / kMaximaSpan * int64_t{4};
  params.maxima = {arena.take<uint8_t>(params.rows * row_bytes), row_bytes, 0, params.scores.dtype};
}

template <>
void launch<kTarget>(const TopkParams& given, const Context& context) {
  TopkParams params = given;
  const auto offsets = reinterpret_cast<uintptr_t>(params.scores.data) | params.scores.stride;
  params.aligned = params.scored || (offsets % (4 * size_of(params.scores.dtype)) == 0 &&
                                     params.extents.width % 4 == 0 && !params.extents.starts);
  if (params.scores.dtype != DType::kF32) return launch_for<uint16_t, AnyOptions>(params, context);
  with_usual<UsualTopk>(params, [&]<class Usual>() { launch_for<float, Usual>(params, context); });
}

}  // namespace csakit
