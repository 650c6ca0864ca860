// Attention for blocks of 16 heads: for few heads or few tokens, and whatever a path's wide kernel does not take.
//
// Maths:   for each tile of 32 entries E: logits = Q E^T, then sums = sums * rescale + weights E.
// Traffic: 584 B an FP8 entry, which is decoded once, into registers. Bound by instruction issue.
// Threads: each of 8 warps owns 64 channels of the queries, the entries and the sums. The warps' partial logits meet
//          in shared memory, where 16 threads take each head's softmax. A product may take its channels in any order,
//          so a lane keeps 16 adjacent ones throughout.
#pragma once

#include "attend/tiles.cuh"

namespace csakit {
namespace {

template <Format F>
class NarrowAttention {
 public:
  static constexpr int kStages = F == Format::kFp8 ? 3 : 2;

  using Stage = RawTile<F, F == Format::kFp8 ? 0 : 16>;
  struct Shared {
    Stage stages[kStages];
    float4 products[kGroups][kNarrowHeads][kNarrowTile / 4];
    uint4 weights[kNarrowHeads][4];
    FoundTiles found;
    float factors[kNarrowHeads];
    // Kept here for the end, which spares registers.
    float sinks[kNarrowHeads];
    const float* angles;
  };

  CSAKIT_DEVICE NarrowAttention(const AttendParams& params, const Task& task)
      : params_(params),
        shared_(*reinterpret_cast<Shared*>(dynamic_shared())),
        task_(task),
        group_(uniform(warp_index())) {}

  CSAKIT_DEVICE void run() {
    int32_t index = TileFinder::first_index(params_.lists, task_);
    const TileFinder finder(params_.lists, task_);
    load_queries();
    const float sink = params_.sink_of(real_head(thread_index() % kNarrowHeads));
    const float* angles = params_.angles(task_.token);
    const uint32_t tiles = finder.tiles();
    finder.look_up(0, index, shared_.found);
    __syncthreads();
    CSAKIT_UNROLL
    for (uint32_t tile = 0; tile < kStages; ++tile) shared_.found.fetch(shared_.stages[tile], tile, tiles);
    prepare_queries(angles);
    if (thread_index() < kNarrowHeads) shared_.sinks[thread_index()] = sink;
    if (thread_index() == 0) shared_.angles = angles;
    wait_for_copies<kStages - 1>();
    __syncthreads();

    for (uint32_t tile = 0, stage = 0; tile < tiles; ++tile, stage = stage + 1 == kStages ? 0 : stage + 1) {
      const uint32_t ahead = tile + kStages;
      if (__builtin_expect(ahead % FoundTiles::kRound == 0 && ahead < tiles, 0))
        finder.look_up(ahead, index, shared_.found);
      Words<8> entries[4];
      take(shared_.stages[stage], entries);
      multiply_keys(entries);
      __syncthreads();
      shared_.found.fetch(shared_.stages[stage], ahead, tiles);
      weigh(shared_.found.present_in(tile));
      wait_for_copies<kStages - 1>();
      __syncthreads();
      add_values(entries);
    }
    finish();
  }

 private:
  // In the products a lane has the heads `quad()` and `quad() + 8`, and the entries `quad() + 8 i`.
  // In the softmax a thread has this head, and two entries.
  CSAKIT_DEVICE static int softmax_row() { return static_cast<int>(threadIdx.x / 16); }
  CSAKIT_DEVICE static int softmax_pair() { return static_cast<int>(threadIdx.x % 16); }

  CSAKIT_DEVICE bool coded() const { return F == Format::kFp8 && group_ != kRopeGroup; }
  CSAKIT_DEVICE int channel() const { return group_ * kEntryGroup + quarter() * 16; }
  /// Heads past the last repeat it.
  CSAKIT_DEVICE int real_head(int head) const { return lesser(task_.first_head + head, params_.heads - 1); }

  CSAKIT_DEVICE void load_queries() {
    CSAKIT_UNROLL
    for (int i = 0; i < 2; ++i) {
      queries_[i] = Words<8>::load(params_.queries.row<uint16_t>(task_.token, real_head(8 * i + quad())) + channel());
    }
  }

  CSAKIT_DEVICE void prepare_queries(const float* angles) {
    logit_factor_ = params_.scale;
    if (params_.normalize) {
      auto& squares = reinterpret_cast<float (&)[kNarrowHeads][kGroups]>(shared_.weights);
      CSAKIT_UNROLL
      for (int i = 0; i < 2; ++i) {
        const float sum = sum_of_lanes<4>(add_squares(queries_[i], 0));
        if (quarter() == 0) squares[8 * i + quad()][group_] = sum;
      }
      __syncthreads();
      const float part = squares[softmax_row()][softmax_pair() % kGroups];
      logit_factor_ = params_.logit_factor(sum_of_lanes<kGroups>(part));
    }
    if (params_.rotate && group_ == kRopeGroup) {
      float mine[16];
      load_floats<16>(angles, DType::kF32, quarter() * 16, mine);
      CSAKIT_UNROLL
      for (Words<8>& query : queries_) query = rotated(query, mine);
    }
  }

  CSAKIT_DEVICE void take(const Stage& from, Words<8> (&entries)[4]) const {
    if (!coded()) {
      const int offset = F == Format::kFp8 ? kRopeGroup * kEntryGroup + quarter() * 32 : 2 * channel();
      CSAKIT_UNROLL
      for (int i = 0; i < 4; ++i) entries[i] = Words<8>::load(from.entries[8 * i + quad()] + offset);
      return;
    }
    Words<4> codes[4];
    uint32_t exponents[4];
    uint32_t largest = 0;
    CSAKIT_UNROLL
    for (int i = 0; i < 4; ++i) {
      exponents[i] = from.exponents[8 * i + quad()][group_];
      codes[i] = Words<4>::load(from.entries[8 * i + quad()] + channel());
      largest = greater(largest, exponents[i]);
    }
    if (__builtin_expect(largest <= kLargestUsualExponent, 1)) {
      CSAKIT_UNROLL
      for (int i = 0; i < 4; ++i) entries[i] = decode_entry<true>(codes[i], exponents[i]);
    } else {
      CSAKIT_UNROLL
      for (int i = 0; i < 4; ++i) entries[i] = decode_entry<false>(codes[i], exponents[i]);
    }
  }

  /// A head's row holds entry 8 i + 2 q + e at place 8 q + 2 i + e, where lane q of a quad has it. Odd rows exchange
  /// neighbouring pieces, for the banks' sake.
  CSAKIT_DEVICE void multiply_keys(const Words<8> (&entries)[4]) const {
    const uint32_t* upper = queries_[0].at;
    const uint32_t* lower = queries_[1].at;
    float sums[4][4] = {};
    CSAKIT_UNROLL
    for (int word = 0; word < 8; word += 2) {
      const uint32_t left[4] = {upper[word], lower[word], upper[word + 1], lower[word + 1]};
      CSAKIT_UNROLL
      for (int i = 0; i < 4; ++i) warp_mma<DType::kBf16>(sums[i], left, entries[i].at[word], entries[i].at[word + 1]);
    }
    CSAKIT_UNROLL
    for (int side = 0; side < 4; side += 2) {
      CSAKIT_UNROLL
      for (int i = 0; i < 4; i += 2) {
        shared_.products[group_][4 * side + quad()][(2 * quarter() + i / 2) ^ (quad() % 2)] = {
            sums[i][side], sums[i][side + 1], sums[i + 1][side], sums[i + 1][side + 1]};
      }
    }
  }

  CSAKIT_DEVICE void weigh(uint32_t present) {
    const int pair = softmax_pair();
    present >>= pair % 4 * 8 + pair / 4 * 2;
    const int head = softmax_row();
    float first = 0;
    float second = 0;
    CSAKIT_UNROLL
    for (const auto& products : shared_.products) {
      const float2 part = reinterpret_cast<const float2*>(products[head])[pair ^ (softmax_row() % 2 * 2)];
      first += part.x, second += part.y;
    }
    first = (present & 1) != 0 ? first * logit_factor_ : -INFINITY;
    second = (present & 2) != 0 ? second * logit_factor_ : -INFINITY;
    softmax_.top = fmaxf(softmax_.top, fmaxf(first, second));
    float rescale = 1;
    // Usually the base stands, and a head's lanes need not compare their logits.
    if (__any_sync(kWholeWarp, softmax_.lags())) rescale = softmax_.raise(max_of_lanes<16>(softmax_.top));
    first = two_to(first - softmax_.base), second = two_to(second - softmax_.base);
    softmax_.total += first + second;
    reinterpret_cast<uint32_t*>(shared_.weights[head])[pair] = to_bf16_pair(first, second);
    if (pair == 0) shared_.factors[head] = rescale;
  }

  CSAKIT_DEVICE void add_values(const Words<8> (&entries)[4]) {
    uint32_t weights[2][4];
    float rescales[2];
    bool rescaled = false;
    CSAKIT_UNROLL
    for (int i = 0; i < 2; ++i) {
      const auto words = Words<4>::load(&shared_.weights[8 * i + quad()][quarter()]);
      CSAKIT_UNROLL
      for (int j = 0; j < 4; ++j) weights[j / 2][j % 2 * 2 + i] = words.at[j];
      rescales[i] = shared_.factors[8 * i + quad()];
      rescaled = rescaled || rescales[i] != 1;
    }
    if (__any_sync(kWholeWarp, rescaled)) {
      CSAKIT_UNROLL
      for (int i = 0; i < 32; ++i) sum(i / 16, i % 16) *= rescales[i / 16];
    }
    CSAKIT_UNROLL
    for (int step = 0; step < 2; ++step) {
      CSAKIT_UNROLL
      for (int word = 0; word < 8; ++word) {
        const uint32_t early = transposed(entries[2 * step].at[word]);
        const uint32_t late = transposed(entries[2 * step + 1].at[word]);
        warp_mma<DType::kBf16>(sums_[word], weights[step], early, late);
      }
    }
  }

  /// Channel `channel() + j` of head `8 i + quad()`.
  CSAKIT_DEVICE float& sum(int i, int j) { return sums_[j / 2][i * 2 + j % 2]; }

  CSAKIT_DEVICE void finish() {
    const bool whole = task_.splits == 1;
    const bool turns = whole && params_.unrotate && group_ == kRopeGroup;
    float mine[16];
    if (turns) load_floats<16>(shared_.angles, DType::kF32, quarter() * 16, mine);
    if (whole) __syncthreads();  // The last rescales have been read.
    softmax_.total = sum_of_lanes<16>(softmax_.total);
    softmax_.top = max_of_lanes<16>(softmax_.top);
    if (softmax_pair() == 0) {
      if (whole) shared_.factors[softmax_row()] = AttendParams::output_factor(softmax_, shared_.sinks[softmax_row()]);
      store_softmax(params_, task_, task_.first_head + softmax_row(), softmax_);
    }
    if (whole) __syncthreads();
    CSAKIT_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int head = task_.first_head + 8 * i + quad();
      float values[16];
      CSAKIT_UNROLL
      for (int j = 0; j < 16; ++j) values[j] = sum(i, j);
      if (whole) {
        CSAKIT_UNROLL
        for (float& value : values) value *= shared_.factors[8 * i + quad()];
        if (turns) turn_pairs<16>(values, mine, -1);
        store_output(params_, task_, head, group_, values);
      } else {
        store_partial(params_, task_, head, group_, values);
      }
    }
  }

  const AttendParams& params_;
  Shared& shared_;
  const Task task_;
  const int group_;
  Words<8> queries_[2];
  float sums_[8][4] = {};
  Softmax softmax_;
  float logit_factor_;
};

template <Format F>
__global__ void __launch_bounds__(kTileThreads, 2)
    narrow_attention_kernel(const __grid_constant__ AttendParams params) {
  if (params.partials.shares != nullptr) wait_for_previous();
  const Task task = Task::number<kNarrowHeads>(blockIdx.x, params);
  follow_previous();
  if (task.splits > 0) NarrowAttention<F>(params, task).run();
}

template <Format F>
void launch_narrow_attention(const AttendParams& params, const Context& context) {
  constexpr int kBytes = sizeof(typename NarrowAttention<F>::Shared);
  static_assert(kBytes <= kSharedBytes);
  // Blocks that start early would pair up where the kernel ahead has left room, unless each asks for more than half.
  const int64_t blocks = Task::count<kNarrowHeads>(params);
  const int processors = multiprocessors(context);
  const bool apart = kHopper && 2 * blocks > processors && blocks <= processors;
  launch_kernel(narrow_attention_kernel<F>, {blocks, kTileThreads, apart ? kSharedBytes / 2 + 1024 : kBytes}, context,
                params);
}

}  // namespace
}  // namespace csakit
