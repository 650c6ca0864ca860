// The kernel around `Scorer`, and the choice of its bundles and blocks from the shape of a call.
#include "cuda/gate.cuh"
#include "cuda/usual.cuh"
#include "select/scorer.cuh"

namespace csakit {
namespace {

/// Below this many rows, bundles are half as large: staging their queries in every block would outweigh the keys.
constexpr int kRowsForLargeBundles = 2048;

/// A decode step's keys: no bundles, and dense int32 lengths. Raw queries are one a request, which saves 0.2 us.
template <Format F, bool Raw>
struct UsualDecode {
  CSAKIT_HD static void fix(auto& call, const auto& fix) {
    constexpr int kDataBytes = layout_of(F, kIndexWidth).data_bytes;
    auto& params = call.params;
    fix(params.by_key, false), fix(params.clean, false);
    fix(call.schedule.bundle_rows, 1), fix(call.schedule.one_round, true);
    fix(params.extents.starts.data, nullptr), fix(params.extents.requests.data, nullptr);
    fix_dense_int32(params.extents.lengths, fix);
    fix(params.keys.table.present, true), fix(params.keys.data_stride, kDataBytes), fix(params.keys.scale_stride, 4);
    fix(params.keys.cache.layout.data_bytes, kDataBytes), fix(params.keys.cache.layout.scale_bytes, 4);
    fix(params.queries.heads, 64), fix(params.queries.raw, Raw);
    if (Raw) fix(params.extents.rows_per_request, 1);
    if (Raw) fix(params.queries.values.dtype, DType::kBf16), fix_dense_int32(params.queries.positions, fix);
  }
};

struct PreparedQueries {
  CSAKIT_HD static void fix(auto& call, const auto& fix) {
    auto& params = call.params;
    fix(params.queries.raw, false), fix(params.keys.data_stride, kIndexWidth), fix(params.keys.scale_stride, 4);
    fix(call.schedule.direct, false);
  }
};

/// Warps take turns at stretches of the rows.
CSAKIT_DEVICE void clean_rows(const ScoreParams& params) {
  constexpr int kStretch = 4096;
  const int64_t stretches = ceil_div<int64_t>(params.columns, kStretch);
  const uint32_t warps = blockDim.x / 32;
#pragma unroll 1
  for (int64_t task = blockIdx.x * warps + warp_index(); task < params.rows * stretches; task += gridDim.x * warps) {
    const int64_t begin = task % stretches * kStretch;
    params.clean_columns(static_cast<int>(task / stretches), begin, begin + kStretch, lane_index(), 32);
  }
  __syncwarp();
}

struct ScoreCall {
  ScoreParams params;
  Eviction eviction;
  ScheduleKind schedule;
  bool one_step;  ///< Whether no block can have more than that, so the next kernel may start at once.
};

// With 16 warps, the register cap leaves room for a block of the compressor beside this one.
template <Format F, int Heads, class Usual, int Turn = 1>
__global__ void __maxnreg__((Scorer<F, Heads>::kWarps == 16 && Turn == 1 ? 96 : 128))
    scores_kernel(const __grid_constant__ ScoreCall given) {
  const ScoreCall call = assuming<Usual>(given);
  constexpr int kBatch = std::is_same_v<Usual, PreparedQueries> ? 8 : 1;
  Scorer<F, Heads, Turn, kBatch> scorer(call.params, call.schedule.bundle_rows, call.eviction);
  const auto follow = [&] {
    if (call.params.order == Order::kAfter) wait_for_previous();
    if (Turn == 1 && call.params.gate.words != nullptr) pass_gate(call.params.gate, GateSide::kScorer);
    if (given.one_step) release_next();
  };
  if (!call.schedule.guess) follow();
  // Half of the blocks clean first and half last, so that the others score while the memory is busy with it.
  if (call.params.clean && block_index() % 2 == 0) clean_rows(call.params);
  scorer.shared().schedule.run(
      call.params, call.schedule,
      [&](const Segment& first) { scorer.shared().first_loads.around(follow, call.params, first); },
      [&](const Segment& segment, bool last) { scorer.score(segment, last); });
  release_next();
  drain_copies();
  if (call.params.clean && block_index() % 2 != 0) clean_rows(call.params);
  // One waiting thread keeps the grid from ending before the kernel ahead of it.
  if (block_index() == 0 && thread_index() == 0) wait_for_previous();
}

/// The most rows that share one read of their keys. A call too small to fill the GPU does better to spread out.
int most_sharing(const ScoreParams& params, const Context& context) {
  constexpr int64_t kScoresForSharing = 512;  // On each multiprocessor, for each row of a bundle.
  constexpr int kLeastFilled = kHopper ? 4 : 2;
  const int64_t filled =
      int64_t{params.rows} * params.extents.max_length / kScoresForSharing / multiprocessors(context);
  if (filled < kLeastFilled) return 1;
  const int largest = kHopper && params.rows >= kRowsForLargeBundles ? kMaxBundle : kMaxBundle / 2;
  return static_cast<int>(
      clamped<int64_t>(filled, 1, lesser(largest, lesser(params.rows, params.extents.rows_per_request))));
}

template <Format F, int Heads, int Turn = 1>
void launch_scores(const ScoreParams& params, const Context& context) {
  using Kernel = Scorer<F, Heads, Turn>;
  static_assert(Kernel::shared_bytes(1) <= kSharedBytes);
  int bundle_rows = most_sharing(params, context);
  while (Kernel::shared_bytes(bundle_rows) > kSharedBytes) --bundle_rows;
  const int64_t most_steps = int64_t{params.rows} * ceil_div(params.extents.max_length, Kernel::kStepKeys);
  // Beside the compressor, a few rows' top-k blocks get multiprocessors of their own, to start on in advance.
  // A step with short rows is fastest with a sixth left free.
  const int sixth = multiprocessors(context) / 6;
  const int wanted = params.extents.max_length > 131072 ? params.rows : 20;
  const bool spares = (params.order == Order::kBeside || params.previewed) && params.rows <= sixth;
  const int spare = spares ? clamped(wanted, params.rows, sixth) : 0;
  const int most_blocks = kHopper ? multiprocessors(context) - spare : 2 * multiprocessors(context);
  const bool gated = params.gate.words != nullptr;
  const int64_t blocks = clamped<int64_t>(most_steps, 1, gated ? lesser(most_blocks, Gate::kPairs) : most_blocks);
  const bool read_once = params.extents.rows_per_request <= bundle_rows;
  const bool one_round = params.rows <= Kernel::kThreads;
  const bool direct = most_steps == blocks && bundle_rows == 1 && one_round;
  const bool guess = kHopper && (params.order == Order::kAfter || gated) && one_round && !params.clean;
  const ScoreCall call{params,
                       read_once ? Eviction::kFirst : Eviction::kNormal,
                       {bundle_rows, one_round, direct, guess},
                       most_steps <= blocks};
  auto kernel = scores_kernel<F, Heads, AnyOptions, Turn>;
  if constexpr (F != Format::kBf16 && Heads == 64 && Turn == 1) {
    if (is_usual<UsualDecode<F, true>>(call)) kernel = scores_kernel<F, Heads, UsualDecode<F, true>>;
    if (is_usual<UsualDecode<F, false>>(call)) kernel = scores_kernel<F, Heads, UsualDecode<F, false>>;
  }
  if constexpr (F == Format::kFp8 && Turn == 2) {
    if (is_usual<PreparedQueries>(call)) kernel = scores_kernel<F, Heads, PreparedQueries, Turn>;
  }
  launch_kernel(kernel, {blocks, Kernel::kThreads, Kernel::shared_bytes(bundle_rows)}, context, call);
}

}  // namespace

template <>
void launch<kTarget>(const ScoreParams& params, const Context& context) {
  with_format(params.queries.format, [&]<Format F>() {
    if (params.queries.heads <= 32) return launch_scores<F, 32>(params, context);
    if constexpr (kHopper && F != Format::kBf16) {
      if (most_sharing(params, context) > 1) return launch_scores<F, 64, 2>(params, context);
    }
    launch_scores<F, 64>(params, context);
  });
}

}  // namespace csakit
