// Maths:   one kernel pools projected rows into entries and the next finishes them. Either can also update a ring.
// Traffic: each row of a window is read once; bound by memory in a prefill and by latency in a decode.
// Threads: a thread pools two channels of one piece of a window. Where a window has 16 pieces, a block takes 32
//          channels of them all. A block finishes one 512-wide entry or four 128-wide ones. The last blocks copy to the
//          ring.
//
// A step's plan serves every layer, so it is nearly always older than the kernel ahead. Threads therefore read their
// record and form their addresses before they wait for that kernel. They then read the record again along with the
// data, and start over if it has changed. No record leads outside the arguments, so a wrong guess only costs time.
#include "compress/gpu.cuh"
#include "compress/pool_jobs.cuh"
#include "cuda/items.cuh"
#include "cuda/usual.cuh"

namespace csakit {
namespace {

constexpr int kThreads = 128;
constexpr int kLongPieces = 128 / kPieceRows;
constexpr int kLongChannels = 32;

constexpr int threads_for(int pieces) { return pieces == 1 ? kThreads : pieces * kLongChannels / 2; }

/// One compressor's part of a launch.
struct Part {
  PlanView plan;
  BranchParams branch;
  Segments segments;
  int records = 0;       ///< To pool: of the events or, without them, of the online writes.
  int teams = 0;         ///< Team t pools records t, t + `teams` and so on, at most 32 of them.
  int first_copier = 0;  ///< The first block that copies.
  int copies = 0;
  bool events = false, online_writes = false;
  bool releases_early = false;
  bool shared_teams = false;  ///< Whether any team has several records.

  CSAKIT_HD int width_bits() const { return branch.width == kEntryWidth ? 9 : 7; }
};

struct Parts {
  Part at[2];
};

/// One compressor with a ring, whose tensors are dense fp32.
template <int Ratio, int Width, bool Decode>
struct UsualPart {
  CSAKIT_HD static void fix(auto& part, const auto& fix) {
    constexpr int kRowBytes = (Ratio == 4 ? 16 : 8) * Width;
    auto& branch = part.branch;
    fix(part.plan.ratio, Ratio), fix(part.plan.decode, Decode), fix(part.plan.online, false);
    fix(part.segments.tile_tokens, 0), fix(part.online_writes, false);
    if (Ratio == 4) fix(part.shared_teams, false);
    fix(branch.width, Width), fix(branch.halves, Ratio == 4 ? 2 : 1);
    fix(branch.rows.dtype, DType::kF32), fix(branch.state.dtype, DType::kF32), fix(branch.pooled.dtype, DType::kF32);
    fix(branch.rows.stride, kRowBytes), fix(branch.state.inner_stride, kRowBytes);
    fix(branch.ape_row_stride, Width), fix(branch.ape_half_stride, Ratio * Width);
  }
};

/// A plan record of 8 or 16 bytes, read through L1, or the warps of a decode would queue at a few lines of L2.
struct alignas(16) Record {
  uint64_t words[2] = {UINT64_MAX, UINT64_MAX};  ///< Padding.

  CSAKIT_DEVICE static Record read(const void* address, bool wide) {
    Record record;
    if (wide) {
      asm volatile("ld.relaxed.cta.global.v2.u64 {%0, %1}, [%2];"
                   : "=l"(record.words[0]), "=l"(record.words[1])
                   : "l"(address)
                   : "memory");
    } else {
      asm volatile("ld.relaxed.cta.global.u64 %0, [%1];" : "=l"(record.words[0]) : "l"(address) : "memory");
    }
    return record;
  }

  CSAKIT_DEVICE bool operator==(const Record& other) const {
    return ((words[0] ^ other.words[0]) | (words[1] ^ other.words[1])) == 0;
  }

  /// Calls `body` with a plan that has this record in every place.
  CSAKIT_DEVICE auto decode(PlanView plan, const auto& body) const {
    alignas(16) uint8_t bytes[sizeof(words)];
    memcpy(bytes, words, sizeof(words));
    plan.events = plan.writes = Rows{bytes};
    return body(plan);
  }
};

/// A thread copies four channels of every field of a row.
CSAKIT_DEVICE void copy_row(const Part& part) {
  const PlanView& plan = part.plan;
  const BranchParams& branch = part.branch;
  const uint32_t task = (blockIdx.x - part.first_copier) * blockDim.x + threadIdx.x;
  const auto index = static_cast<int>(task >> (part.width_bits() - 2));
  const auto channel = static_cast<int>(4 * task & (branch.width - 1));
  if (index >= part.copies) return;
  const uint8_t* place = plan.decode ? plan.events.row(index) : plan.writes.row(index);
  PackedFloats<4> fields[4];
  uint8_t* to = nullptr;
  for (Record record = Record::read(place, false);;) {
    const Write write = record.decode(plan, [&](const PlanView& view) { return view.write(index); });
    const uint8_t* from = branch.rows.row(write.window.last_row) + channel * size_of(branch.rows.dtype);
    to = write ? branch.ring_slot<uint8_t>(write.slot) : nullptr;
    FollowPrevious{}(from, to == nullptr ? from : to);
    CSAKIT_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (to != nullptr && i < 2 * branch.halves)
        fields[i] = PackedFloats<4>::load(from, branch.rows.dtype, i * branch.width);
    }
    const Record guess = record;
    record = Record::read(place, false);
    if (record == guess) break;
  }
  if (to == nullptr) return;
  CSAKIT_UNROLL
  for (int i = 0; i < 4; ++i) {
    if (i >= 2 * branch.halves) break;
    Floats<4> values;
    fields[i].type = branch.rows.dtype;
    fields[i].unpack(values.v);
    store_floats<4>(to, branch.state.dtype, i * branch.width + channel, values.v);
  }
}

/// Two channels of a piece. Each row has one address, in the ring or the input, so no load waits for another.
template <int Halves, class State, class T>
class PieceReader {
 public:
  CSAKIT_DEVICE PieceReader(const BranchParams& branch, const Window& window, int first, int channel)
      : branch_(branch), bias_(branch.ape + (first * branch.ape_row_stride + channel)) {
    const auto before = [&](int k) { return (1U << clamped(k - first, 0, kPieceRows)) - 1; };
    present_ = before(window.end) - before(window.begin);
    old_ = before(window.first_new);
    CSAKIT_UNROLL
    for (int half = 0; half < Halves; ++half) {
      const int column = half * branch.width + channel;
      const auto* ring = branch.ring_row<uint8_t>(window, first + half * kRun);
      input_[half] = branch.rows.row(window.input_row(first + half * kRun)) + column * sizeof(T);
      ring_[half] = ring == nullptr ? input_[half] : ring + column * sizeof(State);
      if (ring == nullptr) present_ &= ~(old_ & ((1U << kRun) - 1) << half * kRun);
    }
  }

  CSAKIT_DEVICE void follow_previous() const {
    FollowPrevious{}(bias_, ring_[0], ring_[Halves - 1], input_[0], input_[Halves - 1]);
  }

  CSAKIT_DEVICE void load() {
    CSAKIT_UNROLL
    for (int i = 0; i < kPieceRows; ++i) {
      const bool wide = type_of(i) == DType::kF32;
      values_[i].words = {0, 0};
      scores_[i].words = {wide ? 0xFF800000U : 0xFF80FF80U, 0xFF800000U};  // Minus infinity.
      const int64_t stride = is_old(i) ? branch_.state.inner_stride : branch_.rows.stride;
      const uint8_t* row = (is_old(i) ? ring_[i / kRun] : input_[i / kRun]) + i % kRun * stride;
      if ((present_ >> i & 1U) == 0) continue;
      values_[i] = PackedFloats<2>::load(row, type_of(i), 0);
      scores_[i] = PackedFloats<2>::load(row, type_of(i), Halves * branch_.width);
    }
    CSAKIT_UNROLL
    for (int i = 0; i < kPieceRows; ++i) {
      biases_[i] = Floats<2>::load(bias_ + (i / kRun * branch_.ape_half_stride + i % kRun * branch_.ape_row_stride));
    }
  }

  CSAKIT_DEVICE Pooled<2> pool(bool online) {
    Piece<2, Halves> piece;
    CSAKIT_UNROLL
    for (int i = 0; i < kPieceRows; ++i) {
      values_[i].type = scores_[i].type = type_of(i);
      values_[i].unpack(piece.values[i].v), scores_[i].unpack(piece.scores[i].v);
    }
    return piece.template weigh<State, T>(online, [&](int i) { return biases_[i]; });
  }

 private:
  static constexpr int kRun = Piece<2, Halves>::kRun;

  CSAKIT_DEVICE bool is_old(int i) const { return (old_ >> i & 1U) != 0; }
  CSAKIT_DEVICE DType type_of(int i) const { return is_old(i) ? dtype_of<State>() : dtype_of<T>(); }

  const BranchParams& branch_;
  const float* bias_;
  const uint8_t *ring_[Halves], *input_[Halves];  ///< The first row of each half.
  uint32_t present_, old_;                        ///< A bit for each row.
  PackedFloats<2> values_[kPieceRows], scores_[kPieceRows];
  Floats<2> biases_[kPieceRows];
};

/// What a record leaves to be pooled here, if anything.
CSAKIT_DEVICE Job job_of(const Part& part, const Record& record, int index) {
  return record.decode(part.plan, [&](const PlanView& plan) {
    const Window window = plan.event(index);
    if (!part.online_writes || (part.events && window))
      return Job{part.segments.hold(window) ? Window{} : window, index};
    const Write write = plan.write(index);
    return Job{write.window, write.slot};
  });
}

template <int N>
CSAKIT_DEVICE void keep_mean(const Rows& pooled, int event, int channel, const Floats<N>& mean) {
  if (!pooled) return;
  if (pooled.dtype != DType::kF32) return store_floats<N>(pooled.row(event), pooled.dtype, channel, mean.v);
  bits_as<Words<N>>(mean).store_aligned(pooled.row<float>(event) + channel);
}

/// Merges the block's pieces, neighbours first. Four lanes share a channel, so that a warp ends with a sector.
template <class State>
CSAKIT_DEVICE void merge_pieces(const Part& part, const Job& job, int first_channel, const Pooled<2>& mine) {
  __shared__ __align__(8) float fields[3][kLongPieces][kLongChannels + 2];
  const auto put = [&](int field, const Floats<2>& values) {
    bits_as<Words<2>>(values).store_aligned(
        &fields[field][threadIdx.x / (kLongChannels / 2)][2 * threadIdx.x % kLongChannels]);
  };
  put(0, mine.max), put(1, mine.sum), put(2, mine.total);
  __syncthreads();
  if (thread_index() >= 4 * kLongChannels) return;
  const int column = warp_index() * 8 + lane_index() % 8;
  const auto piece = [&](int i) {
    const auto get = [&](int field) { return Floats<1>(fields[field][lane_index() / 8 * 4 + i][column]); };
    return Pooled<1>{get(0), get(1), get(2)};
  };
  Pooled<1> pooled = piece(0).merged(piece(1)).merged(piece(2).merged(piece(3)));
  CSAKIT_UNROLL
  for (int distance = 8; distance < 32; distance *= 2) {
    pooled =
        pooled.merged({pooled.max.partner(distance), pooled.sum.partner(distance), pooled.total.partner(distance)});
  }
  if (lane_index() >= 8) return;
  const int channel = first_channel + column;
  end_long_window<State>(part.branch, part.plan, job, channel, pooled,
                         [&](const Floats<1>& mean) { keep_mean(part.branch.pooled, job.target, channel, mean); });
}

/// An online decode has one new row, and so one piece with any weight.
template <int Ratio, int Pieces, class State, class T, class Usual>
__global__ void __launch_bounds__(threads_for(Pieces),
                                  (std::is_same_v<Usual, AnyOptions> ? 512 : 768) / threads_for(Pieces))
    pool_kernel(const __grid_constant__ Parts parts) {
  const Part part = assuming<Usual>(parts.at[std::is_same_v<Usual, AnyOptions> ? blockIdx.y : 0]);
  const BranchParams& branch = part.branch;
  if (!part.plan.decode && part.releases_early) release_next();
  if (block_index() >= part.first_copier) return copy_row(part);
  constexpr uint32_t kPairs = Pieces == 1 ? kThreads : kLongChannels / 2;
  const uint32_t pair = blockIdx.x * kPairs + threadIdx.x % kPairs;
  const auto team = static_cast<int>(pair >> (part.width_bits() - 1));
  const auto channel = static_cast<int>(2 * pair & (branch.width - 1));
  if (team >= part.teams) return;
  // Each lane looks at one of the team's records.
  const int index = team + (part.shared_teams ? lane_index() * part.teams : 0);
  const bool listed = !part.shared_teams || index < part.records;
  const uint8_t* place = (part.events ? part.plan.events : part.plan.writes).row(listed ? index : team);
  Record record = Record::read(place, true);
  uint32_t done = 0;
#pragma unroll 1
  while (true) {
    Job job = job_of(part, record, index);
    uint32_t waiting = job.window ? 1 : 0;
    if (part.shared_teams) {
      waiting = __ballot_sync(kWholeWarp, listed && job.window) & ~done;
      job = lane_value(job, __ffs(static_cast<int>(waiting)) - 1);
    }
    const int piece = Ratio == 4    ? 0
                      : Pieces == 1 ? job.window.begin / kPieceRows
                                    : static_cast<int>(threadIdx.x / kPairs);
    PieceReader<Ratio == 4 ? 2 : 1, State, T> reader(branch, job.window, piece * kPieceRows, channel);
    reader.follow_previous();
    if (waiting != 0) reader.load();
    __syncwarp();  // Or ptxas would wait for the record, and compare it, before it asked for the rows.
    const Record guess = record;
    record = Record::read(place, true);
    if (part.shared_teams ? __any_sync(kWholeWarp, record != guess) != 0 : record != guess) continue;
    if (waiting == 0) return;
    const Pooled<2> pooled = reader.pool(part.plan.online);
    const auto keep = [&](const Floats<2>& mean) { keep_mean(branch.pooled, job.target, channel, mean); };
    if constexpr (Ratio == 4) {
      keep(pooled.mean());
    } else if constexpr (Pieces == 1) {
      end_long_window<State>(branch, part.plan, job, channel, pooled, keep);
    } else {
      merge_pieces<State>(part, job, channel & -kLongChannels, pooled);
    }
    if ((waiting & (waiting - 1)) == 0) return;
    done |= waiting & (0 - waiting);
    if constexpr (Pieces > 1) __syncthreads();
  }
}

template <int Width, int N>
CSAKIT_DEVICE void finish_entry(const CompressParams& params, const BranchParams& branch) {
  constexpr int kLanes = greater(Width / N, 32);
  const int event = block_index() * (kThreads / kLanes) + static_cast<int>(threadIdx.x / kLanes);
  const auto lane = static_cast<int>(threadIdx.x % kLanes);
  if (event >= params.plan.event_count) return;
  const float* pooled = branch.pooled_scratch + int64_t{event} * Width;
  // The pooling or the projection has waited for whatever wrote the plan and the tables.
  const Window window = params.plan.event(event);
  if (!window) return wait_for_previous();
  const EntryWriter<Width, N> writer(params, branch, window, lane);
  FollowPrevious{}(pooled);
  writer.write(event, Row<Width, N>::load(pooled, DType::kF32, lane));
}

__global__ void __launch_bounds__(kThreads)
    entries_kernel(const __grid_constant__ CompressParams params, int first_copier, int copies) {
  release_next();
  const BranchParams& branch = params.branches[blockIdx.y];
  if (block_index() >= first_copier) {
    return copy_row(
        {.plan = params.plan, .branch = branch, .segments = {}, .first_copier = first_copier, .copies = copies});
  }
  branch.width == kEntryWidth ? finish_entry<kEntryWidth, 4>(params, branch)
                              : finish_entry<kIndexWidth, 8>(params, branch);
}

int widest(const CompressParams& params) { return greater(params.branches[0].width, params.branches[1].width); }

int copying_blocks(const CompressParams& params, int copies, int threads) {
  return static_cast<int>(ceil_div<int64_t>(int64_t{copies} * widest(params) / 4, threads));
}

/// About a team for each record that is likely to have work. Teams without any would crowd out those with some.
int teams_for(const RowsWork& work, int records, bool online_writes) {
  const PlanView& plan = work.params.plan;
  const bool projected = !work.params.hidden;
  if (online_writes || (plan.ratio == 4 && projected)) return records;
  constexpr int kFilling = 8;
  // Two short windows can cross from one segment to the next.
  const int likely = plan.tokens / (projected ? plan.ratio : work.segments.tile_tokens) * (plan.ratio == 4 ? 2 : 1);
  // Windows that cross segments come at even steps, which an odd number of teams spreads.
  return lesser(records, greater(greater(likely, kFilling), ceil_div(records, 32)) | 1);
}

template <int Ratio, int Pieces>
auto pool_kernel_for(const Part& part, bool alone) {
  auto* kernel = pool_kernel<Ratio, Pieces, float, float, AnyOptions>;
  const bool wide_state = part.branch.state.dtype == DType::kF32;
  if (part.branch.rows.dtype != DType::kF32) {
    return wide_state ? pool_kernel<Ratio, Pieces, float, uint16_t, AnyOptions>
                      : pool_kernel<Ratio, Pieces, uint16_t, uint16_t, AnyOptions>;
  }
  if (!wide_state) return pool_kernel<Ratio, Pieces, uint16_t, float, AnyOptions>;
  const auto choose = [&]<class Usual>() {
    if (alone) kernel = pool_kernel<Ratio, Pieces, float, float, Usual>;
  };
  using Decode = UsualPart<Ratio, kEntryWidth, true>;
  using Prefill = UsualPart<Ratio, kEntryWidth, false>;
  if constexpr (Ratio == 4) {
    with_usual<Decode, Prefill, UsualPart<4, kIndexWidth, true>, UsualPart<4, kIndexWidth, false>>(part, choose);
  } else if constexpr (Pieces > 1) {
    with_usual<Decode, Prefill>(part, choose);
  }
  return kernel;
}

/// Pools the events, makes the writes or does both. Means go to the scratch if the entries will be finished.
void pool(const RowsWork& work, const Context& context, bool events, bool writes, bool finishes) {
  const CompressParams& params = work.params;
  const PlanView& plan = params.plan;
  Part part{
      .plan = plan, .branch = {}, .segments = work.segments, .events = events, .online_writes = writes && plan.online};
  part.records = events ? plan.event_count : part.online_writes ? plan.write_count : 0;
  part.teams = teams_for(work, part.records, part.online_writes);
  part.releases_early = events && work.follows_projection;
  part.shared_teams = part.teams < part.records;
  part.copies = writes && !plan.online ? plan.write_count : 0;
  const int pieces = plan.ratio == 4 || (plan.online && plan.decode) ? 1 : kLongPieces;
  const int threads = threads_for(pieces);
  part.first_copier = static_cast<int>(ceil_div<int64_t>(int64_t{part.teams} * pieces * widest(params) / 2, threads));
  Parts parts{part, part};
  for (int i = 0; i < 2; ++i) {
    BranchParams& branch = parts.at[i].branch = params.branches[i];
    if (finishes)
      branch.pooled = {reinterpret_cast<uint8_t*>(branch.pooled_scratch), branch.width * int64_t{sizeof(float)}, 0,
                       DType::kF32};
  }
  const auto launch_for = [&](const Parts& chosen, int count) {
    const Part& lead = chosen.at[0];
    auto* kernel = plan.ratio == 4 ? pool_kernel_for<4, 1>(lead, count == 1)
                   : pieces == 1   ? pool_kernel_for<128, 1>(lead, count == 1)
                                   : pool_kernel_for<128, kLongPieces>(lead, count == 1);
    launch_kernel(kernel, {part.first_copier + copying_blocks(params, part.copies, threads), threads, 0, count},
                  context, chosen);
  };
  const int count = params.branch_count;
  if (count == 1 || params.branches[0].state.dtype == params.branches[1].state.dtype) return launch_for(parts, count);
  for (const Part& alone : parts.at) launch_for({alone, alone}, 1);
}

}  // namespace

template <>
void launch<kTarget>(const RowsWork& work, const Context& context) {
  const CompressParams& params = work.params;
  const PlanView& plan = params.plan;
  const bool finishes = params.hidden || params.branches[0].stores || params.branches[1].stores;
  pool(work, context, true, plan.decode, finishes);
  if (finishes) {
    const int first_copier = ceil_div(plan.event_count, widest(params) == kEntryWidth ? 1 : kThreads / 32);
    const int copies = plan.decode || plan.online ? 0 : plan.write_count;
    const Grid grid{first_copier + copying_blocks(params, copies, kThreads), kThreads, 0, params.branch_count};
    launch_kernel(entries_kernel, grid, context, params, first_copier, copies);
  }
  if (!plan.decode && (plan.online || !finishes)) pool(work, context, false, true, finishes);
}

}  // namespace csakit
