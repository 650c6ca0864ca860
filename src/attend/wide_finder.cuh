// Goes through a block's tasks for attend_sm90.cu, and finds each tile's entries.
#pragma once

#include "attend/wide.cuh"

namespace csakit {
namespace {

/// For a whole warpgroup. Two lanes take each of a tile's slots.
class Finder {
 public:
  CSAKIT_DEVICE Finder(const AttendParams& params, const Lists& plain_lists, Shared& shared, bool plain)
      : params_(params),
        shared_(shared),
        task_(task_of(0, params)),
        lists_(plain ? plain_lists : params.lists, task_.token),
        plain_(plain) {
    begin();
  }

  CSAKIT_DEVICE void find_through(uint32_t tile) {
#pragma unroll 1
    for (; tile_ <= tile; ++tile_) {
      if (has_task(round_, params_)) {
        find();
      } else {
        tell({}, Place::kPastEnd);
      }
    }
  }

 private:
  CSAKIT_DEVICE static int slot_in_tile() { return team_thread() / 32 * 16 + lane_index() % 16; }

  CSAKIT_DEVICE void begin() {
    live_slot_ = task_.split * kWideTile;
    ask(live_slot_);  // Until the lengths arrive, the first list counts as full.
  }

  CSAKIT_DEVICE void ask(int slot) {
    slot_ = slot;
    index_ = params_.lists.index(task_.token, slot + slot_in_tile());
  }

  /// A task has at least one tile. The next tile's index arrives meanwhile.
  CSAKIT_DEVICE void find() {
    if (const int slot = lists_.slot_of_live(live_slot_); __builtin_expect(slot != slot_, 0)) ask(slot);
    const EntryAddress entry = lists_.address<true>(slot_ + slot_in_tile(), index_);
    live_slot_ += task_.splits * kWideTile;
    const bool last = __any_sync(kWholeWarp, live_slot_ >= lists_.live_slots());
    tell(entry, last ? Place::kLast : Place::kInner);
    if (!last) {
      ask(lists_.slot_of_live(live_slot_));
    } else if (has_task(++round_, params_)) {
      task_ = task_of(round_, params_);
      begin();
      lists_.turn_to(task_.token);
    }
    if (tile_ > 0 && !plain_) prefetch(entry);
    __syncwarp();
  }

  CSAKIT_DEVICE void tell(const EntryAddress& entry, Place place) const {
    Shared::Listed& listed = shared_.listed(tile_);
    const uint32_t present = __ballot_sync(kWholeWarp, entry.data != nullptr);
    if (lane_index() < 16) listed.entries[slot_in_tile()] = entry;
    if (lane_index() == 0) listed.summary.present[team_thread() / 32] = static_cast<uint16_t>(present);
    if (team_thread() == 0) listed.summary.place = place;
    shared_.found.arrive(tile_);
  }

  /// Into L2. The entry's two lanes share its five lines and its scales.
  CSAKIT_DEVICE static void prefetch(const EntryAddress& entry) {
    if (entry.data == nullptr) return;
    const bool second = lane_index() >= 16;
    const uint8_t* lines = entry.data + (second ? 3 * kTileRowBytes : 0);
    for (const uint8_t* address : {lines, lines + kTileRowBytes, second ? entry.scales : lines + 2 * kTileRowBytes}) {
      prefetch_line(address);
    }
  }

  const AttendParams& params_;
  Shared& shared_;
  Task task_;
  TokenLists lists_;
  const bool plain_;
  uint32_t round_ = 0, tile_ = 0;
  int live_slot_, slot_;
  int32_t index_;
};

}  // namespace
}  // namespace csakit
