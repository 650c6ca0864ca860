// Launches kernels. What this file and its neighbours define depends on the back end, hence the unnamed namespaces.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "core/dispatch.h"

namespace csakit {
namespace {

constexpr bool kHopper = kTarget == Backend::kSm90;
/// The shared memory that one block may use. The portable figure is that of Ada and of consumer Ampere and Blackwell.
constexpr int kSharedBytes = (kHopper ? 227 : 99) << 10;

inline void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("csakit: CUDA error: ") + cudaGetErrorString(status));
}

inline int multiprocessors(const Context& context) {
  int count = 0;
  check_cuda(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, context.device.cuda));
  return count;
}

/// Makes the context's device current for a while.
class DeviceScope {
 public:
  explicit DeviceScope(const Context& context) : device_(context.device.cuda) {
    check_cuda(cudaGetDevice(&previous_));
    if (previous_ != device_) check_cuda(cudaSetDevice(device_));
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_;
  int previous_ = 0;
};

struct Grid {
  int64_t blocks = 1;
  int threads = 1;
  int shared_bytes = 0;
  int blocks_y = 1, blocks_z = 1;
  int cluster = 1;
};

/// On Hopper the kernel may start before the one ahead of it ends, so it must call `wait_for_previous`.
template <class... Args>
void launch_kernel(void (*kernel)(Args...), const Grid& grid, const Context& context, const Args&... args) {
  if (grid.blocks == 0) return;
  const DeviceScope scope(context);
  // Kernels share a multiprocessor only if they divide its memory alike. The limit does not depend on the call, so
  // threads that launch at once cannot lower it for each other.
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, kernel));
  const int dynamic_limit = kSharedBytes - static_cast<int>(attributes.sharedSizeBytes);
  if (grid.shared_bytes > 0 && attributes.maxDynamicSharedSizeBytes != dynamic_limit) {
    check_cuda(
        cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared));
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, dynamic_limit));
  }
  cudaLaunchAttribute options[2] = {};
  options[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  options[0].val.programmaticStreamSerializationAllowed = 1;
  options[1].id = cudaLaunchAttributeClusterDimension;
  options[1].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  const cudaLaunchConfig_t config{
      .gridDim = dim3(static_cast<unsigned>(grid.blocks), grid.blocks_y, grid.blocks_z),
      .blockDim = dim3(grid.threads),
      .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
      .stream = static_cast<cudaStream_t>(context.stream),
      .attrs = options,
      .numAttrs = kHopper ? 1U + (grid.cluster > 1 ? 1U : 0U) : 0U,
  };
  check_cuda(cudaLaunchKernelEx(&config, kernel, args...));
}

}  // namespace
}  // namespace csakit
