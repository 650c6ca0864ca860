// Maths:   ends a decode. Each token's parts add up to a row, which goes to the state and into the window that it may
//          close, whose entry is finished here.
// Traffic: the parts come from L2; bound by latency. The projection releases this kernel, or opens its gate, only once
//          all before it have ended. So the plan, the state and what an entry needs are read while it runs, and one
//          round of loads is left.
// Threads: a block copies a token's row, and another closes its window. A ring's window of 128 rows takes a block for
//          every 32 channels instead, and the last of them to arrive finishes the entry.
#include "compress/parted_row.cuh"
#include "cuda/gate.cuh"
#include "cuda/usual.cuh"

namespace csakit {
namespace {

constexpr int kThreads = 128;
static_assert(kMostFlags == kThreads && Gate::kPairs == kThreads, "a thread watches each");
static_assert(kMostFlags < Gate::kFirstCounter && Gate::kFirstCounter + 2 * Gate::kPairs <= kCountersPerBranch);
constexpr int kLongRatio = 128;
constexpr int kLongPieces = kLongRatio / kPieceRows;
constexpr int kLongChannels = 32;

enum class Kind : uint8_t { kShortRing, kLongRing, kOnline };

struct DecodeWork {
  CompressParams params;
  int parts[2] = {1, 1};            ///< By branch.
  int first_token = 0, tokens = 0;  ///< Of this launch.
  int teams = 0;                    ///< Team t closes the long windows of tokens t, t + `teams` and so on, at most 32.
  int first_copier = 0;
  int first_branch = 0;
  int flags = 0;  ///< To wait for, in place of the kernel ahead.
};

/// A piece of a decode's window, with the bias added to its scores. The new row has only the bias as yet.
template <int N, int Halves>
CSAKIT_DEVICE Piece<N, Halves> old_piece(const BranchParams& branch, const Window& window, int first, int channel) {
  constexpr int kRun = Piece<N, Halves>::kRun;
  const float* ape = branch.ape + (first * branch.ape_row_stride + channel);
  Floats<N> biases[kPieceRows];
  CSAKIT_UNROLL
  for (int i = 0; i < kPieceRows; ++i) {
    biases[i] = Floats<N>::load(ape + (i / kRun * branch.ape_half_stride + i % kRun * branch.ape_row_stride));
  }
  Piece<N, Halves> piece;
  piece.load_old(branch, window, first, channel);
  if (Halves == 2 || first + kPieceRows == window.end) piece.scores[kPieceRows - 1] = Floats<N>(0);
  CSAKIT_UNROLL
  for (int i = 0; i < kPieceRows; ++i) piece.scores[i] = piece.scores[i] + biases[i];
  return piece;
}

/// Pools the last such piece with the new row, which is rounded as the ring will hold it.
template <int N, int Halves>
CSAKIT_DEVICE Pooled<N> closed(Piece<N, Halves> piece, Floats<N> value, Floats<N> score, DType ring) {
  if (ring != DType::kF32) value = value.rounded(DType::kBf16), score = score.rounded(DType::kBf16);
  piece.values[kPieceRows - 1] = value;
  piece.scores[kPieceRows - 1] = score + piece.scores[kPieceRows - 1];
  return Pooled<N>::of(piece.values, piece.scores);
}

/// One branch's blocks.
template <Kind K, int Width>
class Decode {
 public:
  CSAKIT_DEVICE Decode(const DecodeWork& work, int index)
      : work_(work), plan_(work.params.plan), branch_(work.params.branches[index]), parts_(work.parts[index]) {}

  CSAKIT_DEVICE void run() const {
    const int token = work_.first_token + block_index();
    if constexpr (K == Kind::kOnline) return join_online(token);
    if (block_index() >= work_.first_copier) return copy(token - work_.first_copier);
    if constexpr (K == Kind::kShortRing) close_short(token);
    if constexpr (K == Kind::kLongRing) close_long_ones();
  }

 private:
  static constexpr int kOwn = Width / kThreads;  ///< A thread's channels, where a block takes them all.
  static constexpr int kHalves = K == Kind::kShortRing ? 2 : 1;
  static constexpr int kFinished = Width == kEntryWidth ? 4 : 8;
  using Writer = EntryWriter<Width, kFinished>;

  CSAKIT_DEVICE static int own_channel() { return kOwn * thread_index(); }

  template <int N>
  CSAKIT_DEVICE PartedRow<N> parted_row(int token, int channel) const {
    return {plan_, branch_, parts_, token, channel};
  }

  /// Every thread of the block calls. The projection released this kernel, so all of its blocks are running or done.
  CSAKIT_DEVICE void await_rows() const {
    if (work_.flags == 0) return wait_for_previous();
    while (thread_index() < work_.flags && !is_raised(branch_.counters + thread_index())) {
    }
    __syncthreads();
  }

  /// Every block's last warp calls, once the block has no more use for the flags. The last to do so lowers them.
  CSAKIT_DEVICE void pass_flags() const {
    if (work_.flags == 0 || warp_index() != kThreads / 32 - 1) return;
    const bool last = lane_index() == 0 && atomicInc(branch_.counters + kMostFlags, gridDim.x - 1) == gridDim.x - 1;
    if (__any_sync(kWholeWarp, last) != 0) Words<4>{}.store(branch_.counters + 4 * lane_index());
  }

  CSAKIT_DEVICE void copy(int token) const {
    const auto row = parted_row<kOwn>(token, own_channel());
    const Write write = plan_.write(token);
    uint8_t* to = write ? branch_.ring_slot<uint8_t>(write.slot) : nullptr;
    const DType type = branch_.state.dtype;
    await_rows();
    pass_flags();
    if (to == nullptr) return;
    Floats<kOwn> fields[2 * kHalves];
    CSAKIT_UNROLL
    for (int i = 0; i < 2 * kHalves; ++i) fields[i] = row.at(i * Width);
    CSAKIT_UNROLL
    for (int i = 0; i < 2 * kHalves; ++i) {
      const int column = i * Width + own_channel();
      type == DType::kF32 ? fields[i].store(reinterpret_cast<float*>(to) + column)
                          : fields[i].store(reinterpret_cast<uint16_t*>(to) + column);
    }
  }

  CSAKIT_DEVICE void close_short(int token) const {
    const Window window = plan_.event(token);
    if (!window) return pass_flags();
    const auto row = parted_row<kOwn>(token, own_channel());
    const Writer writer(work_.params, branch_, window, thread_index());
    const auto piece = old_piece<kOwn, 2>(branch_, window, 0, own_channel());
    await_rows();
    finish(writer, token, closed(piece, row.at(Width), row.at(3 * Width), branch_.state.dtype).mean());
    pass_flags();
  }

  /// An online state takes one row, which may close its group.
  CSAKIT_DEVICE void join_online(int token) const {
    const Window event = plan_.event(token);
    const Write write = plan_.write(token);
    const Job job = event ? Job{event, token} : Job{write.window, write.slot};
    if (!job.window) return wait_for_previous();
    const auto row = parted_row<kOwn>(token, own_channel());
    const Writer writer(work_.params, branch_, job.window, thread_index());
    const auto bias = Floats<kOwn>::load(branch_.ape_row(job.window.begin) + own_channel());
    Piece<kOwn, 1> piece;
    piece.clear();
    wait_for_previous();
    piece.values[0] = row.at(0), piece.scores[0] = row.at(Width) + bias;
    Floats<kOwn> mean(0);
    with_state_type(branch_, [&]<class State>(State /*tag*/) {
      end_long_window<State>(branch_, plan_, job, own_channel(), Pooled<kOwn>::of(piece.values, piece.scores),
                             [&](const Floats<kOwn>& result) { mean = result; });
    });
    if (event) finish(writer, token, mean);
  }

  /// From each thread's own channels.
  CSAKIT_DEVICE void finish(const Writer& writer, int token, const Floats<kOwn>& mean) const {
    if constexpr (kOwn == kFinished) {
      writer.write(token, {{mean.v[0], mean.v[1], mean.v[2], mean.v[3]}, own_channel()});
    } else {
      __shared__ __align__(16) float pooled[Width];
      mean.store(pooled + own_channel());
      __syncthreads();
      if (warp_index() == 0) writer.write(token, Row<Width, kFinished>::load(pooled, DType::kF32, lane_index()));
    }
  }

  CSAKIT_DEVICE void close_long_ones() const {
    constexpr int kSlices = Width / kLongChannels;
    const int team = block_index() / kSlices;
    if (team >= work_.teams) return;
    // Each lane looks at one of the team's tokens.
    const int place = team + lane_index() * work_.teams;
    const Window mine = place < work_.tokens ? plan_.event(work_.first_token + place) : Window{};
#pragma unroll 1
    for (uint32_t waiting = __ballot_sync(kWholeWarp, static_cast<bool>(mine)); waiting != 0; waiting &= waiting - 1) {
      const int lane = __ffs(static_cast<int>(waiting)) - 1;
      close_long(team + lane * work_.teams, lane_value(mine, lane), block_index() % kSlices * kLongChannels);
    }
  }

  /// Eight threads pool each piece but the last. The first warp, with a lane to a channel, merges them into the four
  /// subtrees that the last piece will meet.
  CSAKIT_DEVICE void close_long(int place, const Window& window, int first_channel) const {
    __shared__ __align__(16) float pieces[3][kLongPieces][kLongChannels];
    __shared__ __align__(16) float open[2][kPieceRows][kLongChannels];
    const int token = work_.first_token + place;
    const int channel = first_channel + lane_index();
    const int number = thread_index() / 8;
    const int quad = thread_index() % 8 * 4;
    const auto old = old_piece<4, 1>(branch_, window, number * kPieceRows, first_channel + quad);
    if (number == kLongPieces - 1) {
      CSAKIT_UNROLL
      for (int i = 0; i < kPieceRows; ++i)
        old.values[i].store(&open[0][i][quad]), old.scores[i].store(&open[1][i][quad]);
    }
    const Pooled<4> mine = Pooled<4>::of(old.values, old.scores);
    mine.max.store(&pieces[0][number][quad]);
    mine.sum.store(&pieces[1][number][quad]);
    mine.total.store(&pieces[2][number][quad]);
    const Writer writer(work_.params, branch_, window, thread_index());
    __syncthreads();

    float* pooled = branch_.pooled_scratch + int64_t{token} * Width;
    bool finishes = false;
    if (warp_index() == 0) {
      const auto row = parted_row<1>(token, channel);
      const Pooled<1> subtrees[] = {merged<14, 1>(pieces), merged<12, 2>(pieces), merged<8, 4>(pieces),
                                    merged<0, 8>(pieces)};
      Piece<1, 1> last;
      CSAKIT_UNROLL
      for (int i = 0; i < kPieceRows; ++i) {
        last.values[i] = Floats<1>(open[0][i][lane_index()]), last.scores[i] = Floats<1>(open[1][i][lane_index()]);
      }
      wait_for_previous();
      Pooled<1> all = closed(last, row.at(0), row.at(Width), branch_.state.dtype);
      CSAKIT_UNROLL
      for (const Pooled<1>& subtree : subtrees) all = all.merged(subtree);
      all.mean().store(pooled + channel);
      __syncwarp();
      finishes = lane_index() == 0 && arrive_last(branch_.counters + place, Width / kLongChannels);
    }
    if (__syncthreads_or(finishes) == 0) return;
    writer.write(token, Row<Width, kFinished>::load(pooled, DType::kF32, thread_index()));
  }

  template <int First, int Count>
  CSAKIT_DEVICE static Pooled<1> merged(const float (&pieces)[3][kLongPieces][kLongChannels]) {
    if constexpr (Count == 1) {
      const auto field = [&](int i) { return Floats<1>(pieces[i][First][lane_index()]); };
      return {field(0), field(1), field(2)};
    } else {
      return merged<First, Count / 2>(pieces).merged(merged<First + Count / 2, Count / 2>(pieces));
    }
  }

  const DecodeWork& work_;
  const PlanView& plan_;
  const BranchParams& branch_;
  int parts_;
};

/// fp32 state and FP8 caches. Branch 0 is the 512-wide one, and branch 1 the other.
template <int Ratio, int Index>
struct UsualBranch {
  static constexpr int kWidth = Index == 0 ? kEntryWidth : kIndexWidth;

  CSAKIT_HD static void fix(auto& work, const auto& fix) {
    constexpr EntryLayout kLayout = layout_of(Format::kFp8, kWidth);
    constexpr int kHalves = Ratio == 4 ? 2 : 1;
    auto& params = work.params;
    auto& branch = params.branches[Index];
    fix(params.rounding, Rounding::kServing);
    fix(params.plan.ratio, Ratio), fix(params.plan.decode, true), fix(params.plan.online, false);
    fix(params.plan.events.stride, 16);
    fix(branch.width, kWidth), fix(branch.halves, kHalves), fix(branch.stores, true), fix(branch.pooled.data, nullptr);
    fix(branch.state.dtype, DType::kF32), fix(branch.state.inner_stride, 8 * kHalves * kWidth);
    fix(branch.cache.format, Format::kFp8);
    fix(branch.cache.layout.data_bytes, kLayout.data_bytes), fix(branch.cache.layout.scale_bytes, kLayout.scale_bytes);
  }
};

template <Kind K, bool Usual>
__global__ void __launch_bounds__(kThreads, K == Kind::kLongRing ? 3 : 4)
    decode_kernel(const __grid_constant__ DecodeWork work) {
  const Gate gate = K == Kind::kShortRing ? work.params.gate : Gate{};
  const bool rest = work.params.share == Share::kRest;
  if (gate.words != nullptr && rest && block_index() == 0) await_closed(gate);
  release_next();
  if (gate.words != nullptr && !rest) pass_gate(gate, GateSide::kCompressor);
  const auto run_usual = [&]<int Index>() {
    using Options = UsualBranch<K == Kind::kShortRing ? 4 : kLongRatio, Index>;
    const DecodeWork fixed = assuming<Options>(work);
    Decode<K, Options::kWidth>(fixed, Index).run();
  };
  const int index = work.first_branch + static_cast<int>(blockIdx.y);
  if constexpr (!Usual) {
    work.params.branches[index].width == kEntryWidth ? Decode<K, kEntryWidth>(work, index).run()
                                                     : Decode<K, kIndexWidth>(work, index).run();
  } else if (K == Kind::kLongRing || index == 0) {
    run_usual.template operator()<0>();
  } else {
    run_usual.template operator()<1>();
  }
  // One waiting thread keeps the grid from ending before the kernel ahead of it.
  if (rest && block_index() == 0 && thread_index() == 0) wait_for_previous();
}

}  // namespace

template <>
void end_decode<kTarget>(const CompressParams& params, const Tiling& tiling, const Context& context) {
  const int tokens = params.plan.tokens;
  DecodeWork work{
      .params = params, .parts = {tiling.parts[0], tiling.parts[1]}, .tokens = tokens, .first_copier = tokens};
  const int branches = params.share == Share::kAll ? params.branch_count : 1;
  const auto launch_with = [&](auto* kernel, int copiers) {
    // Shared memory is asked for so that the kernel divides a multiprocessor's memory as its neighbours do.
    launch_kernel(kernel, {work.first_copier + copiers, kThreads, 16, branches}, context, work);
  };
  if (params.plan.online) return launch_with(decode_kernel<Kind::kOnline, false>, 0);
  if (params.plan.ratio == 4) {
    if (params.share != Share::kAll) {
      work.first_branch = params.share == Share::kFirst ? 1 : 0;
      work.flags = tiling.blocks(params, work.first_branch) * ceil_div(tokens, tiling.tokens);
    } else if (branches == 1 && params.branches[0].width == kIndexWidth) {
      work.params.branches[1] = params.branches[0], work.parts[1] = work.parts[0], work.first_branch = 1;
    }
    const bool usual = (work.first_branch == 1 || is_usual<UsualBranch<4, 0>>(work)) &&
                       (work.first_branch + branches == 1 || is_usual<UsualBranch<4, 1>>(work));
    return launch_with(usual ? decode_kernel<Kind::kShortRing, true> : decode_kernel<Kind::kShortRing, false>, tokens);
  }
  const bool usual = params.branch_count == 1 && is_usual<UsualBranch<kLongRatio, 0>>(work);
  auto* kernel = usual ? decode_kernel<Kind::kLongRing, true> : decode_kernel<Kind::kLongRing, false>;
  // Each token of a launch has a counter.
  const int slices = greater(params.branches[0].width, params.branches[1].width) / kLongChannels;
  for (; work.first_token < tokens; work.first_token += kCountersPerBranch) {
    work.tokens = lesser(tokens - work.first_token, kCountersPerBranch);
    // Few tokens close a window, unless the requests move in step. An odd number of teams spreads regular patterns.
    work.teams = lesser(work.tokens, clamped<int>(work.tokens / 8, 7, 17) | 1);
    work.first_copier = work.teams * slices;
    launch_with(kernel, work.tokens);
  }
}

}  // namespace csakit
