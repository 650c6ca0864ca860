// Back ends. A `_cpu.cc` file is compiled once per instruction set and a `_gpu.cu` file once per CUDA path, each time
// with CSAKIT_TARGET naming the back end. An operator declares `template <Backend> void launch(const Params&, const
// Context&)`, those files specialise it for `kTarget`, and `dispatch` picks the specialisation.
#pragma once

#include <cstdint>

#include "csakit/context.h"

namespace csakit {

#ifdef CSAKIT_TARGET
constexpr Backend kTarget = Backend::CSAKIT_TARGET;
#endif

/// Whether this build compiled the back end.
constexpr bool is_built(Backend backend) {
  if (backend == Backend::kBaseline) return true;
  if (backend == Backend::kSm80) return CSAKIT_WITH_CUDA != 0;
  if (backend == Backend::kSm90) return CSAKIT_WITH_CUDA != 0;
  return CSAKIT_WITH_X86 != 0;
}

/// How a GPU kernel follows the one before it in the stream.
enum class Order : uint8_t {
  /// It writes nothing, and trusts nothing that it reads, until that kernel has finished.
  kAfter,
  /// That kernel belongs to the same call and has itself waited, so this one starts at once. It waits only before it
  /// needs that kernel's results, and in any case before it ends.
  kBeside,
};

/// Calls `body.template operator()<B>()` for the context's back end B. AMX shares the build of AVX-512.
template <class Body>
auto dispatch(const Context& context, const Body& body) {
  if constexpr (is_built(Backend::kSm80)) {
    if (context.backend == Backend::kSm80) return body.template operator()<Backend::kSm80>();
    if (context.backend == Backend::kSm90) return body.template operator()<Backend::kSm90>();
  }
  if constexpr (is_built(Backend::kAvx2)) {
    if (context.backend == Backend::kAvx2) return body.template operator()<Backend::kAvx2>();
    if (context.backend == Backend::kAvx512 || context.backend == Backend::kAmx) {
      return body.template operator()<Backend::kAvx512>();
    }
  }
  if (context.device.is_cuda()) throw ValueError("the context names a GPU but not a path that can serve it");
  return body.template operator()<Backend::kBaseline>();
}

/// Runs `launch` on the context's back end.
template <class Params>
void launch_on(const Context& context, const Params& params) {
  dispatch(context, [&]<Backend B>() { launch<B>(params, context); });
}

}  // namespace csakit
