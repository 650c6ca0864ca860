// How top-k lays out scores and picks in shared memory.
#pragma once

#include <cstdint>

#include "core/portable.h"
#include "cuda/ptx.cuh"
#include "formats/numbers.h"

namespace csakit {
namespace {

CSAKIT_DEVICE int highest_bit(uint32_t mask) {
  int bit;
  asm("bfind.u32 %0, %1;" : "=r"(bit) : "r"(mask));
  return bit;
}

CSAKIT_DEVICE float largest(const float4& quad) {
  return max_or_nan(max_or_nan(quad.x, quad.y), max_or_nan(quad.z, quad.w));
}

/// Scores in shared memory, padded with -infinity. That loses even its ties, having the highest indices.
/// Each thread selects from a run of quads, so those are spread over the banks.
template <int Threads>
struct ScoreArray {
  /// A thread keeps a bit for each of its scores.
  static constexpr int kMostQuads = 8;
  static constexpr int kCapacity = 4 * kMostQuads * Threads;

  float4* quads;
  int run;  ///< A thread's quads: 2, 4 or 8.

  CSAKIT_DEVICE ScoreArray(float4* memory, int count)
      : quads(memory), run(count <= kCapacity / 4 ? 2 : (count <= kCapacity / 2 ? 4 : 8)) {}

  CSAKIT_DEVICE static uint32_t slot(uint32_t quad) { return quad ^ (quad >> 3 & 7); }
  CSAKIT_DEVICE float& operator[](uint32_t i) const { return reinterpret_cast<float*>(quads + slot(i >> 2))[i & 3]; }
  CSAKIT_DEVICE int my_first() const { return 4 * run * thread_index(); }
  CSAKIT_DEVICE float4 my_quad(uint32_t i) const {
    return *reinterpret_cast<const float4*>(reinterpret_cast<const uint8_t*>(quads) +
                                            (16 * slot(run * threadIdx.x) ^ 16 * i));
  }

  /// Calls `body` with `run` as a template argument.
  CSAKIT_DEVICE auto with_run(const auto& body) const {
    if (run == 2) return body.template operator()<2>();
    if (run == 4) return body.template operator()<4>();
    return body.template operator()<8>();
  }
};

/// A list in shared memory. It skips a word in 32, or threads that pick their whole runs would all write to one bank.
struct PickList {
  int32_t* words;

  CSAKIT_HD static constexpr uint32_t words_for(uint32_t count) { return count + count / 32; }
  CSAKIT_DEVICE int32_t& operator[](uint32_t i) const { return words[words_for(i)]; }

  /// Lists `first` plus the number of each bit, from the given place on.
  CSAKIT_DEVICE void put_bits(uint32_t mask, int first, uint32_t place) const {
    constexpr int kTogether = 4;
#pragma unroll 1
    for (; mask != 0; place += kTogether) {
      CSAKIT_UNROLL
      for (int i = 0; i < kTogether; ++i) {
        const uint32_t rest = mask & (mask - 1);
        const int bit = highest_bit(mask ^ rest);
        if (mask != 0) (*this)[place + i] = first + bit;
        mask = rest;
      }
    }
  }
};

}  // namespace
}  // namespace csakit
