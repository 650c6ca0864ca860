// The inputs of a fused mixture of experts, for host and device.
#pragma once

#include <cstdint>

#include "core/dispatch.h"
#include "core/views.h"
#include "moe/groups.h"

namespace csakit {

inline constexpr int kScaleTile = 128;
/// The columns that a GPU thread quantises.
inline constexpr int kDispatchSpan = 16;

struct DispatchParams {
  Rows hidden, codes, ids, weights, ids_out, weights_out;
  GroupScales scales, tiled_scales;
  Ints count;
  int tokens = 0, capacity = 0, width = 0, routes = 0;
  int group_size = 0;
  uint32_t tile_rows = 0;  ///< Zero without tiled scales.
  float weight_scale = 1;
  bool counted = false;

  /// N columns from `column` on. Every lane of the group calls.
  template <int Group, int N>
  CSAKIT_HD void quantize(uint32_t token, int column, bool real = true) const {
    const auto values = load<Group, N>(token, column);
    const GroupScale group = scale_of(values);
    if (real) store(token, column, values, group);
  }

  // The steps of `quantize`.
  template <int Group, int N>
  CSAKIT_HD Row<Group, N> load(uint32_t token, int column) const {
    const auto packed = EarlyFloats<N>::load(hidden.row(token), DType::kBf16, column);
    const uint32_t keep = is_padding(token) ? 0U : ~0U;
    Row<Group, N> values;
    packed.unpack(values.v);
    CSAKIT_UNROLL
    for (float& value : values.v) value = bits_as<float>(bits_as<uint32_t>(value) & keep);
    return values;
  }

  template <int Group, int N>
  CSAKIT_HD static GroupScale scale_of(const Row<Group, N>& values) {
    return GroupScale::power_of_two_for(values.template group_amax<Group>(0, kLeastAmax));
  }

  template <int Group, int N>
  CSAKIT_HD void store(uint32_t token, int column, const Row<Group, N>& values, GroupScale group) const {
    e4m3_codes<N>(values.v, group.factor).store(codes.row(token) + column);
    const auto place = static_cast<uint32_t>(column);
    if (place % Group != 0) return;
    scales.write(token, place / Group, group.scale);
    if (tile_rows != 0) tiled_scales.write(tiled_row(token), place / Group, group.scale);
  }

  /// For any row below the capacity.
  CSAKIT_HD void copy_route(int64_t row, int route) const {
    int32_t id = -1;
    float weight = 0;
    if (row < tokens) {
      id = ids.row<int32_t>(row)[route];
      weight = weights.row<float>(row)[route] * weight_scale;
    }
    const bool padding = is_padding(row);
    ids_out.row<int64_t>(row)[route] = padding ? -1 : id;
    weights_out.row<float>(row)[route] = padding ? 0 : weight;
  }

 private:
  CSAKIT_HD bool is_padding(int64_t token) const { return counted && token >= count.unbranched(0); }

  CSAKIT_HD int64_t tiled_row(uint32_t token) const {
    const uint32_t inner = token % tile_rows;
    return int64_t{token / tile_rows} * round_up<uint32_t>(tile_rows, kScaleTile) + (inner - inner % kScaleTile) +
           inner % 32 * 4 + inner % kScaleTile / 32;
  }
};

template <Backend B>
void launch(const DispatchParams& params, const Context& context);

}  // namespace csakit
