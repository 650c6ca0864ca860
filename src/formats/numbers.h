// Number formats, for host and device. Every path gives the same bits, for NaN and infinity too.
#pragma once

#include <cfloat>
#include <cstdint>

#include "core/portable.h"
#include "csakit/tensor.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#endif

namespace csakit {

#if defined(__aarch64__) && !defined(__CUDACC__)
using HostF16 = __fp16;  // GCC 12 has no _Float16 in C++ there.
#elif !defined(__CUDACC__)
using HostF16 = _Float16;
#endif

inline constexpr float kE4m3Max = 448.0F;
inline constexpr float kE2m1Max = 6.0F;
inline constexpr float kLog2E = 1.4426950408889634F;

/// 2^(exponent - 127), for exponents from 1 to 254.
CSAKIT_HD float power_of_two(uint32_t exponent) { return bits_as<float>(exponent << 23); }

/// 2^x, to two units in the last place. Results too small to be normal may be zero.
CSAKIT_HD float two_to(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return exp2f(x);
#endif
}

/// The UE8M0 code of the smallest power of two that is at least `value`, which is positive.
CSAKIT_HD uint32_t ue8m0_above(float value) { return (bits_as<uint32_t>(value) + 0x7FFFFFU) >> 23; }

/// `ue8m0_above(amax / 448)` without the division, for a finite amax of at least 2^-117. 448 is 1.75 * 2^8.
CSAKIT_HD uint32_t e4m3_exponent(float amax) { return ((bits_as<uint32_t>(amax) + 0x1FFFFFU) >> 23) - 8; }

/// `ue8m0_above(amax / 6)`, likewise. 6 is 1.5 * 2^2.
CSAKIT_HD uint32_t e2m1_exponent(float amax) { return ((bits_as<uint32_t>(amax) + 0x3FFFFFU) >> 23) - 2; }

/// amax / 448, correctly rounded, for a finite amax of at least 2^-100. A GPU's own division branches on the exponent.
CSAKIT_HD float e4m3_scale(float amax) {
#ifdef __CUDA_ARCH__
  const float quotient = amax * (1 / kE4m3Max);
  return fmaf(fmaf(quotient, -kE4m3Max, amax), 1 / kE4m3Max, quotient);
#else
  return amax / kE4m3Max;
#endif
}

/// 1 / scale, likewise, for a scale between 2^-120 and 2^120.
CSAKIT_HD float inverse_scale(float scale) {
#ifdef __CUDA_ARCH__
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(scale));
  return fmaf(inverse, -fmaf(inverse, scale, -1.0F), inverse);
#else
  return 1 / scale;
#endif
}

CSAKIT_HD float from_bf16(uint32_t code) { return bits_as<float>(code << 16); }

/// Rounds a number's bits to bf16, in their upper half. `Bits` may be a CPU's vector.
template <class Bits>
CSAKIT_HD Bits bf16_on_top(Bits bits) {
  return bits + 0x7FFFU + ((bits >> 16) & 1U);
}

/// Rounds to nearest even. NaN becomes 0x7FFF.
CSAKIT_HD uint32_t to_bf16(float value) {
#ifdef __CUDA_ARCH__
  return __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
  const auto bits = bits_as<uint32_t>(value);
  return (bits & 0x7FFFFFFFU) > 0x7F800000U ? 0x7FFFU : bf16_on_top(bits) >> 16;
#endif
}

/// Two codes, the first in the low half.
CSAKIT_HD uint32_t to_bf16_pair(float first, float second) {
#ifdef __CUDA_ARCH__
  return bits_as<uint32_t>(__floats2bfloat162_rn(first, second));
#else
  return to_bf16(first) | to_bf16(second) << 16;
#endif
}

CSAKIT_HD float from_f16(uint32_t code) {
#ifdef __CUDACC__
  return __half2float(__ushort_as_half(static_cast<uint16_t>(code)));
#else
  return static_cast<float>(bits_as<HostF16>(static_cast<uint16_t>(code)));
#endif
}

CSAKIT_HD uint32_t to_f16(float value) {
#ifdef __CUDACC__
  return __half_as_ushort(__float2half_rn(value));
#else
  return bits_as<uint16_t>(static_cast<HostF16>(value));
#endif
}

/// `to_e4m3` of a float or of each lane of a CPU's vector.
template <class Bits, class Float>
CSAKIT_HD Bits e4m3_code(Float value) {
  // No comparison picks between values, since a host compiler vectorises those poorly.
  const auto bits = bits_as<Bits>(value);
  const Bits size = bits & 0x7FFFFFFFU;
  const Bits sign = (bits & ~(0x7F800000U - size)) >> 31;
  const Bits magnitude = lesser<Bits>(size, Bits{} + bits_as<uint32_t>(float{kE4m3Max}));
  const Bits binade = greater<Bits>(magnitude & 0x7F800000U, Bits{} + (121U << 23));
  // The last place of this is the code's step, so the addition does the rounding. Its 56 takes off the binade's bias.
  const auto rounder = bits_as<Float>(binade + (20U << 23) + 56);
  return ((bits_as<Bits>(bits_as<Float>(magnitude) + rounder) + (binade >> 20)) & 0x7FU) | sign << 7;
}

/// Clamps to +-448 and rounds to nearest even. NaN becomes +448.
CSAKIT_HD uint32_t to_e4m3(float value) { return e4m3_code<uint32_t>(value); }

CSAKIT_HD float from_e4m3(uint32_t code) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  return __half2float(__nv_cvt_fp8_to_halfraw(static_cast<uint8_t>(code), __NV_E4M3));
#else
  const uint32_t magnitude = code & 0x7FU;
  const auto as_normal = bits_as<float>((magnitude << 20) + (120U << 23));
  // A subnormal code is worth twice that less the least normal value, which is the smaller for those codes alone.
  const auto bits = bits_as<uint32_t>(lesser(as_normal, 2 * as_normal - 0x1p-6F));
  return bits_as<float>(bits | (code & 0x80U) << 24 | (magnitude == 0x7FU ? 0x7FC00000U : 0U));
#endif
}

/// Two codes, the first in the low byte.
CSAKIT_HD uint32_t to_e4m3_pair(float first, float second) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  return __nv_cvt_float2_to_fp8x2({fminf(first, kE4m3Max), fminf(second, kE4m3Max)}, __NV_SATFINITE, __NV_E4M3);
#else
  return to_e4m3(first) | to_e4m3(second) << 8;
#endif
}

/// Rounds to the nearest of 0, 0.5, 1, 1.5, 2, 3, 4 and 6, ties toward zero. NaN and what rounds to zero give +0.
CSAKIT_HD uint32_t to_e2m1(float value) {
  const float size = fabsf(value);
  const auto above = [size](float midpoint) { return size > midpoint ? 1U : 0U; };
  // From 1 up, the steps are those of a float with one bit of mantissa.
  const float raised = size > 1.0F ? size : 1.0F;
  const auto bits = lesser(bits_as<uint32_t>(raised), bits_as<uint32_t>(float{kE2m1Max}));
  const uint32_t steps = above(0.25F) + above(0.75F) + ((bits - (127U << 23) + 0x1FFFFFU) >> 22);
  return steps | (value < -0.25F ? 8U : 0U);
}

/// The value after a pass through one of the three floating dtypes.
CSAKIT_HD float rounded_to(DType type, float value) {
  if (type == DType::kBf16) return from_bf16(to_bf16(value));
  return type == DType::kF16 ? from_f16(to_f16(value)) : value;
}

}  // namespace csakit
