// The vocabulary of `describe`, the one list of an operator's arguments. The checks, the binding and the torch schema
// each walk it with a visitor `arg`:
//
//   arg("scores", op.scores, f32 | bf16, {"rows", "width"}, kOptional);   a tensor
//   arg("k", op.k);                                                       a number, flag or enum
//   arg.group("index", op.index);                                         a nested struct, its names prefixed
//
// A size's name stands for one value throughout the call, or throughout its group if it starts with a dot. The last
// dimension of a matrix must have unit stride; other strides are free.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <string_view>

#include "csakit/tensor.h"

namespace csakit {

/// How a cache codes its entries. docs/formats.md has the bytes.
enum class Format : uint8_t { kFp8, kBf16, kFp4 };

constexpr std::array<std::string_view, 3> names_of(Format /*tag*/) { return {"fp8", "bf16", "fp4"}; }

namespace description {

/// A set of dtypes, one bit each.
using DTypes = unsigned;

constexpr DTypes only(DType type) { return 1U << static_cast<unsigned>(type); }

inline constexpr DTypes f32 = only(DType::kF32), bf16 = only(DType::kBf16), f16 = only(DType::kF16);
inline constexpr DTypes e4m3 = only(DType::kE4m3), u8 = only(DType::kU8);
inline constexpr DTypes i32 = only(DType::kI32), i64 = only(DType::kI64);
inline constexpr DTypes floats = f32 | bf16 | f16, ints = i32 | i64;

/// One dimension: a name or a fixed size.
struct Dim {
  const char* name = nullptr;
  int64_t size = 0;

  constexpr Dim(const char* name) : name(name) {}
  constexpr Dim(int size) : size(size) {}
};
using Shape = std::initializer_list<Dim>;

using Rules = unsigned;
inline constexpr Rules kOptional = 1;  ///< May be left out.
inline constexpr Rules kAligned = 2;   ///< Every row is dense and starts at a multiple of 16 bytes.

/// The interface that visitors share: they implement `tensor`, `scalar` and `group`.
template <class Derived>
class Visitor {
 public:
  void operator()(const char* name, auto& tensor, DTypes types, Shape shape, Rules rules = 0) {
    static_cast<Derived*>(this)->tensor(name, tensor, types, shape, rules);
  }
  void operator()(const char* name, auto& value) { static_cast<Derived*>(this)->scalar(name, value); }

 private:
  Visitor() = default;
  friend Derived;
};

}  // namespace description
}  // namespace csakit
