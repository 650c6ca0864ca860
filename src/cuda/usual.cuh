// Compiles a kernel a second time for the options that servers use.
//
// A decode kernel runs for microseconds, and on an H100 every branch that skips an option costs 30 cycles, or hundreds
// once a step's kernels outgrow the 128 KB instruction cache. So a kernel lists its usual options once, in a function
// `Usual::fix(parameters, fix)` that calls `fix(field, value)` for each. Its source stays general.
#pragma once

#include <type_traits>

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

/// Calls `body.template operator()<Usual>()` for the first of the lists that fits the parameters, or for `AnyOptions`.
template <class Usual = AnyOptions, class... Others>
void with_usual(const auto& parameters, const auto& body) {
  if (is_usual<Usual>(parameters)) return body.template operator()<Usual>();
  if constexpr (!std::is_same_v<Usual, AnyOptions>) with_usual<Others...>(parameters, body);
}

/// The same parameters, with the usual options as constants.
template <class Usual, class Parameters>
CSAKIT_DEVICE Parameters assuming(Parameters parameters) {
  Usual::fix(parameters, [](auto& field, auto value) { field = value; });
  return parameters;
}

}  // namespace
}  // namespace csakit
