// The CPU's projection of hidden states, which comes before pooling.
#pragma once

#include "compress/params.h"

namespace csakit::inline CSAKIT_TARGET {

/// Fills every branch's `rows`, which `reserve_scratch` has set aside.
void project(const CompressParams& params, int threads);

}  // namespace csakit::inline CSAKIT_TARGET
