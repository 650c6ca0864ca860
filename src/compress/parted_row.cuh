// Adds up the parts that a projection left of a row, in their order.
#pragma once

#include "compress/gpu.cuh"
#include "compress/pool_jobs.cuh"
#include "cuda/settle.cuh"

namespace csakit {
namespace {

/// N channels of one token's projected row, in every field.
template <int N>
class PartedRow {
 public:
  CSAKIT_DEVICE PartedRow(const PlanView& plan, const BranchParams& branch, int parts, int token, int channel)
      : first_(branch.rows.row<float>(token) + channel),
        stride_(plan.tokens * int64_t{branch.columns()}),
        parts_(parts) {
    settle(first_, stride_, parts_);
  }

  /// The sum at this distance from the first field. Adding minus zero changes no value.
  CSAKIT_DEVICE Floats<N> at(int offset) const {
    Floats<N> terms[kMostParts];
    CSAKIT_UNROLL
    for (int part = 0; part < kMostParts; ++part) {
      terms[part] = Floats<N>(-0.0F);
      if (part == 0 || part < parts_) terms[part] = load(first_ + part * stride_ + offset);
    }
    CSAKIT_UNROLL
    for (int part = 1; part < kMostParts; ++part) terms[0] = terms[0] + terms[part];
    return terms[0];
  }

 private:
  /// From L2, since L1 may hold an earlier call's sums.
  CSAKIT_DEVICE static Floats<N> load(const float* address) {
    return bits_as<Floats<N>>(__ldcg(reinterpret_cast<const std::conditional_t<N == 4, float4, float>*>(address)));
  }

  float* first_;
  int64_t stride_;
  int parts_;
};

}  // namespace
}  // namespace csakit
