// A block pools windows for a slice of the channels, from the state and from rows in shared memory.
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

CSAKIT_DEVICE void with_state_type(const BranchParams& branch, const auto& body) {
  branch.state.dtype == DType::kF32 ? body(float{}) : body(uint16_t{});
}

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

  /// Makes every row absent.
  CSAKIT_DEVICE void clear() {
    CSAKIT_UNROLL
    for (int i = 0; i < kPieceRows; ++i) values[i] = Floats<N>(0), scores[i] = Floats<N>(-INFINITY);
  }

  /// A bit for each of the window indices from `first` that lies in [begin, end).
  CSAKIT_DEVICE static uint32_t rows_in(int first, int begin, int end) {
    return (1U << clamped(end - first, 0, kPieceRows)) - (1U << clamped(begin - first, 0, kPieceRows));
  }

  /// Takes those of the window indices from `first` that the ring holds. The others are absent.
  template <class State>
  CSAKIT_DEVICE void load_old_as(const BranchParams& branch, const Window& window, int first, int channel) {
    clear();
    uint32_t old_rows = rows_in(first, window.begin, window.first_new);
    if (old_rows == 0) return;
    const State* ring[Halves];
    CSAKIT_UNROLL
    for (int half = 0; half < Halves; ++half) {
      ring[half] = branch.ring_row<State>(window, first + half * kRun);
      if (ring[half] == nullptr) old_rows &= ~(((1U << kRun) - 1) << half * kRun);
      ring[half] += half * branch.width + channel;
    }
    load(old_rows, ring, branch.state.inner_stride / int{sizeof(State)}, Halves * branch.width);
  }

  CSAKIT_DEVICE void load_old(const BranchParams& branch, const Window& window, int first, int channel) {
    with_state_type(branch, [&]<class State>(State /*tag*/) { load_old_as<State>(branch, window, first, channel); });
  }

  /// Pools window indices from `first`.
  template <class State, class T>
  CSAKIT_DEVICE Pooled<N> pool(const BranchParams& branch, bool online, const Window& window, int first, int channel,
                               const Slice<T>& slice) {
    Floats<N> ape[kPieceRows];
    const T* input[Halves];
    CSAKIT_UNROLL
    for (int half = 0; half < Halves; ++half) {
      input[half] = slice.at(window.input_row(first + half * kRun), half, channel);
      const int64_t row = half * branch.ape_half_stride + first * branch.ape_row_stride + channel;
      CSAKIT_UNROLL
      for (int i = 0; i < kRun; ++i)
        ape[half * kRun + i] = Floats<N>::load(branch.ape + (row + i * branch.ape_row_stride));
    }
    load_old_as<State>(branch, window, first, channel);
    load(rows_in(first, window.first_new, window.end), input, slice.row_stride, Halves * slice.field_stride);
    return weigh<State, T>(online, [&](int i) { return ape[i]; });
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

/// Ratio 4: a thread for four channels of each window. The mean goes to `sink(job)`, a row of floats.
template <class State, class T>
CSAKIT_DEVICE void pool_short_windows(const BranchParams& branch, const Job* jobs, int count, const Slice<T>& slice,
                                      const auto& sink, Team team) {
  const int quad_bits = slice.channel_bits - 2;
  team.share(count << quad_bits, [&](int task) {
    const Job job = jobs[task >> quad_bits];
    const int channel = slice.first_channel + 4 * (task & ((1 << quad_bits) - 1));
    Piece<4, 2> piece;
    piece.pool<State>(branch, false, job.window, 0, channel, slice).mean().store(sink(job) + channel);
  });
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

/// Ratio 128: a warp for 16 channels of each window, and four lanes for every two of its 16 pieces.
template <class State, class T>
CSAKIT_DEVICE void pool_long_windows(const BranchParams& branch, const PlanView& plan, const Job* jobs, int count,
                                     const Slice<T>& slice, const auto& sink, Team team) {
  const int warp_bits = slice.channel_bits - 4;
  team.share(count << warp_bits << 5, [&](int task) {
    const Job job = jobs[task >> 5 >> warp_bits];
    const int channel = slice.first_channel + 16 * (task >> 5 & ((1 << warp_bits) - 1)) + 4 * (task % 4);
    const int first = lane_index() / 4 * 2 * kPieceRows;
    const auto piece = [&](int i) {
      return Piece<4, 1>().pool<State>(branch, plan.online, job.window, first + i * kPieceRows, channel, slice);
    };
    Pooled<4> pooled = piece(0);
    pooled = pooled.merged(piece(1));
    CSAKIT_UNROLL
    for (int distance = 4; distance < 32; distance *= 2) {
      pooled =
          pooled.merged({pooled.max.partner(distance), pooled.sum.partner(distance), pooled.total.partner(distance)});
    }
    if (first != 0) return;
    end_long_window<State>(branch, plan, job, channel, pooled,
                           [&](const Floats<4>& mean) { mean.store(sink(job) + channel); });
  });
}

/// A list of events in shared memory, filled by any threads in any order.
template <int Capacity>
class JobList {
 public:
  CSAKIT_DEVICE void clear() { count_ = 0; }

  /// Only a corrupt plan, with several events for one row, can exceed the capacity.
  CSAKIT_DEVICE void add(const Job& job) {
    const int place = atomicAdd(&count_, 1);
    if (place < Capacity) reinterpret_cast<Job*>(memory_)[place] = job;
  }

  template <int Ratio, class T>
  CSAKIT_DEVICE void pool(const BranchParams& branch, const PlanView& plan, const Slice<T>& slice, const auto& sink,
                          Team team) const {
    const auto* jobs = reinterpret_cast<const Job*>(memory_);
    with_state_type(branch, [&]<class State>(State /*tag*/) {
      if constexpr (Ratio == 4) {
        pool_short_windows<State>(branch, jobs, lesser(count_, Capacity), slice, sink, team);
      } else {
        pool_long_windows<State>(branch, plan, jobs, lesser(count_, Capacity), slice, sink, team);
      }
    });
  }

 private:
  int4 memory_[Capacity * sizeof(Job) / sizeof(int4)];
  int count_;
};

}  // namespace
}  // namespace csakit
