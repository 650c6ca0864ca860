// Attention for blocks of 64 heads, on `mma.sync`.
//
// Maths:   for each tile of 32 entries E: logits = Q E^T, then sums = sums * rescale + weights E.
// Traffic: a tile is decoded once into shared memory, and read five times. With the weights that takes 1700 to 2100
//          cycles, beside 1330 for its 1024 products. The weighers' chain of product and softmax takes 2600.
// Threads: four weighers hold the queries of 16 heads each, and make a tile's weights. Meanwhile eight summers, each
//          with 64 channels of all heads, add the tile before and put the next in its place. All meet once a tile.
#include "attend/held_queries.cuh"
#include "attend/tiles.cuh"
#include "attend/warp_softmax.cuh"

namespace csakit {
namespace {

constexpr int kWeighers = kWideHeads / 16;
constexpr int kThreads = kTileThreads + 32 * kWeighers;
/// Padded for the banks' sake.
constexpr int kRowBytes = 2 * kEntryWidth + 16;

struct Shared {
  /// Two tiles. The queries come in through the same rows, and the output leaves through them.
  uint8_t rows[2 * kNarrowTile][kRowBytes];
  Words<4> weights[2][2][32 * kWeighers];
  RawTile<Format::kFp8, 16> raw;
  FoundTiles found;
  /// A head's place is `8 * quad() + 2 * weigher + side`.
  alignas(16) float rescales[2][kWideHeads], output_factors[kWideHeads];
  uint64_t meeting;

  CSAKIT_DEVICE uint8_t* row(uint32_t tile, uint32_t entry) { return rows[tile % 2 * kNarrowTile + entry]; }
};

/// For the whole block, from different places in the code, where racecheck understands only an mbarrier.
CSAKIT_DEVICE void meet(Shared& shared) {
  asm volatile(
      "{ .reg .b64 phase; .reg .pred done; mbarrier.arrive.shared.b64 phase, [%0];"
      "  again: mbarrier.test_wait.shared.b64 done, [%0], phase; @!done bra again; }" ::"r"(
          shared_address(&shared.meeting))
      : "memory");
}

CSAKIT_DEVICE int weigher_thread() { return static_cast<int>(fresh_thread_index()) - kTileThreads; }

/// Leaves a value for each of a weigher's sides.
CSAKIT_DEVICE void hand_over(float (&of_heads)[kWideHeads], uint32_t thread, const float (&values)[2]) {
  const auto place = static_cast<int>(thread % 32 / 4 * 8 + thread / 32 * 2);
  if (thread % 4 == 0) store_floats<2>(of_heads, DType::kF32, place, values);
}

/// Brings the queries and the first indices of a later block into L2.
CSAKIT_DEVICE void prefetch_start(const AttendParams& params, uint32_t block) {
  if (block >= gridDim.x || params.partials.shares != nullptr) return;
  const Task task = Task::number<kWideHeads>(block, params);
  const int thread = weigher_thread();
  const int32_t* index = params.lists.index_at(task.token, (thread * task.splits + task.split) * kNarrowTile);
  if (thread < FoundTiles::kRound && index != nullptr) prefetch_line(index);
  const int head = task.first_head + thread / 2;
  if (head >= params.heads) return;
  const uint8_t* half = params.queries.row(task.token, head) + thread % 2 * kEntryWidth;
  CSAKIT_UNROLL
  for (int line = 0; line < kEntryWidth; line += kTileRowBytes) prefetch_line(half + line);
}

/// What a weigher keeps from tile to tile, beside its queries.
struct WeigherState {
  WarpSoftmax<kNarrowTile> softmax;
  float factors[2];
};

CSAKIT_DEVICE void copy_queries(const AttendParams& params, const Task& task, Shared& shared) {
  const int thread = weigher_thread();
  const int first = thread / 32 * 16;
  const uint8_t* from = params.queries.row(task.token, task.first_head + first) + thread % 32 * 16;
#pragma unroll 4
  for (int row = first; row < first + 16; ++row, from += params.queries.inner_stride) {
    uint8_t* to = shared.rows[row] + thread % 32 * 16;
    copy_async<16>(to, from, task.first_head + row < params.heads);
    copy_async<16>(to + kEntryWidth, from + kEntryWidth, task.first_head + row < params.heads);
  }
}

CSAKIT_DEVICE void weigh_tile(Shared& shared, uint32_t tile, const HeldQueries& queries, WeigherState& state) {
  // The products need every spare register to load ahead, so the state rests where the weights will go.
  auto& weights = shared.weights[tile % 2];
  auto thread = static_cast<uint32_t>(weigher_thread());
  Words<4> resting[2];
  static_assert(sizeof(resting) == sizeof(state));
  memcpy(resting, &state, sizeof(state));
  resting[0].store(&weights[0][thread]), resting[1].store(&weights[1][thread]);
  const uint8_t* row = shared.row(tile, thread / 16 % 2 * 8 + thread % 8) + thread / 8 % 2 * 16;
  float logits[16] = {};
  CSAKIT_UNROLL
  for (int i = 0; i < 2 * kQuerySteps; ++i) {
    uint32_t keys[4];
    load_matrices(row + i % 2 * 16 * kRowBytes + i / 2 * 32, keys);
    warp_mma<DType::kBf16>(logits + i % 2 * 8, queries.steps[i / 2], keys[0], keys[1]);
    warp_mma<DType::kBf16>(logits + i % 2 * 8 + 4, queries.steps[i / 2], keys[2], keys[3]);
  }
  __syncwarp();  // Keeps the state from coming back early.
  thread = weigher_thread();
  resting[0] = Words<4>::load(&weights[0][thread]), resting[1] = Words<4>::load(&weights[1][thread]);
  memcpy(static_cast<void*>(&state), resting, sizeof(state));
  float rescales[2];
  state.softmax.measure(logits, state.factors, {shared.found.present_in(tile)}, rescales);
  hand_over(shared.rescales[tile % 2], thread, rescales);
  CSAKIT_UNROLL
  for (int step = 0; step < 2; ++step) state.softmax.weigh(logits + 8 * step).store(&weights[step][thread]);
}

CSAKIT_DEVICE void finish_softmax(const AttendParams& params, const Task& task, Shared& shared, WeigherState& state) {
  const int thread = weigher_thread();
  const int head = task.first_head + thread / 32 * 16 + thread % 32 / 4;
  const float sinks[2] = {params.sink_of(lesser(head, params.heads - 1)),
                          params.sink_of(lesser(head + 8, params.heads - 1))};
  float factors[2];
  state.softmax.finish(sinks, factors);
  hand_over(shared.output_factors, thread, factors);
  state.softmax.store(params, task, head);
}

CSAKIT_DEVICE void weigh_task(const AttendParams& params, const Task& task, Shared& shared, int processors) {
  copy_queries(params, task, shared);
  const uint32_t tiles = uniform(task.tiles(TokenLists(params.lists, task.token).live_slots(), kNarrowTile));
  HeldQueries::Angles angles = {};
  if (params.rotate) angles.load(params.angles(task.token));
  drain_copies();
  __syncwarp();
  const int thread = weigher_thread();
  if (uniform(task.first_head + thread / 32 * 16) >= params.heads) {
#pragma unroll 1
    for (uint32_t i = 0; i < tiles + 3; ++i) meet(shared);
    return;
  }
  HeldQueries queries;
  CSAKIT_UNROLL
  for (int step = 0; step < kQuerySteps; ++step)
    load_matrices(shared.rows[thread / 32 * 16 + thread % 16] + thread / 16 % 2 * 16 + 32 * step, queries.steps[step]);
  meet(shared);
  WeigherState state;
  prefetch_start(params, blockIdx.x + processors);
  queries.prepare(params, angles, state.factors);
  meet(shared);
#pragma unroll 1
  for (uint32_t tile = 0; tile < tiles; ++tile) weigh_tile(shared, tile, queries, state), meet(shared);
  finish_softmax(params, task, shared, state);
  meet(shared);
}

template <Format F>
class Summer {
 public:
  CSAKIT_DEVICE Summer(const AttendParams& params, const Lists& lists, Shared& shared)
      : params_(params), lists_(lists), shared_(shared) {}

  CSAKIT_DEVICE void run() {
    index_ = TileFinder::first_index(lists_, own_task());
    const bool few_heads = params_.heads - own_task().first_head <= kWideHeads / 2;
    const uint32_t tiles = look_up(0);
    meet_summers();
    if (F == Format::kFp8) shared_.found.fetch(shared_.raw, 0, tiles);
    meet(shared_);  // The queries have left the rows.
#pragma unroll 1
    for (uint32_t tile = 0; tile < tiles + 2; ++tile) {
      const uint32_t thread = fresh_thread_index();
      if (F == Format::kFp8 && tile > 0) shared_.found.fetch(shared_.raw, tile, tiles);
      if (tile > 2) rescale(shared_.rescales[tile % 2]);
      CSAKIT_UNROLL
      for (int step = 0; step < 2; ++step) {
        uint32_t values[4][4];
        exchange(thread, tile, step, F != Format::kFp8 && tile < tiles, values);
        if (tile >= 2) add(tile, step, values, few_heads);
      }
      if (tile < tiles) fill(tile, tiles);
      meet(shared_);
    }
    const Task task = own_task();
    task.splits > 1 ? store_partials(task) : store_outputs(task);
  }

 private:
  CSAKIT_DEVICE static void meet_summers() { named_barrier<1, kTileThreads>(); }
  CSAKIT_DEVICE static int column() { return warp_index() * kTileRowBytes; }

  /// Found anew each time, like the lengths, for want of registers.
  CSAKIT_DEVICE Task own_task() const { return Task::number<kWideHeads>(blockIdx.x, params_); }

  /// Returns the number of the task's tiles.
  CSAKIT_DEVICE uint32_t look_up(uint32_t tile) {
    const TileFinder finder(lists_, own_task());
    finder.look_up<F != Format::kFp8>(tile, index_, shared_.found);
    return finder.tiles();
  }

  CSAKIT_DEVICE void fill(uint32_t tile, uint32_t tiles) {
    const bool looks_up = (tile + 1) % FoundTiles::kRound == 0 && tile + 1 < tiles;
    if constexpr (F == Format::kFp8) {
      drain_copies();
      meet_summers();
      decode(tile);
      if (looks_up) look_up(tile + 1);
    } else {
      if (looks_up) meet_summers(), look_up(tile + 1);
      drain_copies();
    }
  }

  /// A lane takes the warp's group of one entry.
  CSAKIT_DEVICE void decode(uint32_t tile) const {
    const uint8_t* from = shared_.raw.entries[lane_index()] + warp_index() * kEntryGroup;
    uint8_t* to = shared_.row(tile, lane_index()) + column();
    if (warp_index() == kRopeGroup) {
      CSAKIT_UNROLL
      for (int i = 0; i < kTileRowBytes; i += 64) Words<16>::load(from + i).store(to + i);
      return;
    }
    const uint32_t exponent = shared_.raw.exponents[lane_index()][warp_index()];
    Words<4> codes[4];
    CSAKIT_UNROLL
    for (int i = 0; i < 4; ++i) codes[i] = Words<4>::load(from + 16 * i);
    if (__builtin_expect(exponent <= kLargestUsualExponent, 1)) {
      CSAKIT_UNROLL
      for (int i = 0; i < 4; ++i) decode_entry<true>(codes[i], exponent).store(to + 32 * i);
    } else {
      CSAKIT_UNROLL
      for (int i = 0; i < 4; ++i) decode_entry<false>(codes[i], exponent).store(to + 32 * i);
    }
  }

  /// Reads the warp's group of 16 entries of the tile two before. With `copies`, plain entries then take their place.
  CSAKIT_DEVICE void exchange(uint32_t thread, uint32_t tile, int step, bool copies, uint32_t (&values)[4][4]) const {
    const uint32_t column = thread / 32 * kTileRowBytes;
    const uint32_t first = 16 * step + thread % 32 / 8;
    const uint8_t* from[4];
    CSAKIT_UNROLL
    for (int i = 0; i < 4; ++i) from[i] = shared_.found.address(tile, first + 4 * i).data;
    const uint8_t* row = shared_.row(tile, 16 * step + thread % 16) + column + thread / 16 % 2 * 16;
    CSAKIT_UNROLL
    for (int i = 0; i < 4; ++i) {
      cute::SM75_U16x8_LDSM_T::copy(*reinterpret_cast<const cute::uint128_t*>(row + 32 * i), values[i][0], values[i][1],
                                    values[i][2], values[i][3]);
    }
    __syncwarp();
    if (!copies) return;
    const uint32_t offset = column + thread % 8 * 16;
    CSAKIT_UNROLL
    for (int i = 0; i < 4; ++i)
      copy_async<16>(shared_.row(tile, first + 4 * i) + offset, from[i] + offset, from[i] != nullptr);
  }

  CSAKIT_DEVICE void add(uint32_t tile, int step, const uint32_t (&values)[4][4], bool few_heads) {
    CSAKIT_UNROLL
    for (int weigher = 0; weigher < kWeighers; ++weigher) {
      if (weigher == kWeighers / 2 && few_heads) break;
      const auto weights = Words<4>::load(&shared_.weights[tile % 2][step][32 * weigher + lane_index()]);
      CSAKIT_UNROLL
      for (int i = 0; i < 8; ++i) {
        const uint32_t* pair = values[i / 2] + i % 2 * 2;
        warp_mma<DType::kBf16>(sums_[weigher] + 4 * i, weights.at, pair[0], pair[1]);
      }
    }
  }

  CSAKIT_DEVICE void rescale(const float (&of_heads)[kWideHeads]) {
    const float2 two = reinterpret_cast<const float2*>(of_heads)[lane_index()];
    if (__builtin_expect(__any_sync(kWholeWarp, two.x != 1 || two.y != 1), 0)) scale(of_heads);
  }

  CSAKIT_DEVICE void scale(const float (&of_heads)[kWideHeads]) {
    float factors[8];
    load_floats<8>(of_heads, DType::kF32, 8 * quad(), factors);
    CSAKIT_UNROLL
    for (int i = 0; i < 32 * kWeighers; ++i) sums_[i / 32][i % 32] *= factors[i / 32 * 2 + i / 2 % 2];
  }

  CSAKIT_DEVICE void store_partials(const Task& task) const {
    CSAKIT_UNROLL
    for (int i = 0; i < kWeighers; ++i)
      store_wide_partials(params_, task, task.first_head + 16 * i + quad(), warp_index(), sums_[i]);
  }

  CSAKIT_DEVICE void store_outputs(const Task& task) {
    scale(shared_.output_factors);
    if (params_.unrotate && warp_index() == kRopeGroup) {
      HeldQueries::Angles angles;
      angles.load(params_.angles(task.token));
      CSAKIT_UNROLL
      for (int i = 0; i < 16 * kWeighers; ++i) turn_pairs<2>(sums_[i / 16] + i % 16 * 2, angles.of[i % 16 / 2], -1);
    }
    CSAKIT_UNROLL
    for (int i = 0; i < 16 * kWeighers; ++i) {
      const float* pair = sums_[i / 16] + i % 16 * 2;
      auto* row = reinterpret_cast<uint32_t*>(shared_.rows[i / 16 * 16 + i % 2 * 8 + quad()] + column());
      row[i % 16 / 2 * 4 + quarter()] = to_bf16_pair(pair[0], pair[1]);
    }
    __syncwarp();
    const int offset = column() + lane_index() % 8 * 16;
    const int first = lane_index() / 8;
    uint8_t* to = params_.output.row(task.token, task.first_head + first) + offset;
    CSAKIT_UNROLL
    for (int i = 0; i < kWideHeads; i += 4, to += 4 * params_.output.inner_stride) {
      const auto piece = Words<4>::load(shared_.rows[first + i] + offset);
      if (i < params_.heads - task.first_head - first) piece.store(to);
    }
  }

  const AttendParams& params_;
  const Lists& lists_;
  Shared& shared_;
  int32_t index_;
  float sums_[kWeighers][32] = {};
};

__global__ void __launch_bounds__(kThreads, 1)
    wide_attention_kernel(const __grid_constant__ AttendParams params, const __grid_constant__ Lists plain,
                          int processors) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  const Task task = Task::number<kWideHeads>(blockIdx.x, params);
  if (task.splits == 0) return;
  if (thread_index() == 0)
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&shared.meeting)), "n"(kThreads) : "memory");
  __syncthreads();
  if (uniform(warp_index()) >= kGroups) {
    weigh_task(params, task, shared, processors);
  } else if (uniform<int>(params.reads_plain()) != 0) {
    Summer<Format::kBf16>(params, plain, shared).run();
  } else {
    Summer<Format::kFp8>(params, params.lists, shared).run();
  }
}

}  // namespace

template <>
void launch_wide_attention<kTarget>(const AttendParams& params, const Lists& plain, const Context& context) {
  static_assert(sizeof(Shared) <= kSharedBytes);

  launch_kernel(wide_attention_kernel, {Task::count<kWideHeads>(params), kThreads, sizeof(Shared)}, context, params,
                plain, multiprocessors(context));
}

}  // namespace csakit
