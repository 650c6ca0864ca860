// Attention for blocks of 64 heads, on wgmma.
//
// Maths:   for each tile of 64 entries E: logits = Q E^T, then sums = sums * rescale + weights E.
// Traffic: 584 B an FP8 entry, decoded once into shared memory. A tile's products take 2048 cycles, and moving its
//          300 KB through shared memory 2400.
// Threads: a block for each multiprocessor, which takes tasks in turn. One warpgroup loads queries and entries. The
//          leader makes the logits and the weights, and sums the first 256 channels; the follower sums the others.
//          Thread i of the leader hands its weights to thread i of the follower.
#include "attend/gpu.cuh"
#include "cuda/wgmma.cuh"

namespace csakit {
namespace {

constexpr int kTile = 64;
constexpr int kTeam = 128;
constexpr int kHalfGroups = kGroups / 2;
constexpr int kGroupBytes = 64 * kTileRowBytes;

struct Shared {
  uint8_t queries[kGroups][kGroupBytes];
  uint8_t entries[2][kGroups][kGroupBytes];
  uint8_t outgoing[8][16 * kTileRowBytes];  ///< Each warp gathers whole lines of the output here.
  struct Stage {
    uint4 weights[4][kTeam];
    float rescales[kWideHeads];
    float output_factors[kWideHeads];  ///< With a task's last tile.
    alignas(8) uint16_t present[4];
    bool last;
  } stages[2];
};

// One side arrives at each of these, and the other waits. A stage's barriers are numbered from its own.
__device__ constexpr Handover<2 * kTeam> kFilled{1}, kWeighed{3}, kQueriesLoaded{5}, kQueriesUsed{6};
__device__ constexpr Handover<3 * kTeam> kEmptied{7};

/// What an absent entry reads, which spares the loader a branch.
alignas(16) __device__ const uint8_t kNoEntry[layout_of(Format::kFp8, kEntryWidth).data_bytes] = {};

CSAKIT_DEVICE int team_thread() { return static_cast<int>(threadIdx.x % kTeam); }
/// A thread has the rows `team_row()` and `team_row() + 8` of the 64, be they heads or entries.
CSAKIT_DEVICE int team_row() { return static_cast<int>(threadIdx.x % kTeam / 32 * 16 + threadIdx.x % 32 / 4); }
CSAKIT_DEVICE int quarter() { return static_cast<int>(threadIdx.x % 4); }

template <Format F>
class Loader {
 public:
  CSAKIT_DEVICE Loader(const AttendParams& params, Shared& shared) : params_(params), shared_(shared) {}

  CSAKIT_DEVICE void run() {
    for (uint32_t i = blockIdx.x; i < Task::count(params_); i += gridDim.x) {
      load(Task::number<kWideHeads>(i, params_), i == blockIdx.x);
    }
    // Leaves no arrival unmatched.
    kQueriesUsed.wait();
    if (tiles_ >= 2) kEmptied[tiles_ % 2].wait();
    kEmptied[(tiles_ + 1) % 2].wait();
  }

 private:
  /// A thread's part of an FP8 entry.
  struct Coded {
    Words<4> codes[kRopeGroup];
    Words<8> rotary;
    Words<2> exponents;
  };

  /// A task has at least one tile. Its first overlaps the end of the task before, and so does not wait for the queries.
  CSAKIT_DEVICE void load(const Task& task, bool first_task) {
    const int stride = params_.partials.splits * kTile;
    // A lane looks up one of its quad's two entries, a tile ahead of reading it.
    int slot = task.split * kTile + team_row() + quarter() % 2 * 8;
    const int32_t first_index = params_.lists.index(task.token, slot);
    int32_t index = params_.lists.index(task.token, slot + stride);
    const TokenLists lists(params_.lists, task.token);
    if (first_task) start_queries(task);
    const float* angles = params_.angles(task.token);
    EntryAddress next = lists.address(slot, first_index);
    Coded coded[2];
    read(next, 0, coded[0]), read(next, 1, coded[1]);
    for (bool first = true, last = false; !last; first = false) {
      const EntryAddress current = next;
      const uint32_t present = __reduce_or_sync(kWholeWarp, current.data != nullptr ? 1U << (slot & 15) : 0);
      slot += stride;
      last = (slot & -kTile) >= lists.slots();
      next = lists.address(slot, index);
      index = params_.lists.index(task.token, slot + stride);
      const uint32_t stage = tiles_ % 2;
      if (tiles_++ >= 2) kEmptied[stage].wait();
      if (lane_index() == 0) shared_.stages[stage].present[team_thread() / 32] = static_cast<uint16_t>(present);
      if (team_thread() == 0) shared_.stages[stage].last = last;
      // Registers are filled again as soon as they are free, so that loads are always in flight.
      fill(stage, current, 0, coded[0]);
      read(next, 0, coded[0]);
      fill(stage, current, 1, coded[1]);
      if constexpr (F == Format::kBf16) drain_copies();
      kFilled[stage].arrive();
      read(next, 1, coded[1]);
      if (!first) continue;
      if (!first_task) kQueriesUsed.wait(), start_queries(task);
      finish_queries(angles);
    }
  }

  CSAKIT_DEVICE static EntryAddress entry_of(const EntryAddress& found, int side) {
    return lane_value(found, lane_index() / 4 * 4 + side);
  }

  CSAKIT_DEVICE static void read(const EntryAddress& found, int side, Coded& coded) {
    if constexpr (F == Format::kFp8) {
      const EntryAddress entry = entry_of(found, side);
      const uint8_t* from = entry.data != nullptr ? entry.data : kNoEntry;
      const auto* codes = reinterpret_cast<const uint4*>(from + quarter() * 16);
      const auto* rotary = reinterpret_cast<const uint4*>(from + kRopeGroup * kEntryGroup + quarter() * 32);
      coded.exponents =
          bits_as<Words<2>>(__ldcg(reinterpret_cast<const uint2*>(entry.data != nullptr ? entry.scales : kNoEntry)));
      CSAKIT_UNROLL
      for (int group = 0; group < kRopeGroup; ++group)
        coded.codes[group] = bits_as<Words<4>>(__ldcg(codes + 4 * group));
      const uint4 pieces[2] = {__ldcg(rotary), __ldcg(rotary + 1)};
      memcpy(&coded.rotary, pieces, sizeof(pieces));
    }
  }

  CSAKIT_DEVICE void fill(uint32_t stage, const EntryAddress& found, int side, const Coded& coded) const {
    const int row = team_row() + 8 * side;
    if constexpr (F == Format::kFp8) {
      const auto excess = [](uint32_t bytes) {
        return ((bytes & 0x7F7F7F7FU) + (0xFF - kLargestUsualExponent) * 0x01010101U) & bytes & 0x80808080U;
      };
      if (__builtin_expect((excess(coded.exponents.at[0]) | excess(coded.exponents.at[1]) << 8) == 0, 1)) {
        decode<true>(stage, row, coded);
      } else {
        decode<false>(stage, row, coded);
      }
    } else {
      const uint8_t* data = entry_of(found, side).data;
      CSAKIT_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        copy_line(shared_.entries[stage][group], row, data + group * kTileRowBytes, data != nullptr);
      }
    }
  }

  template <bool Usual>
  CSAKIT_DEVICE void decode(uint32_t stage, int row, const Coded& coded) const {
    uint8_t* first = shared_.entries[stage][0] + tile_offset(row, 2 * quarter());
    uint8_t* second = shared_.entries[stage][0] + tile_offset(row, 2 * quarter() + 1);
    CSAKIT_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      const uint32_t exponent = __byte_perm(coded.exponents.at[group / 4], 0, 0x4440 + group % 4);
      const Words<8> values =
          group == kRopeGroup ? coded.rotary : decode_entry<Usual>(coded.codes[group % kRopeGroup], exponent);
      Words<4> pieces[2];
      memcpy(pieces, &values, sizeof(values));
      pieces[0].store(first + group * kGroupBytes);
      pieces[1].store(second + group * kGroupBytes);
    }
  }

  /// The piece that a lane of a quad takes first or second. Neighbouring quads start in different halves of the banks.
  CSAKIT_DEVICE static int piece_of(int turn) { return (4 * turn + quarter()) ^ (team_row() % 2 * 4); }

  CSAKIT_DEVICE static void copy_line(uint8_t* tile, int row, const uint8_t* line, bool valid) {
    CSAKIT_UNROLL
    for (int turn = 0; turn < 2; ++turn) {
      copy_async<16>(tile + tile_offset(row, piece_of(turn)), line + piece_of(turn) * 16, valid);
    }
  }

  CSAKIT_DEVICE void start_queries(const Task& task) const {
    CSAKIT_UNROLL
    for (int side = 0; side < 2; ++side) {
      const int row = team_row() + 8 * side;
      const uint8_t* query = params_.queries.row(task.token, lesser(task.first_head + row, params_.heads - 1));
      CSAKIT_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        copy_line(shared_.queries[group], row, query + group * kTileRowBytes, true);
      }
    }
  }

  /// A thread turns the pieces that it copied.
  CSAKIT_DEVICE void finish_queries(const float* angles) const {
    if (params_.rotate) {
      float mine[2][8];
      CSAKIT_UNROLL
      for (int turn = 0; turn < 2; ++turn) load_floats<8>(angles, DType::kF32, 8 * piece_of(turn), mine[turn]);
      drain_copies();
      CSAKIT_UNROLL
      for (int i = 0; i < 4; ++i) {
        uint8_t* piece = shared_.queries[kRopeGroup] + tile_offset(team_row() + i / 2 * 8, piece_of(i % 2));
        rotated(Words<4>::load(piece), mine[i % 2]).store(piece);
      }
    }
    drain_copies();
    kQueriesLoaded.arrive();
  }

  const AttendParams& params_;
  Shared& shared_;
  uint32_t tiles_ = 0;
};

/// One warpgroup's half of the channels of a task's sums.
template <int Half>
class Sums {
 public:
  CSAKIT_DEVICE void add(const Shared& shared, uint32_t stage, const uint32_t (&weights)[4][4],
                         const float (&rescales)[2], bool first) {
    if (!first && __any_sync(kWholeWarp, rescales[0] != 1 || rescales[1] != 1)) {
      CSAKIT_UNROLL
      for (int i = 0; i < kTeam; ++i) sums_[i] *= rescales[i / 2 % 2];
    }
    const TileSlab values = TileSlab::across(shared.entries[stage][Half * kHalfGroups], kGroupBytes);
    Product::begin(sums_);
    CSAKIT_UNROLL
    for (int step = 0; step < 4; ++step) {
      Product::add_transposed(sums_, weights[step], values + step * 16 * kTileRowBytes, step > 0 || !first);
    }
    Product::commit();
    Product::template wait<0>(sums_);
    kEmptied[stage].arrive();
  }

  CSAKIT_DEVICE void store(const AttendParams& params, Shared& shared, const Task& task, const float (&factors)[2],
                           const float* angles) {
    if (params.partials.splits > 1) return store_partial(params, task);
    float mine[16];
    const bool turns = Half == 1 && params.unrotate;
    if (turns) {
      CSAKIT_UNROLL
      for (int i = 0; i < 8; ++i) load_floats<2>(angles, DType::kF32, 8 * i + 2 * quarter(), mine + 2 * i);
    }
    uint8_t* outgoing = shared.outgoing[warp_index()];
    const int lane = lane_index();
    const int first_head = task.first_head + team_thread() / 32 * 16 + lane / 8;
    uint8_t* output = params.output.row(task.token, first_head) + Half * kHalfGroups * kTileRowBytes + lane % 8 * 16;
    CSAKIT_UNROLL
    for (int group = 0; group < kHalfGroups; ++group) {
      float* values = sums_ + 32 * group;
      CSAKIT_UNROLL
      for (int i = 0; i < 32; ++i) values[i] *= factors[i / 2 % 2];
      if (group == kHalfGroups - 1 && turns) {
        CSAKIT_UNROLL
        for (int i = 0; i < 16; ++i) turn_pairs<2>(values + 2 * i, mine + i / 2 * 2, -1);
      }
      __syncwarp();
      CSAKIT_UNROLL
      for (int i = 0; i < 4; ++i) {
        store_matrices(outgoing + tile_offset(lane % 16, 2 * i + lane / 16), bf16_codes<8>(values + 8 * i).at);
      }
      __syncwarp();
      CSAKIT_UNROLL
      for (int row = 0; row < 16; row += 4) {
        const auto piece = Words<4>::load(outgoing + tile_offset(row + lane / 8, lane % 8));
        if (first_head + row < params.heads)
          piece.store(output + row * params.output.inner_stride + group * kTileRowBytes);
      }
    }
  }

 private:
  using Product = Wgmma<cute::bfloat16_t, 256>;

  CSAKIT_DEVICE void store_partial(const AttendParams& params, const Task& task) const {
    CSAKIT_UNROLL
    for (int side = 0; side < 2; ++side) {
      const int head = task.first_head + team_row() + 8 * side;
      if (head >= params.heads) continue;
      float* row = params.partials.sums + params.partial(task.token, head, task.split) * kEntryWidth + Half * 256;
      CSAKIT_UNROLL
      for (int i = 0; i < 32; ++i) {
        reinterpret_cast<float2*>(row)[4 * i + quarter()] = {sums_[4 * i + 2 * side], sums_[4 * i + 2 * side + 1]};
      }
    }
  }

  typename Product::Sums sums_ = {};
};

class Leader {
 public:
  CSAKIT_DEVICE Leader(const AttendParams& params, Shared& shared) : params_(params), shared_(shared) {}

  CSAKIT_DEVICE void run() {
    Sums<0> sums;
    uint32_t stage = 0;
    for (uint32_t i = blockIdx.x; i < Task::count(params_); i += gridDim.x) {
      const Task task = Task::number<kWideHeads>(i, params_);
      begin(task);
      float factors[2];
      for (bool first = true, last = false; !last; first = false, stage ^= 1) {
        Shared::Stage& news = shared_.stages[stage];
        kFilled[stage].wait();
        publish_tile();  // Here, because in the loader it would wait for the loads in flight.
        last = news.last;
        const auto present = Words<2>::load(news.present);
        Logits::Sums logits;
        multiply(stage, logits);
        if (last) kQueriesUsed.arrive();
        uint32_t weights[4][4];
        float rescales[2];
        weigh(logits, present, weights, rescales);
        CSAKIT_UNROLL
        for (int step = 0; step < 4; ++step)
          news.weights[step][team_thread()] = {weights[step][0], weights[step][1], weights[step][2], weights[step][3]};
        if (last) close(task, factors);
        if (quarter() < 2) {
          const int row = team_row() + 8 * quarter();
          news.rescales[row] = quarter() == 0 ? rescales[0] : rescales[1];
          if (last) news.output_factors[row] = quarter() == 0 ? factors[0] : factors[1];
        }
        kWeighed[stage].arrive();
        sums.add(shared_, stage, weights, rescales, first);
      }
      sums.store(params_, shared_, task, factors, nullptr);
    }
  }

 private:
  using Logits = Wgmma<cute::bfloat16_t, kTile>;

  CSAKIT_DEVICE void begin(const Task& task) {
    CSAKIT_UNROLL
    for (int side = 0; side < 2; ++side) {
      sinks_[side] = params_.sink_of(lesser(task.first_head + team_row() + 8 * side, params_.heads - 1));
      softmaxes_[side] = {};
    }
    kQueriesLoaded.wait();
    float squares[2][2] = {};
    if (params_.normalize) {
#pragma unroll 2
      for (const uint8_t* tile : shared_.queries) {
        CSAKIT_UNROLL
        for (int i = 0; i < 4; ++i) {
          const auto piece = Words<4>::load(tile + tile_offset(team_row() + i / 2 * 8, 2 * quarter() + i % 2));
          squares[i / 2][i % 2] = add_squares(piece, squares[i / 2][i % 2]);
        }
      }
    }
    CSAKIT_UNROLL
    for (int side = 0; side < 2; ++side) {
      logit_factors_[side] = params_.logit_factor(sum_of_lanes<4>(squares[side][0] + squares[side][1]));
    }
  }

  CSAKIT_DEVICE void multiply(uint32_t stage, Logits::Sums& logits) const {
    const TileSlab queries = TileSlab::at(shared_.queries[0]);
    const TileSlab entries = TileSlab::at(shared_.entries[stage][0]);
    Logits::begin(logits);
    CSAKIT_UNROLL
    for (int step = 0; step < 4 * kGroups; ++step) {
      const uint32_t offset = step / 4 * kGroupBytes + step % 4 * 32;
      Logits::add(logits, queries + offset, entries + offset, step > 0);
    }
    Logits::commit();
    Logits::wait<0>(logits);
  }

  /// Logit i belongs to the head `i / 2 % 2` of the thread's two, and to the entry `i / 4 * 8 + 2 * quarter() + i % 2`.
  CSAKIT_DEVICE void weigh(Logits::Sums& logits, const Words<2>& present, uint32_t (&weights)[4][4],
                           float (&rescales)[2]) {
    CSAKIT_UNROLL
    for (int i = 0; i < 32; ++i) logits[i] *= logit_factors_[i / 2 % 2];
    if ((present.at[0] & present.at[1]) != ~0U) {
      CSAKIT_UNROLL
      for (int i = 0; i < 32; ++i) {
        if ((present.at[i / 16] >> 2 * quarter() & 1U << (i % 16 / 4 * 8 + i % 2)) == 0) logits[i] = -INFINITY;
      }
    }
    float tops[4] = {logits[0], logits[1], logits[2], logits[3]};
    CSAKIT_UNROLL
    for (int i = 4; i < 32; ++i) tops[i % 4] = fmaxf(tops[i % 4], logits[i]);
    CSAKIT_UNROLL
    for (int side = 0; side < 2; ++side) {
      rescales[side] = softmaxes_[side].raise(max_of_lanes<4>(fmaxf(tops[2 * side], tops[2 * side + 1])));
    }
    CSAKIT_UNROLL
    for (int i = 0; i < 16; ++i) {
      Softmax& softmax = softmaxes_[i % 2];
      const float first = two_to(logits[2 * i] - softmax.base);
      const float second = two_to(logits[2 * i + 1] - softmax.base);
      softmax.total += first + second;
      weights[i / 4][i % 4] = to_bf16_pair(first, second);
    }
  }

  CSAKIT_DEVICE void close(const Task& task, float (&factors)[2]) {
    CSAKIT_UNROLL
    for (int side = 0; side < 2; ++side) {
      softmaxes_[side].total = sum_of_lanes<4>(softmaxes_[side].total);
      const int head = task.first_head + team_row() + 8 * side;
      factors[side] = close_softmax(params_, task, head, softmaxes_[side], sinks_[side], quarter() == 0);
    }
  }

  const AttendParams& params_;
  Shared& shared_;
  Softmax softmaxes_[2];
  float logit_factors_[2], sinks_[2];
};

CSAKIT_DEVICE void follow(const AttendParams& params, Shared& shared) {
  Sums<1> sums;
  uint32_t stage = 0;
  for (uint32_t i = blockIdx.x; i < Task::count(params); i += gridDim.x) {
    const Task task = Task::number<kWideHeads>(i, params);
    const float* angles = params.angles(task.token);
    float factors[2];
    for (bool first = true, last = false; !last; first = false, stage ^= 1) {
      const Shared::Stage& news = shared.stages[stage];
      kWeighed[stage].wait();
      last = news.last;
      uint32_t weights[4][4];
      CSAKIT_UNROLL
      for (int step = 0; step < 4; ++step) {
        const uint4 piece = news.weights[step][team_thread()];
        memcpy(weights[step], &piece, sizeof(piece));
      }
      const float rescales[2] = {news.rescales[team_row()], news.rescales[team_row() + 8]};
      if (last) factors[0] = news.output_factors[team_row()], factors[1] = news.output_factors[team_row() + 8];
      sums.add(shared, stage, weights, rescales, first);
    }
    sums.store(params, shared, task, factors, angles);
  }
}

template <Format F>
__global__ void __launch_bounds__(3 * kTeam, 1) wide_attention_kernel(const __grid_constant__ AttendParams params) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared<kTileAlignment>());
  const int team = uniform(static_cast<int>(threadIdx.x / kTeam));
  follow_previous();
  if (team == 0) {
    set_registers<208, 168>();
    Leader(params, shared).run();
  } else if (team == 1) {
    set_registers<176, 168>();
    follow(params, shared);
  } else {
    set_registers<120, 168>();
    Loader<F>(params, shared).run();
  }
}

}  // namespace

void launch_wide_attention(const AttendParams& params, const Context& context) {
  constexpr int kBytes = kTileAlignment + sizeof(Shared);
  static_assert(kBytes <= kSharedBytes);
  const auto kernel =
      params.format == Format::kFp8 ? wide_attention_kernel<Format::kFp8> : wide_attention_kernel<Format::kBf16>;
  const int64_t blocks = lesser<int64_t>(Task::count(params), multiprocessors(context));
  launch_kernel(kernel, {blocks, 3 * kTeam, kBytes}, context, params);
}

}  // namespace csakit
