// The tile product on AMX. The instructions are written out, so the AVX-512 build holds them and needs no further
// target.
//
// A register holds 16 rows of 16 cells or sums. Registers 0 to 3 are a square of sums, 4 and 5 its rows, 6 and 7 its
// columns. A sum depends only on its own row and column, and not on where its depth is cut into calls.
#pragma once

#include <cstdint>

#include "cpu/matrix.h"
#include "cpu/simd.h"

namespace csakit::inline CSAKIT_TARGET {

/// A cell is two values. A thread may multiply while it holds one of these. Heights and depths are multiples of 16.
class AmxCells {
 public:
  static constexpr int kValues = 2;
  static constexpr int kRowMultiple = 16;
  static constexpr int kRows = 32;

  AmxCells() { asm volatile("ldtilecfg %0" : : "m"(kConfig)); }
  ~AmxCells() { asm volatile("tilerelease"); }
  AmxCells(const AmxCells&) = delete;
  AmxCells& operator=(const AmxCells&) = delete;

  template <class Beside = Nothing>
  static void multiply(const auto& product, Beside beside = {}) {
    for (int vector = 0; vector < product.vectors; vector += 2) {
      for (int row = 0; row < product.height; row += 2 * kSide) {
        const bool tall = row + kSide < product.height;
        if (vector + 1 < product.vectors) {
          tall ? square<true, true>(product, row, vector, beside) : square<false, true>(product, row, vector, beside);
        } else {
          tall ? square<true, false>(product, row, vector, beside) : square<false, false>(product, row, vector, beside);
        }
      }
    }
  }

 private:
  static constexpr int kSide = 16;
  static_assert(kSide == kLanes);

  struct Config {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  static constexpr Config kConfig = {1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};

  template <bool Tall, bool Wide>
  CSAKIT_INLINE static void square(const auto& product, int row, int vector, auto& beside) {
    const auto rows = product.rows.from(row, 0);
    const auto columns = product.columns.from(0, vector * kSide);
    const auto sums = product.sums.from(row, vector * kSide);
    const int depth = product.depth;
    start<0>(sums, product.adds);
    if constexpr (Wide) start<1>(sums.from(0, kSide), product.adds);
    if constexpr (Tall) start<2>(sums.from(kSide, 0), product.adds);
    if constexpr (Tall && Wide) start<3>(sums.from(kSide, kSide), product.adds);
    for (int d = 0; d < depth; d += kSide) {
      load_tile<4>(rows.from(0, d));
      load_tile<6>(columns.from(d, 0));
      accumulate<0, 4, 6>();
      if constexpr (Wide) load_tile<7>(columns.from(d, kSide));
      if constexpr (Wide) accumulate<1, 4, 7>();
      if constexpr (Tall) load_tile<5>(rows.from(kSide, d));
      if constexpr (Tall) accumulate<2, 5, 6>();
      if constexpr (Tall && Wide) accumulate<3, 5, 7>();
      beside(d);
    }
    store_tile<0>(sums);
    if constexpr (Wide) store_tile<1>(sums.from(0, kSide));
    if constexpr (Tall) store_tile<2>(sums.from(kSide, 0));
    if constexpr (Tall && Wide) store_tile<3>(sums.from(kSide, kSide));
  }

  template <int Tile>
  CSAKIT_INLINE static void start(const auto& sums, bool adds) {
    if (adds) return load_tile<Tile>(sums);
    asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
  }

  template <int Tile>
  CSAKIT_INLINE static void load_tile(const auto& from) {
    asm volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(from.data), "r"(int64_t{from.stride}), "i"(Tile) : "memory");
  }

  template <int Tile>
  CSAKIT_INLINE static void store_tile(const auto& to) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(to.data), "r"(int64_t{to.stride}), "i"(Tile) : "memory");
  }

  template <int Sums, int Left, int Right>
  CSAKIT_INLINE static void accumulate() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
  }
};

}  // namespace csakit::inline CSAKIT_TARGET
