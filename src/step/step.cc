#include "csakit/step.h"

#include <optional>

#include "attend/params.h"
#include "compress/params.h"
#include "formats/cache_check.h"
#include "select/selection.h"
#include "token/store.h"

namespace csakit {
namespace {

constexpr int kMostGatedTokens = 8;

struct Attention {
  StoreParams store;
  AttendParams attend;
};

struct Step {
  CompressParams compress;
  Selection selection;
  std::optional<Attention> attention;
};

std::optional<Attention> resolve_attention(const Checker& check, const DecodeStep& op, const Context& context,
                                           Arena& arena) {
  const StepAttention& given = op.attention;
  if (!given) return {};
  const Branch& main = op.compress.main;
  check.require(static_cast<bool>(main.cache), "main_cache is required: attention reads it");
  check.require<TypeError>(!op.requests || op.requests.dtype == DType::kI32, "with attention, requests must be int32");
  checked_cache(check, {"attention", "cache"}, given.cache, main.format, kEntryWidth, given.window.page_size);
  const StoreEntries store{.rows = given.rows,
                           .cache = given.cache,
                           .locations = given.locations,
                           .weight = given.norm_weight,
                           .freqs = op.compress.freqs,
                           .positions = op.raw.positions,
                           .format = main.format,
                           .page_size = given.window.page_size,
                           .eps = op.compress.eps};
  check.require(main.page_size == op.compress.index.page_size,
                "with attention, main_page_size must equal index_page_size");
  const SparseAttention attend{.heads = given.heads,
                               .window = {given.cache, given.window, main.format},
                               .compressed = {main.cache, {op.picks.indices, {}, {}, main.page_size}, main.format},
                               .requests = given.window.page_table ? op.requests : In(),
                               .freqs = op.compress.freqs,
                               .positions = op.raw.positions,
                               .workspace = {},
                               .eps = op.compress.eps,
                               .batch_invariant = op.compress.batch_invariant};
  return Attention{resolve(check, store), resolve(check, attend, context, arena, true)};
}

Step resolve(const Checker& check, const DecodeStep& op, const Context& context, Arena& arena) {
  const Branch& index = op.compress.index;
  check.require(op.compress.ratio == 4, "only ratio-4 layers select, but ratio is ", op.compress.ratio);
  check.require(static_cast<bool>(index.cache), "index_cache is required: it holds the keys");
  const CompressParams compress = resolve(check, op.compress, context, arena);
  check.require(compress.branches[compress.branch_count - 1].width == kIndexWidth, "index_state must be for width 128");
  check.require_aligned({"index", "cache"}, index.cache, 16);
  IndexInputs inputs;
  inputs.keys = index.cache;
  inputs.lengths = op.lengths;
  inputs.page_table = op.page_table;
  inputs.requests = op.requests;
  inputs.page_size = index.page_size;
  const Queries queries = resolve_raw(check, op.raw, op.compress.freqs, index.format, index.hadamard);
  // Selection comes last, because it takes what is left of the workspace.
  const auto attention = resolve_attention(check, op, context, arena);
  return {compress,
          Selection::of(check, resolve(check, inputs, op.picks.max_length, queries), op.picks, context, arena),
          attention};
}

}  // namespace

int64_t workspace_bytes(const DecodeStep& op, const Context& context) {
  Arena arena;
  resolve(Checker(op, context), op, context, arena);
  return arena.needed();
}

void run(const DecodeStep& op, const Context& context) {
  const Checker check(op, context);
  Arena arena(op.compress.workspace);
  Step step = resolve(check, op, context, arena);
  arena.require_fit(check);
  if (step.compress.plan.tokens == 0) return;
  CompressParams& compress = step.compress;
  const bool overlap = context.backend == Backend::kSm90 && compress.plan.decode && compress.hidden &&
                       step.selection.scores.extents.rows_per_request == 1;
  // Selection needs none of the main compressor's entries, so they are finished beside top-k.
  const bool split = overlap && compress.branch_count == 2 && compress.plan.tokens <= kMostSharedTokens;
  if (overlap) step.selection.scores.order = Order::kBeside;
  compress.beside_scorer = overlap;
  if (split) compress.share = Share::kFirst;
  // With few tokens the scorer has room beside the projection, and gains by starting before the step's inputs are
  // ready.
  if (split && compress.plan.tokens <= kMostGatedTokens && step.selection.scores.scores) {
    compress.gate = step.selection.scores.gate = {arena.counters() + Gate::kFirstCounter};
  }
  step.selection.topk.release_early = split || (overlap && step.attention);
  launch_on(context, compress);
  step.selection.run(context);
  if (split) {
    compress.share = Share::kRest;
    launch_on(context, compress);
  }
  if (!step.attention) return;
  if (overlap) step.attention->store.order = Order::kBeside;
  step.attention->attend.settled_queries = overlap;
  launch_on(context, step.attention->store);
  launch_on(context, step.attention->attend);
}

}  // namespace csakit
