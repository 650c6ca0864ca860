#include "csakit/context.h"

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <stdexcept>
#include <string>

#include "core/dispatch.h"

#if CSAKIT_WITH_CUDA
#include <cuda_runtime_api.h>

#include "core/gpu_code.h"
#endif

#if CSAKIT_WITH_X86 && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace csakit {
namespace {

constexpr auto kNames = names_of(Backend{});

bool is_cuda_path(Backend backend) { return backend >= Backend::kSm80; }

#if CSAKIT_WITH_CUDA
constexpr PortableCode kPortable{.binaries = {CSAKIT_PORTABLE_BINARIES}, .ptx = {CSAKIT_PORTABLE_PTX}};

struct Gpu {
  cudaError_t status;
  int capability;
};

Gpu find_gpu(Device device) {
  int major = 0;
  int minor = 0;
  cudaError_t status = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device.cuda);
  if (status == cudaSuccess) status = cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device.cuda);
  if (status != cudaSuccess) cudaGetLastError();
  return {.status = status, .capability = 10 * major + minor};
}

bool gpu_supports(Device device, Backend backend) {
  const auto [status, capability] = find_gpu(device);
  if (status != cudaSuccess) return false;
  return backend == Backend::kSm90 ? capability == kHopperCapability : kPortable.serves(capability);
}

std::string refusal(Device device) {
  const auto [status, capability] = find_gpu(device);
  if (status == cudaErrorInsufficientDriver) return "there is no NVIDIA driver for CUDA 13 (release 580 or later)";
  return status == cudaSuccess ? kPortable.refusal(capability) : cudaGetErrorString(status);
}
#else
bool gpu_supports(Device /*device*/, Backend /*backend*/) { return false; }

std::string refusal(Device /*device*/) { return "it was built without CUDA; build it again with nvcc 13 on the PATH"; }
#endif

#if CSAKIT_WITH_X86
/// Linux lets a process use the tile registers once it has asked, and may refuse.
bool amx_is_granted() {
#ifdef __linux__
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  constexpr unsigned kTilesAndBf16 = 1U << 24 | 1U << 22;
  static const bool granted = [] {
    unsigned unused = 0;
    unsigned features = 0;
    return __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) != 0 &&
           (features & kTilesAndBf16) == kTilesAndBf16 && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  }();
  return granted;
#else
  return false;
#endif
}
#endif

bool cpu_supports(Backend backend) {
#if CSAKIT_WITH_X86
  if (backend == Backend::kAvx2) return __builtin_cpu_supports("x86-64-v3") != 0;
  if (backend == Backend::kAvx512) return __builtin_cpu_supports("x86-64-v4") != 0;
  if (backend == Backend::kAmx) return cpu_supports(Backend::kAvx512) && amx_is_granted();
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
      throw ValueError("CSAKIT_BACKEND names '" + std::string(name) +
                       "'; choose baseline, avx2, avx512, amx, sm80 or sm90");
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
  throw std::runtime_error("csakit cannot use GPU " + std::to_string(device.cuda) + ": " + refusal(device));
}

}  // namespace

bool supports(Device device, Backend backend) {
  if (!is_built(backend) || is_cuda_path(backend) != device.is_cuda()) return false;
  return device.is_cuda() ? gpu_supports(device, backend) : cpu_supports(backend);
}

Context Context::on(Device device, int threads, void* stream) {
  return {.device = device, .backend = best_path(device), .threads = std::max(threads, 1), .stream = stream};
}

}  // namespace csakit
