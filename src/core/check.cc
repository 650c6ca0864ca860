#include "core/check.h"

#include <bit>

namespace csakit {
namespace {

using description::DTypes;

struct Alternatives {
  DTypes types;
};

std::ostream& operator<<(std::ostream& out, Alternatives choice) {
  for (DTypes rest = choice.types; rest != 0; rest &= rest - 1) {
    out << (rest == choice.types ? "" : " or ") << static_cast<DType>(std::countr_zero(rest));
  }
  return out;
}

struct Expected {
  description::Shape shape;
};

std::ostream& operator<<(std::ostream& out, Expected expected) {
  const char* separator = "[";
  for (const description::Dim& dim : expected.shape) {
    out << separator;
    if (dim.name == nullptr) {
      out << dim.size;
    } else {
      out << dim.name + (dim.name[0] == '.' ? 1 : 0);
    }
    separator = ", ";
  }
  return out << "]";
}

bool is_empty(const Tensor& tensor) {
  for (int i = 0; i < tensor.dims; ++i) {
    if (tensor.shape[i] == 0) return true;
  }
  return false;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const ArgumentName& name) {
  if (name.group != nullptr) out << name.group << "_";
  return out << name.name;
}

std::ostream& operator<<(std::ostream& out, DType type) {
  constexpr std::array kNames = {"float32", "bfloat16", "float16", "float8_e4m3fn",
                                 "uint8",   "int32",    "int64",   "another dtype"};
  return out << kNames.at(static_cast<size_t>(type));
}

std::ostream& operator<<(std::ostream& out, Device device) {
  return device.is_cuda() ? out << "cuda:" << device.cuda : out << "cpu";
}

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) {
  if (tensor.dims > Tensor::kMaxDims) return out << tensor.dims << "-dimensional";
  out << "[";
  for (int i = 0; i < tensor.dims; ++i) out << (i > 0 ? ", " : "") << tensor.shape[i];
  return out << "]";
}

void Checker::require_range(const char* name, int64_t value, int64_t low, int64_t high) const {
  require(low <= value && value <= high, name, " must be between ", low, " and ", high, ", but is ", value);
}

void Checker::require_countable(const char* jobs, int64_t rows, int64_t columns) const {
  require(columns <= INT32_MAX && (columns == 0 || rows <= INT32_MAX / columns), "a call takes fewer than 2^31 ", jobs,
          ", but this one has ", rows, " times ", columns);
}

int Checker::require_power_of_two(ArgumentName name, int64_t value) const {
  const auto bits = static_cast<uint64_t>(value);
  require(std::has_single_bit(bits) && bits <= (1U << 20), name, " must be a power of two up to 2^20, but is ", value);
  return std::countr_zero(bits);
}

void Checker::require_aligned(ArgumentName name, const Tensor& tensor, int bytes) const {
  if (is_empty(tensor)) return;
  auto offsets = reinterpret_cast<int64_t>(tensor.data);
  for (int i = 0; i + 1 < tensor.dims; ++i) {
    if (tensor.shape[i] > 1) offsets |= tensor.strides[i] * size_of(tensor.dtype);
  }
  require(offsets % bytes == 0, "every row of ", name, " must start at a multiple of ", bytes, " bytes");
}

void Checker::tensor(const char* name, const Tensor& tensor, DTypes types, description::Shape shape,
                     description::Rules rules) {
  const ArgumentName full{group_, name};
  if (!tensor) {
    require((rules & description::kOptional) != 0, full, " is required");
    return;
  }
  require<TypeError>((types & description::only(tensor.dtype)) != 0, full, " must be ", Alternatives{types},
                     ", but is ", tensor.dtype);
  require(tensor.device == device_, full, " is on ", tensor.device, ", but the call runs on ", device_);
  const auto require_shape = [&](bool holds) {
    require(holds, full, " must have the shape ", Expected{shape}, ", but is ", tensor);
  };
  require_shape(tensor.dims == static_cast<int>(shape.size()));
  const int64_t* size = tensor.shape.data();
  for (const description::Dim& dim : shape) {
    if (dim.name == nullptr) {
      require_shape(*size == dim.size);
    } else {
      bind(dim.name, *size, full);
    }
    ++size;
  }
  const bool aligned = (rules & description::kAligned) != 0;
  const int last = tensor.dims - 1;
  if ((last > 0 || aligned) && tensor.shape[last] > 1 && !is_empty(tensor)) {
    require(tensor.strides[last] == 1, full, " must have unit stride in its last dimension, but has ",
            tensor.strides[last]);
  }
  require_aligned(full, tensor, aligned ? 16 : size_of(tensor.dtype));
}

void Checker::bind(std::string_view name, int64_t value, ArgumentName source) {
  const bool local = name.front() == '.';
  const std::string_view shown = name.substr(local ? 1 : 0);
  for (size_t i = 0; i < size_count_; ++i) {
    const Size& known = sizes_[i];
    if (known.name != name || (local && known.source.group != source.group)) continue;
    require(known.value == value, source, " has ", shown, " = ", value, ", but ", known.source, " has ", shown, " = ",
            known.value);
    return;
  }
  sizes_.at(size_count_++) = {name, value, source};
}

int rows_per_request(const Checker& check, int64_t rows, const Tensor& page_table, const Tensor& requests) {
  check.require_range("the number of rows", rows, 0, int64_t{1} << 30);
  check.require(page_table || !requests, "requests needs a page_table");
  if (requests || !page_table || rows == 0) return INT32_MAX;
  const int64_t batch = page_table.shape[0];
  check.require(batch > 0 && rows % batch == 0, "page_table has ", batch, " rows, which does not divide the ", rows,
                " rows of the call; give requests");
  return static_cast<int>(rows / batch);
}

}  // namespace csakit
