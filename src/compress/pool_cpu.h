// The arithmetic that `Softmax` needs, on a CPU's vectors.
#pragma once

#include "cpu/simd.h"

namespace csakit::inline CSAKIT_TARGET {

struct VectorMath {
  CSAKIT_INLINE static Floats max(Floats a, Floats b) { return larger(b, a); }
  CSAKIT_INLINE static Floats exp(Floats x) { return exponential(x); }
  CSAKIT_INLINE static Floats load(const float* address) { return csakit::load(address); }
  CSAKIT_INLINE static void store(float* address, Floats x) { csakit::store(address, x); }
};

}  // namespace csakit::inline CSAKIT_TARGET
