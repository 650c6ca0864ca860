// What SGLang's first compressor interface needs beside `Compress`. Its plans (`Records::kTokens`) name tokens, the
// state's addresses come with each call, and entries are finished in the rows of their closing tokens.
//
// compress.h has the notation. In every operator here a decode has `seq_lens` in place of records, a length of zero or
// less is padding, and a record that points outside the input is skipped.
#pragma once

#include <cstdint>

#include "csakit/context.h"
#include "csakit/description.h"

namespace csakit {

/// Turns token records into those of `Compress`, such that an event's number is the input row of its closing token.
///
/// With I = `pages[b]` and X = `extra[b]`, for the request b of the token at position t:
///
///   ratio 4, no `extra`   The state is a ring of the pages 2I and 2I + 1.
///   ratio 4, decode       The previous group is on page X[0], and this one on I.
///   ratio 4, prefill      The last two groups before the call are on X[0] and X[1]. Tokens go to X[2] if t < X[3],
///                         and otherwise to I.
///   ratio 128             A prefill reads X[0] if there is one. All else is on I, which is a row if `online`.
struct AddressTokens {
  static constexpr const char* kName = "address_tokens";

  In closing, kept;  ///< A prefill's two lists.
  In seq_lens;
  In pages, extra;
  Out events;  ///< In a prefill, those of the rows that close nothing are left as they were.
  Out writes;
  int64_t ratio = 4;
  bool online = false;

  static void describe(auto& op, auto& arg) {
    using namespace description;
    arg("closing", op.closing, u8, {"closing", 16}, kOptional | kAligned);
    arg("kept", op.kept, u8, {"writes", 16}, kOptional | kAligned);
    arg("seq_lens", op.seq_lens, ints, {"batch"}, kOptional);
    arg("pages", op.pages, ints, {"batch"});
    arg("extra", op.extra, i32, {"batch", "extra_columns"}, kOptional);
    arg("events", op.events, u8, {"tokens", 16}, kAligned);
    arg("writes", op.writes, u8, {"writes", "write_bytes"}, kOptional);
    arg("ratio", op.ratio);
    arg("online", op.online);
  }
};

/// A prefill's `pages` and `extra` for `AddressTokens`, where the state lives in the window cache's pages as in `Plan`.
///
/// A position that the tables do not map has page -1.
struct PageTokens {
  static constexpr const char* kName = "page_tokens";

  In seq_lens, new_lens, slots;
  In req_to_token, full_to_state;
  Out pages;
  Out extra;  ///< Four columns for overlapping windows, or one.
  int64_t ratio = 4;
  int64_t ring_size = 8;  ///< As in `Plan`, or 1 for online state, whose pages are rows.
  int64_t window_page_size = 256;

  static void describe(auto& op, auto& arg) {
    using namespace description;
    arg("seq_lens", op.seq_lens, ints, {"batch"});
    arg("new_lens", op.new_lens, ints, {"batch"});
    arg("slots", op.slots, ints, {"batch"});
    arg("req_to_token", op.req_to_token, i32, {"slots", "max_length"});
    arg("full_to_state", op.full_to_state, ints, {"cache_tokens"});
    arg("pages", op.pages, i32, {"batch"});
    arg("extra", op.extra, i32, {"batch", "extra_columns"});
    arg("ratio", op.ratio);
    arg("ring_size", op.ring_size);
    arg("window_page_size", op.window_page_size);
  }
};

/// Normalises and rotates the rows of the closing tokens in place, rounding to their dtype after each step.
struct FinishTokens {
  static constexpr const char* kName = "finish_tokens";

  Out rows;  ///< The width is a power of two from 64 to 2048.
  In closing, seq_lens;
  In freqs;
  In norm_weight;
  int64_t ratio = 4;
  double eps = 1e-6;

  static void describe(auto& op, auto& arg) {
    using namespace description;
    arg("rows", op.rows, floats, {"tokens", "width"}, kAligned);
    arg("closing", op.closing, u8, {"closing", 16}, kOptional | kAligned);
    arg("seq_lens", op.seq_lens, ints, {"tokens"}, kOptional);
    arg("freqs", op.freqs, f32, {"max_positions", 64}, kAligned);
    arg("norm_weight", op.norm_weight, floats, {"width"}, kAligned);
    arg("ratio", op.ratio);
    arg("eps", op.eps);
  }
};

CSAKIT_API void run(const AddressTokens& op, const Context& context);
CSAKIT_API void run(const PageTokens& op, const Context& context);
CSAKIT_API void run(const FinishTokens& op, const Context& context);

}  // namespace csakit
