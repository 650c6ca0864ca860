// One step of a ratio-4 layer: from hidden states and raw indexer queries to both caches written and entries chosen,
// and on to attention's output if that is asked for.
#pragma once

#include <cstdint>

#include "csakit/attend.h"
#include "csakit/compress.h"
#include "csakit/select.h"

namespace csakit {

/// A step's window entries and its attention. The window cache has the format of the main compressor's.
struct StepAttention {
  Heads heads;
  In rows, norm_weight;  ///< Each token's projected window entry, which is normalised, rotated and stored.
  Out cache;
  In locations;
  Listing window;

  explicit operator bool() const { return static_cast<bool>(heads.queries); }

  static void describe(auto& op, auto& arg) {
    using namespace description;
    Heads::describe(op.heads, arg);
    arg("rows", op.rows, floats, {"tokens", 512}, kAligned);
    arg("norm_weight", op.norm_weight, floats, {512}, kAligned);
    arg("cache", op.cache, u8, {".pages", ".page_bytes"});
    arg("locations", op.locations, ints, {"tokens"});
    Listing::describe(op.window, arg);
  }
};

/// Gives the bytes of `Compress`, `PrepareQueries` and `IndexTopk` called in turn. The keys are `compress.index.cache`.
/// With `attention`, `StoreEntries` and `SparseAttention` over the window and the picks follow.
///
/// With a decode plan a GPU overlaps the three, since only a row's newest key depends on this step. For that, no
/// request's table may list the location that another request writes. A prefill plan (a chunk, or drafts) runs in turn.
struct DecodeStep {
  static constexpr const char* kName = "decode_step";

  Compress compress;  ///< Its workspace serves the whole step.
  RawQueries raw;
  In lengths, page_table, requests;  ///< As in `IndexInputs`.
  Picks picks;
  StepAttention attention;

  static void describe(auto& op, auto& arg) {
    using namespace description;
    Compress::describe(op.compress, arg);
    RawQueries::describe(op.raw, arg);
    arg("lengths", op.lengths, ints, {"tokens"});
    arg("page_table", op.page_table, i32, {"batch", "table_width"});
    arg("requests", op.requests, ints, {"tokens"}, kOptional);
    Picks::describe(op.picks, arg);
    arg.group("attention", op.attention);
  }
};

CSAKIT_API void run(const DecodeStep& op, const Context& context);
CSAKIT_API int64_t workspace_bytes(const DecodeStep& op, const Context& context);

}  // namespace csakit
