// Planning, for host and device. Each request's record counts have a closed form, and so does each token's place among
// them. A back end only sums the counts over requests and visits the tokens.
#pragma once

#include <cstdint>

#include "core/check.h"
#include "core/dispatch.h"
#include "core/views.h"
#include "csakit/compress.h"
#include "formats/plan.h"

namespace csakit {

/// Places in the input and in the two lists, or how many a request takes.
struct PlanCounts {
  int64_t rows = 0;
  int32_t events = 0;
  int32_t writes = 0;

  CSAKIT_HD PlanCounts operator+(const PlanCounts& other) const {
    return {rows + other.rows, events + other.events, writes + other.writes};
  }
};

/// The positions [begin, end) that are new in one request. Empty for padding.
struct NewTokens {
  int64_t slot = 0;
  int index = 0;
  int begin = 0;
  int end = 0;
};

struct Planner {
  Ints seq_lens, new_lens, slots, full_to_state;
  PageTable req_to_token, page_table;
  Rows events, writes;
  Ints counts, positions, lengths, requests, locations;
  int64_t state_tokens = 0;  ///< The length of `full_to_state`.
  int batch = 0, tokens = 0, event_capacity = 0, write_capacity = 0;
  int ratio = 0, ring_size = 0, window_page_size = 0, drafts = 0, slot_offset = 0;
  bool decode = false, online = false;
  Records records = Records::kServing;

  /// The input rows that a request takes, sound or not.
  CSAKIT_HD int64_t rows_of(int index) const {
    return decode ? 1 : clamped<int64_t>(new_lens[index], 0, kMaxPlanTokens + 1);
  }

  CSAKIT_HD NewTokens request(int index, int64_t first_row) const {
    const int64_t length = seq_lens[index];
    const int64_t rows = rows_of(index);
    const int64_t slot = slots.value_or(index, index);
    const bool sound = rows <= length && length < INT32_MAX && first_row + rows <= tokens && within(slot, INT32_MAX) &&
                       (drafts == 0 || rows <= drafts);
    if (!sound) return {0, index, 0, 0};
    return {slot, index, static_cast<int>(length - rows), static_cast<int>(length)};
  }

  /// The records of a request's new tokens before position `t`.
  CSAKIT_HD PlanCounts records_before(const NewTokens& request, int t) const {
    const int closed = t / ratio - request.begin / ratio;
    if (online) {
      const bool open_piece = t == request.end && t > request.begin && t % ratio != 0;
      return {0, closed, drafts > 0 ? t - request.begin - closed : static_cast<int>(open_piece)};
    }
    const int window = window_of(ratio);
    const int undo = ring_size > window ? ring_size - window + 2 : 0;
    const int kept = greater(request.begin, lesser(request.end / ratio * ratio - (window - ratio), request.end - undo));
    return {0, closed, page_tails(lesser(t, kept)) - page_tails(request.begin) + greater(t - kept, 0)};
  }

  /// Writes everything about the token in input row `row`. `first` is where its request starts.
  CSAKIT_HD void plan_token(const NewTokens& request, const PlanCounts& first, int row) const {
    const int j = static_cast<int>(row - first.rows);
    if (j >= request.end - request.begin) return plan_unowned_row(row);
    const int t = request.begin + j;
    const bool closes = (t + 1) % ratio == 0;
    describe_row(row, t, (t + 1) / ratio, request.index, closes ? page_table[request.index].location(t / ratio) : -1);
    if (decode) {
      *events.row<DecodeRecord>(row) = decode_record(request, t);
      return;
    }
    const PlanCounts at = first + records_before(request, t);
    const PlanCounts next = first + records_before(request, t + 1);
    const bool as_event = closes && at.events < event_capacity;
    const bool as_write = next.writes != at.writes && at.writes < write_capacity;
    if (records == Records::kTokens) {
      const TokenRecord record{row, request.index, t, count_of(j, t)};
      if (as_event) *events.row<TokenRecord>(at.events) = record;
      if (as_write) *writes.row<TokenRecord>(at.writes) = record;
      return;
    }
    if (as_event) *events.row<EventRecord>(at.events) = event_record(request, t, row, 1);
    if (!as_write) return;
    if (online) {
      *writes.row<EventRecord>(at.writes) = event_record(request, t, row, drafts > 0 ? j + 1 : 1);
    } else {
      *writes.row<WriteRecord>(at.writes) = {row, ring_slot(request, t)};
    }
  }

  CSAKIT_HD void plan_unowned_row(int row) const {
    describe_row(row, 0, 0, 0, -1);
    if (decode) *events.row<DecodeRecord>(row) = {};
  }

  /// How many calls of `pad` cover the rows and both lists.
  CSAKIT_HD int extent() const { return greater(greater(tokens, 1), greater(event_capacity, write_capacity)); }

  /// Fills place `i` of the rows and of both lists, where the requests left it spare.
  CSAKIT_HD void pad(int i, const PlanCounts& total) const {
    if (i >= total.rows && i < tokens) plan_unowned_row(i);
    if (i == 0) {
      counts.set(0, decode ? batch : lesser(total.events, event_capacity));
      counts.set(1, decode ? 0 : lesser(total.writes, write_capacity));
    }
    if (decode) return;
    const EventRecord padding = records == Records::kTokens ? bits_as<EventRecord>(TokenRecord{}) : EventRecord{};
    if (i >= total.events && i < event_capacity) *events.row<EventRecord>(i) = padding;
    if (i < total.writes || i >= write_capacity) return;
    if (online || records == Records::kTokens) {
      *writes.row<EventRecord>(i) = padding;
    } else {
      *writes.row<WriteRecord>(i) = {};
    }
  }

  CSAKIT_HD static int32_t narrowed(int64_t slot) { return within(slot, INT32_MAX) ? static_cast<int32_t>(slot) : -1; }

  CSAKIT_HD int32_t ring_slot(const NewTokens& request, int t) const {
    if (!req_to_token) return narrowed(request.slot * ring_size + t % ring_size);
    const int32_t token = req_to_token[request.slot].page(t);
    const int32_t place = within(token, state_tokens) ? narrowed(full_to_state[token]) : -1;
    return place < 0 ? -1 : narrowed(int64_t{place / window_page_size} * ring_size + place % ring_size);
  }

  CSAKIT_HD int32_t ring_page(const NewTokens& request, int t) const {
    const int32_t slot = ring_slot(request, greater(t, 0));
    return slot < 0 ? -1 : slot / ratio;
  }

 private:
  CSAKIT_HD void describe_row(int row, int position, int length, int request, int32_t location) const {
    positions.set(row, position);
    lengths.set(row, length);
    requests.set(row, request);
    locations.set(row, location);
  }

  /// How many positions before `t` are among the last four of a window page, if the state follows those pages.
  CSAKIT_HD int page_tails(int t) const {
    if (!req_to_token) return 0;
    return t / window_page_size * 4 + greater(t % window_page_size - (window_page_size - 4), 0);
  }

  CSAKIT_HD DecodeRecord decode_record(const NewTokens& request, int t) const {
    const int32_t row = narrowed(request.slot + slot_offset);
    if (online) return {t + 1, row, {row, -1}};
    return {t + 1, ring_slot(request, t), {ring_page(request, t - ratio), ring_page(request, t)}};
  }

  /// `EventRecord::count` for a request's new token j, at position t.
  CSAKIT_HD int count_of(int j, int t) const {
    return online ? lesser(j, t % ratio) + 1 : greater(window_of(ratio) - 1 - j, 0);
  }

  /// Online state goes `offsets` times `slot_offset` rows past the request's own.
  CSAKIT_HD EventRecord event_record(const NewTokens& request, int t, int row, int offsets) const {
    const int count = count_of(t - request.begin, t);
    if (online) {
      return EventRecord::of(t + 1, row, count, narrowed(request.slot + int64_t{offsets} * slot_offset),
                             narrowed(request.slot));
    }
    if (count == 0 && records == Records::kServing) return EventRecord::of(t + 1, row, 0, -1, request.index);
    return EventRecord::of(t + 1, row, count, ring_page(request, t - ratio), ring_page(request, t));
  }
};

template <Backend B>
void launch(const Planner& planner, const Context& context);

/// What a plan and the call that uses it must agree on.
void check_plan_kind(const Checker& check, int64_t ratio, bool online, const Tensor& writes = {},
                     Records records = Records::kServing);
void check_ring(const Checker& check, int64_t ratio, int64_t ring_size);
void check_window_pages(const Checker& check, int64_t window_page_size, int64_t ring_size);

}  // namespace csakit
