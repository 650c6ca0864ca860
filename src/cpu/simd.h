// Vectors of the target's width, and the operations that std::experimental::simd lacks or compiles lane by lane.
#pragma once

#include <cstdint>
#include <cstring>
#include <experimental/simd>
#include <utility>

#ifdef __SSE2__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "core/portable.h"

#define CSAKIT_INLINE inline __attribute__((always_inline))
/// An array of vectors stays in registers only if every loop over it is unrolled.
#define CSAKIT_UNROLLED _Pragma("GCC unroll 32")
#define CSAKIT_ROLLED _Pragma("GCC unroll 1")

namespace csakit::inline CSAKIT_TARGET {

namespace stdx = std::experimental;

template <class T>
using Vector = stdx::native_simd<T>;
using Floats = Vector<float>;
using Bits = Vector<uint32_t>;

inline constexpr int kLanes = Floats::size();
inline constexpr int kVectorBytes = sizeof(Floats);
inline constexpr int kLineBytes = 64;
#if defined(__AVX512F__) || defined(__aarch64__)
inline constexpr int kRegisters = 32;
#else
inline constexpr int kRegisters = 16;
#endif

/// The compiler's own vector types, which intrinsics and shuffles take.
using RawFloats = float __attribute__((vector_size(kVectorBytes)));
using RawBits = uint32_t __attribute__((vector_size(kVectorBytes)));

CSAKIT_INLINE RawFloats raw(Floats vector) { return __builtin_bit_cast(RawFloats, vector); }
CSAKIT_INLINE RawBits raw(Bits vector) { return __builtin_bit_cast(RawBits, vector); }
CSAKIT_INLINE Floats as_floats(Bits bits) { return Floats(reinterpret_cast<RawFloats>(raw(bits))); }
CSAKIT_INLINE Bits as_bits(Floats floats) { return Bits(reinterpret_cast<RawBits>(raw(floats))); }

template <class T>
CSAKIT_INLINE Vector<T> load(const T* address) {
  return {address, stdx::element_aligned};
}

template <class T>
CSAKIT_INLINE void store(T* address, Vector<T> vector) {
  vector.copy_to(address, stdx::element_aligned);
}

/// Ragged ends are rare, so their code stays out of the loops.
[[gnu::noinline]] inline RawBits load_ragged(const void* address, int bytes) {
  RawBits bits = {};
  if (bytes > 0) memcpy(&bits, address, lesser(bytes, kVectorBytes));
  return bits;
}

/// A vector's worth of memory of any type, or the first `bytes` of it and then zeros.
CSAKIT_INLINE Bits load_bits(const void* address, int bytes = kVectorBytes) {
  if (bytes < kVectorBytes) [[unlikely]] {
    return Bits(load_ragged(address, bytes));
  }
  RawBits bits;
  memcpy(&bits, address, kVectorBytes);
  return Bits(bits);
}

/// Two adjacent words in every pair of lanes.
CSAKIT_INLINE Bits broadcast_pair(const uint32_t* words) {
  using Pairs = uint64_t __attribute__((vector_size(kVectorBytes)));
  uint64_t pair;
  memcpy(&pair, words, sizeof(pair));
  return Bits(reinterpret_cast<RawBits>(Pairs{} + pair));
}

/// Where a prefetch is wanted. The values are those of `__builtin_prefetch`.
enum class Level : uint8_t { kL2 = 2, kL1 = 3 };

/// Starts loading `Lines` cache lines that are `stride` bytes apart. The addresses need not be valid.
template <int Lines, Level To = Level::kL2>
CSAKIT_INLINE void prefetch(const uint8_t* address, int64_t stride = kLineBytes) {
  CSAKIT_UNROLLED
  for (int i = 0; i < Lines; ++i) __builtin_prefetch(address + i * stride, 0, static_cast<int>(To));
  asm volatile("");  // Or GCC takes a function that only prefetches for one without effect, and drops its calls.
}

/// Starts loading the `bytes` that lie this far ahead of a loop over memory. A CPU's own prefetcher stops at each page.
inline constexpr int kAheadBytes = 4096;
CSAKIT_INLINE void prefetch_ahead(const uint8_t* address, int bytes, int64_t ahead = kAheadBytes) {
  for (int offset = 0; offset < bytes; offset += kLineBytes) prefetch<1, Level::kL1>(address + ahead + offset);
}

CSAKIT_INLINE Floats load_widened(const float* address) { return load(address); }

/// From bf16.
CSAKIT_INLINE Floats load_widened(const uint16_t* address) {
#ifdef __AVX512F__
  const __m256i codes = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(address));
  return as_floats(Bits(reinterpret_cast<RawBits>(_mm512_maskz_cvtepu16_epi32(0xFFFF, codes))) << 16);
#else
  return as_floats(Bits(address, stdx::element_aligned) << 16);
#endif
}

/// a * b + c, rounded once where the target can.
CSAKIT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#ifdef __AVX512F__
  return Floats(_mm512_fmadd_ps(raw(a), raw(b), raw(c)));
#elif defined(__FMA__)
  return Floats(_mm256_fmadd_ps(raw(a), raw(b), raw(c)));
#elif defined(__aarch64__)
  return Floats(vfmaq_f32(raw(c), raw(a), raw(b)));
#else
  return a * b + c;
#endif
}

/// Both give `b` where either is NaN. That is x86's instruction, which GCC does not always find.
#ifdef __AVX512F__
CSAKIT_INLINE Floats larger(Floats a, Floats b) { return Floats(_mm512_maskz_max_ps(0xFFFF, raw(a), raw(b))); }
CSAKIT_INLINE Floats smaller(Floats a, Floats b) { return Floats(_mm512_maskz_min_ps(0xFFFF, raw(a), raw(b))); }
#elif defined(__AVX2__)
CSAKIT_INLINE Floats larger(Floats a, Floats b) { return Floats(_mm256_max_ps(raw(a), raw(b))); }
CSAKIT_INLINE Floats smaller(Floats a, Floats b) { return Floats(_mm256_min_ps(raw(a), raw(b))); }
#else
CSAKIT_INLINE Floats larger(Floats a, Floats b) { return Floats(raw(a) > raw(b) ? raw(a) : raw(b)); }
CSAKIT_INLINE Floats smaller(Floats a, Floats b) { return Floats(raw(a) < raw(b) ? raw(a) : raw(b)); }
#endif

/// Bit i is lane i of the mask.
CSAKIT_INLINE uint32_t bits_of(Floats::mask_type mask) {
#ifdef __GLIBCXX__
  return static_cast<uint32_t>(mask.__to_bitset().to_ulong());
#else
  uint32_t bits = 0;
  for (int i = 0; i < kLanes; ++i) bits |= uint32_t{mask[i]} << i;
  return bits;
#endif
}

/// Adding this rounds to an integer, and leaves that integer plus the exponent's bias in the low bits.
inline constexpr float kExponentRounder = 0x1.8p23F + 127;

/// e^x for x up to 88, within 2e-7 of its size. It is exactly 1 at 0, is 0 below -87.7, and keeps NaN.
CSAKIT_INLINE Floats exponential(Floats x) {
  x = larger(-88.0F, x);
  const Floats shifted = multiply_add(x, 1.44269504F, kExponentRounder);
  const Floats power = shifted - kExponentRounder;
  const Floats rest = multiply_add(power, 2.12194440e-4F, multiply_add(power, -0.693359375F, x));
  // Taylor's series, two terms at a time to shorten the chain of dependent operations.
  const Floats square = rest * rest;
  Floats series = multiply_add(rest, 1.0F / 5040, 1.0F / 720);
  series = multiply_add(series, square, multiply_add(rest, 1.0F / 120, 1.0F / 24));
  series = multiply_add(series, square, multiply_add(rest, 1.0F / 6, 0.5F));
  series = multiply_add(series, square, rest) + 1.0F;
  return series * as_floats(as_bits(shifted) << 23);
}

/// Two vectors of memory, whose words come from `even` and `odd` in turn.
CSAKIT_INLINE void store_interleaved(void* address, Bits even, Bits odd) {
  [&]<int... Lane>(std::integer_sequence<int, Lane...> /*lanes*/) {
    const RawBits halves[2] = {
        __builtin_shufflevector(raw(even), raw(odd), (Lane / 2 + Lane % 2 * kLanes)...),
        __builtin_shufflevector(raw(even), raw(odd), ((kLanes + Lane) / 2 + Lane % 2 * kLanes)...)};
    memcpy(address, halves, sizeof(halves));
  }(std::make_integer_sequence<int, kLanes>());
}

/// Half the lanes of `a` and of `b`, for one step of a transposition. Steps 2 and 1 interleave within groups of four
/// lanes, which is the cheapest shuffle on every target; longer steps exchange whole groups.
template <int Distance, bool Upper, int... Lane>
CSAKIT_INLINE Bits mix(Bits a, Bits b, std::integer_sequence<int, Lane...> /*lanes*/) {
  constexpr auto kSource = [](int i) {
    if (Distance < 4) return (i & ~3) + (i & 3) / 2 + (i & 1) * kLanes + (Upper ? 2 : 0);
    return ((i & Distance) != 0 ? i - Distance + kLanes : i) + (Upper ? Distance : 0);
  };
  return Bits(__builtin_shufflevector(raw(a), raw(b), kSource(Lane)...));
}

template <int Distance = kLanes / 2>
CSAKIT_INLINE void transpose(Bits (&square)[kLanes]) {
  constexpr auto kAll = std::make_integer_sequence<int, kLanes>();
  CSAKIT_UNROLLED
  for (int i = 0; i < kLanes; ++i) {
    if ((i & Distance) != 0) continue;
    const Bits a = square[i];
    const Bits b = square[i + Distance];
    square[i] = mix<Distance, false>(a, b, kAll);
    square[i + Distance] = mix<Distance, true>(a, b, kAll);
  }
  if constexpr (Distance > 1) transpose<Distance / 2>(square);
}

}  // namespace csakit::inline CSAKIT_TARGET
