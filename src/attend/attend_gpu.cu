// Chooses attention's kernel and how far to split the lists, and merges the splits.
#include "attend/narrow.cuh"

namespace csakit {
namespace {

constexpr int kMaxSplits = 32;
/// With more tiles than this for each multiprocessor, wider blocks are worth their slower start.
constexpr int kMostNarrowTiles = 8;
constexpr int kMergeChannels = 4;
constexpr int kMergeThreads = kEntryWidth / kMergeChannels;

// Maths:   a head's output is the sum of its splits' sums, each times 2^(its base - the largest), over the total.
// Traffic: 2 KB a head and split, from L2; bound by latency, so all loads of a batch are in flight together.
// Threads: a block for each head. In every warp, lane s weighs split s.
template <int Batch>
__global__ void __launch_bounds__(kMergeThreads, 4) merge_kernel(const __grid_constant__ AttendParams params) {
  const int token = block_index();
  const int head = static_cast<int>(blockIdx.y);
  const int splits = params.partials.splits;
  const int channels[2] = {channel_of_partial(params.block_heads, thread_index(), 0),
                           channel_of_partial(params.block_heads, thread_index(), 1)};
  const int64_t first = params.partial(token, head, 0);
  // The kernel before has itself waited, so the call's arguments can be read at once.
  release_next();
  const bool turns = params.unrotate && channels[0] >= kEntryWidth - kRopeWidth;
  float angles[kMergeChannels];
  if (turns) {
    const float* row = params.angles(token);
    CSAKIT_UNROLL
    for (int i = 0; i < 2; ++i) load_floats<2>(row, DType::kF32, channels[i] % kRopeWidth, angles + 2 * i);
  }
  const float sink = params.sink_of(head);
  wait_for_previous();

  const Softmax mine = lane_index() < splits ? params.partials.softmaxes[first + lane_index()] : Softmax();
  float parts[Batch][kMergeChannels];
  const auto load_from = [&](int begin) {
    CSAKIT_UNROLL
    for (int i = 0; i < Batch; ++i) {
      const float* sums = params.partials.sums + (first + lesser(begin + i, splits - 1)) * kEntryWidth;
      load_floats<kMergeChannels>(sums, DType::kF32, thread_index() * kMergeChannels, parts[i]);
    }
  };
  load_from(0);
  Softmax all{max_of_lanes<32>(mine.top), max_of_lanes<32>(mine.base), 0};
  const float weight = lane_index() < splits ? two_to(mine.base - all.base) : 0;
  all.total = sum_of_lanes<32>(mine.total * weight);
  float values[kMergeChannels] = {};
  for (int begin = 0;;) {
    CSAKIT_UNROLL
    for (int i = 0; i < Batch; ++i) {
      const float factor = lane_value(weight, begin + i);
      CSAKIT_UNROLL
      for (int j = 0; j < kMergeChannels; ++j) values[j] = fmaf(parts[i][j], factor, values[j]);
    }
    if (begin += Batch; begin >= splits) break;
    load_from(begin);
  }
  const float factor = AttendParams::output_factor(all, sink);
  CSAKIT_UNROLL
  for (float& value : values) value *= factor;
  if (turns) turn_pairs<kMergeChannels>(values, angles, -1);
  // Back in order, so that the output is stored in whole sectors.
  alignas(8) __shared__ uint32_t pairs[kEntryWidth / 2];
  CSAKIT_UNROLL
  for (int i = 0; i < 2; ++i) pairs[channels[i] / 2] = to_bf16_pair(values[2 * i], values[2 * i + 1]);
  __syncwarp();
  Words<2>::load(pairs + 2 * thread_index())
      .store_aligned(params.output.row<uint32_t>(token, head) + 2 * thread_index());
  if (thread_index() == 0) params.store_statistics(token, head, all);
}

/// On Hopper a padded wide block is faster. Elsewhere, bf16 entries would need too much shared memory.
constexpr bool takes_32_heads(Format format) { return !kHopper && format == Format::kFp8; }

/// The widest blocks that still give most multiprocessors work, since each block decodes its entries anew.
int choose_block_heads(const AttendParams& params, int processors) {
  const int widest = params.heads <= 16 ? 16 : kHopper ? kWideHeads : takes_32_heads(params.format) ? 32 : 16;
  const int64_t narrow_tiles =
      int64_t{params.tokens} * ceil_div(params.heads, 16) * params.lists.most_slots() / kNarrowTile;
  return params.batch_invariant || narrow_tiles > int64_t{kMostNarrowTiles} * processors ? widest : 16;
}

template <Format F>
void launch_blocks(const AttendParams& params, const Context& context) {
  if constexpr (kHopper) {
    if (params.block_heads == kWideHeads) return launch_wide_attention(params, context);
  }
  if constexpr (takes_32_heads(F)) {
    if (params.block_heads == 32) return launch_narrow_attention<F, 32>(params, context);
  }
  launch_narrow_attention<F, 16>(params, context);
}

}  // namespace

template <>
void reserve_scratch<kTarget>(AttendParams& params, const Context& context, Arena& arena) {
  const int processors = multiprocessors(context);
  params.block_heads = choose_block_heads(params, processors);
  if (params.batch_invariant) return;
  const int tiles = ceil_div(params.lists.most_slots(), params.block_heads == kWideHeads ? 64 : kNarrowTile);
  const int room =
      processors * (params.block_heads == 16 ? 2 : 1) / (params.tokens * ceil_div(params.heads, params.block_heads));
  // Halving a wide block's list saves less than merging its sums costs.
  if (params.block_heads == kWideHeads && room < 3) return;
  const int tiles_each = greater(ceil_div(tiles, clamped(room, 1, kMaxSplits)), 2);
  Partials& partials = params.partials;
  partials.splits = greater(ceil_div(tiles, tiles_each), 1);
  if (partials.splits == 1) return;
  const int64_t count = params.partial(params.tokens, 0, 0);
  partials.sums = arena.take<float>(count * kEntryWidth);
  partials.softmaxes = arena.take<Softmax>(count);
}

template <>
void launch<kTarget>(const AttendParams& params, const Context& context) {
  if (params.format == Format::kFp8) {
    launch_blocks<Format::kFp8>(params, context);
  } else {
    launch_blocks<Format::kBf16>(params, context);
  }
  if (params.partials.splits == 1) return;
  const auto kernel = params.partials.splits <= 4 ? merge_kernel<4> : merge_kernel<16>;
  launch_kernel(kernel, {.blocks = params.tokens, .threads = kMergeThreads, .blocks_y = params.heads}, context, params);
}

}  // namespace csakit
