// Compiles a loop a second time for the dtypes and options that servers use. Without branches on them, the compiler
// keeps a row in registers rather than passing it from step to step through the stack.
#pragma once

#include <cstdint>

#include "core/portable.h"
#include "cpu/threads.h"

namespace csakit::inline CSAKIT_TARGET {

/// `options(params, fix)` calls `fix(field, value)` for each usual option. Runs `body(params)` on a copy, which no
/// store can alias, and in which those are constants if they all hold.
template <class Params>
[[gnu::flatten]] void with_usual(const Params& given, const auto& options, const auto& body) {
  bool usual = true;
  options(given, [&](const auto& field, auto value) { usual = usual && field == value; });
  if (!usual) return body(given);
  Params params = given;
  options(params, [](auto& field, auto value) { field = value; });
  body(params);
}

/// `for_each_index` of `body(params, i)`, through `with_usual`.
template <class Params>
void for_each_usual(const Params& given, const auto& options, int threads, int64_t count, int64_t grain,
                    const auto& body) {
  for_each_task(threads, ceil_div(count, grain), [&](int64_t task, int /*thread*/) {
    with_usual(given, options, [&](const Params& params) {
      for (int64_t i = task * grain; i < lesser(count, (task + 1) * grain); ++i) body(params, i);
    });
  });
}

}  // namespace csakit::inline CSAKIT_TARGET
