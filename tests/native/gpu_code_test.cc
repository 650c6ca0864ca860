// Which GPUs a build serves, and what the others are told.
#include "core/gpu_code.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <iterator>
#include <vector>

namespace csakit {
namespace {

std::vector<int> served_by(const PortableCode& code) {
  const std::vector gpus{70, 75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121, 130};
  std::vector<int> served;
  std::ranges::copy_if(gpus, std::back_inserter(served), [&](int capability) { return code.serves(capability); });
  return served;
}

TEST(PortableCode, TheReleaseServesEveryGpuFromAmpereOn) {
  EXPECT_EQ(served_by({.binaries = {80, 89, 100, 120}, .ptx = {89}}),
            (std::vector{80, 86, 87, 89, 90, 100, 103, 110, 120, 121, 130}));
}

TEST(PortableCode, ABinaryStaysWithinItsMajorVersion) {
  EXPECT_EQ(served_by({.binaries = {86, 120}, .ptx = {}}), (std::vector{86, 87, 89, 120, 121}));
}

TEST(PortableCode, PtxServesNoEarlierGpu) {
  EXPECT_EQ(served_by({.binaries = {}, .ptx = {103}}), (std::vector{103, 110, 120, 121, 130}));
}

TEST(PortableCode, ARefusalNamesTheCause) {
  const PortableCode code{.binaries = {89}, .ptx = {120}};
  EXPECT_EQ(code.refusal(75), "it has compute capability 7.5, and the kernels need 8.0 (Ampere) or higher");
  EXPECT_EQ(code.refusal(103),
            "it has compute capability 10.3, and this build holds only sm_90a, sm_89, compute_120; build it again with "
            "CSAKIT_PORTABLE_ARCHITECTURES=release");
}

}  // namespace
}  // namespace csakit
