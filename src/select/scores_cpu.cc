// Maths:   score[i, j] = scale[j] * sum over heads h of weight[i, h] * max(0, query[i, h] . key[j]).
// Traffic: 68 to 256 bytes of key for each 256 FLOP a head; bound by the product. Keys lie across the lanes, so the sum
//          over heads needs no shuffle and takes one order for every key.
// Threads: neighbouring rows that see the same keys form a group, and a task is one stretch of a group's keys. A thread
//          decodes the group's queries once, then each panel of keys once for all of them.
#include <type_traits>

#include "cpu/codings.h"
#include "cpu/product.h"
#include "cpu/threads.h"
#include "select/scores.h"

namespace csakit {
namespace {

constexpr int kTileHeads = 4;
constexpr int kPanelVectors = kRegisters == 32 ? 4 : 3;
constexpr int kPanelKeys = kPanelVectors * kLanes;
constexpr int kTaskKeys = 768;
/// The stack that a group's decoded queries may take.
constexpr int kQueryBytes = 128 << 10;
constexpr int kMaxGroupRows = 32;
static_assert(kKeyRun % kLanes == 0 && kTaskKeys % kPanelKeys == 0);

struct Group {
  int first_row = 0, rows = 0;
  Extent keys;  ///< Those of its longest row.
  int lengths[kMaxGroupRows] = {};

  /// Moves to the rows after these. False if there are none.
  bool advance(const ScoreParams& params, int most_rows) {
    first_row += rows;
    most_rows = lesser(most_rows, params.first_row + params.rows - first_row);
    for (rows = 0; rows < most_rows; ++rows) {
      const Extent extent = params.extent(first_row + rows);
      if (rows == 0) keys = extent;
      if (extent.request != keys.request || extent.start != keys.start) break;
      lengths[rows] = extent.length;
      keys.length = greater(keys.length, extent.length);
    }
    return rows > 0;
  }
};

/// One thread's work.
template <class Cells, Format F>
class Scorer {
 public:
  explicit Scorer(const ScoreParams& params)
      : params_(params), padded_heads_(round_up(params.queries.heads, kTileHeads)) {
    group_.first_row = params.first_row;
  }

  /// Tickets number the tasks of all groups in order, and every thread walks the groups to find its own.
  void run(Tickets& tickets) {
    int64_t ticket = tickets.take();
    int64_t first_task = 0;
    while (group_.advance(params_, lesser(kMaxGroupRows, kMaxHeads / padded_heads_))) {
      const int64_t end_task = first_task + ceil_div(group_.keys.length, kTaskKeys);
      if (ticket < end_task) decode_queries();
      for (; ticket < end_task; ticket = tickets.take()) score_from(static_cast<int>(ticket - first_task) * kTaskKeys);
      first_task = end_task;
    }
  }

 private:
  using Coding =
      std::conditional_t<F == Format::kBf16, Bf16Coding, std::conditional_t<F == Format::kFp8, E4m3Coding, E2m1Coding>>;
  using Product = Operands<Cells, Coding, kIndexWidth / Coding::kValues>;
  static constexpr int kMaxHeads = kQueryBytes / sizeof(typename Product::RowCells);

  /// The coding of each lane's word, given the four bytes of scale that go with it.
  CSAKIT_INLINE static Coding coding_of(Bits scales, [[maybe_unused]] auto word) {
    if constexpr (F == Format::kFp4) {
      constexpr int kGroupWords = IndexCodes<F, kIndexWidth>::kFp4Group / Coding::kValues;
      return {as_floats(((scales >> (word / kGroupWords * 8)) & 0xFFU) << 23)};
    } else {
      return {};
    }
  }

  void decode_queries() {
    const Bits lanes([](auto lane) { return static_cast<uint32_t>(lane); });
    for (int row = 0; row < group_.rows; ++row) {
      if (group_.lengths[row] == 0) continue;
      for (int index = 0; index < padded_heads_; ++index) {
        const auto head = index < params_.queries.heads
                              ? params_.queries.head<F, kIndexWidth>(group_.first_row + row, index)
                              : QueryHead<F, kIndexWidth>{};
        const auto coding_at = [&](int word) { return coding_of(head.codes.scale, lanes + word); };
        const int place = row * padded_heads_ + index;
        Product::pack_row(reinterpret_cast<const uint8_t*>(head.codes.words.at), Product::kBytes, coding_at,
                          queries_[place]);
        weights_[place] = head.weight;
      }
    }
  }

  void score_from(int begin) {
    const int end = lesser(begin + kTaskKeys, group_.keys.length);
    for (int column = begin; column < end; column += kPanelKeys) {
      for (int vector = 0; vector < kPanelVectors; ++vector) decode_keys(column + vector * kLanes, vector);
      for (int row = 0; row < group_.rows; ++row) {
        if (column < group_.lengths[row]) score_panel(row, column);
      }
    }
  }

  [[nodiscard]] KeyRun run_at(int column) const {
    if (column >= group_.keys.length) return {};
    return params_.keys.run(params_.keys.page(group_.keys, column), column);
  }

  void decode_keys(int column, int vector) {
    const KeyRun run = run_at(column);
    present_[vector] = run.data != nullptr;
    if (!present_[vector]) {
      for (auto& cells : panel_) cells[vector] = 0;
      return;
    }
    const int count = lesser(kLanes, group_.keys.length - column);
    const Bits scales = F == Format::kBf16 ? Bits(0) : load_scales(run, count);
    scales_[vector] = as_floats(scales);
    // The next panel's pages can be anywhere, so the hardware would fetch them late.
    const KeyRun next = run_at(column + kPanelKeys);
    const int64_t stride = params_.keys.data_stride;
    prefetch<1>(next.scales);
    const auto fetch_next = [&](int offset) {
      if (next.data != nullptr) prefetch<kLanes>(next.data + offset, stride);
    };
    const auto coding_at = [&](int word) { return coding_of(scales, word); };
    Product::pack_columns(run.data, stride, count, Product::kBytes, coding_at, panel_, vector, fetch_next);
  }

  [[nodiscard]] Bits load_scales(const KeyRun& run, int count) const {
    const int64_t stride = params_.keys.scale_stride;
    if (stride == 4) return load_bits(run.scales, 4 * count);
    uint32_t scales[kLanes] = {};
    for (int i = 0; i < count; ++i) memcpy(scales + i, run.scales + i * stride, 4);
    return load(scales);
  }

  void score_panel(int row, int column) {
    Floats totals[kPanelVectors] = {};
    for (int head = row * padded_heads_; head < (row + 1) * padded_heads_; head += kTileHeads) {
      Floats products[kTileHeads][kPanelVectors];
      Product::multiply(queries_ + head, panel_, products);
      CSAKIT_UNROLLED
      for (int i = 0; i < kTileHeads; ++i) {
        CSAKIT_UNROLLED
        for (int j = 0; j < kPanelVectors; ++j) {
          totals[j] = multiply_add(larger(products[i][j], 0.0F), weights_[head + i], totals[j]);
        }
      }
    }
    float scores[kPanelKeys];
    CSAKIT_UNROLLED
    for (int j = 0; j < kPanelVectors; ++j) {
      store(scores + j * kLanes, !present_[j] ? 0.0F : F == Format::kFp8 ? totals[j] * scales_[j] : totals[j]);
    }
    float* out = reinterpret_cast<float*>(params_.row_scores(group_.first_row + row, group_.keys)) + column;
    const int count = group_.lengths[row] - column;
    if (count >= kPanelKeys) {
      memcpy(out, scores, sizeof(scores));
    } else {
      memcpy(out, scores, count * sizeof(float));
    }
  }

  typename Product::template Panel<kPanelVectors> panel_;
  Floats scales_[kPanelVectors];
  typename Product::RowCells queries_[kMaxHeads];
  float weights_[kMaxHeads];
  const ScoreParams& params_;
  Group group_;
  int padded_heads_;
  bool present_[kPanelVectors];
};

}  // namespace

template <>
void launch<kTarget>(const ScoreParams& params, const Context& context) {
  int64_t keys = 0;
  for (int row = 0; row < params.rows; ++row) keys += params.extent(params.first_row + row).length;
  if (params.clean) {
    for_each_index(context.threads, params.rows, 8,
                   [&](int64_t row) { params.clean_columns(static_cast<int>(row), 0, params.columns); });
  }
  Tickets tickets;
  with_cells([&]<class Cells>() {
    with_format(params.queries.format, [&]<Format F>() {
      on_threads(threads_for(context.threads, keys, kTaskKeys),
                 [&](int /*thread*/) { Scorer<Cells, F>(params).run(tickets); });
    });
  });
}

}  // namespace csakit
