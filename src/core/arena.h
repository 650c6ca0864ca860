// Divides a workspace. An arena without memory only counts, so one function both sizes a workspace and lays it out.
#pragma once

#include <cstdint>

#include "core/check.h"
#include "core/portable.h"

namespace csakit {

class Arena {
 public:
  /// Only counts.
  Arena() = default;
  explicit Arena(const Tensor& workspace)
      : base_(static_cast<uint8_t*>(workspace.data)), capacity_(workspace ? workspace.shape[0] : 0), counting_(false) {}

  template <class T>
  T* take(int64_t count) {
    const int64_t offset = round_up(used_, kAlignment);
    used_ = offset + count * static_cast<int64_t>(sizeof(T));
    return used_ <= capacity_ ? reinterpret_cast<T*>(base_ + offset) : nullptr;
  }

  [[nodiscard]] uint32_t* counters() const { return reinterpret_cast<uint32_t*>(base_); }
  /// The bytes that a workspace needs for what was taken: none if nothing was.
  [[nodiscard]] int64_t needed() const { return used_ > kCounterBytes ? used_ : 0; }
  /// The bytes that one more `take` can have; `fallback` when only counting.
  [[nodiscard]] int64_t available_or(int64_t fallback) const {
    return counting_ ? fallback : capacity_ - round_up(used_, kAlignment);
  }

  void require_fit(const Checker& check) const {
    check.require(needed() <= capacity_, "workspace needs at least ", needed(), " bytes, but has ", capacity_);
  }

 private:
  static constexpr int64_t kAlignment = 256;

  uint8_t* base_ = nullptr;
  int64_t capacity_ = 0;
  int64_t used_ = kCounterBytes;
  bool counting_ = true;
};

}  // namespace csakit
