// Brings the entries of attend_sm90.cu into shared memory.
#pragma once

#include "attend/wide.cuh"

namespace csakit {
namespace {

/// What an absent FP8 entry reads, which spares the loader a branch.
alignas(16) __device__ const uint8_t kNoEntry[layout_of(Format::kFp8, kEntryWidth).data_bytes] = {};

/// A thread's part of the copying of a tile of bf16 entries. Eight lanes take a line.
class PlainRows {
 public:
  CSAKIT_DEVICE explicit PlainRows(const EntryAddress* found) {
    CSAKIT_UNROLL
    for (int i = 0; i < 4; ++i) data_[i] = found[row(i)].data;
  }

  struct Held {
    CSAKIT_DEVICE static uint32_t zero_on_arrival() { return 0; }
  };

  template <int Half>
  CSAKIT_DEVICE void read(Held& /*held*/) const {}

  template <int Half>
  CSAKIT_DEVICE void fill(Shared& shared, uint32_t tile, const Held& /*held*/) const {
    CSAKIT_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int offset = tile_offset(row(i), lane_index() % 8);
      CSAKIT_UNROLL
      for (int group = Half * kHalfGroups; group < (Half + 1) * kHalfGroups; ++group) {
        copy_async<16>(shared.entries[tile % 2][group] + offset,
                       data_[i] + lane_index() % 8 * 16 + group * kTileRowBytes, data_[i] != nullptr);
      }
    }
    shared.filled[Half].arrive_with_copies(tile);
  }

 private:
  CSAKIT_DEVICE static int row(int i) { return team_thread() / 32 * 16 + 4 * i + lane_index() / 8; }

  const uint8_t* data_[4];
};

/// The same for FP8 entries, of which a quad decodes two. Only codes pass through registers.
class CodedRows {
 public:
  CSAKIT_DEVICE explicit CodedRows(const EntryAddress* found) {
    CSAKIT_UNROLL
    for (int side = 0; side < 2; ++side) {
      const EntryAddress entry = found[team_row() + 8 * side];
      entries_[side] = entry.data != nullptr ? entry : EntryAddress{kNoEntry, kNoEntry};
    }
  }

  /// One half of the two entries.
  struct Held {
    Words<4> codes[2][kHalfGroups];
    uint32_t exponents[2];

    /// The compiler waits for all of a warp's loads at the first use of any. This is a use, to go before later loads.
    CSAKIT_DEVICE uint32_t zero_on_arrival() const {
      return codes[0][0].at[0] & codes[1][0].at[0] & exponents[0] & exponents[1] & blockIdx.z;
    }
  };

  template <int Half>
  CSAKIT_DEVICE void read(Held& held) const {
    CSAKIT_UNROLL
    for (int side = 0; side < 2; ++side) {
      held.exponents[side] = __ldcg(reinterpret_cast<const uint32_t*>(entries_[side].scales) + Half);
      const uint4* codes = reinterpret_cast<const uint4*>(entries_[side].data) + 4 * Half * kHalfGroups + quarter();
      CSAKIT_UNROLL
      for (int i = 0; i < coded_groups(Half); ++i) held.codes[side][i] = bits_as<Words<4>>(__ldcg(codes + 4 * i));
    }
  }

  template <int Half>
  CSAKIT_DEVICE void fill(Shared& shared, uint32_t tile, const Held& held) const {
    if constexpr (Half == 1) {
      CSAKIT_UNROLL
      for (int i = 0; i < 4; ++i) {
        copy_async<16>(
            shared.entries[tile % 2][kRopeGroup] + tile_offset(team_row(), piece_of(i % 2)) + i / 2 * 8 * kTileRowBytes,
            entries_[i / 2].data + kRopeGroup * kEntryGroup + piece_of(i % 2) * 16, true);
      }
    }
    const bool usual = is_usual(held, 0x80808080U >> 8 * Half);
    uint8_t* tiles = shared.entries[tile % 2][Half * kHalfGroups];
    if (__builtin_expect(usual, 1)) {
      decode<Half, true>(tiles, held);
    } else {
      decode<Half, false>(tiles, held);
    }
    shared.filled[Half].arrive_with_copies(tile);
  }

 private:
  CSAKIT_DEVICE static constexpr int coded_groups(int half) { return kHalfGroups - half; }

  CSAKIT_DEVICE static bool is_usual(const Held& held, uint32_t high_bits) {
    const auto excess = [](uint32_t bytes) {
      return ((bytes & 0x7F7F7F7FU) + (0xFF - kLargestUsualExponent) * 0x01010101U) & bytes;
    };
    return ((excess(held.exponents[0]) | excess(held.exponents[1])) & high_bits) == 0;
  }

  template <int Half, bool Usual>
  CSAKIT_DEVICE static void decode(uint8_t* tiles, const Held& held) {
    uint8_t* first = tiles + tile_offset(team_row(), 2 * quarter());
    uint8_t* second = tiles + tile_offset(team_row(), 2 * quarter() + 1);
    CSAKIT_UNROLL
    for (int i = 0; i < 2 * coded_groups(Half); ++i) {
      const uint32_t exponent = __byte_perm(held.exponents[i % 2], 0, 0x4440 + i / 2);
      const Words<8> values = decode_entry<Usual>(held.codes[i % 2][i / 2], exponent);
      Words<4> pieces[2];
      memcpy(pieces, &values, sizeof(values));
      const int offset = i / 2 * kGroupBytes + i % 2 * 8 * kTileRowBytes;
      pieces[0].store(first + offset);
      pieces[1].store(second + offset);
    }
  }

  EntryAddress entries_[2];
};

/// A spill, or any other load, would wait behind those that are in flight.
template <Format F>
CSAKIT_DEVICE void load_entries(Shared& shared) {
  using TileRows = std::conditional_t<F == Format::kFp8, CodedRows, PlainRows>;
  typename TileRows::Held held[2];
  shared.found.wait(0);
  TileRows next(shared.listed(0).entries);
  next.template read<0>(held[0]);
  uint32_t tile = 0;
#pragma unroll 1
  for (bool more = true; more; ++tile) {
    const TileRows rows = next;
    rows.template read<1>(held[1]);
    shared.emptied[0].wait(tile - 2);
    rows.template fill<0>(shared, tile, held[0]);
    // Registers are filled again as soon as they are free, so that loads are always in flight.
    shared.found.wait(tile + 1);
    next = TileRows(shared.listed(tile + 1).entries + held[1].zero_on_arrival());
    more = shared.listed(tile + 1).summary.place != Place::kPastEnd;
    next.template read<0>(held[0]);
    shared.emptied[1].wait(tile - 2);
    rows.template fill<1>(shared, tile, held[1]);
  }
  drain_copies();
}

}  // namespace
}  // namespace csakit
