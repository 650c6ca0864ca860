// A checked `SpreadScores` call, for host and device.
#pragma once

#include "core/dispatch.h"
#include "select/extents.h"

namespace csakit {

struct SpreadParams {
  Rows scores;
  Extents extents;
  int rows = 0;
  bool clean = false;
};

template <Backend B>
void launch(const SpreadParams& params, const Context& context);

}  // namespace csakit
