// Finds the entries that a token attends to, for host and device.
//
// A token's two lists are numbered as one sequence of slots. The first list's are padded to whole tiles, so that a tile
// lies in one list and the place of an index does not depend on any length.
#pragma once

#include <cstdint>

#include "core/views.h"
#include "formats/cache.h"

namespace csakit {

/// Every kernel's tile divides this.
inline constexpr int kSlotAlignment = 64;

struct EntryList {
  Cache cache;
  Rows indices;
  Ints lengths;
  PageTable table;         ///< Its page size need not be the cache's, whose plain rows are pages of one.
  int width = 0;           ///< The most entries that a token can have.
  uint32_t locations = 0;  ///< How many of the cache's an int32 can name.
  bool ring = false;

  CSAKIT_HD const int32_t* index_at(int token, int i) const {
    return !table && i < width ? indices.row<int32_t>(token) + i : nullptr;
  }
};

struct Lists {
  EntryList list[2];
  Ints requests;
  uint32_t tokens_per_request = 1;
  int first_slots = 0;

  int64_t cached_entries() const { return int64_t{list[0].locations} + list[1].locations; }
  CSAKIT_HD int most_slots() const { return first_slots + list[1].width; }

  /// Where a slot's index is, if it has one. It may be junk, but can be asked for before any length is known.
  CSAKIT_HD const int32_t* index_at(int token, int slot) const {
    const bool second = slot >= first_slots;
    return list[second ? 1 : 0].index_at(token, second ? slot - first_slots : slot);
  }
  CSAKIT_HD int32_t index(int token, int slot) const {
    const int32_t* address = index_at(token, slot);
    return address != nullptr ? *address : -1;
  }
};

/// Null for a slot without an entry.
struct alignas(16) EntryAddress {
  const uint8_t* data = nullptr;
  const uint8_t* scales = nullptr;
};

class TokenLists {
 public:
  CSAKIT_HD TokenLists(const Lists& lists, int token) : lists_(lists) { turn_to(token); }

  /// Only starts its loads.
  CSAKIT_HD void turn_to(int token) {
    for (int i = 0; i < 2; ++i) lengths_[i] = int32_or(lists_.list[i].lengths, token, lists_.list[i].width);
    request_ = int32_or(lists_.requests, token, static_cast<int>(token / lists_.tokens_per_request));
  }

  /// No later slot has an entry.
  CSAKIT_HD int slots() const { return lists_.first_slots + clamped(lengths_[1], 0, lists_.list[1].width); }

  CSAKIT_HD EntryAddress address(int slot, int32_t index) const {
    const bool second = slot >= lists_.first_slots;
    return address_in(lists_.list[second ? 1 : 0], second ? lengths_[1] : lengths_[0],
                      second ? slot - lists_.first_slots : slot, index);
  }

 private:
  CSAKIT_HD EntryAddress address_in(const EntryList& list, int length, int i, int32_t index) const {
    const bool listed = i < lesser(length, list.width);
    if (list.table) index = listed ? location_in_table(list, i, length) : -1;
    const auto location = static_cast<uint32_t>(index);
    const uint32_t page = location >> list.cache.page_shift;
    const int entry = list.cache.entry_of(location);
    if (!listed || location >= list.locations) return {};
    return {list.cache.data(page, entry), list.cache.scales(page, entry)};
  }

  CSAKIT_HD static int int32_or(const Ints& ints, int i, int fallback) {
    return ints ? static_cast<const int32_t*>(ints.data)[i * ints.stride] : fallback;
  }

  CSAKIT_HD int32_t location_in_table(const EntryList& list, int i, int length) const {
    const uint32_t ring_size = static_cast<uint32_t>(list.table.width) << list.table.shift;
    if (list.ring) i = static_cast<int>(static_cast<uint32_t>(greater(length - list.width, 0) + i) % ring_size);
    return list.table[request_].location(i);
  }

  const Lists& lists_;
  int lengths_[2];
  int request_;
};

}  // namespace csakit
