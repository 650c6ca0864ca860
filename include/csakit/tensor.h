// Views of the caller's memory. The library never owns, allocates or frees a tensor.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

#define CSAKIT_API __attribute__((visibility("default")))

namespace csakit {

enum class DType : uint8_t { kF32, kBf16, kF16, kE4m3, kU8, kI32, kI64, kOther };

/// Bytes in one element.
constexpr int size_of(DType type) {
  if (type == DType::kI64) return 8;
  if (type == DType::kF32 || type == DType::kI32) return 4;
  return type == DType::kBf16 || type == DType::kF16 ? 2 : 1;
}

/// The CPU, or the ordinal of a CUDA device.
struct Device {
  int cuda = -1;

  [[nodiscard]] constexpr bool is_cuda() const { return cuda >= 0; }
  bool operator==(const Device&) const = default;
};

/// A strided array. Strides count elements. A default-constructed tensor stands for an argument left out.
struct Tensor {
  static constexpr int kMaxDims = 4;

  void* data = nullptr;
  DType dtype = DType::kOther;
  Device device;
  int dims = -1;
  std::array<int64_t, kMaxDims> shape{};
  std::array<int64_t, kMaxDims> strides{};

  explicit operator bool() const { return dims >= 0; }

  /// A view of a dense row-major array.
  CSAKIT_API static Tensor dense(void* data, DType dtype, std::initializer_list<int64_t> shape, Device device = {});
};

/// An argument that the operator only reads.
struct In : Tensor {
  In() = default;
  In(const Tensor& tensor) : Tensor(tensor) {}
};

/// An argument that the operator writes, and may read too.
struct Out : Tensor {
  Out() = default;
  Out(const Tensor& tensor) : Tensor(tensor) {}
};

}  // namespace csakit
