// From a 512-wide FP8 entry back to its values, for host and device.
#pragma once

#include <cstdint>

#include "core/dispatch.h"
#include "core/views.h"
#include "formats/cache.h"
#include "formats/row.h"

namespace csakit {

struct LoadParams {
  Cache cache;
  Ints locations;
  Rows rows;
  int64_t tokens = 0;

  /// N channels from `channel` on, which lie in one group.
  template <int N>
  CSAKIT_HD void load(int64_t token, int channel) const {
    constexpr int kCoded = kEntryWidth - kRopeWidth;
    const int64_t location = locations.unbranched(token);
    float values[N] = {};
    if (cache.holds(location)) {
      const int64_t page = location >> cache.page_shift;
      const uint8_t* data = cache.data(page, cache.entry_of(location));
      // A rotary lane asks for its first bytes here too, so that a GPU's warp waits for memory once.
      const auto codes = Words<N / 4>::load(data + channel + greater(channel - kCoded, 0));
      const float scale = power_of_two(cache.scales(page, cache.entry_of(location))[channel / kEntryGroup]);
      const auto bytes = bits_as<Bytes<N>>(codes);
      CSAKIT_UNROLL
      for (int i = 0; i < N; ++i) values[i] = from_e4m3(bytes.at[i]) * scale;
      if (channel >= kCoded) load_floats<N>(data + kCoded, DType::kBf16, channel - kCoded, values);
    }
    store_floats<N>(rows.row(token), rows.dtype, channel, values);
  }

 private:
  template <int N>
  struct Bytes {
    uint8_t at[N];
  };
};

template <Backend B>
void launch(const LoadParams& params, const Context& context);

}  // namespace csakit
