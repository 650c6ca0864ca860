// Cache pages and the coding of their entries, for host and device. docs/formats.md gives the bytes.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/portable.h"
#include "csakit/description.h"
#include "formats/numbers.h"
#include "formats/row.h"

namespace csakit {

inline constexpr int kEntryWidth = 512;
inline constexpr int kIndexWidth = 128;
/// The channels of a 512-wide FP8 entry that share a scale.
inline constexpr int kEntryGroup = 64;

/// A page holds the data of all its entries, then their scales.
struct EntryLayout {
  int data_bytes = 0;
  int scale_bytes = 0;
};

CSAKIT_HD constexpr EntryLayout layout_of(Format format, int width) {
  if (format == Format::kBf16) return {2 * width, 0};
  if (format == Format::kFp4) return {width / 2, 4};
  return width == kIndexWidth ? EntryLayout{width, 4} : EntryLayout{width + kRopeWidth, 8};
}

struct Cache {
  uint8_t* base = nullptr;
  int64_t page_stride = 0;
  int64_t pages = 0;
  int page_shift = 0;
  EntryLayout layout;
  Format format = Format::kFp8;

  CSAKIT_HD bool holds(int64_t location) const { return within(location, pages << page_shift); }
  CSAKIT_HD uint8_t* data(int64_t page, int entry) const {
    return base + page * page_stride + int64_t{entry} * layout.data_bytes;
  }
  CSAKIT_HD uint8_t* scales(int64_t page, int entry) const {
    return base + page * page_stride + (int64_t{layout.data_bytes} << page_shift) + int64_t{entry} * layout.scale_bytes;
  }
  CSAKIT_HD int entry_of(int64_t location) const { return static_cast<int>(location & ((1 << page_shift) - 1)); }
};

#ifndef __CUDA_ARCH__
/// The loops are flat so that the compiler vectorises them, and apart so that it narrows once.
template <int N>
CSAKIT_HD Words<N / 8> e2m1_codes(const float* values) {
  uint32_t wide[N];
  for (int i = 0; i < N; ++i) wide[i] = to_e2m1(values[i]);
  uint8_t bytes[N];
  for (int i = 0; i < N; ++i) bytes[i] = static_cast<uint8_t>(wide[i]);
  uint16_t pairs[N / 2];
  memcpy(pairs, bytes, sizeof(pairs));
  for (int i = 0; i < N / 2; ++i) bytes[i] = static_cast<uint8_t>(pairs[i] | pairs[i] >> 4);
  return Words<N / 8>::load(bytes);
}
#endif

template <int N>
CSAKIT_HD Words<N / 4> e4m3_codes(const float* values, float factor) {
  Words<N / 4> words;
#ifdef __CUDACC__
  CSAKIT_UNROLL
  for (int i = 0; i < N; i += 4) {
    words.at[i / 4] = to_e4m3_pair(values[i] * factor, values[i + 1] * factor) |
                      to_e4m3_pair(values[i + 2] * factor, values[i + 3] * factor) << 16;
  }
#else
  static_assert(vectors::kServe<N>);
  vectors::to_e4m3<N>(values, factor, words.at);
#endif
  return words;
}

/// The same, but NaN gets its own code, which is one more than that of +448.
template <int N>
CSAKIT_HD Words<N / 4> e4m3_codes_or_nan(const float* values, float factor) {
  Words<N / 4> words = e4m3_codes<N>(values, factor);
  CSAKIT_UNROLL
  for (int i = 0; i < N; ++i) words.at[i / 4] |= std::isnan(values[i]) ? 1U << (i % 4 * 8) : 0U;
  return words;
}

/// Four FP4 codes, in the low half.
struct HalfWord {
  uint32_t at[1];

  CSAKIT_HD void store_aligned(void* address) const { *static_cast<uint16_t*>(address) = static_cast<uint16_t>(at[0]); }
};

/// One lane's N channels of an indexer key or query, coded.
template <Format F, int N>
struct IndexCodes {
  static constexpr int kBytes = N * layout_of(F, kIndexWidth).data_bytes / kIndexWidth;
  static constexpr int kFp4Group = 32;

  std::conditional_t<kBytes == 2, HalfWord, Words<kBytes / 4>> words;
  /// FP8: the bits of the row's fp32 scale. FP4: the row's four exponents, the first group's in the low byte.
  uint32_t scale = 0;

  CSAKIT_HD static IndexCodes of(const Row<kIndexWidth, N>& row) {
    IndexCodes codes;
    if constexpr (F == Format::kBf16) {
      codes.words = bf16_codes<N>(row.v);
    } else if constexpr (F == Format::kFp8) {
      const float scale = e4m3_scale(row.template group_amax<kIndexWidth>(0));
      codes.words = e4m3_codes<N>(row.v, inverse_scale(scale));
      codes.scale = bits_as<uint32_t>(scale);
    } else {
      codes.code_fp4(row);
    }
    return codes;
  }

  /// Where the lane that starts at channel `first` keeps its codes.
  CSAKIT_HD static int byte_offset(int first) { return first / N * kBytes; }

 private:
  CSAKIT_HD void code_fp4(const Row<kIndexWidth, N>& row) {
    static_assert(N == 4 || N % 8 == 0, "a lane codes half a word or whole ones");
    constexpr int kSpan = lesser(N, int{kFp4Group});
    float scaled[N];
    CSAKIT_UNROLL
    for (int offset = 0; offset < N; offset += kSpan) {
      const uint32_t exponent = e2m1_exponent(row.template group_amax<kFp4Group>(offset));
      const float factor = power_of_two(254 - exponent);
      scale |= exponent << ((row.first + offset) / kFp4Group * 8);
      CSAKIT_UNROLL
      for (int i = offset; i < offset + kSpan; ++i) scaled[i] = row.v[i] * factor;
    }
#ifdef __CUDACC__
    CSAKIT_UNROLL
    for (int i = 0; i < N; i += 8) {
      uint32_t word = 0;
      CSAKIT_UNROLL
      for (int j = 0; j < lesser(N, 8); ++j) word |= to_e2m1(scaled[i + j]) << (4 * j);
      words.at[i / 8] = word;
    }
#else
    words = e2m1_codes<N>(scaled);
#endif
    CSAKIT_UNROLL
    for (int distance = kFp4Group / kSpan; distance < kIndexWidth / N; distance *= 2) {
      scale |= partner_value(scale, distance);
    }
  }
};

/// Calls `body.template operator()<F>()` for the format F.
#ifdef __NVCC__
#pragma nv_exec_check_disable
#endif
template <class Body>
CSAKIT_HD void with_format(Format format, const Body& body) {
  if (format == Format::kFp8) {
    body.template operator()<Format::kFp8>();
  } else if (format == Format::kFp4) {
    body.template operator()<Format::kFp4>();
  } else {
    body.template operator()<Format::kBf16>();
  }
}

/// Codes an indexer key and stores it, if the cache holds the location. Every lane of the row calls.
template <int N>
CSAKIT_HD void store_entry(const Cache& cache, int64_t location, const Row<kIndexWidth, N>& row) {
  with_format(cache.format, [&]<Format F>() {
    const auto codes = IndexCodes<F, N>::of(row);
    if (!cache.holds(location)) return;
    const int64_t page = location >> cache.page_shift;
    const int entry = cache.entry_of(location);
    codes.words.store(cache.data(page, entry) + codes.byte_offset(row.first));
    if (F != Format::kBf16 && row.first == 0) Words<1>{codes.scale}.store(cache.scales(page, entry));
  });
}

/// The same for an attention entry. In FP8, groups of 64 channels share a power of two and the rotary ones stay bf16.
template <int N>
CSAKIT_HD void store_entry(const Cache& cache, int64_t location, const Row<kEntryWidth, N>& row) {
  constexpr int kCoded = kEntryWidth - kRopeWidth;
  constexpr int kSpan = lesser(N, int{kEntryGroup});
  if (!cache.holds(location)) return;
  const int64_t page = location >> cache.page_shift;
  uint8_t* data = cache.data(page, cache.entry_of(location));
  if (cache.format == Format::kBf16) {
    store_floats<N>(data, DType::kBf16, row.first, row.v);
    return;
  }
  uint8_t* scales = cache.scales(page, cache.entry_of(location));
  CSAKIT_UNROLL
  for (int offset = 0; offset < N; offset += kSpan) {
    const int channel = row.first + offset;
    const bool coded = channel < kCoded;
    uint8_t* target = data + (coded ? channel : 2 * channel - kCoded);
    uint8_t* scale = scales + static_cast<uint32_t>(channel) / kEntryGroup;
    const uint32_t exponent = e4m3_exponent(row.template group_amax<kEntryGroup>(offset));
    if (coded) {
      *scale = static_cast<uint8_t>(exponent);  // By all of the group's lanes, which saves a branch.
      e4m3_codes<kSpan>(row.v + offset, power_of_two(254 - exponent)).store(target);
    } else {
      store_floats<kSpan>(target, DType::kBf16, 0, row.v + offset);
    }
  }
}

}  // namespace csakit
