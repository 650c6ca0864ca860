// Argument checks. Every failure names the operator and the argument, and comes before anything is written.
#pragma once

#include <array>
#include <cstdint>
#include <sstream>
#include <string>
#include <string_view>

#include "csakit/context.h"
#include "csakit/description.h"

namespace csakit {

/// An argument's name, with the prefix of its group.
struct ArgumentName {
  const char* group;
  const char* name;
};

std::ostream& operator<<(std::ostream& out, const ArgumentName& name);
std::ostream& operator<<(std::ostream& out, DType type);
std::ostream& operator<<(std::ostream& out, Device device);
/// Prints the shape.
std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

class Checker : public description::Visitor<Checker> {
 public:
  /// Holds an operator's tensors against its description. `require` then states what a description cannot.
  template <class Op>
  Checker(const Op& op, const Context& context) : op_(Op::kName), device_(context.device) {
    Op::describe(op, *this);
  }

  template <class Error = ValueError>
  void require(bool holds, const auto&... words) const {
    if (holds) return;
    std::ostringstream message;
    message << op_ << ": ";
    (message << ... << words);
    throw Error(message.str());
  }

  void require_range(const char* name, int64_t value, int64_t low, int64_t high) const;
  /// Kernels number the elements of a `[rows, columns]` array of jobs in 32 bits.
  void require_countable(const char* jobs, int64_t rows, int64_t columns) const;
  /// Returns log2 of the value.
  [[nodiscard]] int require_power_of_two(ArgumentName name, int64_t value) const;
  void require_aligned(ArgumentName name, const Tensor& tensor, int bytes) const;

  void tensor(const char* name, const Tensor& tensor, description::DTypes types, description::Shape shape,
              description::Rules rules);
  void scalar(const char* /*name*/, const auto& /*value*/) {}
  template <class Group>
  void group(const char* prefix, const Group& group) {
    if (!group) return;
    group_ = prefix;
    Group::describe(group, *this);
    group_ = nullptr;
  }

 private:
  struct Size {
    std::string_view name;
    int64_t value;
    ArgumentName source;
  };

  void bind(std::string_view name, int64_t value, ArgumentName source);

  const char* op_;
  Device device_;
  const char* group_ = nullptr;
  std::array<Size, 64> sizes_;
  size_t size_count_ = 0;
};

/// How many rows share each row of the page table, where `requests` does not say.
int rows_per_request(const Checker& check, int64_t rows, const Tensor& page_table, const Tensor& requests);

}  // namespace csakit
