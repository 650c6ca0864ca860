// Which GPUs a build's code serves. Compute capabilities are written as nvcc does: 89 for 8.9.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <string>

namespace csakit {

/// The Hopper path is sm_90a code, which nothing else runs.
constexpr int kHopperCapability = 90;
constexpr int kLeastCapability = 80;

/// What the portable path was compiled for.
struct PortableCode {
  std::initializer_list<int> binaries, ptx;

  /// A binary runs on later GPUs of its own major version. The driver compiles PTX for any later GPU.
  [[nodiscard]] constexpr bool serves(int capability) const {
    return std::ranges::any_of(binaries,
                               [=](int each) { return each <= capability && each / 10 == capability / 10; }) ||
           std::ranges::any_of(ptx, [=](int each) { return each <= capability; });
  }

  /// Why a GPU is not served, and what would help.
  [[nodiscard]] std::string refusal(int capability) const {
    std::string text = "it has compute capability " + std::to_string(capability / 10) + "." +
                       std::to_string(capability % 10) + ", and ";
    if (capability < kLeastCapability) return text + "the kernels need 8.0 (Ampere) or higher";
    text += "this build holds only sm_90a";
    for (const int each : binaries) text += ", sm_" + std::to_string(each);
    for (const int each : ptx) text += ", compute_" + std::to_string(each);
    return text + "; build it again with CSAKIT_PORTABLE_ARCHITECTURES=release";
  }
};

}  // namespace csakit
