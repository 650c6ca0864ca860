// Lets the GPU kernels of a call start ahead of its inputs, which only the first of them can wait for in the usual way.
#pragma once

#include <cstdint>

namespace csakit {

/// Words among a workspace's counters. The first kernel opens the gate once all before it have ended. Two later kernels
/// pass it, each on its own side, which they close behind them. cuda/gate.cuh has the methods.
struct Gate {
  static constexpr int kPairs = 128;
  /// Where the pairs of words lie: clear of every other counter of a ratio-4 layer.
  static constexpr int kFirstCounter = 256;

  uint32_t* words = nullptr;
};

}  // namespace csakit
