// Turns words of memory into the rows and panels of the tile product. Panels are made by transposing.
#pragma once

#include <cstdint>

#include "cpu/matrix.h"
#include "cpu/simd.h"

namespace csakit::inline CSAKIT_TARGET {

/// How 32-bit words of memory hold values. A coding's `cell` makes one of the cells of each lane's word.
struct Bf16Coding {
  static constexpr int kValues = 2;

  template <class Cells>
  [[nodiscard]] CSAKIT_INLINE Bits cell(Bits words, int part) const {
    if constexpr (Cells::kValues == 2) return words;
    return part == 0 ? words << 16 : words & 0xFFFF0000U;
  }
};

inline constexpr auto kPlainWords = [](int /*word*/) { return Bf16Coding{}; };

/// The words of `count` rows that are `stride` bytes apart. Spare rows repeat the last; words from `bytes` on are zero.
CSAKIT_INLINE void load_square(const uint8_t* source, int64_t stride, int count, int bytes, Bits (&square)[kLanes]) {
  if (count >= kLanes && bytes >= kVectorBytes) [[likely]] {
    CSAKIT_UNROLLED
    for (int i = 0; i < kLanes; ++i) square[i] = load_bits(source + i * stride);
    return;
  }
  Bits ragged[kLanes];
  CSAKIT_ROLLED
  for (int i = 0; i < kLanes; ++i) ragged[i] = load_bits(source + lesser(i, count - 1) * stride, bytes);
  CSAKIT_UNROLLED
  for (int i = 0; i < kLanes; ++i) square[i] = ragged[i];
}

/// For rows and columns that are `Words` words long in memory.
template <class Cells, class Coding, int Words>
struct Packing {
  static constexpr int kParts = Coding::kValues / Cells::kValues;
  static constexpr int kDepth = kParts * Words;
  static constexpr int kBytes = 4 * Words;
  static_assert(Words % kLanes == 0);

  /// Where one part of the vector of words from `first` goes. The order of cells is free as long as both operands
  /// share it, and this one needs no shuffle.
  static constexpr int place(int first, int part) { return first * kParts + part * kLanes; }

  /// Values from `bytes` on are zero and are not read. `coding_at(w)` decodes the vector of words from w on.
  CSAKIT_INLINE static void row(const void* source, int bytes, const auto& coding_at, uint32_t* cells) {
    for (int word = 0; word < Words; word += kLanes) {
      const Bits words = load_bits(static_cast<const uint8_t*>(source) + 4 * word, bytes - 4 * word);
      const Coding coding = coding_at(word);
      CSAKIT_UNROLLED
      for (int part = 0; part < kParts; ++part)
        store(cells + place(word, part), coding.template cell<Cells>(words, part));
    }
  }

  /// Fills the first vector of a panel from `count` columns that are `stride` bytes apart; spare lanes repeat the last.
  /// `coding_at(w)` decodes word w of all the columns. `beside(offset)` runs as each line of them is read.
  template <class Beside = Nothing>
  CSAKIT_INLINE static void columns(const uint8_t* source, int64_t stride, int count, int bytes, const auto& coding_at,
                                    const auto& panel, const Beside& beside = {}) {
    for (int first = 0; first < Words; first += kLanes) {
      Bits square[kLanes];
      load_square(source + 4 * first, stride, count, bytes - 4 * first, square);
      if (4 * first % kLineBytes == 0) beside(4 * first);
      transpose(square);
      CSAKIT_UNROLLED
      for (int i = 0; i < kLanes; ++i) {
        const Coding coding = coding_at(first + i);
        CSAKIT_UNROLLED
        for (int part = 0; part < kParts; ++part) {
          store(panel[place(first, part) + i], coding.template cell<Cells>(square[i], part));
        }
      }
    }
  }
};

}  // namespace csakit::inline CSAKIT_TARGET
