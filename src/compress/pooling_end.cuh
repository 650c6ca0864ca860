// The end of a long prefill's projection: a block pools the windows that lie in its tile, straight from its sums.
// Projected rows reach global memory only where the state or a window that crosses tiles needs them.
#pragma once

#include <bit>

#include "compress/pool_jobs.cuh"
#include "compress/project.cuh"

namespace csakit {
namespace {

template <int Ratio, int Tokens>
class PoolingEnd {
 public:
  using Tile = ProjectionTile<Ratio == 4 ? 2 : 1, Tokens>;

  static constexpr bool kReadsPlan = true;

  struct Shared {
    JobList<Tokens> jobs;
    uint32_t spilled[Tokens / 32];  ///< A bit for each token.
  };

  /// A barrier must follow.
  CSAKIT_DEVICE PoolingEnd(const Tile& tile, Shared& shared) : tile_(tile), shared_(shared) {
    if (thread_index() == 0) shared.jobs.clear();
    if (thread_index() < Tokens / 32) shared.spilled[thread_index()] = 0;
  }

  /// Reads the plan. Its records may be in any order, so every block looks at the row of each. `Threads`
  /// call, after the kernel ahead has ended.
  template <int Threads>
  CSAKIT_DEVICE void prepare(int thread) const {
    constexpr int kBatch = 2048 / Threads;
    const PlanView& plan = tile_.projection.params.plan;
    // The bias will be needed, and a tile takes long enough for a prefetch to help.
    constexpr int kLines = Tile::kChannels / 32;
    for (int i = thread; i < window_of(Ratio) * kLines; i += Threads) {
      const float* line = tile_.branch().ape_row(i / kLines) + tile_.first_channel + i % kLines * 32;
      asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
    }
    const int records = plan.event_count + plan.write_count;
#pragma unroll 1
    for (int base = thread; base < records; base += kBatch * Threads) {
      uint32_t near = 0;
      CSAKIT_UNROLL
      for (int j = 0; j < kBatch; ++j) {
        const int row = plan.last_row(lesser(base + j * Threads, records - 1));
        if (row >= tile_.begin && row < tile_.end + window_of(Ratio)) near |= 1U << j;
      }
#pragma unroll 1
      for (; near != 0; near &= near - 1) {
        const int i = base + (__ffs(static_cast<int>(near)) - 1) * Threads;
        if (i < records) take(plan, i);
      }
    }
  }

  CSAKIT_DEVICE void conclude(const float* sums) const {
    const BranchParams& branch = tile_.branch();
    const Slice<float> slice{sums,        Tile::kSumStride,    Tile::kChannels,
                             tile_.begin, tile_.first_channel, std::countr_zero(unsigned{Tile::kChannels})};
    shared_.jobs.template pool<Ratio>(
        branch, tile_.projection.params.plan, slice,
        [&](const Job& job) { return branch.pooled_scratch + int64_t{job.target} * branch.width; },
        {thread_index(), kProjectionThreads});
    const SumWriter<Tile> writer(tile_);
    constexpr uint32_t kFirstWarpsRows = UINT32_MAX / ((1U << kProjectionThreads / 32) - 1);
#pragma unroll 1
    for (int word = 0; word < Tokens / 32; ++word) {
      for (uint32_t bits = shared_.spilled[word] & kFirstWarpsRows << warp_index(); bits != 0; bits &= bits - 1) {
        writer.write(sums, 32 * word + __ffs(static_cast<int>(bits)) - 1);
      }
    }
  }

 private:
  /// Lists record i as a job, or marks its rows for the scratch.
  CSAKIT_DEVICE void take(const PlanView& plan, int i) const {
    const bool event = i < plan.event_count;
    const Window window = event ? plan.event(i) : plan.write(i - plan.event_count).window;
    if (!window) return;
    if (event && window.first_row() >= tile_.begin && window.last_row < tile_.end) return shared_.jobs.add({window, i});
    const int first = greater(window.first_row(), tile_.begin) - tile_.begin;
    const int last = lesser(window.last_row + 1, tile_.end) - tile_.begin;
#pragma unroll 1
    for (int word = first / 32; 32 * word < last; ++word) {
      const auto below = [&](int token) {
        return static_cast<uint32_t>((1ULL << clamped(token - 32 * word, 0, 32)) - 1);
      };
      atomicOr(&shared_.spilled[word], below(last) & ~below(first));
    }
  }

  const Tile& tile_;
  Shared& shared_;
};

/// Calls `body.template operator()<End>()` for the end that the tiling asks for.
void with_end(const PlanView& plan, const Tiling& tiling, const auto& body) {
  const auto pooling = [&]<int Tokens>() {
    plan.ratio == 4 ? body.template operator()<PoolingEnd<4, Tokens>>()
                    : body.template operator()<PoolingEnd<128, Tokens>>();
  };
  if constexpr (kHopper) {
    if (tiling.tokens == 256) return pooling.template operator()<256>();
    if (tiling.tokens == 224) return body.template operator()<PoolingEnd<4, 224>>();
    if (tiling.tokens == 192) return pooling.template operator()<192>();
    if (tiling.tokens == 160) return pooling.template operator()<160>();
  }
  if (tiling.pools) return pooling.template operator()<128>();
  if (tiling.tokens == 16) return body.template operator()<PlainEnd<16>>();
  if (tiling.tokens == 32) return body.template operator()<PlainEnd<32>>();
  if (tiling.tokens == 64) return body.template operator()<PlainEnd<64>>();
  body.template operator()<PlainEnd<128>>();
}

}  // namespace
}  // namespace csakit
