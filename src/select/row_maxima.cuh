// Spreads the first read of a few long rows over the whole GPU, and leaves the largest of every `kMaximaSpan` scores.
#pragma once

#include "cuda/usual.cuh"
#include "select/row_plan.cuh"

namespace csakit {
namespace {

constexpr int kMaximaThreads = 256;
constexpr int kMaximaBatch = 4;

/// Leaves out the rows that fit a level of `capacity` scores.
template <class T, class Usual>
__global__ void __launch_bounds__(kMaximaThreads)
    maxima_kernel(const __grid_constant__ TopkParams given, int capacity) {
  const TopkParams params = assuming<Usual>(given);
  const int row = static_cast<int>(blockIdx.y);
  const int stride = 4 * kMaximaThreads * static_cast<int>(gridDim.x);
  release_next();
  // As in top-k, the extent is a guess until the end.
  for (Extent extent = params.extents[row];;) {
    const QuadRow<T> scores = scores_of<T>(params, row, extent);
    const int end = scores.length > capacity ? scores.length : 0;
    wait_for_previous();
#pragma unroll 1
    for (int base = 4 * (block_index() * kMaximaThreads + thread_index()); base - 4 * lane_index() < end;
         base += kMaximaBatch * stride) {
      float4 quads[kMaximaBatch];
      scores.load(quads, [&](int i) { return lesser(base + i * stride, (scores.length - 1) & ~3); });
      CSAKIT_UNROLL
      for (int i = 0; i < kMaximaBatch; ++i) {
        const int first = base + i * stride;
        cut_after(quads[i], scores.length - first);
        const float own = largest(quads[i]);
        const float top = largest({own, partner_value(own, 1), partner_value(own, 2), partner_value(own, 3)});
        if (first < scores.length && first % kMaximaSpan == 0) {
          store_floats<1>(params.maxima.row(row), sizeof(T) == 4 ? DType::kF32 : DType::kBf16, first >> kMaximaShift,
                          &top);
        }
      }
    }
    const Extent guess = extent;
    extent = params.extents[row];
    if (extent == guess) return;
  }
}

template <class T, class Usual>
void launch_maxima(const TopkParams& params, int capacity, const Context& context) {
  const int blocks = lesser(3 * multiprocessors(context) / params.rows,
                            ceil_div(params.extents.max_length, 4 * kMaximaThreads * kMaximaBatch));
  launch_kernel(maxima_kernel<T, Usual>, {.blocks = blocks, .threads = kMaximaThreads, .blocks_y = params.rows},
                context, params, capacity);
}

}  // namespace
}  // namespace csakit
