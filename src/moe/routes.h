// Routing by hash, and the masking of padding tokens, for host and device.
#pragma once

#include <cfloat>
#include <cstdint>

#include "core/dispatch.h"
#include "core/views.h"

namespace csakit {

/// max(x, 0) + log(1 + e) for e = exp(-|x|), on floats or vectors of them. The logarithm is 2 atanh(s) with
/// s = e / (2 + e), which is at most 1/3, so seven terms of the series reach fp32's precision.
template <class T>
CSAKIT_HD T softplus(T positive_part, T e) {
  const T s = e / (e + 2.0F);
  const T s2 = s * s;
  const T s4 = s2 * s2;
  const T high = (s2 * (2.0F / 11) + 2.0F / 9) + s4 * (2.0F / 13);
  const T series = (s2 * (2.0F / 3) + 2.0F) + s4 * ((s2 * (2.0F / 7) + 2.0F / 5) + s4 * high);
  return positive_part + s * series;
}

struct HashParams {
  Rows logits, table, weights, ids;
  Ints token_ids;
  int64_t tokens = 0, vocabulary = 0;
  int experts = 0, routed = 0, routes = 0;
  float shared_weight = 1, epsilon = 0;

  /// The table's entry, or -1 if it has none.
  CSAKIT_HD int32_t entry(int64_t token_id, int route) const {
    return route < routed && within(token_id, vocabulary) ? table.row<int32_t>(token_id)[route] : -1;
  }

  CSAKIT_HD bool is_expert(int32_t id) const { return static_cast<uint32_t>(id) < static_cast<uint32_t>(experts); }

  CSAKIT_HD float logit(int64_t token, int32_t id) const {
    return is_expert(id) ? logits.row<float>(token)[id] : -FLT_MAX;
  }

  /// Far below zero the weights depend only on the differences between logits, so a token whose `largest` is there
  /// has them all raised, out of reach of underflow. An epsilon forbids that, and makes it needless.
  CSAKIT_HD static float raised(float logit, float largest) {
    constexpr float kFarBelow = -20;
    return largest < kFarBelow ? (greater(logit, -FLT_MAX) - greater(largest, -FLT_MAX)) + kFarBelow : logit;
  }

  CSAKIT_HD void write(int64_t token, int route, int32_t id, float score, float sum) const {
    const bool shared = route >= routed;
    const float weight = score / (sum + epsilon);
    const bool known = is_expert(id);
    ids.row<int32_t>(token)[route] = shared ? experts + route - routed : (known ? id : -1);
    weights.row<float>(token)[route] = shared ? shared_weight : (known ? weight : 0);
  }
};

struct MaskParams {
  Rows ids;
  Ints count;
  int64_t fixed_count = 0, tokens = 0;
  int routes = 0;

  /// May be negative.
  CSAKIT_HD int64_t first_masked() const { return count.value_or(0, fixed_count); }
};

template <Backend B>
void launch(const HashParams& params, const Context& context);
template <Backend B>
void launch(const MaskParams& params, const Context& context);

}  // namespace csakit
