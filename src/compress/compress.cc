#include "csakit/compress.h"

#include "compress/params.h"
#include "compress/planner.h"
#include "formats/cache_check.h"

namespace csakit {
namespace {

constexpr int64_t kMaxHiddenStates = int64_t{1} << 22;
constexpr int64_t kMaxHiddenSize = int64_t{1} << 20;

/// The state's shape gives the entry's width.
int checked_width(const Checker& check, const Compress& op, const Branch& branch, const char* name) {
  const int ring_fields = op.ratio == 4 ? 4 : 2;
  const int fields = op.online ? 3 : ring_fields;
  const int64_t rows = op.online ? 1 : op.ratio;
  const int64_t width = branch.state.shape[2] / fields;
  check.require(branch.state.shape[1] == rows && branch.state.shape[2] % fields == 0 &&
                    (width == kEntryWidth || width == kIndexWidth),
                name, "_state must have the shape [pages, ", rows, ", ", fields, " * (512 or 128)], but is ",
                branch.state);
  return static_cast<int>(width);
}

void check_input(const Checker& check, const Compress& op, const Branch& branch, const char* name, int columns) {
  if (op.hidden) {
    check.require(branch.wkv && branch.wgate && !branch.rows, "with hidden states, give ", name, "_wkv and ", name,
                  "_wgate but not ", name, "_rows");
    check.require(branch.wkv.shape[0] == columns / 2, name, "_wkv must have ", columns / 2, " rows, but is ",
                  branch.wkv);
  } else {
    check.require(branch.rows && !branch.wkv && !branch.wgate, "without hidden states, give ", name,
                  "_rows but no weights");
    check.require(branch.rows.shape[1] == columns, name, "_rows must have ", columns, " columns, but is ", branch.rows);
  }
}

void resolve_ape(const Checker& check, const Tensor& ape, const char* name, int ratio, BranchParams& params) {
  const int window = window_of(ratio);
  const bool by_window = ape.shape[0] == window && ape.shape[1] == params.width;
  const bool by_position = ape.shape[0] == ratio && ape.shape[1] == params.columns() / 2;
  check.require(by_window || by_position, name, "_ape must have the shape [", ratio, ", ", params.columns() / 2,
                "] or, in window order, [", window, ", ", params.width, "], but is ", ape);
  params.ape = static_cast<const float*>(ape.data);
  params.ape_row_stride = ape.strides[0];
  params.ape_half_stride = by_window ? ratio * params.ape_row_stride : params.width;
}

BranchParams resolve_branch(const Checker& check, const Compress& op, const Branch& branch, const char* name) {
  BranchParams params{
      .rows = Rows::of(branch.rows),
      .wkv = Rows::of(branch.wkv),
      .wgate = Rows::of(branch.wgate),
      .state = Rows::of(branch.state),
      .pooled = Rows::of(branch.pooled),
      .norm_weight = branch.norm_weight.data,
      .state_pages = branch.state.shape[0],
      .cache = {},
      .width = checked_width(check, op, branch, name),
      .halves = op.ratio == 4 ? 2 : 1,
      .norm_dtype = branch.norm_weight.dtype,
      .stores = static_cast<bool>(branch.cache),
      .hadamard = branch.hadamard,
  };
  check_input(check, op, branch, name, params.columns());
  resolve_ape(check, branch.ape, name, static_cast<int>(op.ratio), params);
  check.require(!branch.pooled || branch.pooled.shape[1] == params.width, name, "_pooled must have ", params.width,
                " columns, but is ", branch.pooled);
  if (branch.cache) {
    check.require(branch.norm_weight && op.locations && op.freqs, name, "_cache needs ", name,
                  "_norm_weight, locations and freqs");
    check.require(branch.norm_weight.shape[0] == params.width, name, "_norm_weight must have ", params.width,
                  " elements, but is ", branch.norm_weight);
    check.require(op.freqs.shape[0] > 0, "freqs is empty");
    params.cache = checked_cache(check, {name, "cache"}, branch.cache, branch.format, params.width, branch.page_size);
  }
  return params;
}

PlanView resolve_plan(const Checker& check, const Compress& op) {
  const Tensor& rows = op.main ? op.main.rows : op.index.rows;
  const int64_t tokens = op.hidden ? op.hidden.shape[0] : rows.shape[0];
  const int64_t events = op.events.shape[0];
  check.require_range("the number of tokens", tokens, 0, kMaxPlanTokens);
  check.require_range("the number of events", events, 0, kMaxPlanTokens);
  check.require(op.writes || events == tokens, "a decode plan has a record for each of the ", tokens,
                " tokens, but events is ", op.events);
  return {
      .events = Rows::of(op.events),
      .writes = Rows::of(op.writes),
      .event_count = static_cast<int>(events),
      .write_count = static_cast<int>(op.writes ? op.writes.shape[0] : events),
      .tokens = static_cast<int>(tokens),
      .ratio = static_cast<int>(op.ratio),
      .decode = !op.writes,
      .online = op.online,
  };
}

}  // namespace

CompressParams resolve(const Checker& check, const Compress& op, const Context& context, Arena& arena) {
  check_plan_kind(check, op.ratio, op.online, op.writes);
  check.require(op.main || op.index, "give the main compressor, the index compressor or both");
  check.require(op.eps >= 0, "eps must not be negative, but is ", op.eps);
  CompressParams params;
  if (op.main) params.branches[params.branch_count++] = resolve_branch(check, op, op.main, "main");
  if (op.index) params.branches[params.branch_count++] = resolve_branch(check, op, op.index, "index");
  check.require<TypeError>(!op.main.rows || !op.index.rows || op.main.rows.dtype == op.index.rows.dtype,
                           "index_rows must be ", op.main.rows.dtype, " like main_rows");
  params.plan = resolve_plan(check, op);
  params.hidden = Rows::of(op.hidden);
  params.locations = Ints::of(op.locations);
  params.rope = RopeTable::of(op.freqs);
  params.eps = static_cast<float>(op.eps);
  params.rounding = op.rounding;
  params.batch_invariant = op.batch_invariant;
  params.constant_weights = op.constant_weights;
  if (op.hidden) {
    const int64_t size = op.hidden.shape[1];
    check.require_range("the hidden size", size, 8, kMaxHiddenSize);
    check.require(size % 8 == 0, "the hidden size must be a multiple of 8, but is ", size);
    check.require_range("the number of hidden states", params.plan.tokens, 0, kMaxHiddenStates);
    params.hidden_size = static_cast<int>(size);
  }
  if (op.hidden || (context.device.is_cuda() && (op.main.cache || op.index.cache))) {
    dispatch(context, [&]<Backend B>() { reserve_scratch<B>(params, context, arena); });
  }
  return params;
}

int64_t workspace_bytes(const Compress& op, const Context& context) {
  Arena arena;
  resolve(Checker(op, context), op, context, arena);
  return arena.needed();
}

void run(const Compress& op, const Context& context) {
  const Checker check(op, context);
  Arena arena(op.workspace);
  const CompressParams params = resolve(check, op, context, arena);
  arena.require_fit(check);
  if (params.plan.tokens > 0) launch_on(context, params);
}

}  // namespace csakit
