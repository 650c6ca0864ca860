// Attention for blocks of 16 or 32 heads: the portable kernel, and Hopper's for few heads or few tokens.
//
// Maths:   for each tile of 32 entries E: logits = Q E^T, then sums = sums * rescale + weights E.
// Traffic: 584 B an FP8 entry, which is decoded once, into registers. Bound by instruction issue.
// Threads: each of 8 warps owns 64 channels of the queries, the entries and the sums. The warps' partial logits meet
//          in shared memory, where 16 threads take each head's softmax. A product may take its channels in any order,
//          so a lane keeps 16 adjacent ones throughout.
#pragma once

#include "attend/gpu.cuh"

namespace csakit {
namespace {

constexpr int kNarrowTile = 32;
constexpr int kNarrowThreads = 32 * kGroups;

template <Format F, int Heads>
class NarrowAttention {
 public:
  static constexpr int kStages = 2;
  static constexpr int kHalves = Heads / 16;
  static constexpr int kPlainGroups = F == Format::kFp8 ? 1 : kGroups;

  /// A lane reads back the pieces that it copied: one of each of its four entries, and another if they are bf16.
  struct Stage {
    uint4 pieces[kGroups + kPlainGroups][4][32];
    uint32_t scales[F == Format::kFp8 ? kGroups : 1][kNarrowTile];
  };
  struct Shared {
    Stage stages[kStages];
    float4 products[kGroups][Heads][kNarrowTile / 4];
    uint4 weights[Heads][4];
    float factors[Heads];
  };

  CSAKIT_DEVICE explicit NarrowAttention(const AttendParams& params)
      : params_(params),
        shared_(*reinterpret_cast<Shared*>(dynamic_shared())),
        task_(Task::number<Heads>(blockIdx.x, params)),
        group_(uniform(warp_index())) {}

  CSAKIT_DEVICE void run() {
    const int stride = params_.partials.splits * kNarrowTile;
    int first = task_.split * kNarrowTile;
    const auto index_at = [&](int slot) { return params_.lists.index(task_.token, slot + lane_index()); };
    follow_previous();
    const int32_t indices[kStages] = {index_at(first), index_at(first + stride)};
    int32_t index = index_at(first + kStages * stride);
    const TokenLists lists(params_.lists, task_.token);
    load_queries();
    const float* angles = params_.angles(task_.token);
    uint32_t present = fetch(0, lists, first, indices[0]);
    uint32_t present_next = fetch(1, lists, first + stride, indices[1]);
    prepare_queries(angles);

    for (int stage = 0; first < lists.slots(); first += stride, stage ^= 1) {
      Words<8> entries[4];
      take(stage, entries);
      multiply_keys(entries);
      const uint32_t present_later = fetch(stage, lists, first + kStages * stride, index);
      index = index_at(first + (kStages + 1) * stride);
      __syncthreads();
      weigh(present);
      __syncthreads();
      add_values(entries);
      present = present_next, present_next = present_later;
    }
    finish(angles);
  }

 private:
  // In the products a lane has the heads `row()` and `row() + 8` of every 16, and the entries `row() + 8 i`.
  CSAKIT_DEVICE static int row() { return lane_index() / 4; }
  CSAKIT_DEVICE static int quarter() { return lane_index() % 4; }
  // In the softmax a thread has this head of every 16, and two entries.
  CSAKIT_DEVICE static int softmax_row() { return static_cast<int>(threadIdx.x / 16); }
  CSAKIT_DEVICE static int softmax_pair() { return static_cast<int>(threadIdx.x % 16); }

  CSAKIT_DEVICE bool coded() const { return F == Format::kFp8 && group_ != kRopeGroup; }
  CSAKIT_DEVICE int channel() const { return group_ * kEntryGroup + quarter() * 16; }
  /// Heads past the last repeat it.
  CSAKIT_DEVICE int real_head(int head) const { return lesser(task_.first_head + head, params_.heads - 1); }

  CSAKIT_DEVICE void load_queries() {
    CSAKIT_UNROLL
    for (int i = 0; i < Heads / 8; ++i) {
      queries_[i] = Words<8>::load(params_.queries.row<uint16_t>(task_.token, real_head(8 * i + row())) + channel());
    }
    CSAKIT_UNROLL
    for (int half = 0; half < kHalves; ++half) sinks_[half] = params_.sink_of(real_head(16 * half + softmax_row()));
  }

  CSAKIT_DEVICE void prepare_queries(const float* angles) {
    CSAKIT_UNROLL
    for (float& factor : logit_factors_) factor = params_.scale;
    if (params_.normalize) {
      auto& squares = reinterpret_cast<float (&)[Heads][kGroups]>(shared_.weights);
      CSAKIT_UNROLL
      for (int i = 0; i < Heads / 8; ++i) {
        const float sum = sum_of_lanes<4>(add_squares(queries_[i], 0));
        if (quarter() == 0) squares[8 * i + row()][group_] = sum;
      }
      __syncthreads();
      CSAKIT_UNROLL
      for (int half = 0; half < kHalves; ++half) {
        const float part = squares[16 * half + softmax_row()][softmax_pair() % kGroups];
        logit_factors_[half] = params_.logit_factor(sum_of_lanes<kGroups>(part));
      }
    }
    if (params_.rotate && group_ == kRopeGroup) {
      float mine[16];
      load_floats<16>(angles, DType::kF32, quarter() * 16, mine);
      CSAKIT_UNROLL
      for (Words<8>& query : queries_) query = rotated(query, mine);
    }
  }

  /// Starts to copy this warp's channels of a tile; absent entries become zeros. Returns a bit for each present one.
  CSAKIT_DEVICE uint32_t fetch(int stage, const TokenLists& lists, int first, int32_t index) const {
    uint32_t present = 0;
    if (first < lists.slots()) {
      const EntryAddress mine = lists.address(first + lane_index(), index);
      present = __ballot_sync(kWholeWarp, mine.data != nullptr);
      Stage& to = shared_.stages[stage];
      const int offset = F == Format::kFp8 ? group_ * kEntryGroup + quarter() * (coded() ? 16 : 32) : 2 * channel();
      CSAKIT_UNROLL
      for (int i = 0; i < 4; ++i) {
        const uint8_t* data = lane_value(mine.data, 8 * i + row());
        copy_async<16>(&to.pieces[group_][i][lane_index()], data + offset, data != nullptr);
        if (coded()) continue;
        copy_async<16>(&to.pieces[group_ + kPlainGroups][i][lane_index()], data + offset + 16, data != nullptr);
      }
      if (coded()) copy_async<4>(&to.scales[group_][lane_index()], mine.scales + (group_ & 4), mine.data != nullptr);
    }
    commit_copies();
    return present;
  }

  CSAKIT_DEVICE void take(int stage, Words<8> (&entries)[4]) const {
    wait_for_copies<kStages - 1>();
    __syncwarp();
    const Stage& from = shared_.stages[stage];
    const auto piece = [&](int group, int i) { return Words<4>::load(&from.pieces[group][i][lane_index()]); };
    if (coded()) {
      CSAKIT_UNROLL
      for (int i = 0; i < 4; ++i) {
        const auto* scales = reinterpret_cast<const uint8_t*>(&from.scales[group_][8 * i + row()]);
        entries[i] = decode_entry(piece(group_, i), scales[group_ & 3]);
      }
    } else {
      CSAKIT_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Words<4> pieces[2] = {piece(group_, i), piece(group_ + kPlainGroups, i)};
        memcpy(&entries[i], pieces, sizeof(pieces));
      }
    }
    __syncwarp();
  }

  /// A head's row holds entry 8 i + 2 q + e at place 8 q + 2 i + e, where lane q of a quad has it. Odd rows exchange
  /// neighbouring pieces, for the banks' sake.
  CSAKIT_DEVICE void multiply_keys(const Words<8> (&entries)[4]) const {
    CSAKIT_UNROLL
    for (int half = 0; half < kHalves; ++half) {
      const uint32_t* upper = queries_[2 * half].at;
      const uint32_t* lower = queries_[2 * half + 1].at;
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
          shared_.products[group_][16 * half + 4 * side + row()][(2 * quarter() + i / 2) ^ (row() % 2)] = {
              sums[i][side], sums[i][side + 1], sums[i + 1][side], sums[i + 1][side + 1]};
        }
      }
    }
  }

  CSAKIT_DEVICE void weigh(uint32_t present) {
    const int pair = softmax_pair();
    present >>= pair % 4 * 8 + pair / 4 * 2;
    CSAKIT_UNROLL
    for (int half = 0; half < kHalves; ++half) {
      const int head = 16 * half + softmax_row();
      float first = 0;
      float second = 0;
      CSAKIT_UNROLL
      for (const auto& products : shared_.products) {
        const float2 part = reinterpret_cast<const float2*>(products[head])[pair ^ (softmax_row() % 2 * 2)];
        first += part.x, second += part.y;
      }
      first = (present & 1) != 0 ? first * logit_factors_[half] : -INFINITY;
      second = (present & 2) != 0 ? second * logit_factors_[half] : -INFINITY;
      Softmax& softmax = softmaxes_[half];
      const float rescale = softmax.raise(max_of_lanes<16>(fmaxf(first, second)));
      first = two_to(first - softmax.base), second = two_to(second - softmax.base);
      softmax.total += first + second;
      reinterpret_cast<uint32_t*>(shared_.weights[head])[pair] = to_bf16_pair(first, second);
      if (pair == 0) shared_.factors[head] = rescale;
    }
  }

  CSAKIT_DEVICE void add_values(const Words<8> (&entries)[4]) {
    uint32_t weights[kHalves][2][4];
    float rescales[Heads / 8];
    bool rescaled = false;
    CSAKIT_UNROLL
    for (int i = 0; i < Heads / 8; ++i) {
      const auto words = Words<4>::load(&shared_.weights[8 * i + row()][quarter()]);
      CSAKIT_UNROLL
      for (int j = 0; j < 4; ++j) weights[i / 2][j / 2][j % 2 * 2 + i % 2] = words.at[j];
      rescales[i] = shared_.factors[8 * i + row()];
      rescaled = rescaled || rescales[i] != 1;
    }
    if (__any_sync(kWholeWarp, rescaled)) {
      CSAKIT_UNROLL
      for (int i = 0; i < Heads * 2; ++i) sum(i / 16, i % 16) *= rescales[i / 16];
    }
    CSAKIT_UNROLL
    for (int step = 0; step < 2; ++step) {
      CSAKIT_UNROLL
      for (int word = 0; word < 8; ++word) {
        const uint32_t early = transposed(entries[2 * step].at[word]);
        const uint32_t late = transposed(entries[2 * step + 1].at[word]);
        CSAKIT_UNROLL
        for (int half = 0; half < kHalves; ++half) {
          warp_mma<DType::kBf16>(sums_[half][word], weights[half][step], early, late);
        }
      }
    }
  }

  /// Channel `channel() + j` of head `8 i + row()`.
  CSAKIT_DEVICE float& sum(int i, int j) { return sums_[i / 2][j / 2][i % 2 * 2 + j % 2]; }

  CSAKIT_DEVICE void finish(const float* angles) {
    const bool whole = params_.partials.splits == 1;
    const bool turns = whole && params_.unrotate && group_ == kRopeGroup;
    float mine[16];
    if (turns) load_floats<16>(angles, DType::kF32, quarter() * 16, mine);
    if (whole) __syncthreads();  // The last rescales have been read.
    CSAKIT_UNROLL
    for (int half = 0; half < kHalves; ++half) {
      const int head = 16 * half + softmax_row();
      softmaxes_[half].total = sum_of_lanes<16>(softmaxes_[half].total);
      const bool leads = softmax_pair() == 0;
      const float factor =
          close_softmax(params_, task_, task_.first_head + head, softmaxes_[half], sinks_[half], leads);
      if (whole && leads) shared_.factors[head] = factor;
    }
    if (whole) __syncthreads();
    CSAKIT_UNROLL
    for (int i = 0; i < Heads / 8; ++i) {
      const int head = task_.first_head + 8 * i + row();
      if (head >= params_.heads) continue;
      float values[16];
      CSAKIT_UNROLL
      for (int j = 0; j < 16; ++j) values[j] = sum(i, j);
      if (whole) {
        CSAKIT_UNROLL
        for (float& value : values) value *= shared_.factors[8 * i + row()];
        if (turns) turn_pairs<16>(values, mine, -1);
        store_floats<16>(params_.output.row(task_.token, head), DType::kBf16, channel(), values);
      } else {
        float* sums = params_.partials.sums + params_.partial(task_.token, head, task_.split) * kEntryWidth;
        store_floats<16>(sums, DType::kF32, channel(), values);
      }
    }
  }

  const AttendParams& params_;
  Shared& shared_;
  const Task task_;
  const int group_;
  Words<8> queries_[Heads / 8];
  float sums_[kHalves][8][4] = {};
  Softmax softmaxes_[kHalves];
  float logit_factors_[kHalves], sinks_[kHalves];
};

template <Format F, int Heads>
__global__ void __launch_bounds__(kNarrowThreads, Heads == 16 ? 2 : 1)
    narrow_attention_kernel(const __grid_constant__ AttendParams params) {
  NarrowAttention<F, Heads>(params).run();
}

template <Format F, int Heads>
void launch_narrow_attention(const AttendParams& params, const Context& context) {
  constexpr int kBytes = sizeof(typename NarrowAttention<F, Heads>::Shared);
  static_assert(kBytes <= kSharedBytes);
  launch_kernel(narrow_attention_kernel<F, Heads>, {Task::count(params), kNarrowThreads, kBytes}, context, params);
}

}  // namespace
}  // namespace csakit
