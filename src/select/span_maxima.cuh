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
template <class T>
struct QuadRow {
  const T* data;
  int length;
  bool whole;  ///< Whether every quad, even the last, may be read in one load.

  /// Reads the quad at each `place_of(i)`, all in flight together. Elements past the end come out as anything.
  template <int Count>
  CSAKIT_DEVICE void load(float4 (&quads)[Count], const auto& place_of) const {
    Words<sizeof(T)> words[Count];
    if (whole) {
      CSAKIT_UNROLL
      for (int i = 0; i < Count; ++i) words[i] = Words<sizeof(T)>::load(data + place_of(i));
    } else {
      CSAKIT_UNROLL
      for (int i = 0; i < Count; ++i) {
        T elements[4];
        const uint32_t place = place_of(i);
        CSAKIT_UNROLL
        for (uint32_t e = 0; e < 4; ++e) elements[e] = data[lesser<uint32_t>(place + e, length - 1)];
        memcpy(&words[i], elements, sizeof(elements));
      }
    }
    CSAKIT_UNROLL
    for (int i = 0; i < Count; ++i) {
      if constexpr (sizeof(T) == 4) {
        quads[i] = bits_as<float4>(words[i]);
      } else {
        const uint32_t* at = words[i].at;
        quads[i] = {from_bf16(at[0]), from_bf16(at[0] >> 16), from_bf16(at[1]), from_bf16(at[1] >> 16)};
      }
    }
  }
};

/// Leaves the first `count` elements, which may be any number, and makes the others -infinity.
CSAKIT_DEVICE void cut_after(float4& quad, int count) {
  quad = {count > 0 ? quad.x : -INFINITY, count > 1 ? quad.y : -INFINITY, count > 2 ? quad.z : -INFINITY,
          count > 3 ? quad.w : -INFINITY};
}

/// What one level reads: some spans of a row, its parents, laid end to end and cut into finer spans.
/// The first level has one parent, which is number 0 and longer than any row.
struct Level {
  const int32_t* parents;  ///< Their numbers, ascending.
  int parent_bits;         ///< A parent is 2^parent_bits elements: at least four.
  int bits;                ///< A span is 2^bits elements: one, or at least four.
  int elements;

  CSAKIT_DEVICE int spans() const { return ((elements - 1) >> bits) + 1; }
  /// The place in the row of the level's i-th element.
  CSAKIT_DEVICE uint32_t place(uint32_t i) const { return translate(i, parent_bits); }
  /// The number in the row of the level's i-th span.
  CSAKIT_DEVICE int32_t number(uint32_t i) const { return static_cast<int32_t>(translate(i, parent_bits - bits)); }

 private:
  CSAKIT_DEVICE uint32_t translate(uint32_t i, int shift) const {
    return static_cast<uint32_t>(parents[i >> shift]) << shift | (i & ((1U << shift) - 1));
  }
};

template <int Threads, class T>
class SpanReader {
 public:
  using Scores = ScoreArray<Threads>;

  CSAKIT_DEVICE SpanReader(const Level& level, const QuadRow<T>& row) : level_(level), row_(row) {}

  /// Returns the largest element that this thread saw, if `wants_top`. A barrier must follow.
  CSAKIT_DEVICE float read(const Scores& maxima, bool wants_top) const {
    float4* const my_slots = maxima.quads + Scores::slot(threadIdx.x);
    float top = -INFINITY;
    if (level_.bits == 0) {
      maxima.with_run([&]<int Run>() {
        if constexpr (sizeof(T) == 4) {
          if (row_.whole && !wants_top) return copy_unseen<Run>(my_slots);
        }
        float4 quads[Run];
        load(quads, 0);
        CSAKIT_UNROLL
        for (int i = 0; i < Run; ++i) my_slots[i * Threads] = quads[i];
        if (!wants_top) return;
        CSAKIT_UNROLL
        for (const float4& quad : quads) top = max_or_nan(top, largest(quad));
      });
      return top;
    }
    CSAKIT_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (i < maxima.run) my_slots[i * Threads] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
    }
    __syncthreads();
    float* const my_maxima = &maxima[threadIdx.x];
#pragma unroll 1
    for (int first = 0; first < level_.elements; first += kBatch * kStride) {
      float4 quads[kBatch];
      load(quads, first);
      float tops[kBatch];
      CSAKIT_UNROLL
      for (int i = 0; i < kBatch; ++i) top = max_or_nan(top, tops[i] = largest(quads[i]));
      if (level_.bits == 2) {
        CSAKIT_UNROLL
        for (int i = 0; i < kBatch; ++i) my_maxima[first / 4 + i * Threads] = tops[i];
      } else {
        merge_quads(maxima, tops, first);
      }
    }
    return top;
  }

 private:
  static constexpr int kBatch = Scores::kMostQuads;
  static constexpr int kStride = 4 * Threads;

  /// Past the level's end, the last quad's.
  CSAKIT_DEVICE uint32_t place_of(int element) const {
    return level_.place(lesser(element, greater(level_.elements - 1, 0) & ~3));
  }

  /// Scattered spans arrive sooner if they bypass L1 and the registers.
  template <int Count>
  CSAKIT_DEVICE void copy_unseen(float4* my_slots) const {
    const int mine = 4 * thread_index();
    uint32_t places[Count];
    CSAKIT_UNROLL
    for (int i = 0; i < Count; ++i) places[i] = place_of(mine + i * kStride);
    CSAKIT_UNROLL
    for (int i = 0; i < Count; ++i) copy_async<16>(my_slots + i * Threads, row_.data + places[i], true);
    drain_copies();
#pragma unroll 1
    for (int i = Count - 1; i >= 0 && mine + i * kStride + 4 > level_.elements; --i) {
      cut_after(my_slots[i * Threads], level_.elements - mine - i * kStride);
    }
  }

  /// Thread t takes quads t, t + Threads and so on from element `first`.
  template <int Count>
  CSAKIT_DEVICE void load(float4 (&quads)[Count], int first) const {
    const int mine = first + 4 * thread_index();
    row_.load(quads, [&](int i) { return place_of(mine + i * kStride); });
    if (first + Count * kStride <= level_.elements) return;
    CSAKIT_UNROLL
    for (int i = 0; i < Count; ++i) cut_after(quads[i], level_.elements - mine - i * kStride);
  }

  /// For spans of several quads, whose lanes, and then whose warps, meet.
  CSAKIT_DEVICE void merge_quads(const Scores& maxima, float (&tops)[kBatch], int first) const {
    const int lanes = 1 << lesser(level_.bits - 2, 5);
#pragma unroll 1
    for (int distance = 1; distance < lanes; distance *= 2) {
      CSAKIT_UNROLL
      for (float& top : tops) top = max_or_nan(top, partner_value(top, distance));
    }
    if ((thread_index() & (lanes - 1)) != 0) return;
    CSAKIT_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const int element = lesser(first + 4 * thread_index() + i * kStride, level_.elements - 1);
      // As integers, floats with a sign order backwards. A NaN from `max_or_nan` has none.
      float* const maximum = &maxima[element >> level_.bits];
      if (__float_as_int(tops[i]) >= 0) {
        atomicMax(reinterpret_cast<int32_t*>(maximum), __float_as_int(tops[i]));
      } else {
        atomicMin(reinterpret_cast<uint32_t*>(maximum), __float_as_uint(tops[i]));
      }
    }
  }

  const Level& level_;
  const QuadRow<T>& row_;
};

}  // namespace
}  // namespace csakit
