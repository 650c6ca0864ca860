// The compressor: pools every 4 or 128 tokens into one cache entry.
//
// R is the ratio, W the window (8 at ratio 4, else 128), D the entry's width and C a projected row's: 4D at ratio 4
// (kv_a, kv_b, score_a, score_b), else 2D (kv, score). Position t closes a group when (t + 1) mod R = 0.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "csakit/context.h"
#include "csakit/description.h"

namespace csakit {

/// Which of SGLang's planners a prefill's records follow.
enum class Records : uint8_t {
  kServing,  ///< The present one.
  kLegacy,   ///< The same, but an event names its state pages even if it reads neither.
  kTokens,   ///< The first: 16 bytes that name a token's request, not its state. `AddressTokens` completes them.
};

constexpr std::array<std::string_view, 3> names_of(Records /*tag*/) { return {"serving", "legacy", "tokens"}; }

/// Turns one step's lengths into the records that drive `Compress`. One plan serves every layer of its ratio.
///
/// Request b has `seq_lens[b]` tokens, of which the last `new_lens[b]` are this step's input rows, in request order.
/// Without `new_lens` the step is a decode: one row and one record in `events` per request, and no `writes`.
/// Records come in the same order from every back end; spare ones are padding. A request with no tokens, no new tokens
/// or a negative slot is padding too. Lengths that contradict each other or overrun the rows are an error on the CPU.
/// A GPU, which cannot report them, leaves those requests out. Without `events`, a CPU only checks and counts.
struct Plan {
  static constexpr const char* kName = "plan";

  In seq_lens;
  In new_lens;
  /// Each request's place in the state: ring rows from `slot * ring_size`, or the online row `slot`. By default, its
  /// place in the batch.
  In slots;
  /// With these two, ratio-4 state lives in the pages of the window cache, `ring_size` rows for each, and the last four
  /// tokens of every page are kept, so that a cached prefix can resume at any page boundary.
  In req_to_token, full_to_state;
  In page_table;  ///< The cache's pages, a row per request of this batch. Needed for `locations`.
  Out events;     ///< 16-byte records: the groups that close.
  Out writes;     ///< The rows that the state keeps: 8-byte records, or 16-byte ones for online state.
  Out counts;     ///< How many events and writes are real.
  /// For each input row: its position, the entries it sees, its request, and the cache location of the entry that it
  /// closes, or -1. Rows that no request owns get 0, 0, 0 and -1.
  Out positions, lengths, requests, locations;
  int64_t tokens = 0;  ///< Input rows of a prefill, at most 2^24.
  int64_t ratio = 4;
  int64_t ring_size = 0;  ///< State rows per request, a multiple of R and at least W. Zero means W.
  int64_t page_size = 64;
  int64_t window_page_size = 256;
  /// The most draft tokens in any request, of which the caller may then accept any leading part. A ring needs
  /// `drafts <= ring_size - W + 2`, and more than W rows. Online state is left as it was, and the state after n
  /// accepted tokens goes to row `slot + n * slot_offset`.
  int64_t drafts = 0;
  int64_t slot_offset = 0;  ///< Online only. Without drafts, prefill writes and decode uses row `slot + slot_offset`.
  bool online = false;      ///< Ratio 128 only: the state is one running softmax a request, not a ring of rows.
  Records records = Records::kServing;

  static void describe(auto& op, auto& arg) {
    using namespace description;
    arg("seq_lens", op.seq_lens, ints, {"batch"});
    arg("new_lens", op.new_lens, ints, {"batch"}, kOptional);
    arg("slots", op.slots, ints, {"batch"}, kOptional);
    arg("req_to_token", op.req_to_token, i32, {"slots", "max_length"}, kOptional);
    arg("full_to_state", op.full_to_state, ints, {"cache_tokens"}, kOptional);
    arg("page_table", op.page_table, i32, {"batch", "table_width"}, kOptional);
    arg("events", op.events, u8, {"events", 16}, kOptional | kAligned);
    arg("writes", op.writes, u8, {"writes", "write_bytes"}, kOptional);
    arg("counts", op.counts, i32, {2}, kOptional);
    arg("positions", op.positions, i32, {"tokens"}, kOptional);
    arg("lengths", op.lengths, i32, {"tokens"}, kOptional);
    arg("requests", op.requests, i32, {"tokens"}, kOptional);
    arg("locations", op.locations, i32, {"tokens"}, kOptional);
    arg("tokens", op.tokens);
    arg("ratio", op.ratio);
    arg("ring_size", op.ring_size);
    arg("page_size", op.page_size);
    arg("window_page_size", op.window_page_size);
    arg("drafts", op.drafts);
    arg("slot_offset", op.slot_offset);
    arg("online", op.online);
    arg("records", op.records);
  }
};

/// Where fp32 values are rounded to bf16 on their way to the cache.
enum class Rounding : uint8_t {
  kServing,    ///< As SGLang: 512-wide entries just before they are quantised, 128-wide ones never.
  kReference,  ///< As DeepSeek's model: after pooling, the norm, RoPE and the Hadamard transform.
};

constexpr std::array<std::string_view, 2> names_of(Rounding /*tag*/) { return {"serving", "reference"}; }

/// One of a layer's compressors: its input or weights, its state and its cache. D is 512 or 128.
struct Branch {
  In rows;        ///< Projected rows, when the call has no hidden states.
  In wkv, wgate;  ///< The projection, when it has.
  In ape;         ///< The bias on scores: `[R, C / 2]` as checkpoints hold it, or `[W, D]` in window order.
  In norm_weight;
  /// `[pages, R, C]`, or `[slots, 1, 3D]` online. It needs no initial value. Rows are rounded to a ring's dtype even
  /// where they do not pass through it, so that cutting a sequence into other chunks gives the same entries.
  Out state;
  Out pooled;  ///< Receives each event's pooled row, before the norm.
  Out cache;   ///< Receives the finished entries. Without it the call stops after pooling.
  Format format = Format::kFp8;
  int64_t page_size = 64;
  bool hadamard = true;  ///< Whether 128-wide entries are transformed. Queries must match.

  explicit operator bool() const { return rows || wkv || wgate || ape || state || pooled || cache; }

  static void describe(auto& op, auto& arg) {
    using namespace description;
    arg("rows", op.rows, f32 | bf16, {"tokens", ".columns"}, kOptional | kAligned);
    arg("wkv", op.wkv, bf16, {".outputs", "hidden_size"}, kOptional | kAligned);
    arg("wgate", op.wgate, bf16, {".outputs", "hidden_size"}, kOptional | kAligned);
    arg("ape", op.ape, f32, {".ape_rows", ".ape_columns"}, kAligned);
    arg("norm_weight", op.norm_weight, floats, {".width"}, kOptional | kAligned);
    arg("state", op.state, f32 | bf16, {".state_pages", ".state_rows", ".state_columns"}, kAligned);
    arg("pooled", op.pooled, floats, {"events", ".width"}, kOptional | kAligned);
    arg("cache", op.cache, u8, {".pages", ".page_bytes"}, kOptional);
    arg("format", op.format);
    arg("page_size", op.page_size);
    arg("hadamard", op.hadamard);
  }
};

/// Projects, pools, normalises, rotates, transforms, quantises and stores, for one or both compressors of a layer.
///
/// Every read sees the state from before the call. The entry closed by input row i goes to `locations[i]`; a location
/// outside the cache stores nothing, and 0 is a real one. A record that points outside the input is skipped,
/// and rows on a page outside the state count as absent. `freqs` must reach every position: beyond its end, its last
/// row is used.
struct Compress {
  static constexpr const char* kName = "compress";

  In hidden;          ///< The layer's input: at most 2^22 rows, whose width is a multiple of 8.
  In events, writes;  ///< From `Plan`. Without `writes` the step is a decode.
  In locations;
  In freqs;  ///< Per position, the cosine and sine of each of the 32 rotary pairs.
  Branch main, index;
  Out workspace;
  int64_t ratio = 4;
  double eps = 1e-6;
  Rounding rounding = Rounding::kServing;
  bool online = false;
  bool batch_invariant = false;  ///< Sum each projection in one order, whatever the batch. Slower for few tokens.
  /// Promises that no work still pending on the stream writes `wkv` or `wgate`. Hopper then reads them while the kernel
  /// ahead runs.
  bool constant_weights = false;

  static void describe(auto& op, auto& arg) {
    using namespace description;
    arg("hidden", op.hidden, bf16, {"tokens", "hidden_size"}, kOptional | kAligned);
    arg("events", op.events, u8, {"events", 16}, kAligned);
    arg("writes", op.writes, u8, {"writes", "write_bytes"}, kOptional);
    arg("locations", op.locations, ints, {"tokens"}, kOptional);
    arg("freqs", op.freqs, f32, {"max_positions", 64}, kOptional | kAligned);
    arg.group("main", op.main);
    arg.group("index", op.index);
    arg("workspace", op.workspace, u8, {"workspace_bytes"}, kOptional | kAligned);
    arg("ratio", op.ratio);
    arg("eps", op.eps);
    arg("rounding", op.rounding);
    arg("online", op.online);
    arg("batch_invariant", op.batch_invariant);
    arg("constant_weights", op.constant_weights);
  }
};

/// The rest of `Compress`, for rows that it only pooled: normalises, rotates, transforms, quantises and stores them.
///
/// Row i of `pooled` belongs to record i of `events`. Together the two calls give the bytes of one, if `pooled` is
/// fp32.
struct FinishEntries {
  static constexpr const char* kName = "finish_entries";

  In pooled;
  In events;
  In locations;  ///< For each input row of the step, as in `Compress`.
  In freqs;
  In norm_weight;
  Out cache;
  Format format = Format::kFp8;
  int64_t page_size = 64;
  int64_t ratio = 4;
  double eps = 1e-6;
  bool decode = false;  ///< Whether `events` is a decode plan.

  static void describe(auto& op, auto& arg) {
    using namespace description;
    arg("pooled", op.pooled, floats, {"events", "width"}, kAligned);
    arg("events", op.events, u8, {"events", 16}, kAligned);
    arg("locations", op.locations, ints, {"tokens"});
    arg("freqs", op.freqs, f32, {"max_positions", 64}, kAligned);
    arg("norm_weight", op.norm_weight, floats, {"width"}, kAligned);
    arg("cache", op.cache, u8, {"pages", "page_bytes"});
    arg("format", op.format);
    arg("page_size", op.page_size);
    arg("ratio", op.ratio);
    arg("eps", op.eps);
    arg("decode", op.decode);
  }
};

CSAKIT_API void run(const Plan& op, const Context& context);
CSAKIT_API void run(const Compress& op, const Context& context);
CSAKIT_API void run(const FinishEntries& op, const Context& context);

/// The workspace that the call needs, counters included. Projected rows need one only for a cache on a GPU.
CSAKIT_API int64_t workspace_bytes(const Compress& op, const Context& context);

}  // namespace csakit
