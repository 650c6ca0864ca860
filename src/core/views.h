// Checked tensors as kernels see them: small values that can be passed to a GPU.
#pragma once

#include <cstdint>

#include "core/portable.h"
#include "csakit/tensor.h"

namespace csakit {

/// A vector of int32 or int64, which may be absent.
struct Ints {
  void* data = nullptr;
  int64_t stride = 0;
  bool wide = false;

  static Ints of(const Tensor& tensor) { return {tensor.data, tensor.strides[0], tensor.dtype == DType::kI64}; }

  CSAKIT_HD explicit operator bool() const { return data != nullptr; }
  CSAKIT_HD int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i * stride] : static_cast<const int32_t*>(data)[i * stride];
  }
  CSAKIT_HD uint32_t low_word(int64_t i) const {
    return static_cast<const uint32_t*>(data)[i * (wide ? 2 * stride : stride)];
  }
  /// The element without a branch, at whose end a GPU thread would wait for the load.
  CSAKIT_HD int64_t unbranched(int64_t i) const {
#ifdef __CUDA_ARCH__
    const int32_t* words = static_cast<const int32_t*>(data) + i * (wide ? 2 * stride : stride);
    const int32_t low = words[0];
    const int32_t last = words[wide ? 1 : 0];
    return int64_t{last >> (wide ? 0 : 31)} << 32 | static_cast<uint32_t>(low);
#else
    return (*this)[i];
#endif
  }
  CSAKIT_HD int64_t value_or(int64_t i, int64_t fallback) const { return data != nullptr ? (*this)[i] : fallback; }
  /// Writes to an int32 vector, if there is one.
  CSAKIT_HD void set(int64_t i, int32_t value) const {
    if (data != nullptr) static_cast<int32_t*>(data)[i * stride] = value;
  }
};

/// Rows of dense elements, found by one or two indices. May be absent.
struct Rows {
  uint8_t* data = nullptr;
  int64_t stride = 0;        ///< Bytes between values of the first index.
  int64_t inner_stride = 0;  ///< Bytes between values of the second.
  DType dtype = DType::kOther;

  static Rows of(const Tensor& tensor) {
    const int64_t size = size_of(tensor.dtype);
    return {static_cast<uint8_t*>(tensor.data), tensor.strides[0] * size, tensor.strides[1] * size, tensor.dtype};
  }

  CSAKIT_HD explicit operator bool() const { return data != nullptr; }
  template <class T = uint8_t>
  CSAKIT_HD T* row(int64_t i) const {
    return reinterpret_cast<T*>(data + i * stride);
  }
  template <class T = uint8_t>
  CSAKIT_HD T* row(int64_t i, int64_t j) const {
    return reinterpret_cast<T*>(data + i * stride + j * inner_stride);
  }
};

/// Maps one request's positions, which are not negative, to cache locations.
struct PageList {
  const int32_t* pages = nullptr;
  int count = 0;
  int shift = 0;  ///< log2 of the page size.

  /// The page of a position, or -1 past the list.
  CSAKIT_HD int32_t page(int position) const { return position >> shift < count ? pages[position >> shift] : -1; }
  /// The location of a position, or -1 if it has none that fits an int32.
  CSAKIT_HD int32_t location(int position) const {
    const auto number = static_cast<uint32_t>(page(position));
    const uint32_t entry = position & ((1U << shift) - 1);
    return number <= uint32_t{INT32_MAX} >> shift ? static_cast<int32_t>(number << shift | entry) : -1;
  }
};

/// A list of pages for each request. May be absent.
struct PageTable {
  const int32_t* data = nullptr;
  int64_t stride = 0;
  int64_t rows = 0;
  int width = 0;
  int shift = 0;
  bool present = false;

  static PageTable of(const Tensor& tensor, int shift) {
    const auto width = static_cast<int>(lesser<int64_t>(tensor.shape[1], INT32_MAX));
    const auto* data = static_cast<const int32_t*>(tensor.data);
    return {data, tensor.strides[0], tensor.shape[0], width, shift, static_cast<bool>(tensor)};
  }

  CSAKIT_HD explicit operator bool() const { return present; }
  /// Empty for a request outside the table.
  CSAKIT_HD PageList operator[](int64_t request) const {
    const bool known = within(request, rows);
    return {data + (known ? request : 0) * stride, known ? width : 0, shift};
  }
};

}  // namespace csakit
