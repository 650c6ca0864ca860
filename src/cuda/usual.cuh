// Compiles a kernel a second time for the options that servers use.
//
// A decode kernel runs for microseconds, and on an H100 every branch that skips an option costs 30 cycles, or hundreds
// once a step's kernels outgrow the 128 KB instruction cache. So a kernel lists its usual options once, in a function
// `Usual::fix(parameters, fix)` that calls `fix(field, value)` for each. Its source stays general.
#pragma once

#include "core/views.h"
#include "cuda/ptx.cuh"

namespace csakit {
namespace {

/// Fixes nothing.
struct AnyOptions {
  CSAKIT_HD static void fix(auto& /*parameters*/, const auto& /*fix*/) {}
};

CSAKIT_HD void fix_dense_int32(auto& ints, const auto& fix) {
  fix(ints.wide, false);
  fix(ints.stride, 1);
}

template <class Usual, class Parameters>
bool is_usual(const Parameters& parameters) {
  bool usual = true;
  Usual::fix(parameters, [&](const auto& field, auto value) { usual = usual && field == value; });
  return usual;
}

/// The same parameters, with the usual options as constants.
template <class Usual, class Parameters>
CSAKIT_DEVICE Parameters assuming(Parameters parameters) {
  Usual::fix(parameters, [](auto& field, auto value) { field = value; });
  return parameters;
}

}  // namespace
}  // namespace csakit
