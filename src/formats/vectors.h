// The steps of a CPU's row that compilers vectorise poorly: those that change an element's width or cross lanes. They
// give the bits of the scalar code in row.h and cache.h.
#pragma once

#include <array>
#include <cstdint>
#include <utility>

#include "core/portable.h"
#include "formats/numbers.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define CSAKIT_INLINED __attribute__((always_inline))

namespace csakit::vectors {

#ifdef __AVX512F__
constexpr int kWidth = 16;
#elif defined(__AVX2__)
constexpr int kWidth = 8;
#else
constexpr int kWidth = 4;
#endif

/// Whether the functions here take N values.
template <int N>
inline constexpr bool kServe = N == 32 || N % 64 == 0;

using F32 = float __attribute__((vector_size(4 * kWidth)));
using U32 = uint32_t __attribute__((vector_size(4 * kWidth)));
using U16 = uint16_t __attribute__((vector_size(4 * kWidth)));
using U8 = uint8_t __attribute__((vector_size(4 * kWidth)));

template <class Vector>
CSAKIT_HD Vector read(const void* address) {
  Vector vector;
  memcpy(&vector, address, sizeof(vector));
  return vector;
}

CSAKIT_HD void write(void* address, auto vector) { memcpy(address, &vector, sizeof(vector)); }

/// In the pieces that the functions here write, so that a copy of their results never passes through the stack.
template <int Bytes>
CSAKIT_HD void copy(void* target, const void* source) {
  if constexpr (Bytes % sizeof(U32) == 0) {
#pragma GCC unroll 16
    for (size_t i = 0; i < Bytes; i += sizeof(U32)) {
      write(static_cast<uint8_t*>(target) + i, read<U32>(static_cast<const uint8_t*>(source) + i));
    }
  } else {
    memcpy(target, source, Bytes);
  }
}

/// Lane i is element `Source(i)` of `a` and then `b`.
template <auto Source, class Vector>
CSAKIT_HD Vector shuffle(Vector a, Vector b) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...> /*lanes*/) CSAKIT_INLINED {
    return __builtin_shufflevector(a, b, Source(Lane)...);
  }(std::make_integer_sequence<int, sizeof(a) / sizeof(a[0])>());
}

constexpr int even(int lane) { return 2 * lane; }
constexpr int odd(int lane) { return 2 * lane + 1; }
template <int Distance>
constexpr int partner(int lane) {
  return lane ^ Distance;
}

CSAKIT_HD F32 read_bf16(const uint8_t* codes) {
#ifdef __AVX512F__
  return bits_as<F32>(bits_as<U32>(_mm512_maskz_cvtepu16_epi32(0xFFFF, read<__m256i>(codes))) << 16);
#elif defined(__AVX2__)
  // The broadcast is only a load, so this is one operation.
  const __m256i places = _mm256_setr_epi16(-1, 0x100, -1, 0x302, -1, 0x504, -1, 0x706,  //
                                           -1, 0x908, -1, 0xB0A, -1, 0xD0C, -1, 0xF0E);
  return bits_as<F32>(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(codes)), places));
#else
  using Pairs = uint64_t __attribute__((vector_size(16)));
  const auto halves = bits_as<U16>(Pairs{read<uint64_t>(codes), 0});
  return bits_as<F32>(__builtin_shufflevector(U16{}, halves, 0, 8, 1, 9, 2, 10, 3, 11));
#endif
}

template <int N>
CSAKIT_HD void from_bf16(const uint8_t* codes, float* values) {
#pragma GCC unroll 16
  for (int i = 0; i < N; i += kWidth) write(values + i, read_bf16(codes + 2 * i));
}

CSAKIT_HD bool may_hold_nan([[maybe_unused]] F32 a, [[maybe_unused]] F32 b) {
#ifdef __AVX512F__
  return _mm512_cmpunord_ps_mask(a, b) != 0;
#elif defined(__AVX2__)
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_UNORD_Q)) != 0;
#else
  return true;
#endif
}

/// `to_bf16` of two vectors, in the upper halves of their lanes.
CSAKIT_HD std::array<U32, 2> read_rounded(const float* values) {
  const std::array floats = {read<F32>(values), read<F32>(values + kWidth)};
  std::array bits = {bf16_on_top(bits_as<U32>(floats[0])), bf16_on_top(bits_as<U32>(floats[1]))};
  if (__builtin_expect(!may_hold_nan(floats[0], floats[1]), 1)) return bits;
  for (int i = 0; i < 2; ++i) bits[i] = (bits_as<U32>(floats[i]) & 0x7FFFFFFFU) > 0x7F800000U ? 0x7FFF0000U : bits[i];
  return bits;
}

template <int N>
CSAKIT_HD void to_bf16(const float* values, uint32_t* codes) {
#pragma GCC unroll 8
  for (int i = 0; i < N; i += 2 * kWidth) {
    const auto bits = read_rounded(values + i);
    write(codes + i / 2, shuffle<odd>(bits_as<U16>(bits[0]), bits_as<U16>(bits[1])));
  }
}

template <int N>
CSAKIT_HD void round_to_bf16(float* values) {
#pragma GCC unroll 8
  for (int i = 0; i < N; i += 2 * kWidth) {
    const auto bits = read_rounded(values + i);
    write(values + i, bits[0] & 0xFFFF0000U);
    write(values + i + kWidth, bits[1] & 0xFFFF0000U);
  }
}

/// Of the values times `factor`.
template <int N>
CSAKIT_HD void to_e4m3(const float* values, float factor, uint32_t* codes) {
  const auto code = [&](int i) CSAKIT_INLINED { return e4m3_code<U32>(read<F32>(values + i) * factor); };
#ifdef __AVX512F__
  const auto pair = [&](int i) CSAKIT_INLINED {
    return _mm512_packus_epi32(bits_as<__m512i>(code(i)), bits_as<__m512i>(code(i + kWidth)));
  };
#pragma GCC unroll 4
  for (int i = 0; i < N; i += 4 * kWidth) {
    const __m512i first = pair(i);
    const auto words = bits_as<U32>(_mm512_packus_epi16(first, N == 32 ? first : pair(i + 2 * kWidth)));
    if constexpr (N == 32) {
      write(codes, __builtin_shufflevector(words, words, 0, 4, 8, 12, 1, 5, 9, 13));
    } else {
      write(codes + i / 4, __builtin_shufflevector(words, words, 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
    }
  }
#else
#pragma GCC unroll 4
  for (int i = 0; i < N; i += 4 * kWidth) {
    const U32 wide[] = {code(i), code(i + kWidth), code(i + 2 * kWidth), code(i + 3 * kWidth)};
#ifdef __AVX2__
    const __m256i first = _mm256_packus_epi32(bits_as<__m256i>(wide[0]), bits_as<__m256i>(wide[1]));
    const __m256i second = _mm256_packus_epi32(bits_as<__m256i>(wide[2]), bits_as<__m256i>(wide[3]));
    const auto words = bits_as<U32>(_mm256_packus_epi16(first, second));
    write(codes + i / 4, __builtin_shufflevector(words, words, 0, 4, 1, 5, 2, 6, 3, 7));
#else
    const U8 first = shuffle<even>(bits_as<U8>(wide[0]), bits_as<U8>(wide[1]));
    write(codes + i / 4, shuffle<even>(first, shuffle<even>(bits_as<U8>(wide[2]), bits_as<U8>(wide[3]))));
#endif
  }
#endif
}

constexpr int cosine(int lane) { return lane & ~1; }
constexpr int sine(int lane) { return lane | 1; }

/// Left to GCC 12, the products of a rotation would be fused with its sums, whatever the options say.
template <int N>
CSAKIT_HD void turn_pairs(float* values, const float* angles, float direction) {
  const F32 signs = shuffle<[](int lane) { return lane % 2 * kWidth; }>(F32{} - direction, F32{} + direction);
#pragma GCC unroll 16
  for (int i = 0; i < N; i += kWidth) {
    const auto pairs = read<F32>(values + i);
    const auto turns = read<F32>(angles + i);
    const F32 crossed = shuffle<partner<1>>(pairs, pairs) * (shuffle<sine>(turns, turns) * signs);
    write(values + i, pairs * shuffle<cosine>(turns, turns) + crossed);
  }
}

/// `b` where `a` is NaN.
CSAKIT_HD F32 larger(F32 a, F32 b) {
#ifdef __AVX512F__
  return _mm512_maskz_max_ps(0xFFFF, a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

template <int Distance = kWidth / 2>
CSAKIT_HD float largest_lane(F32 lanes) {
  const F32 others = shuffle<partner<Distance>>(lanes, lanes);
  if constexpr (Distance == 1) {
    return larger(others, lanes)[0];
  } else {
    return largest_lane<Distance / 2>(larger(others, lanes));
  }
}

/// The largest magnitude, or `least` if that is more. It ignores NaN.
template <int N>
CSAKIT_HD float amax(const float* values, float least) {
  F32 tops[2] = {F32{} + least, F32{} + least};
#pragma GCC unroll 16
  for (int i = 0; i < N / kWidth; ++i) {
    tops[i % 2] = larger(bits_as<F32>(read<U32>(values + i * kWidth) & 0x7FFFFFFFU), tops[i % 2]);
  }
  return largest_lane(larger(tops[0], tops[1]));
}

}  // namespace csakit::vectors
