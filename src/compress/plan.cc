#include "compress/planner.h"
#include "csakit/compress.h"

namespace csakit {
namespace {

void check_state_options(const Checker& check, const Plan& op, int64_t ring_size) {
  const int window = window_of(static_cast<int>(op.ratio));
  check.require_range("drafts", op.drafts, 0, kMaxPlanTokens);
  check.require_range("slot_offset", op.slot_offset, 0, INT32_MAX);
  check.require(!op.req_to_token == !op.full_to_state, "req_to_token and full_to_state go together");
  if (op.online) {
    check.require(op.drafts == 0 || op.slot_offset > 0, "online state cannot undo drafts without a slot_offset");
    return;
  }
  check.require(op.slot_offset == 0, "slot_offset is for online state only");
  check_ring(check, op.ratio, ring_size);
  const int64_t undoable = ring_size > window ? ring_size - window + 2 : 1;
  check.require(op.drafts <= undoable, "drafts is ", op.drafts, ", but a ring_size of ", ring_size, " allows at most ",
                undoable);
  if (op.req_to_token && op.ratio == 4) check_window_pages(check, op.window_page_size, ring_size);
}

Planner resolve(const Checker& check, const Plan& op) {
  check_plan_kind(check, op.ratio, op.online, op.writes, op.records);
  const int64_t ring_size = op.ring_size != 0 ? op.ring_size : window_of(static_cast<int>(op.ratio));
  check_state_options(check, op, ring_size);
  const bool decode = !op.new_lens;
  const int64_t batch = op.seq_lens.shape[0];
  const int64_t tokens = decode ? batch : op.tokens;
  check.require_range("the batch size", batch, 0, kMaxPlanTokens);
  check.require_range("tokens", tokens, 0, kMaxPlanTokens);
  check.require((decode || !op.events) == !op.writes, "writes goes with new_lens and events");
  check.require(!decode || op.records != Records::kTokens, "a decode has no token records");
  check.require(!decode || op.events.shape[0] == batch, "a decode needs ", batch, " events, but events is ", op.events);
  for (const Tensor& per_row : {op.positions, op.lengths, op.requests, op.locations}) {
    check.require(!per_row || per_row.shape[0] == tokens, "the step has ", tokens, " rows, but an output is ", per_row);
  }
  const bool paged_state = op.req_to_token && op.ratio == 4;
  return {
      .seq_lens = Ints::of(op.seq_lens),
      .new_lens = Ints::of(op.new_lens),
      .slots = Ints::of(op.slots),
      .full_to_state = Ints::of(op.full_to_state),
      .req_to_token = paged_state ? PageTable::of(op.req_to_token, 0) : PageTable{},
      .page_table = PageTable::of(op.page_table, check.require_power_of_two({nullptr, "page_size"}, op.page_size)),
      .events = Rows::of(op.events),
      .writes = Rows::of(op.writes),
      .counts = Ints::of(op.counts),
      .positions = Ints::of(op.positions),
      .lengths = Ints::of(op.lengths),
      .requests = Ints::of(op.requests),
      .locations = Ints::of(op.locations),
      .state_tokens = op.full_to_state.shape[0],
      .batch = static_cast<int>(batch),
      .tokens = static_cast<int>(tokens),
      .event_capacity = static_cast<int>(op.events.shape[0]),
      .write_capacity = static_cast<int>(op.writes.shape[0]),
      .ratio = static_cast<int>(op.ratio),
      .ring_size = static_cast<int>(ring_size),
      .window_page_size = static_cast<int>(op.window_page_size),
      .drafts = static_cast<int>(op.drafts),
      .slot_offset = static_cast<int>(op.slot_offset),
      .decode = decode,
      .online = op.online,
      .records = op.records,
  };
}

/// The lengths of a host plan can be read, so what a GPU would leave out is refused.
PlanCounts checked_counts(const Checker& check, const Planner& planner) {
  PlanCounts total;
  for (int b = 0; b < planner.batch; ++b) {
    const int64_t length = planner.seq_lens[b];
    const int64_t added = planner.new_lens.value_or(b, length > 0 ? 1 : 0);
    check.require(length < INT32_MAX, "seq_lens[", b, "] is ", length, ", which does not fit 31 bits");
    check.require(added == 0 || (0 < added && added <= length), "new_lens[", b, "] is ", added, ", but seq_lens[", b,
                  "] is ", length);
    check.require(planner.drafts == 0 || added <= planner.drafts, "new_lens[", b, "] is ", added, ", but drafts is ",
                  planner.drafts);
    check.require(total.rows + added <= planner.tokens, "new_lens adds up to more than tokens = ", planner.tokens);
    const NewTokens request = planner.request(b, total.rows);
    const int64_t covered = int64_t{planner.page_table.width} << planner.page_table.shift;
    check.require(!planner.page_table || request.end / planner.ratio <= covered, "request ", b, " has ",
                  request.end / planner.ratio, " entries, but page_table covers ", covered);
    total = total + planner.records_before(request, request.end);
    total.rows += planner.rows_of(b);
  }
  return total;
}

}  // namespace

void check_plan_kind(const Checker& check, int64_t ratio, bool online, const Tensor& writes, Records records) {
  check.require(ratio == 4 || ratio == 128, "ratio must be 4 or 128, but is ", ratio);
  check.require(!online || ratio == 128, "online state needs ratio 128");
  if (!writes) return;
  const int bytes = online || records == Records::kTokens ? sizeof(EventRecord) : sizeof(WriteRecord);
  check.require(writes.shape[1] == bytes, "writes must have ", bytes, " bytes a record, but is ", writes);
  check.require_range("the number of writes", writes.shape[0], 0, kMaxPlanTokens);
  check.require_aligned({nullptr, "writes"}, writes, bytes);
}

void check_ring(const Checker& check, int64_t ratio, int64_t ring_size) {
  check.require_range("ring_size", ring_size, window_of(static_cast<int>(ratio)), kMaxPlanTokens);
  check.require(ring_size % ratio == 0, "ring_size must be a multiple of the ratio, but is ", ring_size);
}

void check_window_pages(const Checker& check, int64_t window_page_size, int64_t ring_size) {
  check.require_range("window_page_size", window_page_size, ring_size, kMaxPlanTokens);
  check.require(window_page_size % ring_size == 0, "window_page_size must be a multiple of ring_size");
}

void run(const Plan& op, const Context& context) {
  const Checker check(op, context);
  check.require_range("the number of events", op.events.shape[0], 0, kMaxPlanTokens);
  const Planner planner = resolve(check, op);
  check.require(op.events || (op.new_lens && !context.device.is_cuda()),
                "events is required, except to count a prefill's records on the CPU");
  if (!context.device.is_cuda()) {
    const PlanCounts total = checked_counts(check, planner);
    if (!op.events) {
      planner.counts.set(0, total.events);
      planner.counts.set(1, total.writes);
      return;
    }
    check.require(planner.decode || (total.events <= planner.event_capacity && total.writes <= planner.write_capacity),
                  "the plan has ", total.events, " events and ", total.writes, " writes, but there is room for ",
                  planner.event_capacity, " and ", planner.write_capacity);
  }
  launch_on(context, planner);
}

}  // namespace csakit
