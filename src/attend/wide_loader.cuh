// Brings the entries and the queries of attend_sm90.cu into shared memory.
#pragma once

#include "attend/wide.cuh"

namespace csakit {
namespace {

/// What an absent entry reads, which spares the loader a branch.
alignas(16) __device__ const uint8_t kNoEntry[kRopeGroup * kEntryGroup] = {};

/// Only codes pass through registers. A spill, or any other load, would wait behind those that are in flight.
template <Format F>
class EntryLoader {
 public:
  CSAKIT_DEVICE EntryLoader(const AttendParams& params, Shared& shared) : params_(params), shared_(shared) {}

  CSAKIT_DEVICE void run() {
    for (uint32_t i = blockIdx.x; i < Task::count<kWideHeads>(params_); i += gridDim.x) {
      load(Task::number<kWideHeads>(i, params_));
    }
    // Leaves no arrival unmatched.
    if (tiles_ >= 2) kEmptied[tiles_ % 2].wait();
    kEmptied[(tiles_ + 1) % 2].wait();
  }

 private:
  static constexpr int kCodedGroups = F == Format::kFp8 ? kRopeGroup : 0;

  /// A thread's part of an FP8 entry.
  struct Coded {
    Words<4> codes[kRopeGroup];
    Words<2> exponents;
  };

  /// A task has at least one tile. A lane looks up one of its quad's two entries, a tile ahead of reading it.
  CSAKIT_DEVICE void load(const Task& task) {
    const int stride = params_.partials.splits * kTile;
    int slot = task.split * kTile + team_row() + quarter() % 2 * 8;
    const int32_t first_index = params_.lists.index(task.token, slot);
    ask_for_index(task, slot + stride);
    const TokenLists lists(params_.lists, task.token);
    EntryAddress next = lists.address(slot, first_index);
    drain_copies();
    Coded coded[2];
    read(next, 0, coded[0]);
#pragma unroll 1
    for (bool last = false; !last;) {
      read(next, 1, coded[1]);
      const uint8_t* current = next.data;
      const uint32_t present = __reduce_or_sync(kWholeWarp, current != nullptr ? 1U << (slot & 15) : 0);
      slot += stride;
      last = (slot & -kTile) >= lists.slots();
      next = lists.address(slot, shared_.indices[team_thread()]);
      prefetch(next);
      ask_for_index(task, slot + stride);
      const uint32_t stage = tiles_ % 2;
      if (tiles_++ >= 2) kEmptied[stage].wait();
      CSAKIT_UNROLL
      for (int side = 0; side < 2; ++side) {
        const uint8_t* data = of_side(current, side);
        copy_lines<kGroups - kCodedGroups>(shared_.entries[stage][kCodedGroups], side,
                                           data + kCodedGroups * kEntryGroup, data != nullptr);
      }
      if (lane_index() == 0) shared_.stages[stage].present[team_thread() / 32] = static_cast<uint16_t>(present);
      if (team_thread() == 0) shared_.stages[stage].last = last;
      // Registers are filled again as soon as they are free, so that loads are always in flight.
      decode(stage, 0, coded[0]);
      read(next, 0, coded[0]);
      decode(stage, 1, coded[1]);
      drain_copies();
      kFilled[stage].arrive();
    }
  }

  CSAKIT_DEVICE void ask_for_index(const Task& task, int slot) const {
    const int32_t* address = params_.lists.index_at(task.token, slot);
    copy_async<4>(shared_.indices + team_thread(), address, address != nullptr);
  }

  /// Into L2. Two lanes have found the entry, and share its five lines and its scales.
  CSAKIT_DEVICE void prefetch(const EntryAddress& entry) const {
    if (F != Format::kFp8 || entry.data == nullptr) return;
    const bool second = quarter() >= 2;
    const uint8_t* lines = entry.data + (second ? 3 * kTileRowBytes : 0);
    for (const uint8_t* address : {lines, lines + kTileRowBytes, second ? entry.scales : lines + 2 * kTileRowBytes}) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
    }
  }

  template <class T>
  CSAKIT_DEVICE static T of_side(T value, int side) {
    return lane_value(value, lane_index() / 4 * 4 + side);
  }

  CSAKIT_DEVICE static void read(const EntryAddress& found, int side, Coded& coded) {
    if constexpr (F == Format::kFp8) {
      EntryAddress entry = of_side(found, side);
      if (entry.data == nullptr) entry = {kNoEntry, kNoEntry};
      coded.exponents = bits_as<Words<2>>(__ldcg(reinterpret_cast<const uint2*>(entry.scales)));
      const uint4* codes = reinterpret_cast<const uint4*>(entry.data) + quarter();
      CSAKIT_UNROLL
      for (int i = 0; i < kRopeGroup; ++i) coded.codes[i] = bits_as<Words<4>>(__ldcg(codes + 4 * i));
    }
  }

  CSAKIT_DEVICE void decode(uint32_t stage, int side, const Coded& coded) const {
    if constexpr (F == Format::kFp8) {
      const auto excess = [](uint32_t bytes) {
        return ((bytes & 0x7F7F7F7FU) + (0xFF - kLargestUsualExponent) * 0x01010101U) & bytes & 0x80808080U;
      };
      uint8_t* row = shared_.entries[stage][0] + side * 8 * kTileRowBytes;
      if (__builtin_expect((excess(coded.exponents.at[0]) | excess(coded.exponents.at[1]) << 8) == 0, 1)) {
        decode_to<true>(row, coded);
      } else {
        decode_to<false>(row, coded);
      }
    }
  }

  template <bool Usual>
  CSAKIT_DEVICE static void decode_to(uint8_t* tiles, const Coded& coded) {
    uint8_t* first = tiles + tile_offset(team_row(), 2 * quarter());
    uint8_t* second = tiles + tile_offset(team_row(), 2 * quarter() + 1);
    CSAKIT_UNROLL
    for (int group = 0; group < kRopeGroup; ++group) {
      const uint32_t exponent = __byte_perm(coded.exponents.at[group / 4], 0, 0x4440 + group % 4);
      const Words<8> values = decode_entry<Usual>(coded.codes[group], exponent);
      Words<4> pieces[2];
      memcpy(pieces, &values, sizeof(values));
      pieces[0].store(first + group * kGroupBytes);
      pieces[1].store(second + group * kGroupBytes);
    }
  }

  const AttendParams& params_;
  Shared& shared_;
  uint32_t tiles_ = 0;
};

/// A thread reads back only the pieces that it copied.
class QueryLoader {
 public:
  CSAKIT_DEVICE QueryLoader(const AttendParams& params, Shared& shared, uint32_t task)
      : params_(params), shared_(shared), task_(Task::number<kWideHeads>(task, params)) {}

  CSAKIT_DEVICE void start() const {
    CSAKIT_UNROLL
    for (int side = 0; side < 2; ++side)
      copy_lines<kGroups>(shared_.queries[0], side, query(team_row() + 8 * side), true);
  }

  /// The norms are taken while the first product runs.
  CSAKIT_DEVICE void finish() const {
    float angles[2][8];
    if (params_.rotate) {
      const float* row = params_.angles(task_.token);
      CSAKIT_UNROLL
      for (int turn = 0; turn < 2; ++turn) load_floats<8>(row, DType::kF32, 8 * piece_of(turn), angles[turn]);
    }
    drain_copies();
    Words<4> rotary[4];
    CSAKIT_UNROLL
    for (int i = 0; i < 4; ++i) rotary[i] = Words<4>::load(piece(kRopeGroup, i));
    if (params_.rotate) {
      CSAKIT_UNROLL
      for (int i = 0; i < 4; ++i) rotated(rotary[i], angles[i % 2]).store(piece(kRopeGroup, i));
    }
    kQueriesLoaded.arrive();
    float factor = params_.scale;
    if (params_.normalize) {
      float squares[4];
      CSAKIT_UNROLL
      for (int i = 0; i < 4; ++i) squares[i] = add_squares(rotary[i], 0);
#pragma unroll 1
      for (int group = 0; group < kRopeGroup; ++group) {
        CSAKIT_UNROLL
        for (int i = 0; i < 4; ++i) squares[i] = add_squares(Words<4>::load(piece(group, i)), squares[i]);
      }
      const float sums[2] = {sum_of_lanes<4>(squares[0] + squares[1]), sum_of_lanes<4>(squares[2] + squares[3])};
      factor = params_.logit_factor(quarter() == 0 ? sums[0] : sums[1]);
    }
    if (quarter() < 2) shared_.logit_factors[team_row() + 8 * quarter()] = factor;
    kQueriesMeasured.arrive();
  }

 private:
  /// Heads past the last repeat it.
  CSAKIT_DEVICE const uint8_t* query(int row) const {
    return params_.queries.row(task_.token, lesser(task_.first_head + row, params_.heads - 1));
  }

  /// Number i of the thread's four in a group: two of each of its rows.
  CSAKIT_DEVICE uint8_t* piece(int group, int i) const {
    return shared_.queries[group] + tile_offset(team_row(), piece_of(i % 2)) + i / 2 * 8 * kTileRowBytes;
  }

  const AttendParams& params_;
  Shared& shared_;
  const Task task_;
};

}  // namespace
}  // namespace csakit
