// The indexer: prepares queries, scores keys, and selects each row's best.
#pragma once

#include <cstdint>

#include "csakit/context.h"
#include "csakit/description.h"

namespace csakit {

inline constexpr int64_t kMaxTopk = 4096;
inline constexpr int64_t kMaxIndexHeads = 64;
inline constexpr int64_t kMaxRowLength = int64_t{1} << 30;

/// Queries as the indexer's projections leave them.
struct RawQueries {
  In queries, weights, positions;
  double weight_scale = 1.0;  ///< Multiplies `weights`. V4 uses (128 * heads)^-1/2.

  static void describe(auto& op, auto& arg) {
    using namespace description;
    arg("queries", op.queries, floats, {"tokens", "heads", 128}, kAligned);
    arg("weights", op.weights, floats, {"tokens", "heads"});
    arg("positions", op.positions, ints, {"tokens"});
    arg("weight_scale", op.weight_scale);
  }
};

/// Rotates each head's last 64 channels, applies the Hadamard transform and quantises.
///
/// The dtype of `codes` picks the format. e4m3: 128 codes, whose scale is folded into `head_weights`. uint8: 128 FP4
/// codes in 64 bytes, with four exponents in `code_scales`; values are rounded to the input's dtype after the rotation
/// and after the transform. bf16: 128 values.
struct PrepareQueries {
  static constexpr const char* kName = "prepare_queries";

  RawQueries raw;
  In freqs;
  Out codes, code_scales, head_weights;
  bool hadamard = true;

  static void describe(auto& op, auto& arg) {
    using namespace description;
    RawQueries::describe(op.raw, arg);
    arg("freqs", op.freqs, f32, {"max_positions", 64}, kAligned);
    arg("codes", op.codes, e4m3 | u8 | bf16, {"tokens", "heads", "code_width"}, kAligned);
    arg("code_scales", op.code_scales, i32, {"tokens", "heads"}, kOptional);
    arg("head_weights", op.head_weights, f32, {"tokens", "heads"});
    arg("hadamard", op.hadamard);
  }
};

/// Prepared queries and the keys that each one sees. Keys have the format of the queries.
///
/// score[i, j] = sum over heads h of weights[i, h] * max(0, query[i, h] . key[j]), for j below `lengths[i]`.
/// A product that is NaN counts as zero. Neighbouring rows of one request share one read of its keys.
struct IndexInputs {
  In queries, query_scales, weights;  ///< The outputs of `PrepareQueries`; up to 64 heads.
  /// With `page_table`, an indexer cache: uint8 `[pages, page bytes]`. Without, one row of codes per key, like the
  /// queries', and `key_scales` unless they are bf16.
  In keys, key_scales;
  In lengths;     ///< Clamped to the keys that exist.
  In starts;      ///< Contiguous keys only: row i's key j is `keys[starts[i] + j]`. A negative start empties the row.
  In page_table;  ///< Keys on a page outside the cache score zero.
  In requests;    ///< Each row's row of `page_table`. By default every request has equally many rows, in order.
  int64_t page_size = 64;  ///< A power of two, 16 or more.

  static void describe(auto& op, auto& arg) {
    using namespace description;
    arg("queries", op.queries, e4m3 | u8 | bf16, {"tokens", "heads", "code_width"}, kAligned);
    arg("query_scales", op.query_scales, i32, {"tokens", "heads"}, kOptional);
    arg("weights", op.weights, f32, {"tokens", "heads"});
    arg("keys", op.keys, e4m3 | u8 | bf16, {"keys", "key_width"}, kAligned);
    arg("key_scales", op.key_scales, f32 | i32, {"keys"}, kOptional);
    arg("lengths", op.lengths, ints, {"tokens"});
    arg("starts", op.starts, ints, {"tokens"}, kOptional);
    arg("page_table", op.page_table, i32, {"batch", "table_width"}, kOptional);
    arg("requests", op.requests, ints, {"tokens"}, kOptional);
    arg("page_size", op.page_size);
  }
};

/// Writes each row's scores. By default the other columns are left as they were.
struct IndexScores {
  static constexpr const char* kName = "index_scores";

  IndexInputs inputs;
  Out scores;
  bool ends = false;    ///< Contiguous keys only: `lengths` counts from key 0, not from the row's start.
  bool by_key = false;  ///< Contiguous keys only: so do the columns of `scores`.
  bool clean = false;   ///< The columns that get no score become -infinity.

  static void describe(auto& op, auto& arg) {
    using namespace description;
    IndexInputs::describe(op.inputs, arg);
    arg("scores", op.scores, f32, {"tokens", "width"});
    arg("ends", op.ends);
    arg("by_key", op.by_key);
    arg("clean", op.clean);
  }
};

/// Positions of each row's k largest scores, ascending, then -1. Ties keep the lower position, NaN ranks highest, and
/// the two zeros are equal.
///
/// With `pool` = P a position stands for the P tokens from `position * P`, and all of them are listed. `seq_lens` then
/// appends the `seq_lens mod P` tokens of the open pool. The outputs are `k * P` wide, plus `P - 1` with `seq_lens`.
struct Topk {
  static constexpr const char* kName = "topk";

  In scores;
  In lengths;     ///< Clamped to the row. By default, all of it.
  In starts;      ///< Shifts the window of scores, never the positions. A negative start empties the row.
  In page_table;  ///< Maps position j to `page_table[j / page_size] * page_size + j % page_size`; a bad page gives -1.
  In requests;    ///< Each row's row of `page_table`. By default every request has equally many rows, in order.
  In offsets;     ///< Added to positions, in place of a page table.
  In seq_lens;
  Out indices;    ///< The positions, mapped.
  Out positions;  ///< The same columns, not mapped.
  Out workspace;  ///< Optional. It lets a GPU spread a few long rows over all its multiprocessors.
  int64_t k = 512;
  int64_t page_size = 64;  ///< A power of two.
  int64_t pool = 1;

  static void describe(auto& op, auto& arg) {
    using namespace description;
    arg("scores", op.scores, f32 | bf16, {"rows", "width"});
    arg("lengths", op.lengths, ints, {"rows"}, kOptional);
    arg("starts", op.starts, ints, {"rows"}, kOptional);
    arg("page_table", op.page_table, i32, {"batch", "table_width"}, kOptional);
    arg("requests", op.requests, ints, {"rows"}, kOptional);
    arg("offsets", op.offsets, ints, {"rows"}, kOptional);
    arg("seq_lens", op.seq_lens, ints, {"rows"}, kOptional);
    arg("indices", op.indices, i32, {"rows", "columns"});
    arg("positions", op.positions, i32, {"rows", "columns"}, kOptional);
    arg("workspace", op.workspace, u8, {"workspace_bytes"}, kOptional | kAligned);
    arg("k", op.k);
    arg("page_size", op.page_size);
    arg("pool", op.pool);
  }
};

/// What a fused selection writes. k is the width of `indices`.
struct Picks {
  Out indices;    ///< Cache locations if the keys are paged, else positions.
  Out positions;  ///< The same columns, always as positions.
  /// Lengths are clamped to this as well. It sizes the scratch rows when the table is wider than any request.
  int64_t max_length = kMaxRowLength;

  static void describe(auto& op, auto& arg) {
    using namespace description;
    arg("indices", op.indices, i32, {"tokens", "k"});
    arg("picked_positions", op.positions, i32, {"tokens", "k"}, kOptional);
    arg("max_length", op.max_length);
  }
};

/// `IndexScores` followed by `Topk`, bit for bit. It takes as many rows at a time as the workspace holds, which must be
/// at least one: 4.25 bytes a key. Rows of k keys or fewer are not scored.
struct IndexTopk {
  static constexpr const char* kName = "index_topk";

  IndexInputs inputs;
  Picks picks;
  Out workspace;

  static void describe(auto& op, auto& arg) {
    using namespace description;
    IndexInputs::describe(op.inputs, arg);
    Picks::describe(op.picks, arg);
    arg("workspace", op.workspace, u8, {"workspace_bytes"}, kOptional | kAligned);
  }
};

/// The schedule that DeepGEMM's paged scoring kernel reads. csakit's own kernels need none.
///
/// Rows are cut into units of 256 keys, fewer than 2^32 in all, and the units are dealt in order to one part for each
/// multiprocessor. `schedule[i]` is the row and the unit at which part i starts, or (rows, 0) if none is left. The last
/// entry ends the last part. A negative length counts as zero.
struct ScheduleScores {
  static constexpr const char* kName = "schedule_scores";

  In lengths;
  Out schedule;
  bool remainder_last = true;  ///< Whether the last parts take one unit more, or the first.

  static void describe(auto& op, auto& arg) {
    using namespace description;
    arg("lengths", op.lengths, ints, {"rows"});
    arg("schedule", op.schedule, i32, {"entries", 2});
    arg("remainder_last", op.remainder_last);
  }
};

/// The plan that SGLang's second top-k kernel reads. csakit's own kernels need none.
///
/// `plan[0]` is a threshold and the number of rows that are longer. Their (row, length) pairs follow in order, then
/// zeros.
struct PlanTopk {
  static constexpr const char* kName = "plan_topk";

  In lengths;
  Out plan;                ///< One entry more than there are rows.
  int64_t threshold = -1;  ///< Raised to 32768. If negative, the one that SGLang chooses on Hopper.

  static void describe(auto& op, auto& arg) {
    using namespace description;
    arg("lengths", op.lengths, ints, {"rows"});
    arg("plan", op.plan, i32, {"entries", 2});
    arg("threshold", op.threshold);
  }
};

CSAKIT_API void run(const PrepareQueries& op, const Context& context);
CSAKIT_API void run(const IndexScores& op, const Context& context);
CSAKIT_API void run(const Topk& op, const Context& context);
CSAKIT_API void run(const IndexTopk& op, const Context& context);
CSAKIT_API void run(const ScheduleScores& op, const Context& context);
CSAKIT_API void run(const PlanTopk& op, const Context& context);

/// The workspace with which the call is fastest, counters included. Scores take at most 256 MiB of it, or one row.
CSAKIT_API int64_t workspace_bytes(const Topk& op, const Context& context);
CSAKIT_API int64_t workspace_bytes(const IndexTopk& op, const Context& context);

}  // namespace csakit
