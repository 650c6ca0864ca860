// Where and how an operator runs, and how it fails.
#pragma once

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string_view>

#include "csakit/tensor.h"

namespace csakit {

/// A wrong shape, stride, device or value. Nothing has been written.
struct CSAKIT_API ValueError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

/// A wrong dtype. Nothing has been written.
struct CSAKIT_API TypeError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

/// The code paths, each kind of device's lowest first. `kAmx` is `kAvx512` with its products on AMX tiles; on Linux,
/// asking whether it is supported gets the process the kernel's permission for those. `kSm80` serves every GPU from
/// Ampere on.
enum class Backend : uint8_t { kBaseline, kAvx2, kAvx512, kAmx, kSm80, kSm90 };

constexpr std::array<std::string_view, 6> names_of(Backend /*tag*/) {
  return {"baseline", "avx2", "avx512", "amx", "sm80", "sm90"};
}

/// Whether this build has the path and the device can run it.
CSAKIT_API bool supports(Device device, Backend backend);

struct Context {
  Device device;
  Backend backend = Backend::kBaseline;
  int threads = 1;         ///< CPU threads to use.
  void* stream = nullptr;  ///< The `cudaStream_t` to enqueue on.

  /// The device's best path. The environment variable CSAKIT_BACKEND may name a lower one for each kind of device, as
  /// in "avx2,sm80". Throws if the device cannot be served.
  CSAKIT_API static Context on(Device device, int threads = 1, void* stream = nullptr);
};

/// A workspace is a uint8 vector whose first `kCounterBytes` hold counters. Zero them once; each call leaves them zero.
/// The rest is scratch. Calls on one stream may share a workspace; calls that can run at the same time may not.
inline constexpr int64_t kCounterBytes = 4096;

}  // namespace csakit
