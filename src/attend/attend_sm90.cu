// Attention for blocks of 64 heads, on wgmma.
//
// Maths:   for each tile of 64 entries E: logits = Q E^T, then sums = sums * rescale + weights E.
// Traffic: 584 B an FP8 entry, decoded once into shared memory. A tile's products take 2048 cycles, and the leader's
//          chain of product, softmax and product 2700.
// Threads: a block for each multiprocessor, which takes tasks in turn. One warpgroup loads the entries. The leader
//          makes the logits and the weights, and sums the first 256 channels. The follower sums the others, and loads
//          the queries. Thread i of the leader hands its weights to thread i of the follower.
#include "attend/wide_loader.cuh"

namespace csakit {
namespace {

constexpr int kHalfGroups = kGroups / 2;

/// Keeps the compiler from forming a task's addresses ahead of the loop over tasks, where they would spill.
CSAKIT_DEVICE uint32_t fresh_thread_index() {
  uint32_t index = threadIdx.x;
  asm volatile("" : "+r"(index));
  return index;
}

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

  CSAKIT_DEVICE void store(const AttendParams& params, Shared& shared, const Task& task, const float (&factors)[2]) {
    if (params.partials.splits > 1) return store_partial(params, task);
    const uint32_t thread = fresh_thread_index();
    uint8_t* outgoing = shared.outgoing[thread / 32];
    const auto lane = static_cast<int>(thread % 32);
    const int first_head = task.first_head + static_cast<int>(thread % kTeam / 32 * 16) + lane / 8;
    uint8_t* output = params.output.row(task.token, first_head) + Half * kHalfGroups * kTileRowBytes + lane % 8 * 16;
    CSAKIT_UNROLL
    for (int group = 0; group < kHalfGroups; ++group) {
      const bool turns = Half == 1 && group == kHalfGroups - 1 && params.unrotate;
      const float* angles = turns ? params.angles(task.token) + 2 * (lane % 4) : nullptr;
      __syncwarp();
      CSAKIT_UNROLL
      for (int i = 0; i < 4; ++i) {
        float values[8];
        CSAKIT_UNROLL
        for (int j = 0; j < 8; ++j) values[j] = sums_[32 * group + 8 * i + j] * factors[j / 2 % 2];
        if (turns) {
          float mine[2][2];
          CSAKIT_UNROLL
          for (int j = 0; j < 2; ++j) load_floats<2>(angles, DType::kF32, 16 * i + 8 * j, mine[j]);
          CSAKIT_UNROLL
          for (int j = 0; j < 4; ++j) turn_pairs<2>(values + 2 * j, mine[j / 2], -1);
        }
        store_matrices(outgoing + tile_offset(lane % 16, 2 * i + lane / 16), bf16_codes<8>(values).at);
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
      auto* row =
          reinterpret_cast<float4*>(params.partials.sums + params.partial(task.token, head, task.split) * kEntryWidth);
      CSAKIT_UNROLL
      for (int i = 0; i < 16; ++i) {
        const float* values = sums_ + 8 * i + 2 * side;
        row[Half * 64 + 4 * i + quarter()] = {values[0], values[1], values[4], values[5]};
      }
    }
  }

  typename Product::Sums sums_;
};

class Leader {
 public:
  CSAKIT_DEVICE Leader(const AttendParams& params, Shared& shared) : params_(params), shared_(shared) {}

  CSAKIT_DEVICE void run() {
    uint32_t stage = 0;
    for (uint32_t i = blockIdx.x; i < Task::count<kWideHeads>(params_); i += gridDim.x) {
      const Task task = Task::number<kWideHeads>(i, params_);
      begin(task);
      Sums<0> sums;
      float factors[2];
      for (bool first = true, last = false; !last; first = false, stage ^= 1) {
        Shared::Stage& news = shared_.stages[stage];
        kFilled[stage].wait();
        publish_tile();  // Here, because in the loader it would wait for the loads in flight.
        last = news.last;
        const auto present = Words<2>::load(news.present);
        Logits::Sums logits;
        multiply(stage, logits);
        if (first) {
          kQueriesMeasured.wait();
          CSAKIT_UNROLL
          for (int side = 0; side < 2; ++side) logit_factors_[side] = shared_.logit_factors[team_row() + 8 * side];
        }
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
      sums.store(params_, shared_, task, factors);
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

  /// What logits are measured from: the base, once there is one.
  CSAKIT_DEVICE static float origin_of(const Softmax& softmax) {
    return softmax.base == Softmax().base ? 0 : softmax.base;
  }

  /// Logit i belongs to the head `i / 2 % 2` of the thread's two, and to the entry `i / 4 * 8 + 2 * quarter() + i % 2`.
  CSAKIT_DEVICE void weigh(Logits::Sums& logits, const Words<2>& present, uint32_t (&weights)[4][4],
                           float (&rescales)[2]) {
    const float origins[2] = {origin_of(softmaxes_[0]), origin_of(softmaxes_[1])};
    CSAKIT_UNROLL
    for (int i = 0; i < 32; ++i) logits[i] = fmaf(logits[i], logit_factors_[i / 2 % 2], -origins[i / 2 % 2]);
    if ((present.at[0] & present.at[1]) != ~0U) {
      CSAKIT_UNROLL
      for (int i = 0; i < 32; ++i) {
        if ((present.at[i / 16] >> 2 * quarter() & 1U << (i % 16 / 4 * 8 + i % 2)) == 0) logits[i] = -INFINITY;
      }
    }
    float tops[4] = {logits[0], logits[1], logits[2], logits[3]};
    CSAKIT_UNROLL
    for (int i = 4; i < 32; ++i) tops[i % 4] = fmaxf(tops[i % 4], logits[i]);
    bool raises = false;
    CSAKIT_UNROLL
    for (int side = 0; side < 2; ++side) {
      Softmax& softmax = softmaxes_[side];
      softmax.top = fmaxf(softmax.top, fmaxf(tops[2 * side], tops[2 * side + 1]) + origins[side]);
      raises = raises || softmax.lags();
      rescales[side] = 1;
    }
    // Usually the bases stand, and a head's four lanes need not compare their logits.
    if (__builtin_expect(__any_sync(kWholeWarp, raises), 0)) {
      CSAKIT_UNROLL
      for (int side = 0; side < 2; ++side) {
        rescales[side] = softmaxes_[side].raise(max_of_lanes<4>(softmaxes_[side].top));
        const float shift = origin_of(softmaxes_[side]) - origins[side];
        CSAKIT_UNROLL
        for (int i = 0; i < 16; ++i) logits[i / 2 * 4 + 2 * side + i % 2] -= shift;
      }
    }
    CSAKIT_UNROLL
    for (int i = 0; i < 16; ++i) {
      const float first = two_to(logits[2 * i]);
      const float second = two_to(logits[2 * i + 1]);
      softmaxes_[i % 2].total += first + second;
      weights[i / 4][i % 4] = to_bf16_pair(first, second);
    }
  }

  CSAKIT_DEVICE void close(const Task& task, float (&factors)[2]) {
    CSAKIT_UNROLL
    for (int side = 0; side < 2; ++side) {
      softmaxes_[side].total = sum_of_lanes<4>(softmaxes_[side].total);
      softmaxes_[side].top = max_of_lanes<4>(softmaxes_[side].top);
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
  uint32_t stage = 0;
  QueryLoader(params, shared, blockIdx.x).start();
#pragma unroll 1
  for (uint32_t i = blockIdx.x; i < Task::count<kWideHeads>(params); i += gridDim.x) {
    QueryLoader(params, shared, i).finish();
    Sums<1> sums;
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
    // The last weights came after the last use of the queries.
    if (i + gridDim.x < Task::count<kWideHeads>(params)) QueryLoader(params, shared, i + gridDim.x).start();
    sums.store(params, shared, Task::number<kWideHeads>(i, params), factors);
  }
}

template <Format F>
__global__ void __launch_bounds__(3 * kTeam, 1) wide_attention_kernel(const __grid_constant__ AttendParams params) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared<kTileAlignment>());
  constexpr int kLoaderRegisters = F == Format::kFp8 ? 120 : 96;
  const int team = uniform(static_cast<int>(threadIdx.x / kTeam));
  follow_previous();
  if (team == 0) {
    set_registers<208, 168>();
    Leader(params, shared).run();
  } else if (team == 1) {
    set_registers<296 - kLoaderRegisters, 168>();
    follow(params, shared);
  } else {
    set_registers<kLoaderRegisters, 168>();
    EntryLoader<F>(params, shared).run();
  }
}

}  // namespace

void launch_wide_attention(const AttendParams& params, const Context& context) {
  constexpr int kBytes = kTileAlignment + sizeof(Shared);
  static_assert(kBytes <= kSharedBytes);
  const auto kernel =
      params.format == Format::kFp8 ? wide_attention_kernel<Format::kFp8> : wide_attention_kernel<Format::kBf16>;
  const int64_t blocks = lesser<int64_t>(Task::count<kWideHeads>(params), multiprocessors(context));
  launch_kernel(kernel, {blocks, 3 * kTeam, kBytes}, context, params);
}

}  // namespace csakit
