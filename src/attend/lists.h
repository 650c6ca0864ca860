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
  const uint32_t* places = nullptr;  ///< Of each page, if the cache holds only some pages, in any order.

  CSAKIT_HD const int32_t* index_at(int token, int i) const {
    return !table && i < width ? indices.row<int32_t>(token) + i : nullptr;
  }
};

struct Lists {
  EntryList list[2];
  Ints requests;
  uint32_t tokens_per_request = 1;
  int first_slots = 0;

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

  /// The live slots leave out the first list's tiles past its length, and are numbered without a gap.
  CSAKIT_HD int live_slots() const { return slots() - lists_.first_slots + live_first_slots(); }
  CSAKIT_HD int slot_of_live(int live) const {
    return live < live_first_slots() ? live : live - live_first_slots() + lists_.first_slots;
  }

  struct Found {
    uint32_t location;
    bool real;  ///< Whether the slot has an entry.
  };

  CSAKIT_HD Found find(int slot, int32_t index) const {
    const bool second = slot >= lists_.first_slots;
    const EntryList& list = lists_.list[second ? 1 : 0];
    const int length = second ? lengths_[1] : lengths_[0];
    const int i = second ? slot - lists_.first_slots : slot;
    const bool listed = i < lesser(length, list.width);
    if (list.table) index = listed ? location_in_table(list, i, length) : -1;
    const auto location = static_cast<uint32_t>(index);
    return {location, listed && location < list.locations};
  }

  /// Without `Placed`, no list may have `places`.
  template <bool Placed = false>
  CSAKIT_HD EntryAddress address(int slot, int32_t index) const {
    const EntryList& list = lists_.list[slot >= lists_.first_slots ? 1 : 0];
    const Found found = find(slot, index);
    uint32_t page = found.location >> list.cache.page_shift;
    const int entry = list.cache.entry_of(found.location);
    if (!found.real) return {};
    if (Placed && list.places != nullptr) page = lesser(list.places[page], static_cast<uint32_t>(list.cache.pages - 1));
    return {list.cache.data(page, entry), list.cache.scales(page, entry)};
  }

 private:
  CSAKIT_HD int live_first_slots() const {
    return (clamped(lengths_[0], 0, lists_.list[0].width) + kSlotAlignment - 1) & -kSlotAlignment;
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
