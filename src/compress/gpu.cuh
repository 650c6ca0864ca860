// What the compressor's GPU kernels agree on.
//
// The projection multiplies tiles of the weights by tiles of the tokens. If those are too few to fill the GPU, blocks
// also divide the hidden size into parts, and each part leaves its own projected rows in the scratch. In a decode one
// more kernel adds them up and does all the rest. In a prefill they are added up and then taken like the caller's rows:
// one kernel pools, and the next finishes the entries and makes the writes, which must follow every read of the state.
//
// A long prefill has one part, and its projection pools every event whose new rows lie in one tile straight from its
// sums. Only the rows that other events or the state need reach the scratch.
#pragma once

#include "compress/entry.h"
#include "compress/params.h"
#include "cuda/ptx.cuh"

namespace csakit {

inline constexpr int kCountersPerBranch = kCounterBytes / sizeof(uint32_t) / 2;
inline constexpr int kTileWeights = 128;  ///< The weight rows of a tile.
inline constexpr int kStepColumns = 64;   ///< The share of the hidden size that one step of a product takes.
inline constexpr int kMostParts = 8;

/// How a projection divides its work. Part p of input row i goes to row `p * tokens + i` of a branch's `rows`.
struct Tiling {
  int tokens = 0;         ///< Of a tile.
  int parts[2] = {1, 1};  ///< By branch.
  int neighbours = 1;     ///< The tiles of weights that a block takes: two at most, and one on Hopper.
  bool pools = false;

  /// The tiles that one tile of tokens meets in a branch, over all parts. Each takes a block, unless it has
  /// `neighbours`.
  [[nodiscard]] CSAKIT_HD int blocks(const CompressParams& params, int branch) const {
    return params.branches[branch].columns() / kTileWeights * parts[branch];
  }
};

/// With `Share::kFirst`, each block of the projection raises a flag among its branch's counters once its sums are in
/// the scratch, so that later kernels need not wait for all blocks. The counter after the flags is for those kernels.
inline constexpr int kMostFlags = 128;

/// The tiles of tokens whose events the projection has pooled.
struct Segments {
  int tile_tokens = 0;  ///< Zero if there are none.

  CSAKIT_HD bool hold(const Window& window) const {
    return tile_tokens != 0 && window.first_row() / tile_tokens == window.last_row / tile_tokens;
  }
};

/// What is left for the rows kernels.
struct RowsWork {
  CompressParams params;
  Segments segments;
  /// The projection lets later kernels start only once all before it have ended, so they may all start at once.
  bool follows_projection = false;
};

template <Backend B>
void launch(const RowsWork& work, const Context& context);

template <Backend B>
void project(const CompressParams& params, const Tiling& tiling, const Context& context);

/// Adds every part of a prefill's rows to the first.
template <Backend B>
void add_parts(const CompressParams& params, const Tiling& tiling, const Context& context);

/// Ends a decode, for the branches that its `share` names.
template <Backend B>
void end_decode(const CompressParams& params, const Tiling& tiling, const Context& context);

namespace {

/// Publishes the writes that precede it.
CSAKIT_DEVICE void raise_flag(uint32_t* flag) {
  asm volatile("st.release.gpu.global.u32 [%0], 1;" ::"l"(flag) : "memory");
}

CSAKIT_DEVICE bool is_raised(const uint32_t* flag) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value != 0;
}

}  // namespace
}  // namespace csakit
