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

constexpr int kNarrowThreads = 32 * kGroups;

template <Format F, int Heads>
class NarrowAttention {
 public:
  static constexpr int kStages = F == Format::kFp8 && Heads == 16 ? 3 : 2;
  static constexpr int kHalves = Heads / 16;
  static constexpr int kEntryBytes = layout_of(F, kEntryWidth).data_bytes;
  /// Tiles are looked up this many at a time, one by each warp.
  static constexpr int kRound = kGroups;

  struct Stage {
    uint8_t entries[kNarrowTile][F == Format::kFp8 ? kEntryBytes : kEntryBytes + 16];
    uint8_t exponents[kNarrowTile][8];
  };
  struct Shared {
    Stage stages[kStages];
    float4 products[kGroups][Heads][kNarrowTile / 4];
    uint4 weights[Heads][4];
    EntryAddress addresses[kRound * kNarrowTile];
    uint32_t present[2 * kRound];
    float factors[Heads];
    // Kept here for the end, which spares registers.
    float sinks[Heads];
    const float* angles;
  };

  CSAKIT_DEVICE NarrowAttention(const AttendParams& params, const Task& task)
      : params_(params),
        shared_(*reinterpret_cast<Shared*>(dynamic_shared())),
        task_(task),
        group_(uniform(warp_index())) {}

  CSAKIT_DEVICE void run() {
    int32_t index = params_.lists.index(task_.token, slot_in(0));
    const TokenLists lists(params_.lists, task_.token);
    load_queries();
    const float sink = params_.sink_of(real_head(thread_index() % Heads));
    const float* angles = params_.angles(task_.token);
    const uint32_t tiles = task_.tiles(lists.slots(), kNarrowTile);
    look_up(lists, 0, index);
    __syncthreads();
    CSAKIT_UNROLL
    for (uint32_t tile = 0; tile < kStages; ++tile) fetch(shared_.stages[tile], tile, tiles);
    prepare_queries(angles);
    if (thread_index() < Heads) shared_.sinks[thread_index()] = sink;
    if (thread_index() == 0) shared_.angles = angles;
    wait_for_copies<kStages - 1>();
    __syncthreads();

    for (uint32_t tile = 0, stage = 0; tile < tiles; ++tile, stage = stage + 1 == kStages ? 0 : stage + 1) {
      const uint32_t ahead = tile + kStages;
      if (__builtin_expect(ahead % kRound == 0 && ahead < tiles, 0)) look_up(lists, ahead, index);
      Words<8> entries[4];
      take(shared_.stages[stage], entries);
      multiply_keys(entries);
      __syncthreads();
      fetch(shared_.stages[stage], ahead, tiles);
      weigh(shared_.present[tile % (2 * kRound)]);
      wait_for_copies<kStages - 1>();
      __syncthreads();
      add_values(entries);
    }
    finish();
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

  /// This thread's slot in the round from `tile`.
  CSAKIT_DEVICE int slot_in(uint32_t tile) const {
    return (static_cast<int>(tile + group_) * task_.splits + task_.split) * kNarrowTile + lane_index();
  }

  /// Finds the round from `tile`, and asks for the next round's `index`.
  CSAKIT_DEVICE void look_up(const TokenLists& lists, uint32_t tile, int32_t& index) const {
    const EntryAddress mine = lists.address(slot_in(tile), index);
    index = params_.lists.index(task_.token, slot_in(tile + kRound));
    shared_.addresses[thread_index()] = mine;
    const uint32_t present = __ballot_sync(kWholeWarp, mine.data != nullptr);
    if (lane_index() == 0) shared_.present[tile % (2 * kRound) + group_] = present;
  }

  /// Starts to copy a tile, with eight threads to an entry. Absent entries become zeros.
  CSAKIT_DEVICE void fetch(Stage& to, uint32_t tile, uint32_t tiles) const {
    if (tile < tiles) {
      const uint32_t entry = threadIdx.x / 8;
      const uint32_t start = threadIdx.x % 8 * 16;
      const EntryAddress from = shared_.addresses[tile % kRound * kNarrowTile + entry];
      CSAKIT_UNROLL
      for (uint32_t line = 0; line < kEntryBytes; line += kTileRowBytes) {
        if (line + kTileRowBytes > kEntryBytes && line + start >= kEntryBytes) break;
        copy_async<16>(to.entries[entry] + start + line, from.data + start + line, from.data != nullptr);
      }
      if (F == Format::kFp8 && start == 0) copy_async<8>(to.exponents[entry], from.scales, from.data != nullptr);
    }
    commit_copies();
  }

  CSAKIT_DEVICE void take(const Stage& from, Words<8> (&entries)[4]) const {
    if (!coded()) {
      const int offset = F == Format::kFp8 ? kRopeGroup * kEntryGroup + quarter() * 32 : 2 * channel();
      CSAKIT_UNROLL
      for (int i = 0; i < 4; ++i) entries[i] = Words<8>::load(from.entries[8 * i + row()] + offset);
      return;
    }
    Words<4> codes[4];
    uint32_t exponents[4];
    uint32_t largest = 0;
    CSAKIT_UNROLL
    for (int i = 0; i < 4; ++i) {
      exponents[i] = from.exponents[8 * i + row()][group_];
      codes[i] = Words<4>::load(from.entries[8 * i + row()] + channel());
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
      softmax.top = fmaxf(softmax.top, fmaxf(first, second));
      float rescale = 1;
      // Usually the base stands, and a head's lanes need not compare their logits.
      if (__any_sync(kWholeWarp, softmax.lags())) rescale = softmax.raise(max_of_lanes<16>(softmax.top));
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

  CSAKIT_DEVICE void finish() {
    const bool whole = task_.splits == 1;
    const bool turns = whole && params_.unrotate && group_ == kRopeGroup;
    float mine[16];
    if (turns) load_floats<16>(shared_.angles, DType::kF32, quarter() * 16, mine);
    if (whole) __syncthreads();  // The last rescales have been read.
    CSAKIT_UNROLL
    for (int half = 0; half < kHalves; ++half) {
      const int head = 16 * half + softmax_row();
      softmaxes_[half].total = sum_of_lanes<16>(softmaxes_[half].total);
      softmaxes_[half].top = max_of_lanes<16>(softmaxes_[half].top);
      if (softmax_pair() != 0) continue;
      if (whole) shared_.factors[head] = AttendParams::output_factor(softmaxes_[half], shared_.sinks[head]);
      store_softmax(params_, task_, task_.first_head + head, softmaxes_[half]);
    }
    if (whole) __syncthreads();
    CSAKIT_UNROLL
    for (int i = 0; i < Heads / 8; ++i) {
      const int head = task_.first_head + 8 * i + row();
      float values[16];
      CSAKIT_UNROLL
      for (int j = 0; j < 16; ++j) values[j] = sum(i, j);
      if (whole) {
        CSAKIT_UNROLL
        for (float& value : values) value *= shared_.factors[8 * i + row()];
        if (turns) turn_pairs<16>(values, mine, -1);
        store_output(head, bf16_codes<16>(values));
      } else if (head < params_.heads) {
        float* sums = params_.partials.sums + params_.partial(task_.share, head) * kEntryWidth;
        CSAKIT_UNROLL
        for (int j = 0; j < 16; j += 4) {
          store_floats<4>(sums, DType::kF32, group_ * kEntryGroup + 4 * j + 4 * quarter(), values + j);
        }
      }
    }
  }

  /// Neighbouring lanes exchange halves, so that each store fills whole sectors.
  CSAKIT_DEVICE void store_output(int head, const Words<8>& codes) const {
    const bool odd = quarter() % 2 != 0;
    Words<4> early;
    Words<4> late;
    CSAKIT_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint32_t received = partner_value(odd ? codes.at[i] : codes.at[4 + i], 1);
      early.at[i] = odd ? received : codes.at[i];
      late.at[i] = odd ? codes.at[4 + i] : received;
    }
    if (head >= params_.heads) return;
    uint16_t* output = params_.output.row<uint16_t>(task_.token, head) + channel() - (odd ? 8 : 0);
    early.store(output);
    late.store(output + 16);
  }

  const AttendParams& params_;
  Shared& shared_;
  const Task task_;
  const int group_;
  Words<8> queries_[Heads / 8];
  float sums_[kHalves][8][4] = {};
  Softmax softmaxes_[kHalves];
  float logit_factors_[kHalves];
};

template <Format F, int Heads>
__global__ void __launch_bounds__(kNarrowThreads, Heads == 16 ? 2 : 1)
    narrow_attention_kernel(const __grid_constant__ AttendParams params) {
  if (params.partials.shares != nullptr) wait_for_previous();
  const Task task = Task::number<Heads>(blockIdx.x, params);
  follow_previous();
  if (task.splits > 0) NarrowAttention<F, Heads>(params, task).run();
}

template <Format F, int Heads>
void launch_narrow_attention(const AttendParams& params, const Context& context) {
  constexpr int kBytes = sizeof(typename NarrowAttention<F, Heads>::Shared);
  static_assert(kBytes <= kSharedBytes);
  launch_kernel(narrow_attention_kernel<F, Heads>, {Task::count<Heads>(params), kNarrowThreads, kBytes}, context,
                params);
}

}  // namespace
}  // namespace csakit
