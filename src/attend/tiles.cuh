// Finds and copies tiles of 32 entries, for the kernels on `mma.sync`. These have a warp for each group of channels.
#pragma once

#include "attend/gpu.cuh"

namespace csakit {
namespace {

constexpr int kTileThreads = 32 * kGroups;

/// `Padding` bytes follow each entry, for the banks' sake.
template <Format F, int Padding>
struct RawTile {
  static constexpr int kEntryBytes = layout_of(F, kEntryWidth).data_bytes;

  uint8_t entries[kNarrowTile][kEntryBytes + Padding];
  uint8_t exponents[kNarrowTile][8];
};

/// The entries of a round of tiles, in shared memory. Each warp looks up one tile of a round.
struct FoundTiles {
  static constexpr int kRound = kGroups;

  EntryAddress addresses[kRound * kNarrowTile];
  uint32_t present[2 * kRound];

  /// A bit for each entry.
  CSAKIT_DEVICE uint32_t present_in(uint32_t tile) const { return present[tile % (2 * kRound)]; }
  CSAKIT_DEVICE const EntryAddress& address(uint32_t tile, uint32_t entry) const {
    return addresses[tile % kRound * kNarrowTile + entry];
  }

  /// Starts to copy a tile, with eight threads to an entry. Absent entries become zeros.
  template <Format F, int Padding>
  CSAKIT_DEVICE void fetch(RawTile<F, Padding>& to, uint32_t tile, uint32_t tiles) const {
    constexpr int kBytes = RawTile<F, Padding>::kEntryBytes;
    if (tile < tiles) {
      const uint32_t entry = threadIdx.x / 8;
      const uint32_t start = threadIdx.x % 8 * 16;
      const EntryAddress from = address(tile, entry);
      CSAKIT_UNROLL
      for (uint32_t line = 0; line < kBytes; line += kTileRowBytes) {
        if (line + kTileRowBytes > kBytes && line + start >= kBytes) break;
        copy_async<16>(to.entries[entry] + start + line, from.data + start + line, from.data != nullptr);
      }
      if (F == Format::kFp8 && start == 0) copy_async<8>(to.exponents[entry], from.scales, from.data != nullptr);
    }
    commit_copies();
  }
};

/// For all of the warps that have a group. A thread's `index` is that of its slot in the next round.
class TileFinder {
 public:
  /// As if the first list were full, so that the load need not wait for the lengths.
  CSAKIT_DEVICE static int32_t first_index(const Lists& lists, const Task& task) {
    return lists.index(task.token, slot_in(task, 0));
  }

  /// Only starts its loads.
  CSAKIT_DEVICE TileFinder(const Lists& lists, const Task& task)
      : all_(lists), task_(task), lists_(lists, task.token) {}

  CSAKIT_DEVICE uint32_t tiles() const { return task_.tiles(lists_.live_slots(), kNarrowTile); }

  /// Finds the round from `tile`, and asks for the next round's indices. A barrier goes between this and any `fetch`.
  template <bool Placed = false>
  CSAKIT_DEVICE void look_up(uint32_t tile, int32_t& index, FoundTiles& found) const {
    const int slot = lists_.slot_of_live(slot_in(task_, tile));
    if (__builtin_expect(tile == 0 && slot != slot_in(task_, 0), 0)) index = all_.index(task_.token, slot);
    const EntryAddress mine = lists_.address<Placed>(slot, index);
    index = all_.index(task_.token, lists_.slot_of_live(slot_in(task_, tile + FoundTiles::kRound)));
    found.addresses[thread_index()] = mine;
    const uint32_t present = __ballot_sync(kWholeWarp, mine.data != nullptr);
    if (lane_index() == 0) found.present[tile % (2 * FoundTiles::kRound) + warp_index()] = present;
  }

 private:
  /// This thread's live slot in the round from `tile`.
  CSAKIT_DEVICE static int slot_in(const Task& task, uint32_t tile) {
    return (static_cast<int>(tile + warp_index()) * task.splits + task.split) * kNarrowTile + lane_index();
  }

  const Lists& all_;
  const Task task_;
  const TokenLists lists_;
};

/// Ends a task for a lane's 16 adjacent channels of one group of a head, if there is such a head.
CSAKIT_DEVICE void store_partial(const AttendParams& params, const Task& task, int head, int group,
                                 const float (&sums)[16]) {
  if (head >= params.heads) return;
  float* row = params.partials.sums + params.partial(task.share, head) * kEntryWidth;
  CSAKIT_UNROLL
  for (int j = 0; j < 16; j += 4)
    store_floats<4>(row, DType::kF32, group * kEntryGroup + 4 * j + 4 * quarter(), sums + j);
}

/// The same for the output. Neighbouring lanes exchange halves, so that each store fills whole sectors.
CSAKIT_DEVICE void store_output(const AttendParams& params, const Task& task, int head, int group,
                                const float (&values)[16]) {
  const Words<8> codes = bf16_codes<16>(values);
  const bool odd = quarter() % 2 != 0;
  Words<4> early;
  Words<4> late;
  CSAKIT_UNROLL
  for (int i = 0; i < 4; ++i) {
    const uint32_t received = partner_value(odd ? codes.at[i] : codes.at[4 + i], 1);
    early.at[i] = odd ? received : codes.at[i];
    late.at[i] = odd ? codes.at[4 + i] : received;
  }
  if (head >= params.heads) return;
  uint16_t* output =
      params.output.row<uint16_t>(task.token, head) + group * kEntryGroup + quarter() * 16 - (odd ? 8 : 0);
  early.store(output);
  late.store(output + 16);
}

}  // namespace
}  // namespace csakit
