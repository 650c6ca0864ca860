#include "csakit/step.h"

#include "compress/params.h"
#include "select/selection.h"

namespace csakit {
namespace {

struct Step {
  CompressParams compress;
  Selection selection;
};

Step resolve(const Checker& check, const DecodeStep& op, const Context& context, Arena& arena) {
  const Branch& index = op.compress.index;
  check.require(op.compress.ratio == 4, "only ratio-4 layers select, but ratio is ", op.compress.ratio);
  check.require(static_cast<bool>(index.cache), "index_cache is required: it holds the keys");
  const CompressParams compress = resolve(check, op.compress, context, arena);
  check.require(compress.branches[compress.branch_count - 1].width == kIndexWidth, "index_state must be for width 128");
  IndexInputs inputs;
  inputs.keys = index.cache;
  inputs.lengths = op.lengths;
  inputs.page_table = op.page_table;
  inputs.requests = op.requests;
  inputs.page_size = index.page_size;
  const Queries queries = resolve_raw(check, op.raw, op.compress.freqs, index.format, index.hadamard);
  return {compress,
          Selection::of(check, resolve(check, inputs, op.picks.max_length, queries), op.picks, context, arena)};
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
  // With few tokens the main compressor ends beside top-k, which leaves the memory idle.
  const bool split = overlap && compress.branch_count == 2 && compress.streams();
  if (overlap) step.selection.scores.order = Order::kBeside;
  if (split) compress.share = Share::kFirst;
  step.selection.topk.release_early = split;
  launch_on(context, compress);
  step.selection.run(context);
  if (!split) return;
  compress.share = Share::kRest;
  compress.order = Order::kBeside;
  launch_on(context, compress);
}

}  // namespace csakit
