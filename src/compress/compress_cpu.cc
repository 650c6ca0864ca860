// Maths:   per channel, a softmax over the window's scores plus ape weighs its values; `EntryWriter` does the rest.
// Traffic: each projected row is read once, eight rows at a time from end to end; bound by memory.
// Threads: one to an event, with channels across the lanes. The state is written once all events have finished.
#include <algorithm>
#include <limits>

#include "compress/entry.h"
#include "compress/pool.h"
#include "compress/pool_cpu.h"
#include "compress/project.h"
#include "cpu/simd.h"
#include "cpu/threads.h"

namespace csakit {
namespace {

/// Rows that a task reads or writes, at least: about ten microseconds of work, if they are not in the cache.
constexpr int kTaskRows = 8;

using Pool = Softmax<Floats, VectorMath>;

/// How a row of the input or the state reads.
enum class Kind : uint8_t {
  kAbsent,
  kF32,
  kBf16,
  kRounded,  ///< fp32 that reads as if it had passed through bf16.
};

struct Source {
  const uint8_t* data = nullptr;
  Kind kind = Kind::kAbsent;

  static Source of(const uint8_t* row, DType dtype, int first = 0, bool rounds = false) {
    if (row == nullptr) return {};
    const Kind wide = rounds ? Kind::kRounded : Kind::kF32;
    return {row + first * size_of(dtype), dtype == DType::kBf16 ? Kind::kBf16 : wide};
  }

  [[nodiscard]] CSAKIT_INLINE Floats at(int column) const {
    if (kind == Kind::kBf16) return load_widened(reinterpret_cast<const uint16_t*>(data) + column);
    const float* values = reinterpret_cast<const float*>(data) + column;
    if (kind == Kind::kF32) return load(values);
    float rounded[kLanes];
#pragma omp simd
    for (int i = 0; i < kLanes; ++i) rounded[i] = rounded_to(DType::kBf16, values[i]);
    return load(rounded);
  }
};

/// One branch's events and writes.
template <int Width>
class Compressor {
 public:
  Compressor(const CompressParams& params, const BranchParams& branch) : params_(params), branch_(branch) {}

  void close_group(int event, const Window& window) const {
    Pools pools;
    pool(window, pools);
    Row<Width, Width> entry;
    for (int i = 0; i < kVectors; ++i) store(entry.v + i * kLanes, pools[i].mean());
    EntryWriter<Width, Width>(params_, branch_, window).write(event, entry);
  }

  void update_state(const Write& write) const { params_.plan.online ? update_online(write) : update_ring(write); }

 private:
  static constexpr int kVectors = Width / kLanes;
  using Pools = Pool[kVectors];

  void update_ring(const Write& write) const {
    auto* slot = branch_.ring_slot<uint8_t>(write.slot);
    if (slot == nullptr) return;
    const uint8_t* row = branch_.rows.row(write.window.last_row);
    if (branch_.rows.dtype == branch_.state.dtype) {
      memcpy(slot, row, static_cast<size_t>(branch_.columns()) * size_of(branch_.state.dtype));
      return;
    }
    for (int first = 0; first < branch_.columns(); first += Width) {
      float field[Width];
      load_floats<Width>(row, branch_.rows.dtype, first, field);
      store_floats<Width>(slot, branch_.state.dtype, first, field);
    }
  }

  void update_online(const Write& write) const {
    auto* slot = branch_.online_slot<uint8_t>(write.slot);
    if (slot == nullptr) return;
    Pools pools;
    pool(write.window, pools);
    float fields[3 * Width];
    for (int i = 0; i < kVectors; ++i) {
      store(fields + i * kLanes, pools[i].max);
      store(fields + Width + i * kLanes, pools[i].sum);
      store(fields + 2 * Width + i * kLanes, pools[i].mean());
    }
    store_floats<3 * Width>(slot, branch_.state.dtype, 0, fields);
  }

  void pool(const Window& window, Pools& pools) const {
    pool_span(window, 0, window_of(params_.plan.ratio), pools);
    if (!params_.plan.online || window.begin == 0) return;
    const Source state = Source::of(branch_.online_slot<uint8_t>(window.pages[1]), branch_.state.dtype);
    if (state.kind == Kind::kAbsent) return;
    for (int i = 0; i < kVectors; ++i) {
      const int channel = i * kLanes;
      pools[i] =
          pools[i].merged(Pool::stored(state.at(channel), state.at(Width + channel), state.at(2 * Width + channel)));
    }
  }

  /// Pools `count` window indices from `first`. A half outside the window is skipped: merging it would change nothing.
  void pool_span(const Window& window, int first, int count, Pools& pools) const {
    if (count == kPieceRows) return pool_piece(window, first, pools);
    const int half = count / 2;
    if (window.end <= first + half) return pool_span(window, first, half, pools);
    if (window.begin >= first + half) return pool_span(window, first + half, half, pools);
    Pools later;
    pool_span(window, first, half, pools);
    pool_span(window, first + half, half, later);
    for (int i = 0; i < kVectors; ++i) pools[i] = pools[i].merged(later[i]);
  }

  void pool_piece(const Window& window, int first, Pools& pools) const {
    Source rows[kPieceRows];
    for (int k = 0; k < kPieceRows; ++k) rows[k] = values_of(window, first + k);
    // A CPU's own prefetcher stops at each page, so a piece of new rows fetches those of the next piece or group.
    const int64_t ahead = first >= window.first_new ? lesser(params_.plan.ratio, kPieceRows) * branch_.rows.stride : 0;
    // The rows of most pieces are all of one kind, and get a loop with no branches.
    const auto all = [&](Kind kind) { return std::ranges::count(rows, kind, &Source::kind) == kPieceRows; };
    if (all(Kind::kF32)) return pool_rows<Kind::kF32>(rows, first, ahead, pools);
    if (all(Kind::kBf16)) return pool_rows<Kind::kBf16>(rows, first, ahead, pools);
    if (all(Kind::kRounded)) return pool_rows<Kind::kRounded>(rows, first, ahead, pools);
    pool_rows(rows, first, ahead, pools);
  }

  /// `Common` is the kind of every row, if they share one.
  template <Kind Common = Kind::kAbsent>
  void pool_rows(const Source (&rows)[kPieceRows], int first, int64_t ahead, Pools& pools) const {
    const float* apes[kPieceRows];
    for (int k = 0; k < kPieceRows; ++k) apes[k] = branch_.ape_row(first + k);
    const int to_scores = branch_.halves * Width;
    for (int channel = 0; channel < Width; channel += kLanes) {
      Floats values[kPieceRows];
      Floats scores[kPieceRows];
      CSAKIT_UNROLLED
      for (int k = 0; k < kPieceRows; ++k) {
        const Source row{rows[k].data, Common == Kind::kAbsent ? rows[k].kind : Common};
        if (row.kind == Kind::kAbsent) {
          values[k] = 0.0F;
          scores[k] = -std::numeric_limits<float>::infinity();
        } else {
          constexpr int kSize = Common == Kind::kBf16 ? 2 : 4;
          if (Common != Kind::kAbsent) prefetch<2>(row.data + ahead + channel * kSize, to_scores * kSize);
          values[k] = row.at(channel);
          scores[k] = row.at(to_scores + channel) + load(apes[k] + channel);
        }
      }
      pools[channel / kLanes] = Pool::of(values, scores);
    }
  }

  /// The kv field of window index k.
  [[nodiscard]] Source values_of(const Window& window, int k) const {
    if (k < window.begin || k >= window.end) return {};
    const int field = branch_.half_of(k) * Width;
    if (k < window.first_new) return Source::of(branch_.ring_row<uint8_t>(window, k), branch_.state.dtype, field);
    const bool rounds = !params_.plan.online && branch_.state.dtype == DType::kBf16;
    return Source::of(branch_.rows.row(window.input_row(k)), branch_.rows.dtype, field, rounds);
  }

  const CompressParams& params_;
  const BranchParams& branch_;
};

template <class Body>
void for_each_branch(const CompressParams& params, const Body& body) {
  for (int b = 0; b < params.branch_count; ++b) {
    if (params.branches[b].width == kEntryWidth) {
      body(Compressor<kEntryWidth>(params, params.branches[b]));
    } else {
      body(Compressor<kIndexWidth>(params, params.branches[b]));
    }
  }
}

}  // namespace

template <>
void launch<kTarget>(const CompressParams& params, const Context& context) {
  const PlanView& plan = params.plan;
  if (params.hidden_size > 0) project(params, context);
  const int event_rows = plan.decode ? window_of(plan.ratio) / plan.ratio : window_of(plan.ratio);
  for_each_index(context.threads, plan.event_count, ceil_div(kTaskRows, event_rows), [&](int64_t index) {
    const auto event = static_cast<int>(index);
    if (const Window window = plan.event(event)) {
      for_each_branch(params, [&](const auto& compressor) { compressor.close_group(event, window); });
    }
  });
  const int write_rows = plan.online ? (plan.decode ? kPieceRows : plan.ratio) : 1;
  for_each_index(context.threads, plan.write_count, ceil_div(kTaskRows, write_rows), [&](int64_t index) {
    if (const Write write = plan.write(static_cast<int>(index))) {
      for_each_branch(params, [&](const auto& compressor) { compressor.update_state(write); });
    }
  });
}

}  // namespace csakit
