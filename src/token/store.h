// From a token's row to cache bytes, for host and device.
#pragma once

#include <cstdint>

#include "core/check.h"
#include "core/dispatch.h"
#include "core/views.h"
#include "csakit/token.h"
#include "formats/angles.h"
#include "formats/cache.h"
#include "formats/row.h"

namespace csakit {

struct StoreParams {
  Rows rows, weight;
  Ints locations, positions;
  RopeTable rope;
  Cache cache;
  int64_t tokens = 0;
  int width = 0;
  float eps = 0;
  bool normalizes = false, rotates = false;
  Order order = Order::kAfter;

  /// Every lane of the row calls.
  template <int Width, int N, class Wait = NoWait>
  CSAKIT_HD void store(int64_t token, int lane = 0, bool real = true, const Wait& wait = {}) const {
    using Entry = Row<Width, N>;
    TokenAngles<Entry> token_angles;
    if (rotates) token_angles = {rope, positions, token, lane};
    const uint8_t* source = rows.row(token) + lane * N * size_of(rows.dtype);
    const uint8_t* factors = normalizes ? weight.data + lane * N * size_of(weight.dtype) : source;
    wait(source, factors);
    const auto packed = EarlyFloats<N>::load(source, rows.dtype, 0);
    const int64_t location = locations.unbranched(token);
    EarlyFloats<N> packed_weight{};
    typename Entry::Angles angles;
    if (normalizes) packed_weight = EarlyFloats<N>::load(factors, weight.dtype, 0);
#ifdef __CUDA_ARCH__
    __syncwarp();  // Or the row would be loaded only once the location had arrived and been checked.
#endif
    if (rotates) angles = token_angles.load();
    store_entry(cache, real ? location : -1, entry_of<Width, N>(packed, packed_weight, angles, lane));
  }

  template <int Width, int N>
  CSAKIT_HD Row<Width, N> entry_of(const EarlyFloats<N>& packed, const EarlyFloats<N>& packed_weight,
                                   const typename Row<Width, N>::Angles& angles, int lane) const {
    Row<Width, N> entry;
    entry.first = lane * N;
    packed.unpack(entry.v);
    if (normalizes) {
      Row<Width, N> weights;
      packed_weight.unpack(weights.v);
      entry.template normalize<false>(weights, eps);
    }
    if (rotates) entry.rotate(angles);
    return entry;
  }
};

StoreParams resolve(const Checker& check, const StoreEntries& op);

template <Backend B>
void launch(const StoreParams& params, const Context& context);

}  // namespace csakit
