#include "compress/finish.h"

#include "compress/planner.h"
#include "formats/cache_check.h"

namespace csakit {

void run(const FinishEntries& op, const Context& context) {
  const Checker check(op, context);
  const int64_t events = op.events.shape[0];
  const int64_t tokens = op.locations.shape[0];
  const int64_t width = op.pooled.shape[1];
  check_plan_kind(check, op.ratio, false);
  check.require_range("the number of events", events, 0, kMaxPlanTokens);
  check.require(width == kEntryWidth || width == kIndexWidth, "pooled must have 512 or 128 columns, but is ",
                op.pooled);
  check.require(!op.decode || tokens == events, "a decode has a location for each of the ", events,
                " events, but locations is ", op.locations);
  check.require(op.freqs.shape[0] > 0, "freqs is empty");
  check.require(op.eps >= 0, "eps must not be negative, but is ", op.eps);
  FinishParams params;
  CompressParams& call = params.call;
  call.plan.events = Rows::of(op.events);
  call.plan.event_count = static_cast<int>(events);
  call.plan.tokens = static_cast<int>(lesser(tokens, kMaxPlanTokens));
  call.plan.ratio = static_cast<int>(op.ratio);
  call.plan.decode = op.decode;
  call.locations = Ints::of(op.locations);
  call.rope = RopeTable::of(op.freqs);
  call.eps = static_cast<float>(op.eps);
  BranchParams& branch = call.branches[0];
  branch.rows = Rows::of(op.pooled);
  branch.width = static_cast<int>(width);
  branch.norm_weight = op.norm_weight.data;
  branch.norm_dtype = op.norm_weight.dtype;
  branch.cache = checked_cache(check, {nullptr, "cache"}, op.cache, op.format, branch.width, op.page_size);
  branch.stores = branch.hadamard = true;
  if (events > 0 && tokens > 0) launch_on(context, params);
}

}  // namespace csakit
