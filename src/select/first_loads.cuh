// A scorer's block starts with a chain of loads: the lengths, then the pages and the position, then the angles. This
// guesses their addresses before the wait, and after it asks for them all at once, into L1. Adding the queries is
// slower.
#pragma once

#include <cstdint>

#include "cuda/settle.cuh"
#include "select/score_schedule.cuh"

namespace csakit {
namespace {

/// Lies in shared memory.
template <int StepKeys>
class FirstLoads {
 public:
  /// All threads call, with the block's first segment or an empty one.
  CSAKIT_DEVICE void around(const auto& wait, const ScoreParams& params, const Segment& segment) {
    const uint8_t* const word =
        segment.begin < segment.end && warp_index() < kWarps ? my_word(params, segment) : nullptr;
    wait();
    if (word != nullptr) sink_.touch(thread_index(), word);
    __syncwarp();
  }

 private:
  static constexpr int kWarps = 4;
  static constexpr int kSectorBytes = 32;

  /// A word in the `sector`-th 32 of the bytes, if there is one.
  CSAKIT_DEVICE static const uint8_t* word_in(const void* first, int bytes, int sector) {
    const int offset = sector * kSectorBytes + static_cast<int>(reinterpret_cast<uintptr_t>(first) & 2);
    return offset + 4 <= bytes ? static_cast<const uint8_t*>(first) + offset : nullptr;
  }

  CSAKIT_DEVICE static const uint8_t* my_word(const ScoreParams& params, const Segment& segment) {
    const Queries& queries = params.queries;
    const int row = segment.row;
    if (warp_index() == 0) {
      const PageList list = params.keys.table[segment.extent.request];
      const int first = segment.begin * StepKeys >> list.shift;
      const int end = lesser(((lesser(segment.end, segment.begin + 32) * StepKeys - 1) >> list.shift) + 1, list.count);
      return word_in(list.pages + first, 4 * greater(end - first, 0), lane_index());
    }
    if (warp_index() == 1) {
      return word_in(queries.weights.row(row), queries.heads * size_of(queries.weights.dtype), lane_index());
    }
    if (!queries.raw) return nullptr;
    if (warp_index() == 2) return word_in(starting_at(queries.positions, row).data, 4, lane_index());
    return word_in(queries.rope.at(queries.positions[row]), kRopeWidth * 4, lane_index());
  }

  Prefetcher<32 * kWarps> sink_;
};

}  // namespace
}  // namespace csakit
