#include "csakit/tensor.h"

#include <algorithm>

#include "csakit/context.h"

namespace csakit {

Tensor Tensor::dense(void* data, DType dtype, std::initializer_list<int64_t> shape, Device device) {
  if (shape.size() > kMaxDims) throw ValueError("a tensor has at most four dimensions");
  Tensor tensor{.data = data, .dtype = dtype, .device = device, .dims = static_cast<int>(shape.size())};
  std::ranges::copy(shape, tensor.shape.begin());
  int64_t stride = 1;
  for (int i = tensor.dims - 1; i >= 0; --i) {
    tensor.strides[i] = stride;
    stride *= tensor.shape[i];
  }
  return tensor;
}

}  // namespace csakit
