// A checked call of attention, and the steps of it that host and device share. Logits are kept in units of log2.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "attend/lists.h"
#include "core/arena.h"
#include "core/dispatch.h"
#include "csakit/attend.h"

namespace csakit {

inline constexpr float kLn2 = 0.6931471805599453F;

/// One head's softmax so far. Its weights are 2^(logit - base).
struct Softmax {
  /// The base may lag this far behind the largest logit, so that sums rarely need rescaling.
  static constexpr float kSlack = 8;

  float top = -INFINITY, base = -FLT_MAX, total = 0;

  CSAKIT_HD bool lags() const { return top > base + kSlack; }

  /// Takes the largest of some more logits. Returns what the sums of weighted entries must be multiplied by.
  CSAKIT_HD float raise(float logit) {
    top = fmaxf(top, logit);
    const float next = lags() ? top : base;
    const float factor = two_to(base - next);
    base = next;
    total *= factor;
    return factor;
  }
};

/// The tiles `split`, `split + splits` and so on of a token's lists. A share with no splits is spare.
struct alignas(16) ListShare {
  int token = 0, split = 0, splits = 0;
};

/// A token's shares, which have consecutive numbers.
struct alignas(8) ShareSpan {
  int first = 0, splits = 0;
};

/// How a GPU divides the lists among its blocks, and the results of those that share a token, as `[share, head]`.
struct Partials {
  float* sums = nullptr;
  Softmax* softmaxes = nullptr;
  int count = 0;   ///< Of shares.
  int splits = 1;  ///< Of every token, unless there are `shares`.
  /// Then the splits are two to four blocks of a cluster, which merge their results themselves.
  bool clustered = false;
  /// Made for each call from the live lengths, if at all. Split tokens then have at most `room` shares.
  ListShare* shares = nullptr;
  ShareSpan* spans = nullptr;
  int room = 0;
};

/// Neighbouring locations, which a GPU decodes ahead of attention together or not at all.
inline constexpr int kRunShift = 6;
inline constexpr int kRunEntries = 1 << kRunShift;

/// FP8 entries that a GPU first decodes into bf16 rows, if there is `room` for any runs.
struct Expansion {
  uint8_t* rows = nullptr;
  uint32_t room = 0;
  /// Null if the caches fit whole. Otherwise the count of the runs that the lists name. Only if these fit are they
  /// used.
  uint32_t* marked = nullptr;
  uint32_t *marks = nullptr, *places = nullptr, *runs = nullptr;  ///< A bit and a place for each run; each place's run.
};

struct AttendParams {
  Lists lists;
  Rows queries, output, lse, max_logits, sink;
  Ints positions;
  RopeTable rope;
  Partials partials;
  int tokens = 0, heads = 0;
  int block_heads = 0;  ///< GPU only: the heads that a block takes, which also names the kernel.
  /// GPU only: the kernel ahead cannot change the queries, the sinks or the angles, so they are read while it runs.
  bool settled_queries = false;
  float scale = 0, eps = 0, empty_lse = 0;
  Format format = Format::kFp8;
  bool decoding = false;  ///< Few tokens share a request.
  bool normalize = false, rotate = false, unrotate = false, batch_invariant = false;
  Expansion expansion;

  /// Whether a wide kernel reads bf16 rows, by `plain_lists`. It may ask once the kernel ahead has ended.
  CSAKIT_HD bool reads_plain() const {
    if (expansion.marked != nullptr) return *expansion.marked <= expansion.room;
    return format != Format::kFp8 || expansion.room > 0;
  }

  /// Null unless the call rotates.
  CSAKIT_HD const float* angles(int token) const { return rotate || unrotate ? rope.at(positions[token]) : nullptr; }

  /// What turns a head's products with the entries into logits. The query's norm is a part of it.
  CSAKIT_HD float logit_factor(float query_squares) const {
    return normalize ? scale / sqrtf(query_squares / kEntryWidth + eps) : scale;
  }

  CSAKIT_HD float sink_of(int head) const { return sink ? *sink.row<float>(head) : -INFINITY; }

  /// What turns a head's sums into its output.
  CSAKIT_HD static float output_factor(const Softmax& softmax, float sink_logit) {
    const float total = softmax.total + two_to(fmaf(sink_logit, kLog2E, -softmax.base));
#ifdef __CUDA_ARCH__
    return softmax.total == 0 ? 0 : __fdividef(1, total);
#else
    return softmax.total == 0 ? 0 : 1 / total;
#endif
  }

  CSAKIT_HD void store_statistics(int token, int head, const Softmax& softmax) const {
    if (max_logits) *max_logits.row<float>(token, head) = softmax.top * kLn2;
    if (!lse) return;
    *lse.row<float>(token, head) = softmax.total == 0 ? empty_lse : (softmax.base + log2f(softmax.total)) * kLn2;
  }

  CSAKIT_HD int64_t partial(int share, int head) const { return int64_t{share} * heads + head; }
};

template <int N>
CSAKIT_HD void unpack_bf16(const Words<N / 2>& words, float (&values)[N]) {
  PackedFloats<N> packed;
  packed.type = DType::kBf16;
  memcpy(&packed.words, &words, sizeof(words));
  packed.unpack(values);
}

template <int Count>
CSAKIT_HD float add_squares(const Words<Count>& bf16_words, float sum) {
  float values[2 * Count];
  unpack_bf16(bf16_words, values);
  CSAKIT_UNROLL
  for (const float value : values) sum = fmaf(value, value, sum);
  return sum;
}

template <int Count>
CSAKIT_HD Words<Count> rotated(const Words<Count>& bf16_words, const float* angles) {
  float values[2 * Count];
  unpack_bf16(bf16_words, values);
  turn_pairs<2 * Count>(values, angles);
  return bf16_codes<2 * Count>(values);
}

/// `decoding` says that few tokens share a request.
AttendParams resolve(const Checker& check, const SparseAttention& op, const Context& context, Arena& arena,
                     bool decoding = false);

/// Chooses how to divide the work, and takes the scratch memory for that.
template <Backend B>
void reserve_scratch(AttendParams& params, const Context& context, Arena& arena);
template <Backend B>
void launch(const AttendParams& params, const Context& context);

}  // namespace csakit
