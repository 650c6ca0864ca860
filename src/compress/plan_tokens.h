// Checked `AddressTokens` and `PageTokens` calls, for host and device. Each is `count()` independent calls of `visit`.
#pragma once

#include <cstdint>

#include "compress/planner.h"

namespace csakit {

struct AddressParams {
  Rows closing, kept, extra, events, writes;
  Ints seq_lens, pages;
  int batch = 0, tokens = 0, closing_count = 0, kept_count = 0, ratio = 0;
  bool decode = false, online = false;

  CSAKIT_HD int count() const { return decode ? batch : greater(closing_count, kept_count); }

  CSAKIT_HD void visit(int i) const {
    if (decode) {
      *events.row<DecodeRecord>(i) = decode_record(i);
      return;
    }
    if (i < closing_count) {
      const TokenRecord token = *closing.row<TokenRecord>(i);
      if (sound(token)) *events.row<EventRecord>(token.row) = event_record(token);
    }
    if (i >= kept_count) return;
    const TokenRecord token = *kept.row<TokenRecord>(i);
    if (online) {
      *writes.row<EventRecord>(i) = sound(token) ? event_record(token) : EventRecord{};
    } else {
      *writes.row<WriteRecord>(i) = sound(token) ? write_record(token) : WriteRecord{};
    }
  }

 private:
  CSAKIT_HD bool sound(const TokenRecord& token) const {
    return within(token.row, tokens) && within(token.request, batch) && within(token.position, INT32_MAX) &&
           within(token.count, window_of(ratio) + 1);
  }

  /// The page of position t, unless `extra` names another.
  CSAKIT_HD int32_t own_page(int request, int t) const {
    const int32_t page = Planner::narrowed(pages[request]);
    return ratio == 4 && !extra ? Planner::narrowed(2 * int64_t{page} + (t >> 2 & 1)) : page;
  }

  CSAKIT_HD int32_t page_or_own(int request, int column, int t) const {
    return extra ? extra.row<int32_t>(request)[column] : own_page(request, t);
  }

  CSAKIT_HD int32_t slot_on(int32_t page, int t) const { return Planner::narrowed(int64_t{page} * ratio + t % ratio); }

  CSAKIT_HD DecodeRecord decode_record(int request) const {
    const int32_t length = Planner::narrowed(seq_lens[request]);
    if (length <= 0) return {};
    const int t = length - 1;
    const int32_t page = own_page(request, t);
    if (online) return {length, page, {page, -1}};
    return {length, slot_on(page, t), {page_or_own(request, 0, t - ratio), page}};
  }

  CSAKIT_HD EventRecord event_record(const TokenRecord& token) const {
    const int t = token.position;
    const int32_t last = page_or_own(token.request, ratio == 4 ? 1 : 0, t);
    const int32_t first = ratio == 4 ? page_or_own(token.request, token.count > 4 ? 0 : 1, t - ratio)
                                     : own_page(token.request, t);  // Online, the row to write.
    return EventRecord::of(t + 1, token.row, token.count, first, last);
  }

  CSAKIT_HD WriteRecord write_record(const TokenRecord& token) const {
    const int t = token.position;
    const bool earlier_group = ratio == 4 && extra && t < extra.row<int32_t>(token.request)[3];
    return {token.row, slot_on(earlier_group ? extra.row<int32_t>(token.request)[2] : own_page(token.request, t), t)};
  }
};

struct PageParams {
  Planner planner;  ///< Its ratio is the rows of a state page.
  Ints pages;
  Rows extra;
  int ratio = 0;
  bool overlap = false;

  CSAKIT_HD int count() const { return planner.batch; }

  CSAKIT_HD void visit(int b) const {
    const NewTokens request{planner.slots[b], b, 0, 0};
    const auto length = clamped<int64_t>(planner.seq_lens[b], 0, INT32_MAX);
    const int last = last_group(length);
    const int earlier = last_group(length - clamped<int64_t>(planner.new_lens[b], 0, length));
    pages.set(b, planner.ring_page(request, last));
    auto* row = extra.row<int32_t>(b);
    row[overlap ? 1 : 0] = planner.ring_page(request, earlier);
    if (!overlap) return;
    row[0] = planner.ring_page(request, earlier - ratio);
    row[2] = planner.ring_page(request, last - ratio);
    row[3] = last;
  }

 private:
  /// Where the group of a sequence's last token starts.
  CSAKIT_HD int last_group(int64_t length) const { return greater(static_cast<int>(length) - 1, 0) / ratio * ratio; }
};

template <Backend B>
void launch(const AddressParams& params, const Context& context);
template <Backend B>
void launch(const PageParams& params, const Context& context);

}  // namespace csakit
