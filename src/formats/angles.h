// A token's rotary angles, for host and device.
#pragma once

#include <cstdint>

#include "core/views.h"
#include "formats/row.h"

namespace csakit {

/// One lane's angles, for a `Row` type. The position and then its row of the table would be two loads in a chain. So a
/// GPU kernel constructs this before it waits for the previous kernel, which takes the position as a guess. Afterwards
/// `load` asks for the real position and the guessed row at once. A wrong guess costs time only.
template <class Part>
class TokenAngles {
 public:
  using Angles = typename Part::Angles;

  TokenAngles() = default;
  CSAKIT_HD TokenAngles(const RopeTable& rope, const Ints& positions, int64_t token, int lane)
      : rope_(rope), positions_(positions), token_(token), guess_(positions.low_word(token)), lane_(lane) {}

  /// What `load` reads first.
  CSAKIT_HD const float* guessed() const {
    const auto last = static_cast<uint32_t>(lesser<int64_t>(rope_.positions - 1, UINT32_MAX));
    return rope_.rows.row<float>(lesser(guess_, last)) + Part::first_angle(lane_);
  }

  /// Waits for the position, so a kernel's other loads should come first.
  CSAKIT_HD Angles load() const {
#ifdef __CUDA_ARCH__
    Angles angles = load_in_place(guessed());
    // It turns at most once. An `if` would be predicated, and so cost its instructions even after a right guess.
    int64_t assumed = guess_;
#pragma unroll 1
    for (int64_t position = positions_.unbranched(token_); __builtin_expect(position != assumed, 0);
         position = positions_.unbranched(token_)) {
      assumed = position;
      angles = load_in_place(rope_.at(position) + Part::first_angle(lane_));
    }
    return angles;
#else
    return Part::load_angles(rope_.at(positions_[token_]), lane_);
#endif
  }

 private:
#ifdef __CUDA_ARCH__
  /// ptxas would move plain loads down to their use, behind the wait for the position.
  __device__ __forceinline__ Angles load_in_place(const float* first) const {
    Angles angles;
    CSAKIT_UNROLL
    for (int i = 0; i < Angles::kCount; i += 4) {
      asm volatile("ld.relaxed.cta.global.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(angles.v[i]), "=f"(angles.v[i + 1]), "=f"(angles.v[i + 2]), "=f"(angles.v[i + 3])
                   : "l"(__cvta_generic_to_global(first + i))
                   : "memory");
    }
    return angles;
  }
#endif

  RopeTable rope_;
  Ints positions_;
  int64_t token_ = 0;
  uint32_t guess_ = 0;
  int lane_ = 0;
};

}  // namespace csakit
