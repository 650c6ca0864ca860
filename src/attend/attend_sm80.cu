// Attention for blocks of 64 heads over FP8 entries, on `mma.sync`.
//
// Maths:   for each tile of 32 entries E: logits = Q E^T, then sums = sums * rescale + weights E.
// Traffic: a tile is decoded once into shared memory, and read four times. With the logits' parts that takes about
//          2100 cycles, and its 1024 products 1700. Four barriers a tile keep these from overlapping much.
// Threads: each of 8 warps has 32 heads and 128 channels of the queries and the sums. The warps' partial logits meet in
//          shared memory, where four threads take each head's softmax. A thread decodes one group of one entry, and
//          orders it so that the products leave a lane 16 adjacent channels.
#include "attend/tiles.cuh"

namespace csakit {
namespace {

constexpr int kParts = 4;

struct Shared {
  /// Word `4 j + q` of a row holds the channels `16 q + 2 j` and the next.
  uint8_t entries[kGroups][kNarrowTile * kTileRowBytes];
  /// A head's row holds entry 8 i + 2 q + e at place 8 q + 2 i + e. Odd rows exchange neighbouring pieces.
  float4 products[kParts][kWideHeads][kNarrowTile / 4];
  uint4 weights[kWideHeads][4];
  RawTile<Format::kFp8, 16> raw;
  TileFetcher::Shared found;
  float factors[kWideHeads];
};

class WideAttention {
 public:
  CSAKIT_DEVICE WideAttention(const AttendParams& params, const Task& task)
      : params_(params), shared_(*reinterpret_cast<Shared*>(dynamic_shared())), task_(task) {}

  CSAKIT_DEVICE void run() {
    TileFetcher fetcher(params_.lists, task_, shared_.found);
    Words<8> queries[2][4];
    CSAKIT_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int head = lesser(task_.first_head + head_of(i % 4), params_.heads - 1);
      queries[i / 4][i % 4] = Words<8>::load(params_.queries.row<uint16_t>(task_.token, head) +
                                             group_of(i / 4) * kEntryGroup + quarter() * 16);
    }
    const uint32_t tiles = fetcher.tiles();
    fetcher.look_up(0);
    __syncthreads();
    fetcher.fetch(shared_.raw, 0, tiles);
    prepare(queries);
    for (uint32_t tile = 0; tile < tiles; ++tile) {
      wait_for_copies<0>();
      __syncthreads();
      if (__builtin_expect((tile + 1) % TileFetcher::kRound == 0 && tile + 1 < tiles, 0)) fetcher.look_up(tile + 1);
      decode();
      __syncthreads();
      fetcher.fetch(shared_.raw, tile + 1, tiles);
      multiply_keys();
      __syncthreads();
      weigh(fetcher.present(tile));
      __syncthreads();
      add_values();
    }
    finish();
  }

 private:
  // In the products a lane has four heads and two groups.
  CSAKIT_DEVICE static int part() { return warp_index() % kParts; }
  CSAKIT_DEVICE static int head_of(int i) { return warp_index() / kParts * 32 + 8 * i + quad(); }
  CSAKIT_DEVICE static int group_of(int i) { return 2 * part() + i; }
  CSAKIT_DEVICE static int softmax_head() { return static_cast<int>(threadIdx.x / 4); }

  CSAKIT_DEVICE void prepare(Words<8> (&queries)[2][4]) {
    logit_factor_ = params_.scale;
    if (params_.normalize) {
      CSAKIT_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float sum = sum_of_lanes<4>(add_squares(queries[1][i], add_squares(queries[0][i], 0)));
        if (quarter() == 0) shared_.products[part()][head_of(i)][0].x = sum;
      }
      __syncthreads();
      logit_factor_ = params_.logit_factor(sum_of_lanes<4>(shared_.products[quarter()][softmax_head()][0].x));
    }
    if (params_.rotate && group_of(1) == kRopeGroup) {
      float angles[16];
      load_floats<16>(params_.angles(task_.token), DType::kF32, quarter() * 16, angles);
      CSAKIT_UNROLL
      for (Words<8>& query : queries[1]) query = rotated(query, angles);
    }
    CSAKIT_UNROLL
    for (int i = 0; i < 64; ++i) {
      uint32_t& word = queries_[i / 8][i / 4 % 2][i % 4];
      word = queries[i / 32][i / 4 % 2 * 2 + i % 2].at[i / 8 % 4 * 2 + i / 2 % 2];
      asm volatile("" : "+r"(word));
    }
  }

  CSAKIT_DEVICE void decode() const {
    const int group = warp_index();
    const uint8_t* from = shared_.raw.entries[lane_index()] + group * kEntryGroup;
    const uint32_t exponent = shared_.raw.exponents[lane_index()][group];
    const auto store = [&](int half, const auto& words_of) {
      Words<4> words[4];
      CSAKIT_UNROLL
      for (int q = 0; q < 4; ++q) words[q] = words_of(q);
      CSAKIT_UNROLL
      for (int j = 0; j < 4; ++j) {
        Words<4>{words[0].at[j], words[1].at[j], words[2].at[j], words[3].at[j]}.store(
            shared_.entries[group] + tile_offset(lane_index(), 4 * half + j));
      }
    };
    if (group == kRopeGroup) {
      CSAKIT_UNROLL
      for (int half = 0; half < 2; ++half)
        store(half, [&](int q) { return Words<4>::load(from + 32 * q + 16 * half); });
      return;
    }
    const auto codes = Words<16>::load(from);
    const auto store_both = [&]<bool Usual>() {
      CSAKIT_UNROLL
      for (int half = 0; half < 2; ++half) {
        store(half, [&](int q) {
          const uint32_t* eight = codes.at + 4 * q + 2 * half;
          const Words<8> values = decode_entry<Usual>({eight[0], eight[1]}, exponent);
          return Words<4>{values.at[0], values.at[1], values.at[2], values.at[3]};
        });
      }
    };
    if (__builtin_expect(exponent <= kLargestUsualExponent, 1)) {
      store_both.operator()<true>();
    } else {
      store_both.operator()<false>();
    }
  }

  /// This lane's row for `load_matrices`: 16 entries, and 16 of the warp's channels.
  CSAKIT_DEVICE const uint8_t* row_at(int half, int step) const {
    return shared_.entries[group_of(step / 4)] + half * 16 * kTileRowBytes +
           tile_offset(lane_index() % 16, step % 4 * 2 + lane_index() / 16);
  }

  CSAKIT_DEVICE void multiply_keys() const {
    CSAKIT_UNROLL
    for (int half = 0; half < 2; ++half) {
      float sums[2][2][4] = {};
      CSAKIT_UNROLL
      for (int step = 0; step < 8; ++step) {
        // Here the matrices go by channels first.
        const int offset = tile_offset(lane_index() / 16 * 8 + lane_index() % 8, step % 4 * 2 + lane_index() / 8 % 2);
        uint32_t keys[4];
        load_matrices(shared_.entries[group_of(step / 4)] + half * 16 * kTileRowBytes + offset, keys);
        CSAKIT_UNROLL
        for (int i = 0; i < 4; ++i)
          warp_mma<DType::kBf16>(sums[i / 2][i % 2], queries_[step][i / 2], keys[i % 2 * 2], keys[i % 2 * 2 + 1]);
      }
      CSAKIT_UNROLL
      for (int i = 0; i < 4; ++i) {
        const auto& both = sums[i / 2];
        const int at = i % 2 * 2;
        shared_.products[part()][head_of(i)][(2 * quarter() + half) ^ (quad() % 2)] = {both[0][at], both[0][at + 1],
                                                                                       both[1][at], both[1][at + 1]};
      }
    }
  }

  CSAKIT_DEVICE void weigh(uint32_t present) {
    present >>= 2 * quarter();
    float logits[8] = {};
    CSAKIT_UNROLL
    for (int i = 0; i < 2 * kParts; ++i) {
      const float4 four = shared_.products[i / 2][softmax_head()][(2 * quarter() + i % 2) ^ (quad() % 2)];
      float* sums = logits + i % 2 * 4;
      sums[0] += four.x, sums[1] += four.y, sums[2] += four.z, sums[3] += four.w;
    }
    float top = -INFINITY;
    CSAKIT_UNROLL
    for (int i = 0; i < 8; ++i) {
      logits[i] = (present >> (i / 2 * 8 + i % 2) & 1) != 0 ? logits[i] * logit_factor_ : -INFINITY;
      top = fmaxf(top, logits[i]);
    }
    const float rescale = softmax_.raise(max_of_lanes<4>(top));
    CSAKIT_UNROLL
    for (float& logit : logits) softmax_.total += logit = two_to(logit - softmax_.base);
    bf16_codes<8>(logits).store(&shared_.weights[softmax_head()][quarter()]);
    if (quarter() == 0) shared_.factors[softmax_head()] = rescale;
  }

  CSAKIT_DEVICE void add_values() {
    float rescales[4];
    CSAKIT_UNROLL
    for (int i = 0; i < 4; ++i) rescales[i] = shared_.factors[head_of(i)];
    if (__any_sync(kWholeWarp, rescales[0] != 1 || rescales[1] != 1 || rescales[2] != 1 || rescales[3] != 1)) {
      CSAKIT_UNROLL
      for (int i = 0; i < 128; ++i) sum(i / 32, i % 32) *= rescales[i / 32];
    }
    CSAKIT_UNROLL
    for (int half = 0; half < 2; ++half) {
      uint32_t weights[2][4];
      CSAKIT_UNROLL
      for (int i = 0; i < 4; ++i) {
        const auto words = Words<2>::load(&shared_.weights[head_of(i)][quarter()].x + 2 * half);
        weights[i / 2][i % 2] = words.at[0], weights[i / 2][i % 2 + 2] = words.at[1];
      }
      CSAKIT_UNROLL
      for (int step = 0; step < 8; ++step) {
        uint32_t values[4];
        cute::SM75_U16x8_LDSM_T::copy(*reinterpret_cast<const cute::uint128_t*>(row_at(half, step)), values[0],
                                      values[1], values[2], values[3]);
        CSAKIT_UNROLL
        for (int i = 0; i < 4; ++i)
          warp_mma<DType::kBf16>(sums_[i / 2][2 * step + i % 2], weights[i / 2], values[i % 2 * 2],
                                 values[i % 2 * 2 + 1]);
      }
    }
  }

  /// Of the lane's head i: channel `16 quarter() + j % 16` of its group `j / 16`.
  CSAKIT_DEVICE float& sum(int i, int j) { return sums_[i / 2][j / 2][i % 2 * 2 + j % 2]; }

  CSAKIT_DEVICE void finish() {
    const int own_head = task_.first_head + softmax_head();
    const float sink = params_.sink_of(lesser(own_head, params_.heads - 1));
    const bool turns = task_.splits == 1 && params_.unrotate && group_of(1) == kRopeGroup;
    float angles[16] = {};
    if (turns) load_floats<16>(params_.angles(task_.token), DType::kF32, quarter() * 16, angles);
    softmax_.total = sum_of_lanes<4>(softmax_.total);
    __syncthreads();  // The last rescales have been read.
    if (quarter() == 0) {
      shared_.factors[softmax_head()] = AttendParams::output_factor(softmax_, sink);
      store_softmax(params_, task_, own_head, softmax_);
    }
    __syncthreads();
    CSAKIT_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int head = task_.first_head + head_of(i / 2);
      const float factor = task_.splits == 1 ? shared_.factors[head_of(i / 2)] : 1;
      float values[16];
      CSAKIT_UNROLL
      for (int j = 0; j < 16; ++j) values[j] = sum(i / 2, i % 2 * 16 + j) * factor;
      if (i % 2 == 1 && turns) turn_pairs<16>(values, angles, -1);
      if (task_.splits == 1) {
        store_output(params_, task_, head, group_of(i % 2), values);
      } else {
        store_partial(params_, task_, head, group_of(i % 2), values);
      }
    }
  }

  const AttendParams& params_;
  Shared& shared_;
  const Task task_;
  uint32_t queries_[8][2][4];  ///< The left operands of each step, for 16 heads each.
  float sums_[2][16][4] = {};
  Softmax softmax_;
  float logit_factor_;
};

__global__ void __launch_bounds__(kTileThreads, 1) wide_attention_kernel(const __grid_constant__ AttendParams params) {
  const Task task = Task::number<kWideHeads>(blockIdx.x, params);
  if (task.splits > 0) WideAttention(params, task).run();
}

}  // namespace

template <>
void launch_wide_attention<kTarget>(const AttendParams& params, const Context& context) {
  static_assert(sizeof(Shared) <= kSharedBytes);
  launch_kernel(wide_attention_kernel, {Task::count<kWideHeads>(params), kTileThreads, sizeof(Shared)}, context,
                params);
}

}  // namespace csakit
