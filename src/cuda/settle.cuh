// Gets a short kernel's parameters into registers while the kernel before it still runs.
//
// ptxas reads a parameter where it is used. After the wait, each first touch of a line of them is a cache miss in the
// middle of a kernel that lasts a microsecond.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/views.h"
#include "cuda/ptx.cuh"

namespace csakit {
namespace {

/// Adds a zero that the compiler cannot see, so that the value cannot be read again, and returns a word made of it all.
template <class T>
CSAKIT_DEVICE uint32_t disguise(T& value) {
  const uint32_t zero = threadIdx.z;
  if constexpr (std::is_pointer_v<T>) {
    value = reinterpret_cast<T>(reinterpret_cast<uint8_t*>(value) + zero);
    asm("" : "+l"(value));  // Or the zero would be added last, after every offset.
    __builtin_assume(__isGlobal(value));
  } else {
    using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, std::conditional_t<sizeof(T) == 4, uint32_t, uint8_t>>;
    value = bits_as<T>(static_cast<Bits>(bits_as<Bits>(value) + zero));
  }
  uint32_t words[2] = {};
  memcpy(words, static_cast<const void*>(&value), sizeof(T));
  return words[0] | words[1];
}

/// Has the values in registers from here on, which an exit that is never taken enforces. Blocks must be one deep,
/// and pointers must be to global memory.
CSAKIT_DEVICE void settle(auto&... values) {
  if (((disguise(values) | ...) & threadIdx.z) != 0) asm volatile("exit;");
}

/// The thread's place among `Lanes` neighbours, in a register from here on.
template <uint32_t Lanes>
CSAKIT_DEVICE int settled_lane() {
  uint32_t thread = threadIdx.x;
  settle(thread);
  return static_cast<int>(thread % Lanes);
}

/// The vector from its element `i` on.
CSAKIT_DEVICE Ints starting_at(Ints ints, uint32_t i) {
  ints.data = static_cast<uint8_t*>(ints.data) + i * ints.stride * (ints.wide ? 8 : 4);
  return ints;
}

}  // namespace
}  // namespace csakit
