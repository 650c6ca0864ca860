// Maths:   for each tile of entries E: logits = E Q^T, then sums = sums * rescale + weights^T E.
// Traffic: an entry is decoded once for each task, against 2 kFLOP a head; bound by the two tile products. Heads lie
//          across the lanes of the logits, so neither the entries nor the softmax need a transposition.
// Threads: a task is up to 64 heads of one token. A head's bits do not depend on the tasks.
#include "attend/params.h"
#include "cpu/codings.h"
#include "cpu/packing.h"
#include "cpu/product.h"
#include "cpu/threads.h"
#include "formats/vectors.h"

namespace csakit {
namespace {

constexpr int kMostHeads = 64;
constexpr int kEntryWords = kEntryWidth / 2;
/// The cells of a tile's weights, and of the slice of the queries that stays in L1.
constexpr int kTileCells = 64;
constexpr int kSliceCells = 128;
constexpr int kPanelWidth = kTileVectors * kLanes;

template <class Cells>
using GroupPacking = Packing<Cells, Bf16Coding, kEntryGroup / 2>;

/// One group of an FP8 entry, as cells.
template <class Cells>
CSAKIT_INLINE void decode_group(const uint8_t* codes, uint32_t scale, uint32_t* cells) {
#ifdef __F16C__
  if (Cells::kValues == 1 && is_moderate(scale)) [[likely]] {
    for (int i = 0; i < kEntryGroup; i += 2 * kLanes) e4m3_as_singles(codes + i, scale, cells + i);
    return;
  }
#endif
  uint32_t words[kEntryGroup / 2];
  uint32_t* target = Cells::kValues == 2 ? cells : words;
  for (int i = 0; i < kEntryGroup; i += kVectorBytes) widen_e4m3(codes + i, scale, target + i / 2);
  if (Cells::kValues == 1) GroupPacking<Cells>::row(words, sizeof(words), kPlainWords, cells);
}

template <class Cells>
CSAKIT_INLINE void decode(const EntryAddress& entry, uint32_t* cells) {
  static_assert(kRopeWidth == kEntryGroup);
  constexpr int kCoded = kEntryWidth - kRopeWidth;
  for (int channel = 0; channel < kCoded; channel += kEntryGroup) {
    decode_group<Cells>(entry.data + channel, entry.scales[channel / kEntryGroup], cells + channel / Cells::kValues);
  }
  GroupPacking<Cells>::row(entry.data + kCoded, 2 * kRopeWidth, kPlainWords, cells + kCoded / Cells::kValues);
}

/// Lists a token's entries a tile at a time, and fetches each tile while the one before is used.
template <int Tile>
class EntryQueue {
 public:
  EntryQueue(const AttendParams& params, int token) : params_(params), lists_(params.lists, token), token_(token) {}

  /// Lists the next tile. False if there is none.
  bool advance() {
    count_ = fetched_ = 0;
    for (; slot_ < lists_.slots() && count_ < Tile; ++slot_) {
      addresses_[count_] = lists_.address(slot_, params_.lists.index(token_, slot_));
      if (addresses_[count_].data != nullptr) ++count_;
    }
    return count_ > 0;
  }

  [[nodiscard]] int count() const { return count_; }

  CSAKIT_INLINE void fetch_one() {
    if (fetched_ == count_) return;
    const EntryAddress& entry = addresses_[fetched_++];
    prefetch<kFp8Lines>(entry.data);
    if (params_.format != Format::kBf16) return prefetch<1>(entry.scales);
    prefetch<2 * kEntryWidth / kLineBytes - kFp8Lines>(entry.data + kFp8Lines * kLineBytes);
  }

  /// Entries are taken in order.
  const EntryAddress& take(int i) {
    while (fetched_ < lesser(i + kLeastAhead, count_)) fetch_one();
    return addresses_[i];
  }

 private:
  static constexpr int kFp8Lines = (kEntryWidth + kRopeWidth) / kLineBytes;
  static constexpr int kLeastAhead = 6;

  const AttendParams& params_;
  TokenLists lists_;
  EntryAddress addresses_[Tile];
  int token_, slot_ = 0, count_ = 0, fetched_ = 0;
};

template <class Cells>
class Attender {
 public:
  Attender(const AttendParams& params, int token, int first_head, int heads)
      : queue_(params, token),
        params_(params),
        token_(token),
        first_head_(first_head),
        heads_(heads),
        vectors_(ceil_div(heads, kLanes)),
        angles_(params.angles(token)) {}

  void run() {
    bool more = queue_.advance();
    if (!more) memset(sums_, 0, heads_ * sizeof(sums_[0]));
    for (int vector = 0; more && vector < vectors_; ++vector) load_queries(vector);
    if (more && folds()) fold_queries();
    for (bool adds = false; more; adds = true) {
      const int count = queue_.count();
      const int padded = round_up(count, kLanes * Cells::kValues);
      load_entries(count, padded);
      more = queue_.advance();
      multiply_keys(padded);
      for (int vector = 0; vector < vectors_; ++vector) weigh(vector, count, padded, adds);
      add_values(padded / Cells::kValues, adds);
    }
    for (int head = 0; head < heads_; ++head) finish(head);
  }

 private:
  using Pack = Packing<Cells, Bf16Coding, kEntryWords>;
  static constexpr int kTile = kTileCells * Cells::kValues;
  static constexpr bool kCanFold = Cells::kRowMultiple == 1;

  auto fetcher() {
    return [this](unsigned d) {
      if (d % 32 == 0) queue_.fetch_one();
    };
  }

  void load_queries(int vector) {
    const int first = vector * kLanes;
    const int count = lesser(kLanes, heads_ - first);
    Words<kEntryWords> rows[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      for (int entry = 0; entry < kTile / kMostHeads; ++entry) queue_.fetch_one();
      Floats squares[2] = {};
      if (i < count) rows[i] = Words<kEntryWords>::load(params_.queries.row(token_, first_head_ + first + i));
      for (int word = 0; i < count && params_.normalize && word < kEntryWords; word += kLanes) {
        CSAKIT_UNROLLED
        for (int part = 0; part < 2; ++part) {
          const Floats values = as_floats(Bf16Coding().cell<SingleCells>(load(rows[i].at + word), part));
          squares[part] = multiply_add(values, values, squares[part]);
        }
      }
      factors_[first + i] = i < count ? params_.logit_factor(reduce(squares[0] + squares[1])) : 0;
      if (i < count && params_.rotate) {
        uint32_t* tail = rows[i].at + kEntryWords - kRopeWidth / 2;
        rotated(Words<kRopeWidth / 2>::load(tail), angles_).store(tail);
      }
    }
    Pack::columns(reinterpret_cast<const uint8_t*>(rows), sizeof(rows[0]), count, Pack::kBytes, kPlainWords,
                  query_panel(vector));
  }

  auto query_panel(int vector) {
    return matrix(queries_[vector / kTileVectors]).from(0, vector % kTileVectors * kLanes);
  }

  void load_entries(int count, int padded) {
    for (int i = 0; i < count; ++i) {
      const EntryAddress& entry = queue_.take(i);
      if (params_.format == Format::kBf16) {
        Pack::row(entry.data, Pack::kBytes, kPlainWords, entries_[i]);
      } else {
        decode<Cells>(entry, entries_[i]);
      }
    }
    memset(entries_ + count, 0, (padded - count) * sizeof(entries_[0]));
  }

  void multiply_keys(int entries) {
    if constexpr (kCanFold) {
      for (int i = 0; folds() && i < entries; i += kLanes) multiply_folded(entries_[i], logits_[i]);
      if (folds()) return;
    }
    for (int vector = 0; vector < vectors_; vector += kTileVectors) {
      for (int d = 0; d < Pack::kDepth; d += kSliceCells) {
        Cells::multiply(Product{matrix(entries_).from(0, d), query_panel(vector).from(d, 0),
                                matrix(logits_).from(0, vector * kLanes), entries,
                                lesser(kTileVectors, vectors_ - vector), kSliceCells, d > 0},
                        fetcher());
      }
    }
  }

  /// Whether the heads fill at most half of a vector. Each then takes two neighbouring lanes for two neighbouring
  /// cells.
  [[nodiscard]] bool folds() const { return kCanFold && 2 * params_.heads <= kLanes; }

  void fold_queries() {
    const auto panel = query_panel(0);
    for (int d = 0; d < Pack::kDepth / 2; ++d) {
      uint32_t pairs[2 * kLanes];
      store_interleaved(pairs, load(panel[2 * d]), load(panel[2 * d + 1]));
      store(folded_[d], load(pairs));
    }
  }

  /// Not inlined, or each row would get a pointer of its own.
  [[gnu::noinline]] void multiply_folded(const uint32_t* entries, float* logits) {
    constexpr int kSteps = Pack::kDepth / 2;
    Tile<Cells, kLanes, 1> tile;
    for (int d = 0; d < kSteps; ++d) {
      if (d % (kSteps / kLanes) == 0) queue_.fetch_one();
      CSAKIT_UNROLLED
      for (int i = 0; i < kLanes; ++i) {
        tile.add(i, 0, broadcast_pair(entries + i * (Pack::kDepth + kSpare) + 2 * d), load(folded_[d]));
      }
    }
    CSAKIT_UNROLLED
    for (int i = 0; i < kLanes; ++i) {
      const RawFloats sums = tile.at[i][0];
      const RawFloats even = vectors::shuffle<vectors::even>(sums, sums);
      store(logits + i * kMostHeads, Floats(even + vectors::shuffle<vectors::odd>(sums, sums)));
    }
  }

  /// Turns a vector of heads' logits into their rows of weights.
  void weigh(int vector, int count, int padded, bool rescales) {
    const int first = vector * kLanes;
    const Floats factor = load(factors_ + first);
    const auto logit = [&](int i) { return load(logits_[i] + first) * factor; };
    Floats tops[2] = {-INFINITY, -INFINITY};
    for (int i = 0; i < count; i += 2) {
      tops[0] = larger(logit(i), tops[0]);
      tops[1] = larger(logit(lesser(i + 1, count - 1)), tops[1]);
    }
    float lanes[kLanes];
    store(lanes, larger(tops[0], tops[1]));
    for (int i = 0; i < lesser(kLanes, heads_ - first); ++i) {
      const float rescale = softmaxes_[first + i].raise(lanes[i]);
      if (rescales && rescale != 1) {
        for (float& sum : sums_[first + i]) sum *= rescale;
      }
      lanes[i] = softmaxes_[first + i].base;
    }
    const Floats base = load(lanes);
    Floats total = 0;
    const auto weight = [&](int i) {
      if (i >= count) return Bits(0);
      const Floats value = exponential((logit(i) - base) * kLn2);
      total += value;
      const Bits bits = as_bits(value);
      return (bits + 0x7FFFU + ((bits >> 16) & 1U)) & 0xFFFF0000U;
    };
    for (int cell = 0; cell < padded / Cells::kValues; cell += kLanes) {
      Bits square[kLanes];
      CSAKIT_UNROLLED
      for (int i = 0; i < kLanes; ++i)
        square[i] = cell_of<Cells>(cell + i, [&](int j) { return as_floats(weight(j)); });
      transpose(square);
      CSAKIT_UNROLLED
      for (int i = 0; i < kLanes; ++i) store(weights_[first + i] + cell, square[i]);
    }
    store(lanes, total);
    for (int i = 0; i < kLanes; ++i) softmaxes_[first + i].total += lanes[i];
  }

  /// The sums take turns: a vector of even channels, and one of odd ones.
  void add_values(int depth, bool adds) {
    for (int first = 0; first < kEntryWidth; first += kPanelWidth) {
      const auto multiply = [&](const auto& columns) {
        Cells::multiply(Product{matrix(weights_), columns, matrix(sums_).from(0, first),
                                round_up(heads_, Cells::kRowMultiple), kTileVectors, depth, adds},
                        fetcher());
      };
      if constexpr (Cells::kValues == 1) {
        multiply(matrix(entries_).from(0, first));
      } else {
        alignas(kLineBytes) uint32_t panel[kTileCells][kPanelWidth];
        for (int d = 0; d < depth; ++d) {
          CSAKIT_UNROLLED
          for (int i = 0; i < kPanelWidth; i += 2 * kLanes) {
            const Bits earlier = load(entries_[2 * d] + (first + i) / 2);
            const Bits later = load(entries_[2 * d + 1] + (first + i) / 2);
            store(panel[d] + i, (earlier & 0xFFFFU) | later << 16);
            store(panel[d] + i + kLanes, earlier >> 16 | (later & 0xFFFF0000U));
          }
        }
        multiply(matrix(panel));
      }
    }
  }

  void finish(int head) {
    const float factor = AttendParams::output_factor(softmaxes_[head], params_.sink_of(first_head_ + head));
    alignas(kLineBytes) float values[kEntryWidth];
    for (int i = 0; i < kEntryWidth; i += 2 * kLanes) {
      const float* sums = sums_[head] + i;
      store_interleaved(values + i, as_bits(load(sums) * factor), as_bits(load(sums + kLanes) * factor));
    }
    if (params_.unrotate) turn_pairs<kRopeWidth>(values + kEntryWidth - kRopeWidth, angles_, -1);
    store_floats<kEntryWidth>(params_.output.row(token_, first_head_ + head), DType::kBf16, 0, values);
    params_.store_statistics(token_, first_head_ + head, softmaxes_[head]);
  }

  // The spare line in a long row keeps a column from falling into a few sets of the cache.
  static constexpr int kSpare = kLineBytes / 4;
  alignas(kLineBytes) uint32_t entries_[kTile][Pack::kDepth + kSpare];
  uint32_t queries_[kMostHeads / kPanelWidth][Pack::kDepth][kPanelWidth], weights_[kMostHeads][kTileCells];
  uint32_t folded_[Pack::kDepth / 2][kLanes];
  float logits_[kTile][kMostHeads], sums_[kMostHeads][kEntryWidth + kSpare], factors_[kMostHeads];
  Softmax softmaxes_[kMostHeads];
  EntryQueue<kTile> queue_;
  const AttendParams& params_;
  int token_, first_head_, heads_, vectors_;
  const float* angles_;
  Cells cells_;
};

}  // namespace

template <>
void reserve_scratch<kTarget>(AttendParams& /*params*/, const Context& /*context*/, Arena& /*arena*/) {}

template <>
void launch<kTarget>(const AttendParams& params, const Context& context) {
  const int wanted_groups = greater(ceil_div(params.heads, kMostHeads), ceil_div(context.threads, params.tokens));
  const int task_heads = round_up(ceil_div(params.heads, wanted_groups), kLanes);
  const int groups = ceil_div(params.heads, task_heads);
  with_cells(context.backend, [&]<class Cells>() {
    for_each_task(context.threads, int64_t{params.tokens} * groups, [&](int64_t task, int /*thread*/) {
      const auto first_head = static_cast<int>(task % groups) * task_heads;
      Attender<Cells>(params, static_cast<int>(task / groups), first_head,
                      lesser(task_heads, params.heads - first_head))
          .run();
    });
  });
}

}  // namespace csakit
