// The tile product, which serves projection, scoring and attention.
//
// Maths:   sums[i][j] = sum over d of rows[i][d] * columns[d][j], in fp32, for values that bf16 holds exactly. Every
//          sum runs through d in one order, so its bits do not depend on the tile's shape or on its place there.
// Layout:  operands are 32-bit cells, each one fp32 value or two bf16 ones. A row's cells are adjacent and are
//          broadcast. Columns lie across the lanes of a panel, which should stay in L1. cpu/packing.h makes both.
#pragma once

#include <cstdint>

#include "cpu/matrix.h"
#include "cpu/simd.h"
#include "csakit/context.h"

#ifdef __AVX512F__
#include "cpu/amx.h"
#endif

namespace csakit::inline CSAKIT_TARGET {

/// The widest tile of sums that fits the registers, at the height `kRows`.
inline constexpr int kTileVectors = kRegisters == 32 ? 4 : 2;

/// Sums in registers. They are raw vectors, since GCC would keep an array of `Floats` in memory.
template <class Cells, int Height, int Vectors>
struct Tile {
  RawFloats at[Height][Vectors] = {};

  CSAKIT_INLINE void add(int i, int j, Bits row_cell, Bits cells) {
    at[i][j] = raw(Cells::accumulate(row_cell, cells, Floats(at[i][j])));
  }

  CSAKIT_INLINE void finish(const auto& sums, bool adds) const {
    CSAKIT_UNROLLED
    for (int i = 0; i < Height * Vectors; ++i) {
      float* address = sums[i / Vectors] + i % Vectors * kLanes;
      const Floats sum(at[i / Vectors][i % Vectors]);
      store(address, adds ? load(address) + sum : sum);
    }
  }
};

/// The product for cells that a vector instruction multiplies.
template <class Instruction>
struct VectorCells : Instruction {
  static constexpr int kRowMultiple = 1;
  /// The height at which the product is fastest.
  static constexpr int kRows = 6;

  /// `beside(d)` runs at each step, for prefetches that would stall if they were issued all at once.
  template <int Vectors = kTileVectors, class Beside = Nothing>
  static void multiply(const auto& product, Beside beside = {}, int vector = 0) {
    // A narrow tile is taller, or it would wait for its own sums.
    constexpr int kHeight = Vectors == kTileVectors ? kRows : Vectors == 1 ? 12 : 8;
    for (; vector + Vectors <= product.vectors; vector += Vectors) strip<kHeight, Vectors>(product, 0, vector, beside);
    if constexpr (Vectors > 1) {
      if (vector < product.vectors) multiply<Vectors / 2>(product, beside, vector);
    }
  }

 private:
  template <int Height, int Vectors>
  CSAKIT_INLINE static void strip(const auto& product, int row, int vector, const auto& beside) {
    for (; row + Height <= product.height; row += Height) {
      // Two tiles of four beat one of six and one of two.
      if (Height == kRows && product.height - row == 8) break;
      tile<Height, Vectors>(product.rows.from(row, 0), product.columns.from(0, vector * kLanes),
                            product.sums.from(row, vector * kLanes), product.depth, product.adds, beside);
    }
    if constexpr (Height > 1) strip<(Height > 4 ? 4 : Height / 2), Vectors>(product, row, vector, beside);
  }

  /// Not inlined, so that no value of the caller's competes with the tile for registers.
  template <int Height, int Vectors>
  [[gnu::noinline]] static void tile(auto rows, auto columns, auto sums, int depth, bool adds, auto beside) {
    if (depth <= 0) __builtin_unreachable();
    Tile<Instruction, Height, Vectors> tile;
    for (int d = 0; d < depth; ++d) {
      beside(d);
      CSAKIT_UNROLLED
      for (int i = 0; i < Height; ++i) {
        CSAKIT_UNROLLED
        for (int j = 0; j < Vectors; ++j) tile.add(i, j, rows[i][d], load(columns[d] + j * kLanes));
      }
    }
    tile.finish(sums, adds);
  }
};

/// A cell is one value.
struct MultiplyAdd {
  static constexpr int kValues = 1;

  CSAKIT_INLINE static Floats accumulate(Bits a, Bits b, Floats sum) {
    return multiply_add(as_floats(a), as_floats(b), sum);
  }
};
using SingleCells = VectorCells<MultiplyAdd>;

#ifdef __AVX512F__
/// A cell is two values. The instruction is written out because the target does not include it.
struct DotProduct {
  static constexpr int kValues = 2;

  /// Zen 5 issues these as fast as FMAs, which doubles the rate. That is unmeasured for other makers, so they use FMA.
  static bool pays() { return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd"); }

  CSAKIT_INLINE static Floats accumulate(Bits a, Bits b, Floats sum) {
    RawFloats result = raw(sum);
    asm("vdpbf16ps %2, %1, %0" : "+v"(result) : "v"(raw(a)), "v"(raw(b)));
    return Floats(result);
  }
};
using PairedCells = VectorCells<DotProduct>;
#endif

/// Calls `body.template operator()<Cells>()` for the kind of cell that is fastest on this path and CPU. A thread that
/// multiplies must hold an object of that type.
template <class Body>
void with_cells([[maybe_unused]] Backend backend, const Body& body) {
#ifdef __AVX512F__
  if (backend == Backend::kAmx) return body.template operator()<AmxCells>();
  if (PairedCells::pays()) return body.template operator()<PairedCells>();
#endif
  body.template operator()<SingleCells>();
}

}  // namespace csakit::inline CSAKIT_TARGET
