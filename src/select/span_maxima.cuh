// Reads a row and leaves the largest element of each of some of its spans in shared memory.
#pragma once

#include <cstdint>

#include "formats/row.h"
#include "select/block_select.cuh"

namespace csakit {
namespace {

CSAKIT_DEVICE float largest(const float4& quad) {
  return max_or_nan(max_or_nan(quad.x, quad.y), max_or_nan(quad.z, quad.w));
}

/// A row of fp32 or bf16 (uint16_t) scores, read four at a time.
///
/// Places count from the aligned address at or before the row, so a quad is one load. The few elements outside whole
/// quads, at either end, are the edge, and are read one by one.
template <class T>
class QuadRow {
 public:
  using Quad = Words<sizeof(T)>;

  CSAKIT_DEVICE QuadRow(const T* row, int length, bool aligned)
      : begin_(aligned ? 0 : static_cast<int>(reinterpret_cast<uintptr_t>(row) / sizeof(T) % 4)),
        end_(begin_ + length),
        origin_(row - begin_),
        first_whole_((begin_ + 3) & ~3),
        whole_(greater((end_ & ~3) - first_whole_, 0)) {}

  /// The places of the first element and past the last.
  CSAKIT_DEVICE int begin() const { return begin_; }
  CSAKIT_DEVICE int end() const { return end_; }
  CSAKIT_DEVICE bool has_edge() const { return ((begin_ | end_) & 3) != 0; }
  CSAKIT_DEVICE bool is_whole(int place) const { return static_cast<uint32_t>(place - first_whole_) < whole_; }

  /// Four times -infinity, unless the quad is whole. Only `scores` waits for the load.
  CSAKIT_DEVICE Quad load(int place) const {
    Quad quad;
    CSAKIT_UNROLL
    for (uint32_t& word : quad.at) word = sizeof(T) == 4 ? 0xFF800000U : 0xFF80FF80U;
    if (is_whole(place)) quad = Quad::load(origin_ + static_cast<uint32_t>(place));
    return quad;
  }

  CSAKIT_DEVICE static float4 scores(const Quad& quad) {
    if constexpr (sizeof(T) == 4) {
      return bits_as<float4>(quad);
    } else {
      return {from_bf16(quad.at[0]), from_bf16(quad.at[0] >> 16), from_bf16(quad.at[1]), from_bf16(quad.at[1] >> 16)};
    }
  }

  /// The element at a place on the edge. Anywhere else, -infinity.
  CSAKIT_DEVICE float on_edge(int place) const {
    if (place < begin_ || place >= end_ || is_whole(place)) return -INFINITY;
    return sizeof(T) == 4 ? origin_[place] : from_bf16(origin_[place]);
  }

 private:
  int begin_, end_;
  const T* origin_;
  int first_whole_;
  uint32_t whole_;  ///< The elements in whole quads.
};

/// The spans of one level, in elements of the row that it reads: all of them, or those inside k parents.
struct Spans {
  const int32_t* parents;
  int parent_count;  ///< Zero for all spans.
  int parent_bits;   ///< A parent is 2^parent_bits elements: at least four.
  int bits;          ///< A span is 2^bits elements: one, or at least four.
  int count;

  /// The place of the level's i-th element.
  CSAKIT_DEVICE int place(uint32_t i) const {
    if (parent_count == 0) return static_cast<int>(i);
    const uint32_t parent = i >> parent_bits;
    return static_cast<int>(i + ((parents[parent] - parent) << parent_bits));
  }
  /// The number in the row of the level's i-th span.
  CSAKIT_DEVICE int number(int i) const { return place(i << bits) >> bits; }

  /// The reverse of `place`, for a place at the row's start or end; -1 if the level does not have it.
  CSAKIT_DEVICE int index_of(int place, bool at_start) const {
    if (parent_count == 0) return place;
    const int i = at_start ? 0 : parent_count - 1;
    return parents[i] == place >> parent_bits ? place + (i - parents[i]) * (1 << parent_bits) : -1;
  }
};

template <int Threads, class T>
class SpanReader {
 public:
  CSAKIT_DEVICE SpanReader(ScoreArray maxima, const Spans& spans, const QuadRow<T>& row)
      : maxima_(maxima), spans_(spans), row_(row), per_thread_(ceil_div<uint32_t>(spans.count, 4 * Threads)) {}

  /// A barrier must follow.
  CSAKIT_DEVICE Candidates read(float floor) {
    // The first warp's lanes 0 to 3 take the first quad's places, and lanes 4 to 7 the last's.
    const bool at_start = thread_index() < 4;
    const int place = thread_index() + (at_start ? 0 : (row_.end() & ~3) - 4);
    float edge = -INFINITY;
    if (thread_index() < 8) edge = row_.on_edge(place);
    if (__builtin_expect(spans_.bits == 0, 1)) {
      spans_.parent_count == 0 ? copy_all() : copy_parents();
    } else {
      reduce_spans();
    }
    if (row_.has_edge()) {
      __syncthreads();
      if (warp_index() == 0)
        add_edge(edge, thread_index() < 8 && edge != -INFINITY ? spans_.index_of(place, at_start) : -1);
    }
    const bool padded_start = row_.begin() > 0 && spans_.bits == 0 && spans_.place(0) == 0;
    return {maxima_, per_thread_, padded_start ? row_.begin() : 0, top_, floor};
  }

 private:
  using Quad = typename QuadRow<T>::Quad;
  static constexpr int kMostQuads = BlockSelect<Threads>::kMostQuads;

  /// Thread t copies quads t, t + Threads and so on, with all its loads in flight together.
  CSAKIT_DEVICE void copy(const auto& place_of) {
    Quad loaded[kMostQuads];
    CSAKIT_UNROLL
    for (int j = 0; j < kMostQuads; ++j) {
      if (j > 0 && j >= per_thread_) break;
      loaded[j] = row_.load(place_of(j));
    }
    float4* to = &maxima_.quad(thread_index());
    CSAKIT_UNROLL
    for (int j = 0; j < kMostQuads; ++j) {
      if (j > 0 && j >= per_thread_) break;
      to[j * Threads] = row_.scores(loaded[j]);
      top_ = max_or_nan(top_, largest(row_.scores(loaded[j])));
    }
  }

  CSAKIT_DEVICE void copy_all() {
    copy([](int j) { return 4 * (thread_index() + j * Threads); });
  }

  /// A parent has no more quads than the block has threads.
  CSAKIT_DEVICE void copy_parents() {
    const int bits = spans_.parent_bits;
    const int offset = 4 * thread_index() & ((1 << bits) - 1);
    copy([&](int j) {
      const int parent = (4 * thread_index() >> bits) + j * (4 * Threads >> bits);
      return parent < spans_.parent_count ? (spans_.parents[parent] << bits) + offset : -4;
    });
  }

  /// Up to a warp of lanes share a span. They take its quads in turns, `kBatch` spans at a time.
  CSAKIT_DEVICE void reduce_spans() {
    constexpr int kBatch = 8;
    const int lane_bits = lesser(spans_.bits - 2, 5);
    const int offset = 4 * (thread_index() & ((1 << lane_bits) - 1));
    const int stride = Threads >> lane_bits;
    const int padded = 4 * Threads * per_thread_;
#pragma unroll 1
    for (int first = thread_index() >> lane_bits; first < padded; first += kBatch * stride) {
      int places[kBatch];
      float tops[kBatch];
      CSAKIT_UNROLL
      for (int j = 0; j < kBatch; ++j) {
        const int span = first + j * stride;
        places[j] = span < spans_.count ? spans_.place(span << spans_.bits) + offset : INT32_MIN;
        tops[j] = -INFINITY;
      }
#pragma unroll 1
      for (int turn = 0; turn < 1 << spans_.bits; turn += 128) {
        Quad loaded[kBatch];
        CSAKIT_UNROLL
        for (int j = 0; j < kBatch; ++j) loaded[j] = row_.load(places[j] + turn);
        CSAKIT_UNROLL
        for (int j = 0; j < kBatch; ++j) tops[j] = max_or_nan(tops[j], largest(row_.scores(loaded[j])));
      }
#pragma unroll 1
      for (int distance = 1; distance < 1 << lane_bits; distance *= 2) {
        CSAKIT_UNROLL
        for (float& top : tops) top = max_or_nan(top, partner_value(top, distance));
      }
      CSAKIT_UNROLL
      for (int j = 0; j < kBatch; ++j) {
        top_ = max_or_nan(top_, tops[j]);
        if (offset == 0) maxima_[first + j * stride] = tops[j];
      }
    }
  }

  /// One warp calls, with the index in the level of each lane's element, or -1.
  CSAKIT_DEVICE void add_edge(float score, int index) {
    if (index < 0) score = -INFINITY;
    top_ = max_or_nan(top_, score);
    // The lanes of one quad may share a span, so they take turns.
#pragma unroll 1
    for (int turn = 0; turn < (spans_.bits == 0 ? 1 : 4); ++turn) {
      if (index >= 0 && (spans_.bits == 0 || lane_index() % 4 == turn)) {
        float& maximum = maxima_[index >> spans_.bits];
        maximum = max_or_nan(maximum, score);
      }
      __syncwarp();
    }
  }

  ScoreArray maxima_;
  const Spans& spans_;
  const QuadRow<T>& row_;
  int per_thread_;
  float top_ = -INFINITY;
};

}  // namespace
}  // namespace csakit
