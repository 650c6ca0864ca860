#include "csakit/context.h"

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <stdexcept>
#include <string>

#include "core/dispatch.h"

#if CSAKIT_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace csakit {
namespace {

constexpr auto kNames = names_of(Backend{});

bool is_cuda_path(Backend backend) { return backend >= Backend::kSm80; }

/// The major compute capability, or 0 if the device cannot be reached.
int cuda_generation([[maybe_unused]] Device device) {
  int major = 0;
#if CSAKIT_WITH_CUDA
  if (cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device.cuda) != cudaSuccess) {
    cudaGetLastError();
    return 0;
  }
#endif
  return major;
}

bool cpu_supports(Backend backend) {
#if CSAKIT_WITH_X86
  if (backend == Backend::kAvx2) return __builtin_cpu_supports("x86-64-v3") != 0;
  if (backend == Backend::kAvx512) return __builtin_cpu_supports("x86-64-v4") != 0;
#endif
  return backend == Backend::kBaseline;
}

/// The path that CSAKIT_BACKEND names for this kind of device.
std::optional<Backend> forced_path(Device device) {
  const char* setting = std::getenv("CSAKIT_BACKEND");
  std::string_view rest = setting != nullptr ? setting : "";
  std::optional<Backend> forced;
  while (!rest.empty()) {
    const std::string_view name = rest.substr(0, rest.find(','));
    rest.remove_prefix(std::min(name.size() + 1, rest.size()));
    const auto* found = std::ranges::find(kNames, name);
    if (found == kNames.end()) {
      throw ValueError("CSAKIT_BACKEND names '" + std::string(name) + "'; choose baseline, avx2, avx512, sm80 or sm90");
    }
    const auto backend = static_cast<Backend>(found - kNames.begin());
    if (is_cuda_path(backend) == device.is_cuda()) forced = backend;
  }
  return forced;
}

Backend best_path(Device device) {
  if (const std::optional<Backend> forced = forced_path(device)) {
    if (supports(device, *forced)) return *forced;
    throw ValueError("CSAKIT_BACKEND names '" + std::string(kNames.at(static_cast<size_t>(*forced))) +
                     "', which this device or this build lacks");
  }
  for (size_t i = kNames.size(); i-- > 0;) {
    if (supports(device, static_cast<Backend>(i))) return static_cast<Backend>(i);
  }
  throw std::runtime_error(is_built(Backend::kSm80)
                               ? "csakit needs a GPU of compute capability 8.0 or higher and a CUDA 13 driver"
                               : "csakit was built without CUDA; build it again with nvcc on the PATH");
}

}  // namespace

bool supports(Device device, Backend backend) {
  if (!is_built(backend) || is_cuda_path(backend) != device.is_cuda()) return false;
  if (!device.is_cuda()) return cpu_supports(backend);
  const int generation = cuda_generation(device);
  return backend == Backend::kSm90 ? generation == 9 : generation >= 8;
}

Context Context::on(Device device, int threads, void* stream) {
  return {.device = device, .backend = best_path(device), .threads = std::max(threads, 1), .stream = stream};
}

}  // namespace csakit
