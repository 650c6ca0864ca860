#include "compress/plan_tokens.h"

#include "csakit/compress_tokens.h"

namespace csakit {

void run(const AddressTokens& op, const Context& context) {
  const Checker check(op, context);
  check_plan_kind(check, op.ratio, op.online, op.writes);
  const bool decode = static_cast<bool>(op.seq_lens);
  check.require(decode == !op.closing && decode == !op.kept && decode == !op.writes,
                "give either seq_lens, or closing, kept and writes");
  const int64_t batch = op.pages.shape[0];
  const int64_t tokens = op.events.shape[0];
  check.require_range("the batch size", batch, 0, kMaxPlanTokens);
  check.require_range("the number of events", tokens, 0, kMaxPlanTokens);
  check.require_range("the number of closing tokens", op.closing.shape[0], 0, kMaxPlanTokens);
  check.require(!decode || tokens == batch, "a decode has a row for each of the ", batch, " requests, but there are ",
                tokens);
  const int columns = op.ratio == 4 && !decode ? 4 : 1;
  check.require(!op.extra || op.extra.shape[1] == columns, "extra must have ", columns, " columns, but is ", op.extra);
  launch_on(context, AddressParams{
                         .closing = Rows::of(op.closing),
                         .kept = Rows::of(op.kept),
                         .extra = Rows::of(op.extra),
                         .events = Rows::of(op.events),
                         .writes = Rows::of(op.writes),
                         .seq_lens = Ints::of(op.seq_lens),
                         .pages = Ints::of(op.pages),
                         .batch = static_cast<int>(batch),
                         .tokens = static_cast<int>(tokens),
                         .closing_count = static_cast<int>(op.closing.shape[0]),
                         .kept_count = static_cast<int>(op.kept.shape[0]),
                         .ratio = static_cast<int>(op.ratio),
                         .decode = decode,
                         .online = op.online,
                     });
}

void run(const PageTokens& op, const Context& context) {
  const Checker check(op, context);
  check_plan_kind(check, op.ratio, false);
  const bool online = op.ratio == 128 && op.ring_size == 1;
  if (!online) check_ring(check, op.ratio, op.ring_size);
  check_window_pages(check, op.window_page_size, op.ring_size);
  check.require_range("the batch size", op.pages.shape[0], 0, kMaxPlanTokens);
  check.require(op.extra.shape[1] == 1 || op.extra.shape[1] == 4, "extra must have 1 or 4 columns, but is ", op.extra);
  Planner planner;
  planner.seq_lens = Ints::of(op.seq_lens);
  planner.new_lens = Ints::of(op.new_lens);
  planner.slots = Ints::of(op.slots);
  planner.full_to_state = Ints::of(op.full_to_state);
  planner.req_to_token = PageTable::of(op.req_to_token, 0);
  planner.state_tokens = op.full_to_state.shape[0];
  planner.batch = static_cast<int>(op.pages.shape[0]);
  planner.ratio = online ? 1 : static_cast<int>(op.ratio);
  planner.ring_size = static_cast<int>(op.ring_size);
  planner.window_page_size = static_cast<int>(op.window_page_size);
  launch_on(context, PageParams{planner, Ints::of(op.pages), Rows::of(op.extra), static_cast<int>(op.ratio),
                                op.extra.shape[1] == 4});
}

}  // namespace csakit
