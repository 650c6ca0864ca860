// The steps around a mixture of experts: routing by hash, the activation, and FP8 inputs for the experts' products.
//
// Quantisation works on groups of 32, 64 or 128 adjacent columns. With amax a group's largest magnitude, ignoring NaN
// and at least 1e-10, its scale is amax / 448, perhaps rounded up to a power of two, and its codes are
// e4m3(value / scale). NaN is coded as +448. Packed scales are int32s that hold the UE8M0 exponents of four adjacent
// groups, the first in the low byte; the spare bytes of a row's last one are not written.
#pragma once

#include <cstdint>

#include "csakit/context.h"
#include "csakit/description.h"

namespace csakit {

inline constexpr int64_t kMaxRoutes = 32;

/// Routes each token to the experts that `table` lists for its id, in that order.
///
/// With f(x) = sqrt(softplus(x)) of each one's logit, the weights are f / (the sum of f + `epsilon`). With no epsilon
/// they add up to 1 however low the logits are. A token id outside the table, or an entry that is no expert, gives the
/// id -1 and the weight 0. Columns past the table's are shared experts: ids from `experts` on, and `shared_weight`.
struct HashRoute {
  static constexpr const char* kName = "hash_route";

  In logits, token_ids, table;
  Out weights, ids;  ///< At most `kMaxRoutes` columns.
  double shared_weight = 1.0;
  double epsilon = 0.0;

  static void describe(auto& op, auto& arg) {
    using namespace description;
    arg("logits", op.logits, f32, {"tokens", "experts"});
    arg("token_ids", op.token_ids, ints, {"tokens"});
    arg("table", op.table, i32, {"vocabulary", "routed"});
    arg("weights", op.weights, f32, {"tokens", "routes"});
    arg("ids", op.ids, i32, {"tokens", "routes"});
    arg("shared_weight", op.shared_weight);
    arg("epsilon", op.epsilon);
  }
};

/// Sets the ids of every token from the count on to -1. A negative count masks them all.
struct MaskRoutes {
  static constexpr const char* kName = "mask_routes";

  Out ids;
  In count;
  int64_t fixed_count = 0;  ///< Serves if there is no `count`.

  static void describe(auto& op, auto& arg) {
    using namespace description;
    arg("ids", op.ids, i32, {"tokens", "routes"});
    arg("count", op.count, ints, {1}, kOptional);
    arg("fixed_count", op.fixed_count);
  }
};

/// silu(gate) * up in fp32, rounded to the input's dtype or quantised. An fp16 input is first rounded to bf16.
///
/// An input row is its gates and then its ups, or alternating runs of eight of each if `interleaved`. The exponential
/// and the reciprocals are good to a few units in the last place, which may differ between back ends.
struct Swiglu {
  static constexpr const char* kName = "swiglu";

  In input;
  Out output;  ///< Half as wide as the input: a multiple of 8, or of `group_size` for e4m3.
  /// For e4m3: `[experts, rows, groups]` of fp32, or `[experts, rows, ceil(groups / 4)]` of packed int32.
  Out scales;
  In counts;  ///< Each expert's rows in use, clamped to those it has. The others are neither read nor written.
  /// Whether to cap gates at `limit` and clamp ups to +-`limit`. A NaN gate becomes the limit, and a NaN up its
  /// negative.
  bool limited = false;
  double limit = 0.0;  ///< Is rounded to bf16.
  bool interleaved = false;
  int64_t group_size = 128;
  bool power_of_two = false;       ///< Rounds scales up. Packed ones need it.
  bool transposed_scales = false;  ///< The last two dimensions of `scales` are exchanged.
  bool round_to_bf16 = false;      ///< Quantises the bf16 result, and gives NaN its own code.

  static void describe(auto& op, auto& arg) {
    using namespace description;
    arg("input", op.input, bf16 | f16, {"experts", "rows", "input_width"}, kAligned);
    arg("output", op.output, bf16 | f16 | e4m3, {"experts", "rows", "width"}, kAligned);
    arg("scales", op.scales, f32 | i32, {"experts", "scale_rows", "scale_columns"}, kOptional);
    arg("counts", op.counts, ints, {"experts"}, kOptional);
    arg("limited", op.limited);
    arg("limit", op.limit);
    arg("interleaved", op.interleaved);
    arg("group_size", op.group_size);
    arg("power_of_two", op.power_of_two);
    arg("transposed_scales", op.transposed_scales);
    arg("round_to_bf16", op.round_to_bf16);
  }
};

/// Fills the input buffers of a fused mixture of experts, such as DeepGEMM's Mega MoE. Exact on every back end.
///
/// `hidden` is quantised with packed scales into the first rows of `codes` and `scales`; their other rows are left
/// alone. The routes are copied, and their other rows become -1 and 0. Tokens from `count` on are padding: they are
/// quantised as zeros, and get no routes.
struct PrepareDispatch {
  static constexpr const char* kName = "prepare_dispatch";

  In hidden;
  Out codes, scales;
  In ids, weights;  ///< These four are given together, or not at all.
  Out ids_out, weights_out;
  In count;
  /// A second copy of the scales, transposed, for a shared expert. Each `tile_rows` tokens take a multiple of 128
  /// columns, in which token m is at 128 (m div 128) + 4 (m mod 32) + (m mod 128) div 32.
  Out tiled_scales;
  int64_t tile_rows = 0;
  int64_t group_size = 32;
  double weight_scale = 1.0;  ///< Multiplies `weights`.

  static void describe(auto& op, auto& arg) {
    using namespace description;
    arg("hidden", op.hidden, bf16, {"tokens", "width"}, kAligned);
    arg("codes", op.codes, e4m3, {"capacity", "width"}, kAligned);
    arg("scales", op.scales, i32, {"capacity", "scale_words"});
    arg("ids", op.ids, i32, {"tokens", "routes"}, kOptional);
    arg("weights", op.weights, f32, {"tokens", "routes"}, kOptional);
    arg("ids_out", op.ids_out, i64, {"capacity", "routes"}, kOptional);
    arg("weights_out", op.weights_out, f32, {"capacity", "routes"}, kOptional);
    arg("count", op.count, ints, {1}, kOptional);
    arg("tiled_scales", op.tiled_scales, i32, {"scale_words", "tiled_rows"}, kOptional);
    arg("tile_rows", op.tile_rows);
    arg("group_size", op.group_size);
    arg("weight_scale", op.weight_scale);
  }
};

CSAKIT_API void run(const HashRoute& op, const Context& context);
CSAKIT_API void run(const MaskRoutes& op, const Context& context);
CSAKIT_API void run(const Swiglu& op, const Context& context);
CSAKIT_API void run(const PrepareDispatch& op, const Context& context);

}  // namespace csakit
