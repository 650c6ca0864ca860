// Maths:   score[i, j] = scale[j] * sum over heads h of weight[i, h] * max(0, query[i, h] . key[j]).
// Traffic: 68 to 256 bytes of key for each 256 FLOP a head; bound by the product. Keys lie across the lanes, so the sum
//          over heads needs no shuffle and takes one order for every key.
// Threads: neighbouring rows that see the same keys form a group, and a task is one stretch of a group's keys. A thread
//          decodes the group's queries once, then each panel of keys once for all of them.
#include <type_traits>

#include "cpu/codings.h"
#include "cpu/packing.h"
#include "cpu/product.h"
#include "cpu/threads.h"
#include "select/scores.h"

namespace csakit {
namespace {

constexpr int kPanelVectors = kTileVectors;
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
      : params_(params), padded_heads_(round_up(params.queries.heads, Cells::kRowMultiple)) {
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
  using Pack = Packing<Cells, Coding, kIndexWidth / Coding::kValues>;
  static constexpr int kMaxHeads = kQueryBytes / (4 * Pack::kDepth);
  /// The heads whose products are made at a time.
  static constexpr int kBlockHeads = Cells::kRowMultiple == 1 ? 16 : 32;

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
        Pack::row(head.codes.words.at, Pack::kBytes, coding_at, queries_[place]);
        weights_[place] = head.weight;
      }
    }
  }

  void score_from(int begin) {
    const int end = lesser(begin + kTaskKeys, group_.keys.length);
    for (int column = begin; column < end; column += kPanelKeys) {
      for (int vector = 0; vector < kPanelVectors; ++vector) decode_keys(column + vector * kLanes, vector);
      for (int vector = 0; vector < kPanelVectors; ++vector)
        next_[vector] = run_at(column + kPanelKeys + vector * kLanes);
      fetched_ = 0;
      for (int row = 0; row < group_.rows; ++row) {
        if (column < group_.lengths[row]) score_panel(row, column);
      }
      while (fetched_ < kPanelKeys) fetch_some();
    }
  }

  /// The next panel's pages can be anywhere, so the hardware would fetch them late. They arrive beside the product.
  CSAKIT_INLINE void fetch_some() {
    constexpr int kKeys = 4;
    if (fetched_ == kPanelKeys) return;
    const KeyRun& run = next_[fetched_ / kLanes];
    const int first = fetched_ % kLanes;
    fetched_ += kKeys;
    if (run.data == nullptr) return;
    if (first == 0) prefetch<1>(run.scales);
    for (int key = first; key < first + kKeys; ++key) {
      prefetch<Pack::kBytes / kLineBytes>(run.data + int64_t{key} * params_.keys.data_stride);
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
      for (auto& cells : panel_) store(cells + vector * kLanes, Bits(0));
      return;
    }
    const int count = lesser(kLanes, group_.keys.length - column);
    const Bits scales = F == Format::kBf16 ? Bits(0) : load_scales(run, count);
    scales_[vector] = as_floats(scales);
    const auto coding_at = [&](int word) { return coding_of(scales, word); };
    Pack::columns(run.data, params_.keys.data_stride, count, Pack::kBytes, coding_at,
                  matrix(panel_).from(0, vector * kLanes));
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
    const int end = (row + 1) * padded_heads_;
    for (int head = row * padded_heads_; head < end; head += kBlockHeads) {
      const int height = lesser(kBlockHeads, end - head);
      const Product product{
          matrix(queries_ + head), matrix(panel_), matrix(products_), height, kPanelVectors, Pack::kDepth, false};
      if (fetched_ == kPanelKeys) {
        Cells::multiply(product);
      } else {
        Cells::multiply(product, [this](unsigned d) {
          if (d % 16 == 0) fetch_some();
        });
      }
      for (int i = 0; i < height; ++i) {
        CSAKIT_UNROLLED
        for (int j = 0; j < kPanelVectors; ++j) {
          totals[j] = multiply_add(larger(load(products_[i] + j * kLanes), 0.0F), weights_[head + i], totals[j]);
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

  alignas(kLineBytes) uint32_t panel_[Pack::kDepth][kPanelKeys];
  uint32_t queries_[kMaxHeads][Pack::kDepth];
  float products_[kBlockHeads][kPanelKeys];
  Floats scales_[kPanelVectors];
  float weights_[kMaxHeads];
  const ScoreParams& params_;
  Group group_;
  KeyRun next_[kPanelVectors];
  int padded_heads_, fetched_ = 0;
  bool present_[kPanelVectors];
  Cells cells_;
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
  with_cells(context.backend, [&]<class Cells>() {
    with_format(params.queries.format, [&]<Format F>() {
      on_threads(context.threads, keys, kTaskKeys, [&](int /*thread*/) { Scorer<Cells, F>(params).run(tickets); });
    });
  });
}

}  // namespace csakit
