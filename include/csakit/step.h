// One step of a ratio-4 layer: from hidden states and raw indexer queries to both caches written and entries chosen.
#pragma once

#include <cstdint>

#include "csakit/compress.h"
#include "csakit/select.h"

namespace csakit {

/// Gives the bytes of `Compress`, `PrepareQueries` and `IndexTopk` called in turn. The keys are `compress.index.cache`.
///
/// With a decode plan a GPU overlaps the three, since only a row's newest key depends on this step. For that, no
/// request's table may list the location that another request writes. A prefill plan (a chunk, or drafts) runs in turn.
struct DecodeStep {
  static constexpr const char* kName = "decode_step";

  Compress compress;  ///< Its workspace serves the whole step.
  RawQueries raw;
  In lengths, page_table, requests;  ///< As in `IndexInputs`.
  Picks picks;

  static void describe(auto& op, auto& arg) {
    using namespace description;
    Compress::describe(op.compress, arg);
    RawQueries::describe(op.raw, arg);
    arg("lengths", op.lengths, ints, {"tokens"});
    arg("page_table", op.page_table, i32, {"batch", "table_width"});
    arg("requests", op.requests, ints, {"tokens"}, kOptional);
    Picks::describe(op.picks, arg);
  }
};

CSAKIT_API void run(const DecodeStep& op, const Context& context);
CSAKIT_API int64_t workspace_bytes(const DecodeStep& op, const Context& context);

}  // namespace csakit
