// What the compressor's GPU kernels agree on.
//
// From hidden states, the projection kernel pools every event whose new rows lie in one block's segment of the tokens,
// straight from its sums. A small decode then ends in that kernel too. Otherwise the rows kernels follow. One pools
// the events that cross segments, from the few rows that were spilled for it. The next finishes all entries and makes a
// prefill's writes, which must follow every read of the state.
#pragma once

#include "compress/entry.h"
#include "compress/params.h"
#include "cuda/ptx.cuh"

namespace csakit {

inline constexpr int kCountersPerBranch = kCounterBytes / sizeof(uint32_t) / 2;

/// How the projection divides the tokens: into tiles, and each tile among the blocks that split its sums.
struct Segments {
  int tile_tokens = 0;  ///< Zero when the rows come projected.
  int split = 1;
  int tokens = 0;  ///< In one segment.

  CSAKIT_HD int of(int row) const { return row / tile_tokens * split + row % tile_tokens / tokens; }
  CSAKIT_HD bool hold(const Window& window) const {
    return tile_tokens != 0 && of(window.first_row()) == of(window.last_row);
  }
};

/// What is left for the rows kernels.
struct RowsWork {
  CompressParams params;
  Segments segments;
};

template <Backend B>
void launch(const RowsWork& work, const Context& context);

/// The projection, as a stream of the weights past a few tokens or as a product of tiles.
template <Backend B>
void stream_weights(const CompressParams& params, const Context& context);
template <Backend B>
void multiply_tiles(const CompressParams& params, const Context& context);

namespace {

/// One warp finishes an event from its pooled row.
CSAKIT_DEVICE void finish_event(const CompressParams& params, const BranchParams& branch, const Window& window,
                                int event, const float* pooled) {
  const int lane = lane_index();
  const auto finish = [&]<int Width, int N>() {
    const auto row = Row<Width, N>::load(pooled, DType::kF32, lane);
    EntryWriter<Width, N>(params, branch, window, lane).write(event, row);
  };
  if (branch.width == kEntryWidth) return finish.template operator()<kEntryWidth, 16>();
  finish.template operator()<kIndexWidth, 8>();
}

/// Calls `body.template operator()<Ratio>()`.
void with_ratio(const PlanView& plan, const auto& body) {
  plan.ratio == 4 ? body.template operator()<4>() : body.template operator()<128>();
}

}  // namespace
}  // namespace csakit
