// Traffic: 584 bytes read and written per entry and layer; bound by the link to the host, if one end is there.
// Threads: a warp to an entry, whose 73 words of 8 bytes it loads before it stores any.
#include "cuda/ptx.cuh"
#include "token/copy.h"

namespace csakit {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kDataWords = kCopiedLayout.data_bytes / 8;
constexpr int kRounds = kDataWords / 32 + 1;

/// The scales are the word after the data.
CSAKIT_DEVICE uint64_t* word_of(const EntryPlace& place, int word) {
  return reinterpret_cast<uint64_t*>(word < kDataWords ? place.data + 8 * word : place.scales);
}

__global__ void __launch_bounds__(kMaxThreads) copy_kernel(const __grid_constant__ CopyParams params) {
  const auto entries = static_cast<uint32_t>(params.entries);
  const uint32_t warps = blockDim.x / 32;
  follow_previous();
#pragma unroll 1
  for (uint32_t i = blockIdx.x * warps + warp_index(); i < params.layers * entries; i += gridDim.x * warps) {
    const EntryPlace from = params.from.place(i / entries, i % entries);
    const EntryPlace to = params.to.place(i / entries, i % entries);
    if (from.data == nullptr || to.data == nullptr) continue;
    uint64_t words[kRounds];
    CSAKIT_UNROLL
    for (int round = 0; round < kRounds; ++round) words[round] = *word_of(from, 32 * round + lane_index());
    CSAKIT_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      if (const int word = 32 * round + lane_index(); word <= kDataWords) *word_of(to, word) = words[round];
    }
  }
}

}  // namespace

template <>
void launch<kTarget>(const CopyParams& params, const Context& context) {
  constexpr int kWarps = 8;
  const int64_t count = int64_t{params.layers} * params.entries;
  const int warps = count <= kWarps * params.max_blocks ? kWarps : kMaxThreads / 32;
  const int64_t blocks = lesser(ceil_div<int64_t>(count, warps), params.max_blocks);
  launch_kernel(copy_kernel, {blocks, 32 * warps}, context, params);
}

}  // namespace csakit
