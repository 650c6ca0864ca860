// One vector of channels and what is done to it before it is stored: the norm, RoPE and the Hadamard transform.
//
// A row is divided among Width / N lanes, N adjacent channels each. On a CPU one lane holds it all; on a GPU the lanes
// are neighbours in a warp, all of whose threads must call together, or they are a whole block. Sums follow one tree
// for every N, and the build never fuses a multiplication with an addition, so every division gives the same bits.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/portable.h"
#include "core/views.h"
#include "formats/numbers.h"

#ifndef __CUDACC__
#include "formats/vectors.h"
#endif

namespace csakit {

inline constexpr int kRopeWidth = 64;

/// Packed codes, in memory order.
template <int Count>
struct Words {
  uint32_t at[Count];

  /// The address must be a multiple of 16 bytes, or of the whole size if that is less.
  CSAKIT_HD static Words load(const void* address) {
    Words words;
#ifdef __CUDA_ARCH__
    if constexpr (Count % 4 == 0) {
      CSAKIT_UNROLL
      for (int i = 0; i < Count / 4; ++i) {
        const uint4 piece = static_cast<const uint4*>(address)[i];
        memcpy(words.at + 4 * i, &piece, sizeof(piece));
      }
    } else {
      words = bits_as<Words>(*static_cast<const std::conditional_t<Count == 2, uint2, uint32_t>*>(address));
    }
#else
    memcpy(&words, address, sizeof(words));
#endif
    return words;
  }

  /// A multiple of four words needs an address that is a multiple of 16 bytes; any other count, of 4.
  CSAKIT_HD void store(void* address) const {
#ifdef __CUDA_ARCH__
    CSAKIT_UNROLL
    for (int i = 0; i < Count; i += Count % 4 == 0 ? 4 : 1) {
      if constexpr (Count % 4 == 0) {
        static_cast<uint4*>(address)[i / 4] = {at[i], at[i + 1], at[i + 2], at[i + 3]};
      } else {
        static_cast<uint32_t*>(address)[i] = at[i];
      }
    }
#elif defined(__CUDACC__)
    memcpy(address, at, sizeof(at));
#else
    vectors::copy<sizeof(at)>(address, at);
#endif
  }

  /// To an address that would suit `load`.
  CSAKIT_HD void store_aligned(void* address) const {
#ifdef __CUDA_ARCH__
    if constexpr (Count == 2) {
      *static_cast<uint2*>(address) = {at[0], at[1]};
      return;
    }
#endif
    store(address);
  }
};

/// N floats of any floating dtype, as memory holds them. Unpacking is a step of its own, because a GPU thread stalls at
/// the first use of a load, and should ask for all that it needs before then.
template <int N>
struct PackedFloats {
  Words<N> words;
  DType type;

  /// From element `first` of an aligned array.
  CSAKIT_HD static PackedFloats load(const void* array, DType type, int first) {
    PackedFloats packed;
    packed.type = type;
    const uint16_t* halves = static_cast<const uint16_t*>(array) + first;
    if (type == DType::kF32) {
      packed.words = Words<N>::load(static_cast<const float*>(array) + first);
    } else if constexpr (N == 1) {
      packed.words.at[0] = *halves;
    } else {
      const auto words = Words<N / 2>::load(halves);
      memcpy(&packed.words, &words, sizeof(words));
    }
    return packed;
  }

  CSAKIT_HD void unpack(float* values) const {
    if (type == DType::kF32) {
      memcpy(values, &words, sizeof(words));
    } else if constexpr (N == 1) {
      values[0] = type == DType::kBf16 ? from_bf16(words.at[0]) : from_f16(words.at[0]);
    } else if (type == DType::kBf16) {
      CSAKIT_UNROLL
      for (int i = 0; i < N / 2; ++i) {
        values[2 * i] = from_bf16(words.at[i]);
        values[2 * i + 1] = bits_as<float>(words.at[i] & 0xFFFF0000U);
      }
    } else {
      CSAKIT_UNROLL
      for (int i = 0; i < N; ++i) values[i] = from_f16(words.at[i / 2] >> (i % 2 * 16));
    }
  }
};

#ifdef __CUDA_ARCH__
template <int N>
using EarlyFloats = PackedFloats<N>;
#else
/// `PackedFloats` for memory that will not change before `unpack`. A CPU stalls on reading back a copy, and looks ahead
/// by itself, so it keeps only the address.
template <int N>
struct EarlyFloats {
  const uint8_t* address;
  DType type;

  CSAKIT_HD static EarlyFloats load(const void* array, DType type, int first) {
    return {static_cast<const uint8_t*>(array) + int64_t{first} * size_of(type), type};
  }

  CSAKIT_HD void unpack(float* __restrict values) const {
#ifndef __CUDACC__
    if constexpr (vectors::kServe<N>) {
      if (type == DType::kBf16) return vectors::from_bf16<N>(address, values);
    }
#endif
    if (type == DType::kF32) {
      for (int64_t i = 0; i < N; ++i) values[i] = element<float>(i);
    } else if (type == DType::kBf16) {
      for (int64_t i = 0; i < N; ++i) values[i] = from_bf16(element<uint16_t>(i));
    } else {
      for (int64_t i = 0; i < N; ++i) values[i] = from_f16(element<uint16_t>(i));
    }
  }

  template <class T>
  CSAKIT_HD T element(int64_t i) const {
    T value;
    memcpy(&value, address + i * sizeof(T), sizeof(T));
    return value;
  }
};
#endif

template <int N>
CSAKIT_HD void load_floats(const void* array, DType type, int first, float* values) {
  EarlyFloats<N>::load(array, type, first).unpack(values);
}

template <int N>
CSAKIT_HD Words<N / 2> bf16_codes(const float* values) {
  Words<N / 2> words;
#ifndef __CUDACC__
  if constexpr (vectors::kServe<N>) {
    vectors::to_bf16<N>(values, words.at);
    return words;
  }
#endif
  CSAKIT_UNROLL
  for (int i = 0; i < N / 2; ++i) words.at[i] = to_bf16_pair(values[2 * i], values[2 * i + 1]);
  return words;
}

/// The reverse of `load_floats`, rounding to nearest even.
template <int N>
CSAKIT_HD void store_floats(void* array, DType type, int first, const float* values) {
  if (type == DType::kF32) {
    Words<N> words;
    memcpy(&words, values, sizeof(words));
    words.store(static_cast<float*>(array) + first);
  } else if constexpr (N == 1) {
    const uint32_t code = type == DType::kBf16 ? to_bf16(values[0]) : to_f16(values[0]);
    static_cast<uint16_t*>(array)[first] = static_cast<uint16_t>(code);
  } else if (type == DType::kBf16) {
    bf16_codes<N>(values).store(static_cast<uint16_t*>(array) + first);
  } else {
    CSAKIT_UNROLL
    for (int i = 0; i < N; ++i) static_cast<uint16_t*>(array)[first + i] = static_cast<uint16_t>(to_f16(values[i]));
  }
}

/// The value held by the lane whose index differs in the bit `distance`.
template <class T>
CSAKIT_HD T partner_value(T value, [[maybe_unused]] int distance) {
#ifdef __CUDA_ARCH__
  return __shfl_xor_sync(0xFFFFFFFFU, value, distance);
#else
  return value;  // A CPU row has one lane, so nothing calls this.
#endif
}

/// The largest value among `Lanes` neighbouring lanes.
template <int Lanes>
CSAKIT_HD uint32_t largest_of(uint32_t value) {
  if constexpr (Lanes < 16) {
    CSAKIT_UNROLL
    for (int distance = 1; distance < Lanes; distance *= 2) value = greater(value, partner_value(value, distance));
  } else {
#ifdef __CUDA_ARCH__
    const bool upper = Lanes == 16 && threadIdx.x % 32 >= 16;
    const uint32_t of_lower = __reduce_max_sync(0xFFFFFFFFU, upper ? 0 : value);
    const uint32_t of_upper = Lanes == 16 ? __reduce_max_sync(0xFFFFFFFFU, upper ? value : 0) : 0;
    value = upper ? of_upper : of_lower;
#endif
  }
  return value;
}

#ifdef __CUDA_ARCH__
/// 1 / sqrt(x), both steps correctly rounded. The compiler's own takes two branches and 100 instructions of code.
__device__ __forceinline__ float inverse_root(float x) {
  const bool tiny = x < 0x1p-100F;
  if (tiny) x *= 0x1p100F;
  float estimate;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(x));
  const float root = x * estimate;
  const float inverse = inverse_scale(fmaf(fmaf(-root, root, x), 0.5F * estimate, root));
  // The estimate is exact for zero and infinity, whose roots come out as NaN.
  return std::isnan(root) ? estimate : inverse * (tiny ? 0x1p50F : 1);
}
#endif

/// Rotary angles: per position, the cosine and sine of each pair.
struct RopeTable {
  Rows rows;
  int64_t positions = 0;

  static RopeTable of(const Tensor& tensor) { return {Rows::of(tensor), tensor.shape[0]}; }

  CSAKIT_HD const float* at(int64_t position) const {
    return rows.row<float>(clamped<int64_t>(position, 0, positions - 1));
  }
};

/// RoPE of N adjacent values, by N / 2 cosines and sines. A direction of -1 undoes it.
template <int N>
CSAKIT_HD void turn_pairs(float* values, const float* angles, float direction = 1) {
#ifndef __CUDACC__
  if constexpr (vectors::kServe<N>) return vectors::turn_pairs<N>(values, angles, direction);
#endif
  CSAKIT_UNROLL
  for (int i = 0; i < N; i += 2) {
    const float a = values[i];
    const float b = values[i + 1];
    const float sine = direction * angles[i + 1];
    values[i] = a * angles[i] - b * sine;
    values[i + 1] = a * sine + b * angles[i];
  }
}

template <int Width, int N>
struct Row {
  static constexpr int kLanes = Width / N;
  static_assert(N % 4 == 0 && kLanes <= 128);

  float v[N];
  int first = 0;  ///< The channel of `v[0]`.

  CSAKIT_HD static Row load(const void* array, DType type, int lane = 0) {
    Row row;
    row.first = lane % kLanes * N;
    load_floats<N>(array, type, row.first, row.v);
    return row;
  }

  CSAKIT_HD void round_to(DType type) {
#ifndef __CUDACC__
    if constexpr (vectors::kServe<N>) {
      if (type == DType::kBf16) return vectors::round_to_bf16<N>(v);
    }
#endif
    if (type == DType::kBf16) {
      const auto codes = bf16_codes<N>(v);
      PackedFloats<N> packed;
      packed.type = type;
      memcpy(&packed.words, &codes, sizeof(codes));
      packed.unpack(v);
    } else if (type == DType::kF16) {
      CSAKIT_UNROLL
      for (float& value : v) value = rounded_to(DType::kF16, value);
    }
  }

  /// What RMSNorm multiplies `count` channels by, if this row adds up to the sum of their squares. Unless
  /// `Exact`, a GPU takes its approximate root, which is good to two units in the last place and has no branches.
  template <bool Exact>
  CSAKIT_HD float norm_factor(int count, float eps) const {
    float sum = tree_sum(v);
    if constexpr (kLanes <= 32) {
      CSAKIT_UNROLL
      for (int distance = 1; distance < kLanes; distance *= 2) sum += partner_value(sum, distance);
    } else {
#ifdef __CUDA_ARCH__
      // A block's row is a matter of latency, so each round of shuffles takes two levels of the tree.
      CSAKIT_UNROLL
      for (int step = 1; step < 16; step *= 4) {
        sum = (sum + partner_value(sum, step)) + (partner_value(sum, 2 * step) + partner_value(sum, 3 * step));
      }
      __shared__ __align__(16) float sums[16][kLanes / 16];  // So such a kernel may take only one norm.
      sums[threadIdx.x % 16][threadIdx.x / 16] = sum;
      __syncthreads();
      sum = tree_sum(sums[0]);
#endif
    }
    const float mean = sum / static_cast<float>(count) + eps;
#ifdef __CUDA_ARCH__
    return Exact ? inverse_root(mean) : rsqrtf(mean);
#else
    return 1.0F / sqrtf(mean);
#endif
  }

  /// RMSNorm with a weight.
  template <bool Exact = true>
  CSAKIT_HD void normalize(const Row& weight, float eps) {
    Row squares;
    CSAKIT_UNROLL
    for (int i = 0; i < N; ++i) squares.v[i] = v[i] * v[i];
    const float factor = squares.template norm_factor<Exact>(Width, eps);
    CSAKIT_UNROLL
    for (int i = 0; i < N; ++i) v[i] = v[i] * factor * weight.v[i];
  }

  /// This lane's part of one position's angles. Loading them is apart from using them, so that it can start early.
  struct Angles {
    static constexpr int kCount = N < kRopeWidth ? N : kRopeWidth;
    float v[kCount];
  };

  CSAKIT_HD static int first_angle(int lane) {
    return greater((lane % kLanes + 1) * N - Angles::kCount - (Width - kRopeWidth), 0);
  }

  CSAKIT_HD static Angles load_angles(const float* table_row, int lane = 0) {
    Angles angles;
    load_floats<Angles::kCount>(table_row, DType::kF32, first_angle(lane), angles.v);
    return angles;
  }

  /// Turns the adjacent pairs of the last 64 channels.
  CSAKIT_HD void rotate(const Angles& angles) {
    const bool turns = first + N > Width - kRopeWidth;
    if constexpr (N == 4) {  // Quicker than a branch.
      float turned[] = {v[0], v[1], v[2], v[3]};
      turn_pairs<N>(turned, angles.v);
      CSAKIT_UNROLL
      for (int i = 0; i < N; ++i) v[i] = turns ? turned[i] : v[i];
    } else if (turns) {
      turn_pairs<Angles::kCount>(v + (N - Angles::kCount), angles.v);
    }
  }

  /// The orthonormal transform in natural order: stages at distances 1, 2, 4 and so on, then one scaling.
  CSAKIT_HD void hadamard() {
    static_assert(Width == 128 && kLanes <= 32);
    butterflies<1>(v);
    CSAKIT_UNROLL
    for (int distance = 1; distance < kLanes; distance *= 2) {
      const float sign = (first & (distance * N)) != 0 ? -1.0F : 1.0F;
      CSAKIT_UNROLL
      for (float& value : v) value = fmaf(sign, value, partner_value(value, distance));
    }
    CSAKIT_UNROLL
    for (float& value : v) value *= 0.08838834764831845F;
  }

  /// The largest magnitude in the group of `Group` channels that starts at `v[offset]` or contains this lane. It
  /// ignores NaN and lies between `least` and the largest finite value, so every group has a usable scale.
  template <int Group>
  CSAKIT_HD float group_amax(int offset, float least = 1e-4F) const {
    constexpr uint32_t kInfinity = 0x7F800000U;
    auto amax = bits_as<uint32_t>(least);
#ifdef __CUDACC__
    CSAKIT_UNROLL
    for (int i = 0; i < lesser(N, Group); ++i) {
      amax = bits_as<uint32_t>(fmaxf(bits_as<float>(amax), fabsf(v[offset + i])));
    }
#else
    amax = bits_as<uint32_t>(vectors::amax<Group>(v + offset, least));
#endif
    return bits_as<float>(lesser(largest_of<Group / N>(amax), kInfinity - 1));
  }

 private:
  /// Adds neighbours, then neighbouring sums, and so on.
  template <int Count>
  CSAKIT_HD static float tree_sum(const float (&terms)[Count]) {
    if constexpr (Count == 1) {
      return terms[0];
    } else {
      float sums[Count / 2];
      CSAKIT_UNROLL
      for (int i = 0; i < Count / 2; ++i) sums[i] = terms[2 * i] + terms[2 * i + 1];
      return tree_sum(sums);
    }
  }

  /// The stages within a lane. Each one pairs neighbours and moves sums to the front, which brings the next stage's
  /// pairs together and, after the last, restores the order. One such loop vectorises for every distance.
  template <int Distance>
  CSAKIT_HD void butterflies(const float (&from)[N]) {
    float to[N];
    CSAKIT_UNROLL
    for (int i = 0; i < N / 2; ++i) {
      to[i] = from[2 * i] + from[2 * i + 1];
      to[N / 2 + i] = from[2 * i] - from[2 * i + 1];
    }
    if constexpr (2 * Distance < N) {
      butterflies<2 * Distance>(to);
    } else {
      CSAKIT_UNROLL
      for (int i = 0; i < N; ++i) v[i] = to[i];
    }
  }
};

}  // namespace csakit
