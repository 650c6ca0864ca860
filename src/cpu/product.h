// The tile product, which serves projection, scoring and attention.
//
// Maths:   sums[i][j] = sum over d of rows[i][d] * columns[j][d], in fp32, for values that bf16 holds exactly. Every
//          sum runs through d in one order, so its bits do not depend on the tile's shape or on its place there.
// Layout:  operands are 32-bit cells, each one fp32 value or two bf16 ones. A row's cells are adjacent and are
//          broadcast. Columns lie across the lanes of a panel, which is made by transposing and should stay in L1.
#pragma once

#include <cstdint>

#include "cpu/simd.h"

namespace csakit::inline CSAKIT_TARGET {

/// A cell is one value.
struct SingleCells {
  static constexpr int kValues = 1;

  CSAKIT_INLINE static Floats accumulate(Bits a, Bits b, Floats sum) {
    return multiply_add(as_floats(a), as_floats(b), sum);
  }
};

#ifdef __AVX512F__
/// A cell is two values. The instruction is written out because the target does not include it.
struct PairedCells {
  static constexpr int kValues = 2;

  /// Zen 5 issues these as fast as FMAs, which doubles the rate. That is unmeasured for other makers, so they use FMA.
  static bool pays() { return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd"); }

  CSAKIT_INLINE static Floats accumulate(Bits a, Bits b, Floats sum) {
    RawFloats result = raw(sum);
    asm("vdpbf16ps %2, %1, %0" : "+v"(result) : "v"(raw(a)), "v"(raw(b)));
    return Floats(result);
  }
};
#endif

/// Calls `body.template operator()<Cells>()` for the kind of cell that is fastest on this CPU.
template <class Body>
void with_cells(const Body& body) {
#ifdef __AVX512F__
  if (PairedCells::pays()) return body.template operator()<PairedCells>();
#endif
  body.template operator()<SingleCells>();
}

/// How 32-bit words of memory hold values. A coding's `cell` makes one of the cells of each lane's word.
struct Bf16Coding {
  static constexpr int kValues = 2;

  template <class Cells>
  [[nodiscard]] CSAKIT_INLINE Bits cell(Bits words, int part) const {
    if constexpr (Cells::kValues == 2) return words;
    return part == 0 ? words << 16 : words & 0xFFFF0000U;
  }
};

struct Nothing {
  void operator()(int /*step*/) const {}
};

/// The product of rows and columns that are `Words` words long in memory.
template <class Cells, class Coding, int Words>
struct Operands {
  static constexpr int kParts = Coding::kValues / Cells::kValues;
  static constexpr int kDepth = kParts * Words;
  static constexpr int kBytes = 4 * Words;
  static_assert(Words % kLanes == 0);

  using RowCells = uint32_t[kDepth];
  template <int Vectors>
  using Panel = Bits[kDepth][Vectors];

  /// Values from `bytes` on are zero and are not read. `coding_at(w)` decodes the vector of words from w on.
  CSAKIT_INLINE static void pack_row(const uint8_t* source, int bytes, const auto& coding_at, RowCells& row) {
    for (int word = 0; word < Words; word += kLanes) {
      const Bits words = load_bits(source + 4 * word, bytes - 4 * word);
      const Coding coding = coding_at(word);
      CSAKIT_UNROLLED
      for (int part = 0; part < kParts; ++part) {
        store(row + place(word, part), coding.template cell<Cells>(words, part));
      }
    }
  }

  /// Fills one vector of a panel from `count` columns that are `stride` bytes apart; spare lanes repeat the last.
  /// `coding_at(w)` decodes word w of all the columns. `beside(offset)` runs as each line of them is read.
  template <int Vectors>
  CSAKIT_INLINE static void pack_columns(const uint8_t* source, int64_t stride, int count, int bytes,
                                         const auto& coding_at, Panel<Vectors>& panel, int vector, const auto& beside) {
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
          panel[place(first, part) + i][vector] = coding.template cell<Cells>(square[i], part);
        }
      }
    }
  }

  /// Fills one vector of a panel from `words_at(w)`, which is word w of each of its columns.
  template <int Vectors>
  CSAKIT_INLINE static void pack_words(const auto& words_at, Panel<Vectors>& panel, int vector) {
    for (int word = 0; word < Words; ++word) {
      const Bits words = words_at(word);
      CSAKIT_UNROLLED
      for (int part = 0; part < kParts; ++part) {
        panel[place(word - word % kLanes, part) + word % kLanes][vector] = Coding().template cell<Cells>(words, part);
      }
    }
  }

  /// Not inlined, so that no value of the caller's competes with the tile for registers. `beside(d)` runs at each
  /// step, for prefetches that would stall if they were issued all at once.
  template <int Height, int Vectors, class Beside = Nothing>
  [[gnu::noinline]] static void multiply(const RowCells* rows, const Panel<Vectors>& panel,
                                         Floats (&sums)[Height][Vectors], Beside beside = {}) {
    Tile<Height, Vectors> tile;
#pragma GCC unroll 1
    for (int d = 0; d < kDepth; ++d) {
      beside(d);
      CSAKIT_UNROLLED
      for (int i = 0; i < Height; ++i) {
        CSAKIT_UNROLLED
        for (int j = 0; j < Vectors; ++j) tile.add(i, j, rows[i][d], panel[d][j]);
      }
    }
    tile.copy_to(sums);
  }

  /// The bits of `pack_columns` and `multiply`, without the panel. A few rows would use it only once, and reading
  /// memory at an even pace is faster than reading it in bursts.
  template <int Height, int Vectors>
  [[gnu::noinline]] static void multiply_unpacked(const RowCells* rows, const uint8_t* source, int64_t stride,
                                                  int bytes, Floats (&sums)[Height][Vectors]) {
    constexpr int kAheadBytes = 256;
    Tile<Height, Vectors> tile;
#pragma GCC unroll 1
    for (int first = 0; first < Words; first += kLanes) {
      CSAKIT_UNROLLED
      for (int j = 0; j < Vectors; ++j) {
        const uint8_t* columns = source + j * kLanes * stride + 4 * first;
        Bits square[kLanes];
        load_square(columns, stride, kLanes, bytes - 4 * first, square);
        if (4 * first % kLineBytes == 0) prefetch<kLanes, Level::kL1>(columns + kAheadBytes, stride);
        transpose(square);
        CSAKIT_UNROLLED
        for (int d = 0; d < kParts * kLanes; ++d) {
          const Bits cells = Coding().template cell<Cells>(square[d % kLanes], d / kLanes);
          CSAKIT_UNROLLED
          for (int i = 0; i < Height; ++i) tile.add(i, j, rows[i][place(first, 0) + d], cells);
        }
      }
    }
    tile.copy_to(sums);
  }

 private:
  /// Raw vectors, since GCC would keep an array of `Floats` in memory.
  template <int Height, int Vectors>
  struct Tile {
    RawFloats at[Height][Vectors] = {};

    CSAKIT_INLINE void add(int i, int j, uint32_t cell, Bits cells) {
      at[i][j] = raw(Cells::accumulate(cell, cells, Floats(at[i][j])));
    }
    CSAKIT_INLINE void copy_to(Floats (&sums)[Height][Vectors]) const {
      CSAKIT_UNROLLED
      for (int i = 0; i < Height * Vectors; ++i) sums[i / Vectors][i % Vectors] = Floats(at[i / Vectors][i % Vectors]);
    }
  };

  /// Where one part of the vector of words from `first` goes. The order of cells is free as long as both operands
  /// share it, and this one needs no shuffle.
  static constexpr int place(int first, int part) { return first * kParts + part * kLanes; }

  CSAKIT_INLINE static void load_square(const uint8_t* source, int64_t stride, int count, int bytes,
                                        Bits (&square)[kLanes]) {
    if (count >= kLanes && bytes >= kVectorBytes) [[likely]] {
      CSAKIT_UNROLLED
      for (int i = 0; i < kLanes; ++i) square[i] = load_bits(source + i * stride);
      return;
    }
    Bits ragged[kLanes];
#pragma GCC unroll 1
    for (int i = 0; i < kLanes; ++i) ragged[i] = load_bits(source + lesser(i, count - 1) * stride, bytes);
    CSAKIT_UNROLLED
    for (int i = 0; i < kLanes; ++i) square[i] = ragged[i];
  }
};

}  // namespace csakit::inline CSAKIT_TARGET
