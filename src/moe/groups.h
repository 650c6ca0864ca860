// FP8 quantisation in groups, as the experts' products read it, for host and device.
#pragma once

#include <cstdint>

#include "core/check.h"
#include "formats/cache.h"
#include "formats/row.h"

namespace csakit {

inline constexpr float kLeastAmax = 1e-10F;

/// The scale is what a code is multiplied by, and the factor what a value is.
struct GroupScale {
  float scale, factor;

  CSAKIT_HD static GroupScale power_of_two_for(float amax) {
    const uint32_t exponent = e4m3_exponent(amax);
    return {power_of_two(exponent), power_of_two(254 - exponent)};
  }
};

/// Scales in memory, a float or a packed byte each. Strides count bytes.
struct GroupScales {
  uint8_t* data = nullptr;
  int64_t row_stride = 0, word_stride = 0;
  bool packed = false;

  /// From the last two dimensions of a tensor, which are rows and words unless `transposed`.
  static GroupScales of(const Tensor& tensor, bool transposed) {
    if (!tensor) return {};
    const int64_t outer = 4 * tensor.strides[tensor.dims - 2];
    return {static_cast<uint8_t*>(tensor.data), transposed ? 4 : outer, transposed ? outer : 4,
            tensor.dtype == DType::kI32};
  }

  CSAKIT_HD uint8_t* address(int64_t row, uint32_t group) const {
    return data + row * row_stride + (packed ? group / 4 * word_stride + group % 4 : group * word_stride);
  }

  CSAKIT_HD void write(uint8_t* address, float scale) const {
    if (packed) {
      *address = static_cast<uint8_t>(bits_as<uint32_t>(scale) >> 23);
    } else {
      *reinterpret_cast<float*>(address) = scale;
    }
  }

  CSAKIT_HD void write(int64_t row, uint32_t group, float scale) const { write(address(row, group), scale); }
};

/// Checks that a row divides into groups, and returns the 32-bit words that its scales take.
inline int64_t checked_scale_words(const Checker& check, const char* name, int64_t width, int64_t group_size,
                                   bool packed) {
  check.require(group_size == 32 || group_size == 64 || group_size == 128, "group_size must be 32, 64 or 128, but is ",
                group_size);
  check.require(width % group_size == 0, "the width of ", name, " must be a multiple of group_size = ", group_size,
                ", but is ", width);
  return packed ? ceil_div<int64_t>(width / group_size, 4) : width / group_size;
}

/// Calls `body.template operator()<Group>()` for a checked group size.
template <class Body>
void with_group(int size, const Body& body) {
  if (size == 32) return body.template operator()<32>();
  if (size == 64) return body.template operator()<64>();
  body.template operator()<128>();
}

}  // namespace csakit
