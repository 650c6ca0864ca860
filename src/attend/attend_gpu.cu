// Chooses attention's kernels, and how to divide the lists among their blocks.
#include "attend/expand.cuh"
#include "attend/merge.cuh"
#include "attend/narrow.cuh"
#include "attend/shares.cuh"

namespace csakit {
namespace {

/// With more tiles than this for each multiprocessor, wider blocks are worth their slower start.
constexpr int kMostNarrowTiles = kHopper ? 8 : 12;
/// Where a block could have this many slots, following the live lengths is worth a launch.
constexpr int kLeastSharedSlots = 1024;
constexpr int kLargestCluster = 4;
/// A cluster lies in one of up to eight groups of multiprocessors, each of which may have two left over.
constexpr int kStrandedProcessors = 16;
/// A merge through L2 takes about this many wide tiles longer than one in a cluster.
constexpr int kMergeTiles = 2;
/// Decoded entries must stay in L2, and each be read this often.
constexpr int kMostExpanded = 36 << 10, kLeastUses = 16;
/// For each token, which bounds the cost beside short live lists.
constexpr int kMostExpandedEach = 64;
/// Marking the listed runs takes about 10 us, which are lost if they are too many. So a multiprocessor must have this
/// many wide tiles.
constexpr int kLeastMarkedTiles = 75;

/// Whether Hopper's copy engine takes these strides.
bool ascending(const Rows& rows, const AttendParams& params) {
  return (params.tokens == 1 || rows.stride > 0) && (params.heads == 1 || rows.inner_stride > 0);
}

/// The widest blocks that still give most multiprocessors work, since each block decodes its entries anew.
int choose_block_heads(const AttendParams& params, int processors) {
  if (kHopper && !(ascending(params.queries, params) && ascending(params.output, params))) return kNarrowHeads;
  // Even with few heads, Hopper's wide blocks win once each takes several tasks.
  const bool many = kHopper && !params.batch_invariant && params.tokens > 2 * processors;
  const int widest = params.heads <= kNarrowHeads && !many ? kNarrowHeads : kWideHeads;
  const int64_t narrow_tiles =
      int64_t{params.tokens} * ceil_div(params.heads, kNarrowHeads) * params.lists.most_slots() / kNarrowTile;
  return params.batch_invariant || narrow_tiles > int64_t{kMostNarrowTiles} * processors ? widest : kNarrowHeads;
}

/// How many runs of entries it pays to decode first.
uint32_t expanded_runs(const AttendParams& params, int processors) {
  const Lists& lists = params.lists;
  const int64_t each =
      lesser(lists.most_slots() / kLeastUses, kMostExpandedEach) * int64_t{ceil_div(params.heads, kWideHeads)};
  const auto room = static_cast<uint32_t>(lesser<int64_t>(params.tokens * each, kMostExpanded) / kRunEntries);
  const int64_t tiles = int64_t{params.tokens} * ceil_div(params.heads, kWideHeads) * lists.most_slots() / kWideTile;
  // Fewer tokens may well be a decode step.
  const bool marks =
      !params.decoding && params.tokens > 3 * processors && tiles >= int64_t{kLeastMarkedTiles} * processors;
  return marks || runs_of(lists.list[0]) + runs_of(lists.list[1]) <= room ? room : 0;
}

/// The blocks of a cluster that should share each task, in place of `splits` blocks and a merge. Otherwise one.
int cluster_for(const AttendParams& params, int splits, int processors) {
  if (!on_wgmma(params)) return 1;
  const int64_t tasks = int64_t{params.tokens} * ceil_div(params.heads, kWideHeads);
  const int tiles = ceil_div(params.lists.most_slots(), kWideTile);
  for (int size = kLargestCluster; size > 1; --size) {
    if (tasks * size > processors - (size > 2 ? kStrandedProcessors : 0) || tiles < 2 * size) continue;
    return ceil_div(tiles, size) <= ceil_div(tiles, splits) + kMergeTiles ? size : 1;
  }
  return 1;
}

/// Divides the lists, and takes the memory for that.
void reserve_shares(AttendParams& params, int processors, Arena& arena) {
  Partials& partials = params.partials;
  const int head_blocks = ceil_div(params.heads, params.block_heads);
  // Two narrow blocks on a multiprocessor slow each other, which only long shares make up for.
  const bool paired = params.block_heads == kNarrowHeads && 4 * params.tokens * int64_t{head_blocks} > processors;
  const int room = (paired ? 2 : 1) * processors / head_blocks;
  const int slots = params.lists.most_slots();
  partials.splits = splits_for(params, ceil_div(slots, tile_slots(params)), room / params.tokens);
  partials.count = params.tokens * partials.splits;
  int64_t results = partials.splits > 1 ? params.partial(partials.count, 0) : 0;

  // Beyond one block for each multiprocessor, blocks that take tasks in turn are faster on even lengths.
  const int least_slots = kLeastSharedSlots * (params.tokens > room ? 2 : 1);
  const int64_t most_results = params.partial(lesser(room, params.tokens * kMaxSplits), 0);
  // With room for a multiple of 32 each, the shares and the spans leave no gaps in the arena.
  const int64_t listed = round_up(params.tokens + room, 32);
  const int64_t most_bytes = most_results * int64_t{kEntryWidth * sizeof(float) + sizeof(Softmax)} +
                             listed * int64_t{sizeof(ListShare) + sizeof(ShareSpan)};
  const Lists& lists = params.lists;
  const int varying_slots = lists.list[1].lengths ? slots : lists.list[0].lengths ? lists.first_slots : 0;
  if (params.tokens > 1 && params.tokens <= kMostSharingTokens && varying_slots / partials.splits >= least_slots &&
      arena.available_or(most_bytes) >= most_bytes) {
    partials.room = room;
    partials.count = params.tokens + room;
    partials.shares = arena.take<ListShare>(listed);
    partials.spans = arena.take<ShareSpan>(listed);
    results = most_results;
  }
  if (const int cluster = cluster_for(params, partials.splits, processors); cluster > 1 && partials.room == 0) {
    partials.clustered = true;
    partials.splits = cluster;
    partials.count = params.tokens * cluster;
    return;
  }
  if (results == 0) return;
  partials.sums = arena.take<float>(results * kEntryWidth);
  partials.softmaxes = arena.take<Softmax>(results);
}

}  // namespace

template <>
void reserve_scratch<kTarget>(AttendParams& params, const Context& context, Arena& arena) {
  const int processors = multiprocessors(context);
  params.block_heads = choose_block_heads(params, processors);
  params.partials.count = params.tokens;
  if (!params.batch_invariant) reserve_shares(params, processors, arena);
  if (params.format == Format::kFp8 && params.block_heads == kWideHeads)
    reserve_rows(params, expanded_runs(params, processors), arena);
}

template <>
void launch<kTarget>(const AttendParams& params, const Context& context) {
  if (params.expansion.room > 0) launch_expansion(params, context);
  if (params.partials.shares != nullptr) launch_kernel(share_kernel, {.threads = kMostSharingTokens}, context, params);
  if (params.block_heads == kWideHeads) {
    launch_wide_attention<kTarget>(params, plain_lists(params), context);
  } else if (params.format == Format::kFp8) {
    launch_narrow_attention<Format::kFp8>(params, context);
  } else {
    launch_narrow_attention<Format::kBf16>(params, context);
  }
  if (params.partials.sums != nullptr) launch_merge(params, context);
}

}  // namespace csakit
