// Merges the results of the blocks that share a token's lists.
//
// Maths:   a head's output is the sum of its splits' sums, each times 2^(its base - the largest), over the total.
// Traffic: 2 KB a head and split, from L2; bound by latency, so all loads of a batch are in flight together.
// Threads: a block for each head. In every warp, lane s weighs split s.
#pragma once

#include "attend/gpu.cuh"

namespace csakit {
namespace {

constexpr int kMergeChannels = 4;
constexpr int kMergeThreads = kEntryWidth / kMergeChannels;

template <int Batch>
__global__ void __launch_bounds__(kMergeThreads, 64 / Batch) merge_kernel(const __grid_constant__ AttendParams params) {
  const int token = block_index();
  const int head = static_cast<int>(blockIdx.y);
  const int channels[2] = {channel_of_partial(params, thread_index(), 0),
                           channel_of_partial(params, thread_index(), 1)};
  // The kernel before has itself waited, so the call's arguments and the spans can be read at once.
  release_next();
  const Partials& partials = params.partials;
  const ShareSpan span =
      partials.spans != nullptr ? partials.spans[token] : ShareSpan{token * partials.splits, partials.splits};
  const int splits = span.splits;
  const bool turns = params.unrotate && channels[0] >= kEntryWidth - kRopeWidth;
  float angles[kMergeChannels];
  if (turns) {
    const float* row = params.angles(token);
    CSAKIT_UNROLL
    for (int i = 0; i < 2; ++i) load_floats<2>(row, DType::kF32, channels[i] % kRopeWidth, angles + 2 * i);
  }
  const float sink = params.sink_of(head);
  wait_for_previous();
  if (splits == 1) return;

  const Softmax mine =
      lane_index() < splits ? partials.softmaxes[params.partial(span.first + lane_index(), head)] : Softmax();
  float parts[Batch][kMergeChannels] = {};
  const auto load_from = [&](int begin) {
    CSAKIT_UNROLL
    for (int i = 0; i < Batch; ++i) {
      const float* sums = partials.sums + params.partial(span.first + begin + i, head) * kEntryWidth;
      if (begin + i < splits) load_floats<kMergeChannels>(sums, DType::kF32, thread_index() * kMergeChannels, parts[i]);
    }
  };
  load_from(0);
  Softmax all{max_of_lanes<32>(mine.top), max_of_lanes<32>(mine.base), 0};
  const float weight = lane_index() < splits ? two_to(mine.base - all.base) : 0;
  all.total = sum_of_lanes<32>(mine.total * weight);
  float values[kMergeChannels] = {};
  for (int begin = 0;;) {
    CSAKIT_UNROLL
    for (int i = 0; i < Batch; ++i) {
      const float factor = lane_value(weight, begin + i);
      CSAKIT_UNROLL
      for (int j = 0; j < kMergeChannels; ++j) values[j] = fmaf(parts[i][j], factor, values[j]);
    }
    if (begin += Batch; begin >= splits) break;
    load_from(begin);
  }
  const float factor = AttendParams::output_factor(all, sink);
  CSAKIT_UNROLL
  for (float& value : values) value *= factor;
  if (turns) turn_pairs<kMergeChannels>(values, angles, -1);
  // Back in order, so that the output is stored in whole sectors.
  alignas(8) __shared__ uint32_t pairs[kEntryWidth / 2];
  CSAKIT_UNROLL
  for (int i = 0; i < 2; ++i) pairs[channels[i] / 2] = to_bf16_pair(values[2 * i], values[2 * i + 1]);
  __syncwarp();
  Words<2>::load(pairs + 2 * thread_index())
      .store_aligned(params.output.row<uint32_t>(token, head) + 2 * thread_index());
  if (thread_index() == 0) params.store_statistics(token, head, all);
}

void launch_merge(const AttendParams& params, const Context& context) {
  const Partials& partials = params.partials;
  const auto kernel = partials.splits <= 8    ? merge_kernel<8>
                      : partials.splits <= 16 ? merge_kernel<16>
                                              : merge_kernel<32>;
  launch_kernel(kernel, {.blocks = params.tokens, .threads = kMergeThreads, .blocks_y = params.heads}, context, params);
}

}  // namespace
}  // namespace csakit
