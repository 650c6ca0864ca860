// Chooses attention's kernels, and how to divide the lists among their blocks.
#include "attend/expand.cuh"
#include "attend/merge.cuh"
#include "attend/narrow.cuh"
#include "attend/shares.cuh"

namespace csakit {
namespace {

/// With more tiles than this for each multiprocessor, wider blocks are worth their slower start.
constexpr int kMostNarrowTiles = kHopper ? 8 : 40;
/// Where a block could have this many slots, following the live lengths is worth a launch.
constexpr int kLeastSharedSlots = 1024;
/// Decoded entries must stay in L2, and each be listed this often.
constexpr int kMostExpanded = 24 << 10, kLeastUses = 16;
/// For each token, which bounds the cost beside short live lists.
constexpr int kMostExpandedEach = 64;

/// Whether Hopper's copy engine takes these strides.
bool ascending(const Rows& rows, const AttendParams& params) {
  return (params.tokens == 1 || rows.stride > 0) && (params.heads == 1 || rows.inner_stride > 0);
}

/// The widest blocks that still give most multiprocessors work, since each block decodes its entries anew.
int choose_block_heads(const AttendParams& params, int processors) {
  // On the portable path, bf16 entries would need too much shared memory.
  const bool served =
      kHopper ? ascending(params.queries, params) && ascending(params.output, params) : params.format == Format::kFp8;
  if (!served) return kNarrowHeads;
  // Even with few heads, Hopper's wide blocks win once each takes several tasks.
  const bool many = kHopper && !params.batch_invariant && params.tokens > 2 * processors;
  const int widest = params.heads <= (kHopper ? 1 : 2) * kNarrowHeads && !many ? kNarrowHeads : kWideHeads;
  const int64_t narrow_tiles =
      int64_t{params.tokens} * ceil_div(params.heads, kNarrowHeads) * params.lists.most_slots() / kNarrowTile;
  return params.batch_invariant || narrow_tiles > int64_t{kMostNarrowTiles} * processors ? widest : kNarrowHeads;
}

/// Whether decoding the whole caches first pays.
bool repeats_entries(const AttendParams& params) {
  const int64_t entries = params.lists.cached_entries();
  return entries <= kMostExpanded &&
         entries <= int64_t{params.tokens} * lesser(params.lists.most_slots() / kLeastUses, kMostExpandedEach);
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
  if (params.lists.list[1].lengths && params.tokens > 1 && params.tokens <= kMostSharingTokens &&
      slots / partials.splits >= least_slots && arena.available_or(most_bytes) >= most_bytes) {
    partials.room = room;
    partials.count = params.tokens + room;
    partials.shares = arena.take<ListShare>(listed);
    partials.spans = arena.take<ShareSpan>(listed);
    results = most_results;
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
  if (params.format == Format::kFp8 && on_wgmma(params) && repeats_entries(params)) reserve_rows(params, arena);
}

template <>
void launch<kTarget>(const AttendParams& params, const Context& context) {
  if (params.expands) launch_expansion(params, context);
  if (params.partials.shares != nullptr) launch_kernel(share_kernel, {.threads = kMostSharingTokens}, context, params);
  if (params.block_heads == kWideHeads) {
    launch_wide_attention<kTarget>(params, context);
  } else if (params.format == Format::kFp8) {
    launch_narrow_attention<Format::kFp8>(params, context);
  } else {
    launch_narrow_attention<Format::kBf16>(params, context);
  }
  if (params.partials.sums != nullptr) launch_merge(params, context);
}

}  // namespace csakit
