// Spreads a `[rows, columns]` array of small jobs over a grid, `Lanes` neighbouring threads to each.
#pragma once

#include <cstdint>

#include "cuda/ptx.cuh"

namespace csakit {
namespace {

struct Item {
  uint32_t row;
  int column, lane;
  /// Threads past the end get the last item, so that they can take part in their warp's shuffles.
  bool real;
};

/// There must be between 1 and 2^31 items, which keeps the division to 32 bits.
template <int Threads, int Lanes>
struct Items {
  static constexpr uint32_t kPerBlock = Threads / Lanes;

  static Grid grid(int64_t rows, int64_t columns) { return {ceil_div<int64_t>(rows * columns, kPerBlock), Threads}; }

  CSAKIT_DEVICE static Item mine(int64_t rows, int columns, uint32_t block = blockIdx.x) {
    const auto width = static_cast<uint32_t>(columns);
    const uint32_t count = static_cast<uint32_t>(rows) * width;
    const uint32_t wanted = block * kPerBlock + threadIdx.x / Lanes;
    const uint32_t item = lesser(wanted, count - 1);
    return {item / width, static_cast<int>(item % width), static_cast<int>(threadIdx.x % Lanes), wanted < count};
  }
};

/// `follow_previous`, once the addresses, none of which is null, have been worked out. ptxas would otherwise leave that
/// arithmetic until after the wait, where it delays the loads and stores.
struct FollowPrevious {
  Order order = Order::kAfter;

  CSAKIT_HD void operator()([[maybe_unused]] const auto*... addresses) const {
#ifdef __CUDA_ARCH__
    if (((addresses == nullptr) | ...)) asm volatile("exit;");
    if (order == Order::kAfter) wait_for_previous();
    release_next();
#endif
  }
};

}  // namespace
}  // namespace csakit
