// A checked `Compress` call, and its addressing, for host and device.
//
// Every kind of plan reduces to two lists. An event pools a window into an entry. A write updates the state: it copies
// a row into the ring or, online, pools a piece of a group into the running softmax. In a decode the two never touch
// the same state row. In a prefill all events must have read the state before any write.
#pragma once

#include <cstdint>

#include "core/arena.h"
#include "core/check.h"
#include "core/dispatch.h"
#include "core/gate.h"
#include "core/views.h"
#include "csakit/compress.h"
#include "formats/cache.h"
#include "formats/plan.h"

namespace csakit {

/// Window indices [begin, first_new) come from the ring and [first_new, end) from the input. Online, those before
/// `begin` are summed up in the state row `pages[1]`.
struct Window {
  int seq_len = 0;
  int last_row = 0;  ///< The input row of index `end - 1`.
  int begin = 0, first_new = 0, end = 0;
  int32_t pages[2] = {-1, -1};

  CSAKIT_HD explicit operator bool() const { return end > 0; }
  CSAKIT_HD int input_row(int k) const { return last_row - (end - 1 - k); }
  CSAKIT_HD int first_row() const { return input_row(first_new); }
};

/// The input rows of `window` update state row `slot`. For a ring that is a single row.
struct Write {
  Window window;
  int32_t slot = -1;

  CSAKIT_HD explicit operator bool() const { return static_cast<bool>(window); }
};

struct PlanView {
  Rows events, writes;
  int event_count = 0, write_count = 0, tokens = 0, ratio = 0;
  bool decode = false, online = false;

  /// Empty for padding, for a decoding request that closes no group, and for a record that points outside the input.
  CSAKIT_HD Window event(int i) const {
    const EventRecord record = decode ? as_event(*events.row<DecodeRecord>(i), i) : *events.row<EventRecord>(i);
    return (record.seq_len & (ratio - 1)) == 0 ? window(record) : Window{};
  }

  CSAKIT_HD Write write(int i) const {
    if (decode) {
      const DecodeRecord record = *events.row<DecodeRecord>(i);
      if (online) return online_write(as_event(record, i));
      return ring_write({record.seq_len > 0 ? i : kPadding, record.write_slot});
    }
    return online ? online_write(*writes.row<EventRecord>(i)) : ring_write(*writes.row<WriteRecord>(i));
  }

  /// In a prefill, the last input row that record i claims, counting the events and then the writes. Not checked.
  CSAKIT_HD int last_row(int i) const {
    const uint8_t* record = i < event_count ? events.row(i) : writes.row(i - event_count);
    const bool ring_write = i >= event_count && !online;
    const uint32_t word =
        *reinterpret_cast<const uint32_t*>(record + (ring_write ? 0 : offsetof(EventRecord, row_low)));
    return static_cast<int>(ring_write ? word : (word & 0xFFFFU) | word >> 24 << 16);
  }

 private:
  CSAKIT_HD EventRecord as_event(const DecodeRecord& record, int row) const {
    if (online) return EventRecord::of(record.seq_len, row, 1, record.write_slot, record.pages[0]);
    return EventRecord::of(record.seq_len, row, window_of(ratio) - 1, record.pages[0], record.pages[1]);
  }

  CSAKIT_HD Window window(const EventRecord& record) const {
    if (record.seq_len <= 0) return {};
    Window window{record.seq_len, record.row(), 0, 0, 0, {record.pages[0], record.pages[1]}};
    if (online) {
      window.end = ((record.seq_len - 1) & (ratio - 1)) + 1;
      window.begin = window.first_new = window.end - record.count;
      if (window.pages[1] < 0) window.pages[1] = window.pages[0];
    } else {
      window.end = window_of(ratio);
      window.begin = greater(window.end - record.seq_len, 0);
      window.first_new = greater<int>(window.begin, record.count);
    }
    const bool sound = within(window.first_new, window.end) && window.first_row() >= 0 && window.last_row < tokens;
    return sound ? window : Window{};
  }

  CSAKIT_HD Write online_write(const EventRecord& record) const {
    return (record.seq_len & (ratio - 1)) != 0 ? Write{window(record), record.pages[0]} : Write{};
  }

  CSAKIT_HD Write ring_write(const WriteRecord& record) const {
    return within(record.row, tokens) ? Write{{0, record.row, 0, 0, 1, {-1, -1}}, record.slot} : Write{};
  }
};

struct BranchParams {
  Rows rows;  ///< The projected rows: the caller's, or scratch that the back end has set aside.
  Rows wkv, wgate, state, pooled;
  float* pooled_scratch = nullptr;  ///< `[events, width]`, if the back end has set it aside.
  uint32_t* counters = nullptr;     ///< Likewise. Zero before and after the call.
  const float* ape = nullptr;
  const void* norm_weight = nullptr;
  int64_t state_pages = 0;
  int64_t ape_row_stride = 0, ape_half_stride = 0;
  Cache cache;
  int width = 0;
  int halves = 0;  ///< 2 where windows overlap, else 1. A row is this many kv fields, then as many score fields.
  DType norm_dtype = DType::kF32;
  bool stores = false, hadamard = false;

  CSAKIT_HD int columns() const { return 2 * halves * width; }
  /// Which kv field and which score field window index k uses.
  CSAKIT_HD int half_of(int k) const { return halves == 2 ? k >> 2 : 0; }
  CSAKIT_HD const float* ape_row(int k) const {
    return ape + half_of(k) * ape_half_stride + (halves == 2 ? k & 3 : k) * ape_row_stride;
  }

  /// The ring row of window index k, or null if the plan points outside the state.
  template <class T>
  CSAKIT_HD const T* ring_row(const Window& window, int k) const {
    const int32_t page = halves == 2 && k < 4 ? window.pages[0] : window.pages[1];
    return within(page, state_pages) ? state.row<T>(page, halves == 2 ? k & 3 : k) : nullptr;
  }
  template <class T>
  CSAKIT_HD T* ring_slot(int32_t slot) const {
    const int shift = halves == 2 ? 2 : 7;
    return within(slot >> shift, state_pages) ? state.row<T>(slot >> shift, slot & ((1 << shift) - 1)) : nullptr;
  }
  /// An online row: `width` maxima, sums and means.
  template <class T>
  CSAKIT_HD T* online_slot(int32_t slot) const {
    return within(slot, state_pages) ? state.row<T>(slot) : nullptr;
  }
};

/// A decode step on Hopper takes two launches. The first projects for both compressors, and finishes the second one's
/// entries meanwhile. The rest finishes the first one's, beside the kernel ahead.
enum class Share : uint8_t { kAll, kFirst, kRest };

/// The largest such step.
inline constexpr int kMostSharedTokens = 1024;

struct CompressParams {
  PlanView plan;
  Rows hidden;
  Ints locations;
  RopeTable rope;
  BranchParams branches[2];
  uint8_t* scratch = nullptr;  ///< The back end's own.
  int branch_count = 0;
  int hidden_size = 0;  ///< Zero when the rows come projected.
  float eps = 0;
  Rounding rounding = Rounding::kServing;
  Share share = Share::kAll;
  Gate gate;  ///< Optional, with `Share::kFirst` and `kRest`. The projection opens it, also for the scorer.
  bool beside_scorer = false;  ///< The scorer follows, and should have room to run at the same time.
  bool batch_invariant = false;
  bool constant_weights = false;
};

/// Checks the call and sets its scratch aside.
CompressParams resolve(const Checker& check, const Compress& op, const Context& context, Arena& arena);

/// Takes what the back end needs to project hidden states.
template <Backend B>
void reserve_scratch(CompressParams& params, const Context& context, Arena& arena);

template <Backend B>
void launch(const CompressParams& params, const Context& context);

}  // namespace csakit
