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
    wait(source, factors, rotates ? static_cast<const void*>(token_angles.guessed()) : source);
    const auto packed = EarlyFloats<N>::load(source, rows.dtype, 0);
    const int64_t location = locations.unbranched(token);
    EarlyFloats<N> packed_weight{};
    typename TokenAngles<Entry>::Unchecked angles;
    if (normalizes) packed_weight = EarlyFloats<N>::load(factors, weight.dtype, 0);
    if (rotates) angles = token_angles.ask();
#ifdef __CUDA_ARCH__
    __syncwarp();  // Or the row would be loaded only once the location had arrived and been checked.
#endif
    // All lanes of a warp agree on this. The branch also keeps a GPU's loads ahead of the norm.
    if (Entry::kLanes >= 32 && !cache.holds(location)) return;

    Entry entry;
    entry.first = lane * N;
    packed.unpack(entry.v);
    if (normalizes) {
      Entry weights;
      packed_weight.unpack(weights.v);
      entry.template normalize<false>(weights, eps);
    }
    if (rotates) entry.rotate(token_angles.check(angles));
    store_entry(cache, real ? location : -1, entry);
  }
};

StoreParams resolve(const Checker& check, const StoreEntries& op);

template <Backend B>
void launch(const StoreParams& params, const Context& context);

}  // namespace csakit
