// Where the bytes of a copied entry lie, for host and device.
#pragma once

#include <cstdint>

#include "core/dispatch.h"
#include "core/views.h"
#include "formats/cache.h"

namespace csakit {

inline constexpr EntryLayout kCopiedLayout = layout_of(Format::kFp8, kEntryWidth);

struct EntryPlace {
  uint8_t* data = nullptr;
  uint8_t* scales = nullptr;
};

/// One end of a copy. A flat buffer is a cache whose unpadded pages hold one entry each.
struct CopyEnd {
  Ints addresses, locations;
  int64_t page_stride = 0;
  int page_shift = 0;

  /// Empty for a negative location.
  CSAKIT_HD EntryPlace place(int64_t layer, int64_t entry) const {
    const int64_t location = locations.unbranched(entry);
    auto* base = bits_as<uint8_t*>(static_cast<const int64_t*>(addresses.data)[layer * addresses.stride]);
    if (location < 0) return {};
    const Cache cache{base, page_stride, 0, page_shift, layout_of(Format::kFp8, kEntryWidth)};
    const int64_t page = location >> page_shift;
    return {cache.data(page, cache.entry_of(location)), cache.scales(page, cache.entry_of(location))};
  }
};

struct CopyParams {
  CopyEnd from, to;
  int layers = 0, entries = 0;
  int64_t max_blocks = 0;
};

template <Backend B>
void launch(const CopyParams& params, const Context& context);

}  // namespace csakit
