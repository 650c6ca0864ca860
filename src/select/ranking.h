// The order of scores, for host and device.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace csakit {

/// A GPU's scorer can leave the largest of every this many scores, so that top-k need not read them all.
inline constexpr int kMaximaSpan = 16;

/// On Hopper, top-k can preview the maxima of a row with up to this many scores, and more than half as many, while the
/// scorer is still at work. Shorter rows are scored too soon, and the maxima of longer ones do not fit a block.
inline constexpr int kLongestPreviewed = 262144;

CSAKIT_HD constexpr bool suits_preview(int length) {
  return length > kLongestPreviewed / 2 && length <= kLongestPreviewed;
}

/// An integer that orders as scores do: the zeros equal, and every NaN equal and above infinity. It is never 0.
CSAKIT_HD uint32_t rank_of(float score) {
  // The addition turns -0 into +0. On a GPU it also turns every NaN into 0x7FFFFFFF.
  const auto bits = bits_as<uint32_t>(score + 0.0F);
#ifndef __CUDA_ARCH__
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return 0xFFFFFFFFU;
#endif
  return bits ^ (static_cast<uint32_t>(static_cast<int32_t>(bits) >> 31) | 0x80000000U);
}

/// The reverse. Rank 0 gives a NaN.
CSAKIT_HD float score_of(uint32_t rank) {
  return bits_as<float>(rank ^ (~static_cast<uint32_t>(static_cast<int32_t>(rank) >> 31) | 0x80000000U));
}

}  // namespace csakit
