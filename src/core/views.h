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

/// Maps a request's positions to cache locations.
struct PageTable {
  const int32_t* data = nullptr;
  int64_t stride = 0;
  int64_t rows = 0;
  int64_t width = 0;
  int shift = 0;  ///< log2 of the page size.
  bool present = false;

  static PageTable of(const Tensor& tensor, int shift) {
    return {static_cast<const int32_t*>(tensor.data),
            tensor.strides[0],
            tensor.shape[0],
            tensor.shape[1],
            shift,
            static_cast<bool>(tensor)};
  }

  CSAKIT_HD explicit operator bool() const { return present; }
  /// The page of a position, or -1 outside the table.
  CSAKIT_HD int32_t page(int64_t request, int64_t position) const {
    const int64_t column = position >> shift;
    return within(request, rows) && within(column, width) ? data[request * stride + column] : -1;
  }
  /// The location of a position, or -1 if it has none that fits an int32.
  CSAKIT_HD int32_t location(int64_t request, int64_t position) const {
    const int64_t size = int64_t{1} << shift;
    const int64_t location = page(request, position) * size + (position & (size - 1));
    return within(location, int64_t{1} << 31) ? static_cast<int32_t>(location) : -1;
  }
};

}  // namespace csakit
