// What a block of top-k works out about its row before it reads any score.
#pragma once

#include <cstdint>

#include "select/ranking.h"
#include "select/span_maxima.cuh"
#include "select/topk.h"

namespace csakit {
namespace {

constexpr int kMaximaShift = 4;
static_assert(1 << kMaximaShift == kMaximaSpan);

template <class T>
CSAKIT_DEVICE QuadRow<T> scores_of(const TopkParams& params, int row, const Extent& extent) {
  const T* const data = params.row_scores<T>(row, extent);
  const bool padded = round_up(extent.length, 4) <= params.extents.width - extent.start;
  return {data, extent.length, params.aligned || (padded && reinterpret_cast<uintptr_t>(data) % (4 * sizeof(T)) == 0)};
}

/// All that a plan takes from tensors.
struct Guess {
  Extent extent;
  uint32_t offset;
  int tail;

  CSAKIT_DEVICE static Guess read(const TopkParams& params, int row) {
    const Extent extent = params.extents[row];
    const TopkOutput output = params.output(row, extent);
    return {extent, output.offset, output.tail};
  }

  CSAKIT_DEVICE bool operator==(const Guess& other) const {
    return extent == other.extent && offset == other.offset && tail == other.tail;
  }
};

/// The row that a level reads, scores or maxima, and the sizes of its `Level`.
template <class T>
struct alignas(16) LevelPlan {
  const T* data;
  int length;
  uint8_t parent_bits, bits;
  bool whole, last;
};

/// Lies in shared memory, where one thread makes it.
template <class T>
struct RowPlan {
  /// Spans start at 2^17 scores or fewer, and each level halves them at least once.
  static constexpr int kMostLevels = 18;

  LevelPlan<T> levels[kMostLevels];
  alignas(16) TopkOutput output;
  const int32_t* staged_from;  ///< The pages to copy.
  int32_t staged_count;
  int32_t root, elements;  ///< The first level's parent, and its length.
  bool together;

  /// A level has at most `capacity` spans a block, which is a power of two and at least 4k. The `blocks` work together
  /// if that saves a level, and otherwise the first works alone.
  CSAKIT_DEVICE void make(const TopkParams& params, int row, const Guess& guess, int capacity, int rank, int blocks) {
    const Extent& extent = guess.extent;
    output = params.output(row, extent);
    output.offset = guess.offset, output.tail = guess.tail;
    root = 0;
    const QuadRow<T> scores = scores_of<T>(params, row, extent);
    together = extent.length > capacity && extent.length <= blocks * capacity;
    if (together) {
      // Each block takes one parent, and fills its array unless the row ends there.
      const int bits = greater(bits_for(greater(extent.length, 1)) - bits_for(blocks), bits_for(capacity) - 2);
      elements = clamped(extent.length - (rank << bits), 0, 1 << bits);
      if (elements > 0) root = rank;
      levels[0] = {scores.data, scores.length, static_cast<uint8_t>(bits), 0, scores.whole, true};
      return;
    }
    const bool maxima = params.maxima && extent.length > params.k << kMaximaShift;
    const int fan_out = bits_for(capacity) - bits_for(params.k);
    // A span is 2^shift scores. It is never two elements of what its level reads, so that a quad has one parent.
    int shift = bits_for(greater(extent.length, 1)) - bits_for(capacity);
    int coarser = kRootBits;
    for (LevelPlan<T>* level = levels;; ++level, coarser = shift, shift -= fan_out) {
      shift = shift <= 0 ? 0 : greater(shift, maxima && coarser > kMaximaShift ? kMaximaShift : 2);
      if (maxima && shift == kMaximaShift + 1) ++shift;
      const int element = maxima && shift >= kMaximaShift ? kMaximaShift : 0;
      *level = {element != 0 ? params.maxima.row<T>(row - params.first_row) : scores.data,
                ((extent.length - 1) >> element) + 1,
                static_cast<uint8_t>(coarser - element),
                static_cast<uint8_t>(shift - element),
                scores.whole || element != 0,
                shift == 0};
      if (shift == 0) break;
    }
    elements = levels[0].length;
  }

  /// Has the output map its picks through a copy of the block's pages, if there is room for them.
  CSAKIT_DEVICE void stage_pages(const int32_t* copy, int room, int pool) {
    PageList& list = output.pages;
    const LevelPlan<T>& level = levels[0];
    const int first = root << level.parent_bits >> list.shift;
    const int end = level.last ? (root << level.parent_bits) + elements : output.length;
    const int count = lesser(((end - 1) >> list.shift) + 1, list.count) - first;
    staged_from = list.pages + first;
    staged_count = pool == 1 && output.length > output.k && count <= room ? greater(count, 0) : 0;
    if (staged_count > 0) list.pages = copy - first;
  }

 private:
  static constexpr int kRootBits = 30;

  /// log2, rounded up.
  CSAKIT_DEVICE static int bits_for(int count) { return 32 - __clz(count - 1); }
};

}  // namespace
}  // namespace csakit
