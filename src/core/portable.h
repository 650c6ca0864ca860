// What code compiled for both the host and the device needs.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

// Shared functions are always inlined, so that a copy built for one instruction set never serves another.
#ifdef __CUDACC__
#define CSAKIT_HD __host__ __device__ __forceinline__
#else
#define CSAKIT_HD inline __attribute__((always_inline))
#endif

#ifdef __CUDA_ARCH__
#define CSAKIT_UNROLL _Pragma("unroll")
#else
#define CSAKIT_UNROLL
#endif

namespace csakit {

template <class T>
CSAKIT_HD constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
CSAKIT_HD constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
CSAKIT_HD constexpr T clamped(T value, T low, T high) {
  return greater(low, lesser(value, high));
}

template <class T>
CSAKIT_HD constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
CSAKIT_HD constexpr T round_up(T a, T multiple) {
  return ceil_div(a, multiple) * multiple;
}

/// Whether `index` lies in [0, count).
CSAKIT_HD constexpr bool within(int64_t index, int64_t count) {
  return static_cast<uint64_t>(index) < static_cast<uint64_t>(count);
}

/// A short GPU kernel finds its addresses while the kernel before it still runs, and then passes them to a function
/// that waits for that one. This stands in for it on a CPU.
struct NoWait {
  CSAKIT_HD void operator()(const auto*... /*addresses*/) const {}
};

/// Takes a value, because a GPU would copy from a reference into its memory byte by byte.
template <class To, class From>
CSAKIT_HD To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(to));
  return to;
}

}  // namespace csakit
