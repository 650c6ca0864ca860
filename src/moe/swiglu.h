// The experts' activation, for host and device.
#pragma once

#include <cstdint>

#include "core/dispatch.h"
#include "core/views.h"
#include "moe/groups.h"

namespace csakit {

/// The length of the runs of gates and ups in an interleaved row.
inline constexpr int kRun = 8;

struct SwigluParams {
  Rows input, output;
  GroupScales scales;
  int64_t expert_scale_stride = 0;
  Ints counts;
  int experts = 0, rows = 0, width = 0;
  int group_size = 0;
  float limit = 0;
  bool limited = false, interleaved = false, power_of_two = false, rounds = false;

  CSAKIT_HD int rows_of(int expert) const {
    return static_cast<int>(clamped<int64_t>(counts.value_or(expert, rows), 0, rows));
  }

  /// N outputs from `column` on. `Math` has the back end's `silu` and `reciprocal`.
  template <int N, class Math, class Wait = NoWait>
  CSAKIT_HD void write_plain(int64_t expert, int64_t row, int column, const Wait& wait = {}) const {
    const Sources from = sources<N>(expert, row, column);
    uint8_t* target = output.row(expert, row) + int64_t{column} * size_of(input.dtype);
    wait(from.gates, from.ups, target);
    const auto values = activate<N, N, Math>(from);
    if (input.dtype == DType::kBf16) return bf16_codes<N>(values.v).store_aligned(target);
    store_floats<N>(target, input.dtype, 0, values.v);
  }

  /// The same, quantised. Every lane of the group calls.
  template <int Group, int N, class Math, class Wait = NoWait>
  CSAKIT_HD void write_coded(int64_t expert, int64_t row, int column, bool real = true, const Wait& wait = {}) const {
    const Sources from = sources<N>(expert, row, column);
    const Targets to = targets<Group>(expert, row, column);
    wait(from.gates, from.ups, to.codes, to.scale);
    const auto values = to_code<Group, N, Math>(from);
    const GroupScale group = scale_of<Math>(values);
    if (real) store_coded(to, values, group);
  }

  // The steps of `write_coded`.
  struct Sources {
    const uint8_t *gates, *ups;
  };

  struct Targets {
    uint8_t *codes, *scale;
    bool first;  ///< Of the group's lanes.
  };

  template <int N>
  CSAKIT_HD Sources sources(int64_t expert, int64_t row, int column) const {
    const int run_start = N < kRun ? column & -kRun : column;
    const int64_t first = interleaved ? column + run_start : column;
    const int64_t apart = interleaved ? kRun : width;
    const uint8_t* gates = input.row(expert, row) + first * size_of(input.dtype);
    return {gates, gates + apart * size_of(input.dtype)};
  }

  template <int Group>
  CSAKIT_HD Targets targets(int64_t expert, int64_t row, uint32_t column) const {
    return {output.row(expert, row) + column, scales.address(row, column / Group) + expert * expert_scale_stride,
            column % Group == 0};
  }

  template <int Group, int N, class Math>
  CSAKIT_HD Row<Group, N> to_code(const Sources& from) const {
    auto values = activate<Group, N, Math>(from);
    if (rounds) values.round_to(DType::kBf16);
    return values;
  }

  template <class Math, int Group, int N>
  CSAKIT_HD GroupScale scale_of(const Row<Group, N>& values) const {
    const float amax = values.template group_amax<Group>(0, kLeastAmax);
    GroupScale group = GroupScale::power_of_two_for(amax);
    if (!power_of_two) {
      group.scale = amax * (1 / kE4m3Max);
      // Products of bf16 values often tie between two codes, so the factor is made as SGLang's is.
      group.factor = rounds ? kE4m3Max * Math::reciprocal(amax) : Math::reciprocal(group.scale);
    }
    return group;
  }

  template <int Group, int N>
  CSAKIT_HD void store_coded(const Targets& to, const Row<Group, N>& values, GroupScale group) const {
    const auto codes = rounds ? e4m3_codes_or_nan<N>(values.v, group.factor) : e4m3_codes<N>(values.v, group.factor);
    codes.store_aligned(to.codes);
    if (to.first) scales.write(to.scale, group.scale);
  }

 private:
  template <int Group, int N, class Math>
  CSAKIT_HD Row<Group, N> activate(const Sources& from) const {
    auto gates = load<Group, N>(from.gates);
    auto ups = load<Group, N>(from.ups);
    if (limited) {
      CSAKIT_UNROLL
      for (int i = 0; i < N; ++i) {
        gates.v[i] = at_most(gates.v[i], limit);
        ups.v[i] = at_most(at_least(ups.v[i], -limit), limit);
      }
    }
    Math::silu(gates.v);
    CSAKIT_UNROLL
    for (int i = 0; i < N; ++i) gates.v[i] *= ups.v[i];
    return gates;
  }

  template <int Group, int N>
  CSAKIT_HD Row<Group, N> load(const uint8_t* source) const {
    Row<Group, N> values;
    if (N > kRun && interleaved) {
      for (int i = 0; i < N; i += kRun) load_floats<kRun>(source, input.dtype, 2 * i, values.v + i);
    } else {
      load_floats<N>(source, input.dtype, 0, values.v);
    }
    if (input.dtype != DType::kBf16) values.round_to(DType::kBf16);
    return values;
  }

  /// NaN gives the bound.
  CSAKIT_HD static float at_most(float value, float bound) {
#ifdef __CUDA_ARCH__
    return fminf(value, bound);
#else
    return value < bound ? value : bound;
#endif
  }

  CSAKIT_HD static float at_least(float value, float bound) {
#ifdef __CUDA_ARCH__
    return -fminf(-value, -bound);
#else
    return value > bound ? value : bound;
#endif
  }
};

template <Backend B>
void launch(const SwigluParams& params, const Context& context);

}  // namespace csakit
