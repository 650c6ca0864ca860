// The compressor on the state and tables of PyPTO's operator. compress.h has the notation.
#pragma once

#include <cstdint>

#include "csakit/context.h"
#include "csakit/description.h"

namespace csakit {

/// Stores every new token in a paged state, and finishes the one entry that each request may close.
///
/// Request b brings at most R projected rows, from position `starts[b]` on; a negative start is padding. The token at
/// position t has row t mod 128 of block `table[b, t / 128]`, and its score is stored with `ape` added. A table may
/// name a block repeatedly, since a window is read before later tokens overwrite it, but two requests may not write to
/// one block. A token without a block is not stored, and then counts as absent.
///
/// Rounding is `Rounding::kReference`. The entry goes to `entries[b]`, and other rows are left as they were.
struct CompressBlocks {
  static constexpr const char* kName = "compress_blocks";

  In rows;
  In starts;
  Out kv_state, score_state;
  In kv_table, score_table;
  In ape;
  In norm_weight;
  /// Row b has a value for each rotary channel: a pair (u, v) becomes (u cos[0] - v sin[0], v cos[1] + u sin[1]).
  In cos, sin;
  In transform;  ///< Any matrix, which multiplies the entry from the right.
  Out entries;
  double eps = 1e-6;

  static void describe(auto& op, auto& arg) {
    using namespace description;
    arg("rows", op.rows, f32, {"batch", "new_tokens", "columns"});
    arg("starts", op.starts, ints, {"batch"});
    arg("kv_state", op.kv_state, f32, {"kv_blocks", 128, "fields"});
    arg("score_state", op.score_state, f32, {"score_blocks", 128, "fields"});
    arg("kv_table", op.kv_table, i32, {"batch", "kv_table_width"});
    arg("score_table", op.score_table, i32, {"batch", "score_table_width"});
    arg("ape", op.ape, f32, {"ratio", "fields"});
    arg("norm_weight", op.norm_weight, floats, {"width"}, kAligned);
    arg("cos", op.cos, bf16, {"batch", 64});
    arg("sin", op.sin, bf16, {"batch", 64});
    arg("transform", op.transform, bf16, {"width", "width"}, kOptional);
    arg("entries", op.entries, bf16, {"batch", "width"});
    arg("eps", op.eps);
  }
};

CSAKIT_API void run(const CompressBlocks& op, const Context& context);

}  // namespace csakit
