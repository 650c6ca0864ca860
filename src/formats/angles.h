// A token's rotary angles, for host and device.
#pragma once

#include <cstdint>

#include "core/views.h"
#include "formats/row.h"

namespace csakit {

/// One lane's angles, for a `Row` type. The position and then its row of the table would be two loads in a chain. So a
/// GPU kernel reads `guess` before it waits for the previous kernel, and afterwards the constructor asks for the real
/// position and the guessed row at once. A wrong guess costs time only.
template <class Part>
class TokenAngles {
 public:
  TokenAngles() = default;
  CSAKIT_HD TokenAngles(const RopeTable& rope, const Ints& positions, int64_t token, int64_t guess, int lane)
      : rope_(rope),
        position_(positions.unbranched(token)),
        guess_(guess),
        lane_(lane),
        guessed_(Part::load_angles(rope.at(guess), lane)) {}

  CSAKIT_HD typename Part::Angles get() const {
    if (position_ == guess_) [[likely]] {
      return guessed_;
    }
    return Part::load_angles(rope_.at(position_), lane_);
  }

 private:
  RopeTable rope_;
  int64_t position_ = 0, guess_ = 0;
  int lane_ = 0;
  typename Part::Angles guessed_;
};

}  // namespace csakit
