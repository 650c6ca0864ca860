#include <cmath>
#include <utility>

#include "attend/params.h"
#include "formats/cache_check.h"

namespace csakit {
namespace {

constexpr int64_t kMaxTokens = int64_t{1} << 24;
constexpr int64_t kMaxListed = int64_t{1} << 29;

Cache resolve_cache(const Checker& check, const char* name, const Entries& entries) {
  const Tensor& cache = entries.cache;
  if (cache.dtype == DType::kU8) {
    return checked_cache(check, {name, "cache"}, cache, entries.format, kEntryWidth, entries.listing.page_size);
  }
  check.require(cache.shape[1] == kEntryWidth, name, "_cache is bf16 and so must be 512 wide, but is ", cache);
  check.require_aligned({name, "cache"}, cache, 16);
  return {static_cast<uint8_t*>(cache.data),     2 * cache.strides[0], cache.shape[0], 0,
          layout_of(Format::kBf16, kEntryWidth), Format::kBf16};
}

EntryList resolve_list(const Checker& check, const char* name, const Entries& entries) {
  if (!entries) return {};
  const Listing& listing = entries.listing;
  check.require(!listing.indices != !listing.page_table, "give either ", name, "_indices or ", name, "_page_table");
  check.require(listing.indices || listing.lengths, name, "_page_table needs ", name, "_lengths");
  check.require(listing.last >= 0, name, "_last must not be negative, but is ", listing.last);
  check.require(listing.last == 0 || listing.page_table, name, "_last needs ", name, "_page_table");
  const int shift = check.require_power_of_two({name, "page_size"}, listing.page_size);
  int64_t width = listing.indices ? listing.indices.shape[1] : listing.page_table.shape[1] << shift;
  check.require(width <= kMaxListed, name, " may list at most ", kMaxListed, " entries a token, but lists ", width);
  check.require(listing.last <= width, name, "_last is ", listing.last, ", but ", name, "_page_table holds only ",
                width, " entries a request");
  if (listing.last > 0) width = listing.last;
  const Cache cache = resolve_cache(check, name, entries);
  return {.cache = cache,
          .indices = Rows::of(listing.indices),
          .lengths = Ints::of(listing.lengths),
          .table = PageTable::of(listing.page_table, shift),
          .width = static_cast<int>(width),
          .locations = static_cast<uint32_t>(lesser(cache.pages << cache.page_shift, int64_t{1} << 31)),
          .ring = listing.last > 0};
}

Lists resolve_lists(const Checker& check, const SparseAttention& op) {
  check.require(op.window || op.compressed, "give window_cache, compressed_cache or both");
  Lists lists{.list = {resolve_list(check, "window", op.window), resolve_list(check, "compressed", op.compressed)},
              .requests = Ints::of(op.requests)};
  check.require(!op.window || !op.compressed || lists.list[0].cache.format == lists.list[1].cache.format,
                "window_cache and compressed_cache must have the same format");
  // A lone list comes second, where it needs no padding.
  if (!op.compressed) std::swap(lists.list[0], lists.list[1]);
  lists.first_slots = round_up(lists.list[0].width, kSlotAlignment);
  const Tensor& table = op.window.listing.page_table ? op.window.listing.page_table : op.compressed.listing.page_table;
  lists.tokens_per_request = rows_per_request(check, op.heads.queries.shape[0], table, op.requests);
  return lists;
}

/// Only a page table tells.
bool few_share_a_request(const Lists& lists, int64_t tokens) {
  constexpr int64_t kFew = 16;
  const PageTable& table = lists.list[lists.list[0].table ? 0 : 1].table;
  return table && !lists.requests && tokens < kFew * table.rows;
}

}  // namespace

AttendParams resolve(const Checker& check, const SparseAttention& op, const Context& context, Arena& arena,
                     bool decoding) {
  const Heads& heads = op.heads;
  check.require_range("the number of tokens", heads.queries.shape[0], 0, kMaxTokens);
  check.require_range("the number of heads", heads.queries.shape[1], 1, kMaxAttentionHeads);
  check.require(std::isfinite(heads.scale), "scale must be finite, but is ", heads.scale);
  check.require(op.eps >= 0, "eps must not be negative, but is ", op.eps);
  if (heads.rotate || heads.unrotate) {
    check.require(op.freqs && op.positions, "a rotation needs freqs and positions");
    check.require(op.freqs.shape[0] > 0, "freqs is empty");
  }
  const Lists lists = resolve_lists(check, op);
  AttendParams params{
      .lists = lists,
      .queries = Rows::of(heads.queries),
      .output = Rows::of(heads.output),
      .lse = Rows::of(heads.lse),
      .max_logits = Rows::of(heads.max_logits),
      .sink = Rows::of(heads.sink),
      .positions = Ints::of(op.positions),
      .rope = RopeTable::of(op.freqs),
      .partials = {},
      .tokens = static_cast<int>(heads.queries.shape[0]),
      .heads = static_cast<int>(heads.queries.shape[1]),
      .scale = static_cast<float>(heads.scale) * kLog2E,
      .eps = static_cast<float>(op.eps),
      .empty_lse = heads.infinite_empty_lse ? INFINITY : -INFINITY,
      .format = lists.list[1].cache.format,
      .decoding = decoding || few_share_a_request(lists, heads.queries.shape[0]),
      .normalize = heads.normalize,
      .rotate = heads.rotate,
      .unrotate = heads.unrotate,
      .batch_invariant = op.batch_invariant,
      .expansion = {},
  };
  if (params.tokens > 0) dispatch(context, [&]<Backend B>() { reserve_scratch<B>(params, context, arena); });
  return params;
}

int64_t workspace_bytes(const SparseAttention& op, const Context& context) {
  Arena arena;
  resolve(Checker(op, context), op, context, arena);
  return arena.needed();
}

void run(const SparseAttention& op, const Context& context) {
  const Checker check(op, context);
  Arena arena(op.workspace);
  const AttendParams params = resolve(check, op, context, arena);
  arena.require_fit(check);
  if (params.tokens > 0) launch_on(context, params);
}

}  // namespace csakit
