// What the three warpgroups of attend_sm90.cu share.
#pragma once

#include "attend/gpu.cuh"
#include "cuda/wgmma.cuh"

namespace csakit {
namespace {

constexpr int kTile = 64;
constexpr int kTeam = 128;
constexpr int kGroupBytes = 64 * kTileRowBytes;

struct Shared {
  uint8_t queries[kGroups][kGroupBytes];
  uint8_t entries[2][kGroups][kGroupBytes];
  uint8_t outgoing[8][16 * kTileRowBytes];  ///< Each warp gathers whole lines of the output here.
  struct Stage {
    uint4 weights[4][kTeam];
    float rescales[kWideHeads];
    float output_factors[kWideHeads];  ///< With a task's last tile.
    alignas(8) uint16_t present[4];
    bool last;
  } stages[2];
  float logit_factors[kWideHeads];
  int32_t indices[kTeam];
};

// One side arrives at each of these, and the other waits. A stage's barriers are numbered from its own.
__device__ constexpr Handover<2 * kTeam> kFilled{1}, kWeighed{3}, kQueriesLoaded{5}, kQueriesMeasured{6};
__device__ constexpr Handover<3 * kTeam> kEmptied{7};

CSAKIT_DEVICE int team_thread() { return static_cast<int>(threadIdx.x % kTeam); }
/// A thread has the rows `team_row()` and `team_row() + 8` of the 64, be they heads or entries.
CSAKIT_DEVICE int team_row() { return static_cast<int>(threadIdx.x % kTeam / 32 * 16 + threadIdx.x % 32 / 4); }
CSAKIT_DEVICE int quarter() { return static_cast<int>(threadIdx.x % 4); }

/// The piece of a line that a lane of a quad takes first or second. Neighbouring quads start in different halves of
/// the banks.
CSAKIT_DEVICE int piece_of(int turn) { return (4 * turn + quarter()) ^ (team_row() % 2 * 4); }

/// The offsets are part of the instructions. The compiler would give each address registers of its own, and spill.
template <int Groups>
CSAKIT_DEVICE void copy_pieces(uint32_t to, const uint8_t* from, int bytes) {
  if constexpr (Groups > 1) copy_pieces<Groups - 1>(to, from, bytes);
  asm volatile("cp.async.cg.shared.global [%0 + %3], [%1 + %4], 16, %2;" ::"r"(to), "l"(from), "r"(bytes),
               "n"((Groups - 1) * kGroupBytes), "n"((Groups - 1) * kTileRowBytes)
               : "memory");
}

/// Starts to copy one of the thread's two rows into `Count` tiles, from that many adjacent lines; or zeros.
template <int Count>
CSAKIT_DEVICE void copy_lines(uint8_t* tiles, int side, const uint8_t* lines, bool valid) {
  CSAKIT_UNROLL
  for (int turn = 0; turn < 2; ++turn) {
    copy_pieces<Count>(shared_address(tiles) + tile_offset(team_row(), piece_of(turn)) + side * 8 * kTileRowBytes,
                       lines + piece_of(turn) * 16, valid ? 16 : 0);
  }
}

}  // namespace
}  // namespace csakit
