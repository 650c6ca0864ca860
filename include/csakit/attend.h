// Sparse attention: each token's heads attend to a window of recent entries and to chosen compressed ones.
#pragma once

#include <cstdint>

#include "csakit/context.h"
#include "csakit/description.h"

namespace csakit {

inline constexpr int64_t kMaxAttentionHeads = 128;

/// Which entries of a cache each token attends to. Give `indices`, or `page_table` and `lengths`.
///
/// A location outside the cache, such as -1, is skipped, and one that is repeated counts twice. Entries that are not
/// listed do not affect the result.
struct Listing {
  In indices;  ///< Cache locations.
  In lengths;  ///< How many of a token's indices count, by default all; or how many of its request's entries it sees.
  In page_table;  ///< Lists a request's entries in order, with no indices.
  int64_t page_size = 64;
  /// With a page table and above zero: only this many of the newest entries count, and a row of the table is a ring, in
  /// which entry j lies on page `j / page_size mod width`.
  int64_t last = 0;

  static void describe(auto& op, auto& arg) {
    using namespace description;
    arg("indices", op.indices, i32, {"tokens", ".listed"}, kOptional);
    arg("lengths", op.lengths, i32, {"tokens"}, kOptional);
    arg("page_table", op.page_table, i32, {"batch", ".pages_listed"}, kOptional);
    arg("page_size", op.page_size);
    arg("last", op.last);
  }
};

/// A cache of 512-wide entries, and each token's part of it. E4M3's NaN code, which no store writes, reads as 480.
struct Entries {
  In cache;  ///< Paged uint8, or plain bf16 rows whose numbers are their locations.
  Listing listing;
  Format format = Format::kFp8;  ///< Of a paged cache. A call's two caches have the same.

  explicit operator bool() const { return static_cast<bool>(cache); }

  static void describe(auto& op, auto& arg) {
    using namespace description;
    arg("cache", op.cache, u8 | bf16, {".pages", ".page_bytes"});
    Listing::describe(op.listing, arg);
    arg("format", op.format);
  }
};

/// A token's heads, on their way in and out.
struct Heads {
  In queries;
  In sink;  ///< A logit for each head, not scaled, that joins the softmax and has no value.
  Out output;
  /// fp32 statistics of the scaled logits, without the sink: ln of the sum of their exponentials, and the largest.
  Out lse, max_logits;
  double scale = 0.04419417382415922;  ///< 1 / sqrt(512).
  bool normalize = false;              ///< RMSNorm of each query head, with no weight.
  bool rotate = false;                 ///< RoPE of the queries at the token's position, rounded to bf16.
  bool unrotate = false;               ///< Inverse RoPE of the output, before it is rounded.
  /// A token without entries gets zeros, and statistics of minus infinity. This makes its `lse` plus infinity.
  bool infinite_empty_lse = false;

  static void describe(auto& op, auto& arg) {
    using namespace description;
    arg("queries", op.queries, bf16, {"tokens", ".heads", 512}, kAligned);
    arg("sink", op.sink, f32, {".heads"}, kOptional);
    arg("output", op.output, bf16, {"tokens", ".heads", 512}, kAligned);
    arg("lse", op.lse, f32, {"tokens", ".heads"}, kOptional);
    arg("max_logits", op.max_logits, f32, {"tokens", ".heads"}, kOptional);
    arg("scale", op.scale);
    arg("normalize", op.normalize);
    arg("rotate", op.rotate);
    arg("unrotate", op.unrotate);
    arg("infinite_empty_lse", op.infinite_empty_lse);
  }
};

/// One softmax over both lists, for 1 to 128 heads. An entry is both key and value, for all heads.
///
/// Logits and sums are fp32, and the weights are rounded to bf16 before they multiply the entries. A NaN in one head's
/// query stays in that head. Causality lies in the lists alone.
struct SparseAttention {
  static constexpr const char* kName = "sparse_attention";

  Heads heads;
  Entries window, compressed;  ///< Either may be left out.
  In requests;                 ///< Each token's row of the page tables. By default all have equally many, in order.
  In freqs, positions;         ///< For the rotations. A position outside the table takes its nearest row.
  /// It lets a GPU split the lists of a few tokens among all its multiprocessors, and decode small caches only once.
  Out workspace;
  double eps = 1e-6;
  bool batch_invariant = false;  ///< A token gets the same bytes in any batch. Lists are then not split.

  static void describe(auto& op, auto& arg) {
    using namespace description;
    Heads::describe(op.heads, arg);
    arg.group("window", op.window);
    arg.group("compressed", op.compressed);
    arg("requests", op.requests, i32, {"tokens"}, kOptional);
    arg("freqs", op.freqs, f32, {"max_positions", 64}, kOptional | kAligned);
    arg("positions", op.positions, ints, {"tokens"}, kOptional);
    arg("workspace", op.workspace, u8, {"workspace_bytes"}, kOptional | kAligned);
    arg("eps", op.eps);
    arg("batch_invariant", op.batch_invariant);
  }
};

CSAKIT_API void run(const SparseAttention& op, const Context& context);
CSAKIT_API int64_t workspace_bytes(const SparseAttention& op, const Context& context);

}  // namespace csakit
