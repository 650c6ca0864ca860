// A block pools windows and updates the state, for a slice of the channels, from rows in global or shared memory.
#pragma once

#include <cstdint>

#include "compress/params.h"
#include "compress/pool.h"
#include "cuda/ptx.cuh"

namespace csakit {
namespace {

/// Rows and state are float, or uint16_t for bf16.
template <class T>
CSAKIT_DEVICE constexpr DType dtype_of() {
  return sizeof(T) == 4 ? DType::kF32 : DType::kBf16;
}

template <int N>
struct Floats {
  float v[N];

  Floats() = default;
  CSAKIT_DEVICE explicit Floats(float all) {
    CSAKIT_UNROLL
    for (float& value : v) value = all;
  }

  template <class T>
  CSAKIT_DEVICE static Floats load(const T* address) {
    Floats values;
    load_floats<N>(address, dtype_of<T>(), 0, values.v);
    return values;
  }
  template <class T>
  CSAKIT_DEVICE void store(T* address) const {
    store_floats<N>(address, dtype_of<T>(), 0, v);
  }

  CSAKIT_DEVICE static Floats each(const auto& value_at) {
    Floats values;
    CSAKIT_UNROLL
    for (int i = 0; i < N; ++i) values.v[i] = value_at(i);
    return values;
  }

  CSAKIT_DEVICE Floats operator+(const Floats& b) const {
    return each([&](int i) { return v[i] + b.v[i]; });
  }
  CSAKIT_DEVICE Floats operator-(const Floats& b) const {
    return each([&](int i) { return v[i] - b.v[i]; });
  }
  CSAKIT_DEVICE Floats operator*(const Floats& b) const {
    return each([&](int i) { return v[i] * b.v[i]; });
  }
  CSAKIT_DEVICE Floats operator/(const Floats& b) const {
    return each([&](int i) { return __fdividef(v[i], b.v[i]); });
  }
  CSAKIT_DEVICE static Floats max(const Floats& a, const Floats& b) {
    return each([&](int i) { return fmaxf(a.v[i], b.v[i]); });
  }
  CSAKIT_DEVICE static Floats exp(const Floats& a) {
    return each([&](int i) { return fast_exp(a.v[i]); });
  }
  CSAKIT_DEVICE Floats partner(int distance) const {
    return each([&](int i) { return partner_value(v[i], distance); });
  }
  CSAKIT_DEVICE Floats rounded(DType type) const {
    return each([&](int i) { return rounded_to(type, v[i]); });
  }
};

template <int N>
using Pooled = Softmax<Floats<N>, Floats<N>>;

/// An event and its place in the plan, or a write and its slot.
struct Job {
  Window window;
  int target;
};

/// The projected rows that a block can reach: 2^channel_bits channels, from `first_channel`, of every field.
template <class T>
struct Slice {
  const T* origin;  ///< `first_channel` of field 0 of `first_row`.
  int64_t row_stride;
  int field_stride, first_row, first_channel, channel_bits;

  CSAKIT_DEVICE const T* at(int row, int field, int channel) const {
    return origin + (row - first_row) * row_stride + (field * field_stride + channel - first_channel);
  }
};

/// The rows of one piece of a window, for N channels. `Halves` is 2 where windows overlap.
template <int N, int Halves>
struct Piece {
  Floats<N> values[kPieceRows], scores[kPieceRows];

  static constexpr int kRun = kPieceRows / Halves;  ///< Rows in a row that use one half.

  /// Replaces the rows that `mask` marks. Row i starts at `halves[i / kRun] + i % kRun * stride`. The addresses are
  /// formed first and the loads do nothing else, so that no branch separates them and they are in flight together.
  template <class T>
  CSAKIT_DEVICE void load(uint32_t mask, const T* const (&halves)[Halves], int64_t stride, int to_score) {
    PackedFloats<N> packed[kPieceRows][2];
    CSAKIT_UNROLL
    for (int i = 0; i < kPieceRows; ++i) {
      const T* value = halves[i / kRun] + i % kRun * stride;
      const T* score = halves[i / kRun] + (i % kRun * stride + to_score);
      if ((mask >> i & 1U) == 0) continue;
      if constexpr (std::is_same_v<T, float>) {
        values[i] = Floats<N>::load(value);
        scores[i] = Floats<N>::load(score);
      } else {
        packed[i][0] = PackedFloats<N>::load(value, DType::kBf16, 0);
        packed[i][1] = PackedFloats<N>::load(score, DType::kBf16, 0);
      }
    }
    CSAKIT_UNROLL
    for (int i = 0; i < kPieceRows; ++i) {
      if (std::is_same_v<T, float> || (mask >> i & 1U) == 0) continue;
      packed[i][0].type = packed[i][1].type = DType::kBf16;
      packed[i][0].unpack(values[i].v), packed[i][1].unpack(scores[i].v);
    }
  }

  /// Pools window indices from `first`. `await_rows()` runs between asking for the state and reading the slice.
  template <class State, class T>
  CSAKIT_DEVICE Pooled<N> pool(const BranchParams& branch, bool online, const Window& window, int first, int channel,
                               const Slice<T>& slice, const auto& await_rows) {
    const auto before = [&](int k) { return (1U << clamped(k - first, 0, kPieceRows)) - 1; };
    uint32_t old_rows = before(window.first_new) - before(window.begin);
    const uint32_t new_rows = before(window.end) - before(window.first_new);
    Floats<N> ape[kPieceRows];
    const T* input[Halves];
    CSAKIT_UNROLL
    for (int half = 0; half < Halves; ++half) {
      input[half] = slice.at(window.input_row(first + half * kRun), half, channel);
      const int64_t row = half * branch.ape_half_stride + first * branch.ape_row_stride + channel;
      CSAKIT_UNROLL
      for (int i = half * kRun; i < (half + 1) * kRun; ++i) {
        values[i] = Floats<N>(0);
        scores[i] = Floats<N>(-INFINITY);
        if constexpr (N == 1) ape[i] = Floats<N>::load(branch.ape + (row + i % kRun * branch.ape_row_stride));
      }
    }
    if (old_rows != 0) {
      const State* ring[Halves];
      CSAKIT_UNROLL
      for (int half = 0; half < Halves; ++half) {
        ring[half] = branch.ring_row<State>(window, first + half * kRun);
        if (ring[half] == nullptr) old_rows &= ~(((1U << kRun) - 1) << half * kRun);
        ring[half] += half * branch.width + channel;
      }
      load(old_rows, ring, branch.state.inner_stride / int{sizeof(State)}, Halves * branch.width);
    }
    await_rows();
    load(new_rows, input, slice.row_stride, Halves * slice.field_stride);
    return weigh<State, T>(online, [&](int i) {
      // Wider pieces have no registers to hold the bias any earlier.
      if constexpr (N > 1) ape[i] = Floats<N>::load(branch.ape + ((first + i) * branch.ape_row_stride + channel));
      return ape[i];
    });
  }

  /// Pools the loaded rows, adding `bias(i)` to the score of row i.
  template <class State, class T>
  CSAKIT_DEVICE Pooled<N> weigh(bool online, const auto& bias) {
    CSAKIT_UNROLL
    for (int i = 0; i < kPieceRows; ++i) {
      if (sizeof(State) < sizeof(T) && !online) {
        values[i] = values[i].rounded(dtype_of<State>());
        scores[i] = scores[i].rounded(dtype_of<State>());
      }
      scores[i] = scores[i] + bias(i);
    }
    return Pooled<N>::of(values, scores);
  }
};

template <class State, class T>
CSAKIT_DEVICE void copy_to_ring(const BranchParams& branch, const Job* jobs, int count, const Slice<T>& slice) {
  const int quad_bits = slice.channel_bits - 2;
  const int row_bits = quad_bits + branch.halves;  // A row has 2^halves fields.
  Team::block().share(count << row_bits, [&](int task) {
    const Job& job = jobs[task >> row_bits];
    const int field = task >> quad_bits & (2 * branch.halves - 1);
    const int channel = slice.first_channel + 4 * (task & ((1 << quad_bits) - 1));
    if (State* row = branch.ring_slot<State>(job.target)) {
      Floats<4>::load(slice.at(job.window.last_row, field, channel)).store(row + field * branch.width + channel);
    }
  });
}

/// Ratio 4: a thread for each channel of each window. The mean goes to `sink(job)`, a row of floats. Every warp of the
/// team calls `await_rows()` once.
template <class State, class T>
CSAKIT_DEVICE void pool_short_windows(const BranchParams& branch, const Job* jobs, int count, const Slice<T>& slice,
                                      const auto& sink, Team team, const auto& await_rows) {
  const int tasks = count << slice.channel_bits;
  if (team.index - lane_index() >= tasks) return await_rows();
#pragma unroll 1
  for (int wanted = team.index; wanted - lane_index() < tasks; wanted += team.size) {
    const int task = lesser(wanted, tasks - 1);
    const Job job = jobs[task >> slice.channel_bits];
    const int channel = slice.first_channel + (task & ((1 << slice.channel_bits) - 1));
    Piece<1, 2> piece;
    const Pooled<1> pooled = piece.pool<State>(branch, false, job.window, 0, channel, slice, [&] {
      if (wanted == team.index) await_rows();
    });
    if (wanted < tasks) pooled.mean().store(sink(job) + channel);
  }
}

/// Ends a ratio-128 window whose pieces have merged. An online state joins it. If it closes its group, `keep` gets the
/// mean; if not, it is an online write, and goes to the state.
template <class State, int N>
CSAKIT_DEVICE void end_long_window(const BranchParams& branch, const PlanView& plan, const Job& job, int channel,
                                   Pooled<N> pooled, const auto& keep) {
  const Window& window = job.window;
  const int width = branch.width;
  if (const State* old = plan.online && window.begin > 0 ? branch.online_slot<State>(window.pages[1]) : nullptr) {
    const auto field = [&](int i) { return Floats<N>::load(old + i * width + channel); };
    pooled = pooled.merged(Pooled<N>::stored(field(0), field(1), field(2)));
  }
  if (window.end == plan.ratio) {
    keep(pooled.mean());
  } else if (State* row = branch.online_slot<State>(job.target)) {
    pooled.max.store(row + channel);
    pooled.sum.store(row + width + channel);
    pooled.mean().store(row + 2 * width + channel);
  }
}

/// Ratio 128: a warp for eight channels of each window, which is a sector, and two lanes for each of its 16 pieces.
template <class State, class T>
CSAKIT_DEVICE void pool_long_windows(const BranchParams& branch, const PlanView& plan, const Job* jobs, int count,
                                     const Slice<T>& slice, const auto& sink) {
  const int quad_bits = slice.channel_bits - 2;
  // An online decode has one new row, and so one piece with any weight.
  const int piece_bits = plan.online && plan.decode ? 0 : 4;
  Team::block().share(count << quad_bits << piece_bits, [&](int task) {
    const Job job = jobs[task >> piece_bits >> quad_bits];
    const Window& window = job.window;
    const int quad = piece_bits == 0 ? task : (task >> 4 & ~1) | (task & 1);
    const int channel = slice.first_channel + 4 * (quad & ((1 << quad_bits) - 1));
    const int first = (piece_bits == 0 ? window.begin / kPieceRows : lane_index() / 2) * kPieceRows;
    Piece<4, 1> piece;
    Pooled<4> pooled = piece.pool<State>(branch, plan.online, window, first, channel, slice, [] {});
    if (piece_bits != 0) {
#pragma unroll 1
      for (int distance = 2; distance < 32; distance *= 2) {
        pooled =
            pooled.merged({pooled.max.partner(distance), pooled.sum.partner(distance), pooled.total.partner(distance)});
      }
      if (first != 0) return;
    }
    end_long_window<State>(branch, plan, job, channel, pooled,
                           [&](const Floats<4>& mean) { mean.store(sink(job) + channel); });
  });
}

/// A list of jobs in shared memory, filled by any threads in any order. Ring writes are kept apart from the windows.
template <int Capacity>
class JobList {
 public:
  CSAKIT_DEVICE void clear() { windows_ = copies_ = 0; }
  CSAKIT_DEVICE void add_event(const Window& window, int index) { add(windows_, 0, {window, index}); }
  CSAKIT_DEVICE void add_write(const PlanView& plan, const Write& write) {
    plan.online ? add(windows_, 0, {write.window, write.slot}) : add(copies_, Capacity, {write.window, write.slot});
  }

  CSAKIT_DEVICE int windows() const { return lesser(windows_, Capacity); }
  CSAKIT_DEVICE const Job& window(int number) const { return jobs()[number]; }

  /// Pools the windows. At ratio 128 the team is the block, and the rows are there already.
  template <int Ratio, class T>
  CSAKIT_DEVICE void pool(const BranchParams& branch, const PlanView& plan, const Slice<T>& slice, const auto& sink,
                          Team team, const auto& await_rows) const {
    with_state_type(branch, [&]<class State>(State /*tag*/) {
      if constexpr (Ratio == 4) {
        pool_short_windows<State>(branch, jobs(), windows(), slice, sink, team, await_rows);
      } else {
        pool_long_windows<State>(branch, plan, jobs(), windows(), slice, sink);
      }
    });
  }

  /// Every thread of the block calls.
  template <class T>
  CSAKIT_DEVICE void copy(const BranchParams& branch, const Slice<T>& slice) const {
    with_state_type(branch, [&]<class State>(State /*tag*/) {
      copy_to_ring<State>(branch, jobs() + Capacity, lesser(copies_, Capacity), slice);
    });
  }

 private:
  CSAKIT_DEVICE static void with_state_type(const BranchParams& branch, const auto& body) {
    branch.state.dtype == DType::kF32 ? body(float{}) : body(uint16_t{});
  }
  CSAKIT_DEVICE const Job* jobs() const { return reinterpret_cast<const Job*>(memory_); }
  /// Only a corrupt plan, with several events for one row, can exceed the capacity.
  CSAKIT_DEVICE void add(int& count, int first, const Job& job) {
    const int place = atomicAdd(&count, 1);
    if (place < Capacity) reinterpret_cast<Job*>(memory_)[first + place] = job;
  }

  int4 memory_[2 * Capacity * sizeof(Job) / sizeof(int4)];
  int windows_, copies_;
};

}  // namespace
}  // namespace csakit
