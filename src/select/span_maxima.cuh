// Reads a row and leaves the largest element of each of some of its spans in shared memory.
#pragma once

#include <cstdint>

#include "formats/row.h"
#include "select/score_array.cuh"

namespace csakit {
namespace {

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
  PickList parents;  ///< Their numbers, ascending.
  int parent_bits;   ///< A parent is 2^parent_bits elements: at least four.
  int bits;          ///< A span is 2^bits elements: one, or at least four.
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

  /// A thread's run is ready for its warp on return. `meanwhile()` runs once the row has been asked for, and its
  /// copies are not waited for.
  CSAKIT_DEVICE void read(const Scores& maxima, const auto& meanwhile) const {
    if (level_.bits != 0) {
      reduce(maxima);
      meanwhile();
      return __syncthreads();
    }
    // A warp brings the runs of its own threads.
    const int mine = 32 * maxima.run * warp_index() + lane_index();
    maxima.with_run([&]<int Run>() { fetch<Run>(maxima, mine); });
    commit_copies();
    meanwhile();
    wait_for_copies<0>();
    const int last = level_.elements >> 2;
    if ((level_.elements & 3) != 0 && within(last - mine, 32 * maxima.run) && last % 32 == lane_index()) {
      cut_after(maxima.quads[Scores::slot(last)], level_.elements & 3);
    }
    __syncwarp();
  }

 private:
  static constexpr int kBatch = Scores::kMostQuads;
  static constexpr int kStride = 4 * Threads;

  /// Past the level's end, the last quad's.
  CSAKIT_DEVICE uint32_t place_of(int element) const {
    return level_.place(lesser(element, greater(level_.elements - 1, 0) & ~3));
  }

  /// Whether the elements before `end` exist, and lie in one piece that can be read in whole quads.
  CSAKIT_DEVICE bool plain(int end) const {
    return row_.whole && end <= lesser(level_.elements, 1 << level_.parent_bits);
  }

  /// Copies every 32nd quad from `first`, or pads it. They arrive sooner if they bypass L1 and the registers.
  template <int Count>
  CSAKIT_DEVICE void fetch(const Scores& scores, int first) const {
    float4* const slots[] = {scores.quads + Scores::slot(first), scores.quads + Scores::slot(first + 32)};
    const auto slot = [&](int i) { return slots[i % 2] + i / 2 * 64; };
    const auto place = [&](int i) { return place_of(4 * (first + 32 * i)); };
    const auto exists = [&](int i) { return 4 * (first + 32 * i) < level_.elements; };
    if (sizeof(T) == 4 && plain(4 * ((first | 31) + 1 + 32 * (Count - 1)))) {
      const T* const from = row_.data + level_.place(4 * first);
      CSAKIT_UNROLL
      for (int i = 0; i < Count; ++i) copy_async<16>(slot(i), from + 4 * 32 * i, true);
      return;
    }
    if (sizeof(T) == 4 && row_.whole) {
      uint32_t places[Count];
      CSAKIT_UNROLL
      for (int i = 0; i < Count; ++i) places[i] = place(i);
      CSAKIT_UNROLL
      for (int i = 0; i < Count; ++i) {
        if (exists(i)) copy_async<16>(slot(i), row_.data + places[i], true);
      }
    } else {
      float4 quads[Count];
      row_.load(quads, place);
      CSAKIT_UNROLL
      for (int i = 0; i < Count; ++i) *slot(i) = quads[i];
    }
    CSAKIT_UNROLL
    for (int i = 0; i < Count; ++i) {
      if (!exists(i)) *slot(i) = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
    }
  }

  /// Thread t takes quads t, t + Threads and so on.
  CSAKIT_DEVICE void reduce(const Scores& maxima) const {
    float4* const my_slots = maxima.quads + Scores::slot(threadIdx.x);
    CSAKIT_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (i < maxima.run) my_slots[i * Threads] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
    }
    __syncthreads();
    float* const my_maxima = &maxima[threadIdx.x];
#pragma unroll 1
    for (int first = 0; first < level_.elements; first += kBatch * kStride) {
      const int mine = first + 4 * thread_index();
      float4 quads[kBatch];
      if (plain(first + kBatch * kStride)) {
        QuadRow<T>{row_.data + level_.place(mine), 0, true}.load(quads, [](int i) { return i * kStride; });
      } else {
        row_.load(quads, [&](int i) { return place_of(mine + i * kStride); });
        if (first + kBatch * kStride > level_.elements) {
          CSAKIT_UNROLL
          for (int i = 0; i < kBatch; ++i) cut_after(quads[i], level_.elements - mine - i * kStride);
        }
      }
      float tops[kBatch];
      CSAKIT_UNROLL
      for (int i = 0; i < kBatch; ++i) tops[i] = largest(quads[i]);
      if (level_.bits == 2) {
        CSAKIT_UNROLL
        for (int i = 0; i < kBatch; ++i) my_maxima[first / 4 + i * Threads] = tops[i];
      } else {
        merge_quads(maxima, tops, first);
      }
    }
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
