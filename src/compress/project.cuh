// The part of the projection kernel that both CUDA paths share: which tile a block owns, and what becomes of its sums.
//
// A tile's weight rows are a slice of the channels from every field, so a channel's values and gates meet in one block,
// and projected rows reach global memory only where the state or a neighbouring segment needs them.
#pragma once

#include <bit>

#include "compress/gpu.cuh"
#include "compress/pool_jobs.cuh"

namespace csakit {
namespace {

/// A warp finishes its segment's entries one after another, so only short segments are finished in place, unless
/// scoring hides the wait.
constexpr int kMostFinishedInPlace = 16;

struct Projection {
  CompressParams params;
  Segments segments;
  int weight_tiles = 0;                   ///< Of all branches.
  int first_branch_tiles = 0;             ///< Those of the first.
  bool finishes = false;                  ///< Whether the last block to arrive finishes a segment's entries.
  Eviction eviction = Eviction::kNormal;  ///< Of the weights.
  int first_tile = 0;                     ///< Of this launch.

  static int columns_of(const CompressParams& params) {
    return params.branches[0].columns() + (params.branch_count > 1 ? params.branches[1].columns() : 0);
  }

  static Projection of(const CompressParams& params, int tile_rows, int tile_tokens, int split) {
    const int tokens = params.plan.tokens;
    const Segments segments{tile_tokens, split, ceil_div(lesser(tokens, tile_tokens), split)};
    const bool finishes = params.plan.decode && (segments.tokens <= kMostFinishedInPlace || params.beside_scorer) &&
                          segments.of(tokens - 1) < kCountersPerBranch;
    return {params,
            segments,
            columns_of(params) / tile_rows,
            params.branches[0].columns() / tile_rows,
            finishes,
            tokens <= tile_tokens ? Eviction::kFirst : Eviction::kNormal};
  }

  /// A block's indices are its part of the split, its tile of weights and its tile of tokens.
  [[nodiscard]] Grid grid(int threads, int shared_bytes) const {
    return {segments.split, threads, shared_bytes, weight_tiles, ceil_div(params.plan.tokens, segments.tile_tokens)};
  }

  CSAKIT_DEVICE int my_tile() const { return first_tile + static_cast<int>(blockIdx.y); }
  CSAKIT_DEVICE int my_branch() const { return my_tile() < first_branch_tiles ? 0 : 1; }

  void launch_rest(const Context& context) const {
    if (!finishes) launch<kTarget>(RowsWork{params, segments}, context);
  }
};

/// One block's tile of `Rows` weight rows and `Tokens` tokens.
template <int Ratio, int Rows, int Tokens>
class ProjectionTile {
 public:
  static constexpr int kChannels = Rows / (Ratio == 4 ? 4 : 2);
  /// Sums lie token by token. The padding lets a warp store its fragments without bank conflicts.
  static constexpr int kSumStride = Rows + 4;
  static constexpr int kSumBytes = Tokens * kSumStride * 4;

  static constexpr uint32_t kMostTouches = 256;

  struct Shared {
    JobList<Tokens> jobs;
    uint32_t spilled[ceil_div(Tokens, 32)];  ///< A bit for each token of the segment.
    Prefetcher<3 * Tokens> for_entries;
    Prefetcher<3 * kMostTouches> for_state;
  };

  const Projection& projection;
  int branch_index, first_channel;
  int first_token;  ///< Of the tile.
  int begin, end;   ///< The segment's tokens.

  CSAKIT_DEVICE explicit ProjectionTile(const Projection& projection)
      : ProjectionTile(projection, projection.my_branch()) {}
  CSAKIT_DEVICE ProjectionTile(const Projection& projection, int branch_index)
      : projection(projection),
        branch_index(branch_index),
        first_channel((projection.my_tile() - branch_index * projection.first_branch_tiles) * kChannels),
        first_token(static_cast<int>(blockIdx.z) * Tokens),
        begin(first_token + block_index() * projection.segments.tokens),
        end(lesser(lesser(begin + projection.segments.tokens, first_token + Tokens), projection.params.plan.tokens)) {}

  CSAKIT_DEVICE const BranchParams& branch() const { return projection.params.branches[branch_index]; }

  /// The weights of one of the tile's rows.
  CSAKIT_DEVICE const uint16_t* weights(uint32_t row) const {
    const uint32_t within_half = row % (Rows / 2);
    const csakit::Rows& matrix = row < Rows / 2 ? branch().wkv : branch().wgate;
    return matrix.row<uint16_t>(within_half / kChannels * branch().width + first_channel + within_half % kChannels);
  }

  /// Waits for the kernel ahead now or, beside it, in `end_after_previous`. One thread is enough to hold the grid.
  CSAKIT_DEVICE void follow_previous() const {
    if (projection.params.order == Order::kAfter) wait_for_previous();
    release_next();
  }
  CSAKIT_DEVICE static void end_after_previous() {
    drain_copies();
    if ((blockIdx.x | blockIdx.y | blockIdx.z | threadIdx.x) == 0) wait_for_previous();
  }

  /// One thread calls this, and a barrier follows, before `find_jobs`.
  CSAKIT_DEVICE static void clear(Shared& shared) {
    shared.jobs.clear();
    for (uint32_t& bits : shared.spilled) bits = 0;
  }

  /// Reads the plan for what concerns this segment.
  CSAKIT_DEVICE void find_jobs(Shared& shared, Team team) const {
    const PlanView& plan = projection.params.plan;
    if (!plan.decode) return find_prefill_jobs(shared, team.index, team.size);
    team.share(end - begin, [&](int i) {
      const Window window = plan.event(begin + i);
      const Write write = plan.write(begin + i);
      if (window) shared.jobs.add_event(window, begin + i), prefetch_finish(shared, i, window);
      if (write) shared.jobs.add_write(plan, write);
    });
  }

  /// After a barrier, starts to bring in the state that a decode will pool, while the product runs.
  CSAKIT_DEVICE void prefetch_state(Shared& shared, Team team) const {
    constexpr uint32_t kWindow = window_of(Ratio);
    constexpr int kSpacing = Ratio == 4 ? 8 : 32;  // A sector, or a line where the rows are many.
    constexpr uint32_t kTouches = ceil_div(kChannels, kSpacing);
    const BranchParams& mine = branch();
    if (!projection.params.plan.decode || projection.params.plan.online) return;
    const int size = mine.state.dtype == DType::kF32 ? 4 : 2;
    team.share(lesser(shared.jobs.windows() * kWindow * kTouches, kMostTouches), [&](uint32_t task) {
      const int k = task / kTouches % kWindow;
      const int channel = first_channel + task % kTouches * kSpacing;
      shared.for_state.touch(3 * task, mine.ape_row(k) + channel);
      if (const uint8_t* row = mine.ring_row<uint8_t>(shared.jobs.window(task / kTouches / kWindow).window, k)) {
        const uint8_t* value = row + (mine.half_of(k) * mine.width + channel) * size;
        shared.for_state.touch(3 * task + 1, value);
        shared.for_state.touch(3 * task + 2, value + mine.halves * mine.width * size);
      }
    });
  }

  /// Stores a warp's fragment of sums, 16 rows by 8 tokens.
  CSAKIT_DEVICE static void store(float* sums, int row, int token, const float* fragment) {
    float* mine = sums + (token + lane_index() % 4 * 2) * kSumStride + row + lane_index() / 4;
    CSAKIT_UNROLL
    for (int i = 0; i < 4; ++i) mine[i % 2 * kSumStride + i / 2 * 8] = fragment[i];
  }

  /// Pools the segment's windows from its sums, which start at the tile's first token. See `JobList::pool`.
  CSAKIT_DEVICE void pool(const Shared& shared, const float* sums, Team team, const auto& await_sums) const {
    const auto sink = [&](const Job& job) { return pooled_row(job); };
    shared.jobs.template pool<Ratio>(branch(), projection.params.plan, slice_of(sums), sink, team, await_sums);
  }

  /// Every thread then calls this, for the rows that the state keeps and the entries that can be finished here.
  CSAKIT_DEVICE void conclude(const Shared& shared, const float* sums) const {
    const BranchParams& mine = branch();
    const Slice<float> slice = slice_of(sums);
    if (projection.params.plan.decode) shared.jobs.copy(mine, slice);
    if (projection.finishes) return finish_if_last(shared);
    if (projection.params.plan.decode) return;
    const int field = 4 * lane_index() / kChannels;
    const int channel = first_channel + 4 * lane_index() % kChannels;
    const uint32_t my_rows = UINT32_MAX / ((1ULL << (block_threads() / 32)) - 1) << warp_index();
    for (int word = 0; word < ceil_div(Tokens, 32) && 4 * lane_index() < Rows; ++word) {
      for (uint32_t bits = shared.spilled[word] & my_rows; bits != 0; bits &= bits - 1) {
        const int row = begin + 32 * word + __ffs(static_cast<int>(bits)) - 1;
        Floats<4>::load(slice.at(row, field, channel)).store(mine.rows.row<float>(row) + field * mine.width + channel);
      }
    }
  }

 private:
  CSAKIT_DEVICE Slice<float> slice_of(const float* sums) const {
    return {sums, kSumStride, kChannels, first_token, first_channel, std::countr_zero(unsigned{kChannels})};
  }
  CSAKIT_DEVICE float* pooled_row(const Job& job) const {
    return branch().pooled_scratch + int64_t{job.target} * branch().width;
  }

  /// Any block may be the one to finish an entry, so between them they bring what it needs into L2.
  CSAKIT_DEVICE void prefetch_finish(Shared& shared, int token, const Window& window) const {
    if (!projection.finishes || !branch().stores) return;
    const Ints& locations = projection.params.locations;
    const int norm_size = branch().norm_dtype == DType::kF32 ? 4 : 2;
    shared.for_entries.touch(3 * token, projection.params.rope.at(window.seq_len - Ratio) + first_channel % kRopeWidth);
    shared.for_entries.touch(3 * token + 1,
                             static_cast<const uint8_t*>(branch().norm_weight) + first_channel * norm_size);
    shared.for_entries.touch(3 * token + 2, static_cast<const int32_t*>(locations.data) +
                                                (window.last_row * locations.stride << locations.wide));
  }

  /// A prefill's records may be in any order, so every block looks at the row of each.
  CSAKIT_DEVICE void find_prefill_jobs(Shared& shared, int thread, int threads) const {
    constexpr int kBatch = 8;
    const PlanView& plan = projection.params.plan;
#pragma unroll 1
    for (int base = thread; base < plan.event_count + plan.write_count; base += kBatch * threads) {
      uint32_t near = 0;
      CSAKIT_UNROLL
      for (int j = 0; j < kBatch; ++j) {
        const int row = plan.last_row(lesser(base + j * threads, plan.event_count + plan.write_count - 1));
        if (row >= begin && row < end + window_of(Ratio)) near |= 1U << j;
      }
#pragma unroll 1
      for (; near != 0; near &= near - 1) {
        const int i = base + (__ffs(static_cast<int>(near)) - 1) * threads;
        if (i >= plan.event_count + plan.write_count) break;
        const bool event = i < plan.event_count;
        const Window window = event ? plan.event(i) : plan.write(i - plan.event_count).window;
        if (event && window && window.first_row() >= begin && window.last_row < end) {
          shared.jobs.add_event(window, i);
        } else if (window) {
          spill(shared, greater(window.first_row(), begin) - begin, lesser(window.last_row + 1, end) - begin);
        }
      }
    }
  }

  /// Marks tokens [first, last) of the segment.
  CSAKIT_DEVICE static void spill(Shared& shared, int first, int last) {
#pragma unroll 1
    for (int word = first / 32; 32 * word < last; ++word) {
      const auto below = [&](int token) {
        return static_cast<uint32_t>((1ULL << clamped(token - 32 * word, 0, 32)) - 1);
      };
      atomicOr(&shared.spilled[word], below(last) & ~below(first));
    }
  }

  /// The norm needs every channel, so the last of the segment's blocks to arrive finishes its entries.
  CSAKIT_DEVICE void finish_if_last(const Shared& shared) const {
    const BranchParams& mine = branch();
    const int count = shared.jobs.windows();
    if (count == 0) return;
    uint32_t* counter = mine.counters + blockIdx.z * gridDim.x + blockIdx.x;
    __syncthreads();
    if (__syncthreads_or(thread_index() == 0 && arrive_last(counter, mine.width / kChannels)) == 0) return;
#pragma unroll 1
    for (int number = warp_index(); number < count; number += block_threads() / 32) {
      const Job& job = shared.jobs.window(number);
      if (Ratio == 4 || job.window.end == Ratio)
        finish_event(projection.params, mine, job.window, job.target, pooled_row(job));
    }
  }
};

}  // namespace
}  // namespace csakit
