// Maths:   for each tile of entries E: logits = Q E^T, then sums = sums * rescale + weights E.
// Traffic: an entry is decoded once for each task, against 2 kFLOP a head; bound by the two tile products.
// Threads: a task is up to 64 heads of one token. A head's bits do not depend on the others.
#include "attend/params.h"
#include "cpu/codings.h"
#include "cpu/product.h"
#include "cpu/threads.h"

namespace csakit {
namespace {

constexpr int kTile = kSlotAlignment;
constexpr int kTileHeads = 4;
constexpr int kMostHeads = 64;
constexpr int kVectors = kRegisters == 32 ? 4 : 2;
constexpr int kPanel = kVectors * kLanes;
constexpr int kGroups = kEntryWidth / kEntryGroup;
static_assert(kEntryGroup == kTile, "one product type serves both depths");

/// An FP8 entry's values, as bf16.
void decode(const EntryAddress& entry, uint16_t* values) {
  constexpr int kCoded = kEntryWidth - kRopeWidth;
  for (int channel = 0; channel < kCoded; channel += kVectorBytes) {
    const Bits words = load_bits(entry.data + channel);
    const float scale = power_of_two(entry.scales[channel / kEntryGroup]);
    const auto value = [&](int index) { return as_bits(small_float<4, 3>(words, index) * scale); };
    const auto pair = [&](int first) { return value(first) >> 16 | (value(first + 1) & 0xFFFF0000U); };
    store_interleaved(values + channel, pair(0), pair(2));
  }
  memcpy(values + kCoded, entry.data + kCoded, kRopeWidth * sizeof(uint16_t));
}

template <class Cells>
class Attender {
 public:
  Attender(const AttendParams& params, int token, int first_head, int heads)
      : params_(params),
        token_(token),
        first_head_(first_head),
        heads_(heads),
        padded_heads_(round_up(heads, kTileHeads)),
        angles_(params.angles(token)) {}

  void run() {
    load_queries();
    memset(sums_, 0, padded_heads_ * sizeof(sums_[0]));
    const TokenLists lists(params_.lists, token_);
    count_ = 0;
    for (int slot = 0; slot < lists.slots(); ++slot) {
      const EntryAddress entry = lists.address(slot, params_.lists.index(token_, slot));
      if (entry.data == nullptr) continue;
      prefetch<kEntryWidth / kLineBytes + 1>(entry.data);
      prefetch<1>(entry.scales);
      addresses_[count_] = entry;
      if (++count_ == kTile) absorb();
    }
    if (count_ > 0) absorb();
    for (int head = 0; head < heads_; ++head) finish(head);
  }

 private:
  using Product = Operands<Cells, Bf16Coding, kTile / 2>;
  using Block = Floats[kTileHeads][kVectors];

  static Bf16Coding coding_at(int /*word*/) { return {}; }

  void load_queries() {
    for (int head = 0; head < padded_heads_; ++head) {
      const uint8_t* query = params_.queries.row(token_, first_head_ + lesser(head, heads_ - 1));
      float squares = 0;
      for (int group = 0; group < kGroups; ++group) {
        auto words = Words<kEntryGroup / 2>::load(query + group * Product::kBytes);
        if (params_.normalize) squares += add_squares(words, 0);
        if (params_.rotate && group == kGroups - 1) words = rotated(words, angles_);
        Product::pack_row(reinterpret_cast<const uint8_t*>(words.at), Product::kBytes, coding_at,
                          queries_[group][head]);
      }
      factors_[head] = params_.logit_factor(squares);
    }
  }

  void absorb() {
    for (int i = 0; i < kTile; ++i) {
      if (i >= count_) {
        memset(entries_[i], 0, sizeof(entries_[i]));
      } else if (params_.format == Format::kBf16) {
        memcpy(entries_[i], addresses_[i].data, kEntryWidth * sizeof(uint16_t));
      } else {
        decode(addresses_[i], entries_[i]);
      }
    }
    for (int first = 0; first < count_; first += kPanel) multiply_keys(first);
    for (int head = 0; head < padded_heads_; ++head) weigh(head);
    for (int first = 0; first < kEntryWidth; first += kPanel) add_values(first);
    count_ = 0;
  }

  /// Sets `kPanel` columns of `rows` to `old_part(head, address)` plus the product with the panel.
  template <int Width>
  CSAKIT_INLINE void accumulate(const typename Product::RowCells* left, float (*rows)[Width], int first,
                                const auto& old_part) {
    for (int head = 0; head < padded_heads_; head += kTileHeads) {
      Block block;
      Product::multiply(left + head, panel_, block);
      CSAKIT_UNROLLED
      for (int i = 0; i < kTileHeads * kVectors; ++i) {
        float* at = rows[head + i / kVectors] + first + i % kVectors * kLanes;
        store(at, old_part(head + i / kVectors, at) + block[i / kVectors][i % kVectors]);
      }
    }
  }

  void multiply_keys(int first) {
    for (int group = 0; group < kGroups; ++group) {
      for (int vector = 0; vector < kVectors; ++vector) {
        const auto* source = reinterpret_cast<const uint8_t*>(entries_[first + vector * kLanes] + group * kEntryGroup);
        Product::pack_columns(source, sizeof(entries_[0]), kLanes, Product::kBytes, coding_at, panel_, vector,
                              Nothing());
      }
      accumulate(queries_[group], products_, first,
                 [&](int /*head*/, const float* at) { return group == 0 ? Floats(0) : load(at); });
    }
  }

  void weigh(int head) {
    float* row = products_[head];
    for (int i = 0; i < kTile; ++i) row[i] = i < count_ ? row[i] * factors_[head] : -INFINITY;
    Floats top = -INFINITY;
    for (int i = 0; i < kTile; i += kLanes) top = larger(load(row + i), top);
    Softmax& softmax = softmaxes_[head];
    rescales_[head] = softmax.raise(hmax(top));
    Floats total = 0;
    for (int i = 0; i < kTile; i += kLanes) {
      const Floats weights = exponential((load(row + i) - softmax.base) * kLn2);
      total += weights;
      store(row + i, weights);
    }
    softmax.total += reduce(total);
    const auto codes = bf16_codes<kTile>(row);
    Product::pack_row(reinterpret_cast<const uint8_t*>(codes.at), Product::kBytes, coding_at, weights_[head]);
  }

  void add_values(int first) {
    for (int vector = 0; vector < kVectors; ++vector) {
      const auto bits = [&](int i) { return as_bits(load_widened(entries_[i] + first + vector * kLanes)); };
      Product::pack_words([&](int word) { return bits(2 * word) >> 16 | bits(2 * word + 1); }, panel_, vector);
    }
    accumulate(weights_, sums_, first, [&](int head, const float* at) { return load(at) * rescales_[head]; });
  }

  void finish(int head) {
    const float factor = AttendParams::output_factor(softmaxes_[head], params_.sink_of(first_head_ + head));
    for (float& sum : sums_[head]) sum *= factor;
    if (params_.unrotate) turn_pairs<kRopeWidth>(sums_[head] + kEntryWidth - kRopeWidth, angles_, -1);
    store_floats<kEntryWidth>(params_.output.row(token_, first_head_ + head), DType::kBf16, 0, sums_[head]);
    params_.store_statistics(token_, first_head_ + head, softmaxes_[head]);
  }

  typename Product::template Panel<kVectors> panel_;
  // The spare line in each row keeps a column from falling into a few sets of the cache.
  uint16_t entries_[kTile][kEntryWidth + kLineBytes / 2];
  typename Product::RowCells queries_[kGroups][kMostHeads], weights_[kMostHeads];
  float products_[kMostHeads][kTile], sums_[kMostHeads][kEntryWidth];
  float factors_[kMostHeads], rescales_[kMostHeads];
  Softmax softmaxes_[kMostHeads];
  EntryAddress addresses_[kTile];
  const AttendParams& params_;
  int token_, first_head_, heads_, padded_heads_, count_ = 0;
  const float* angles_;
};

}  // namespace

template <>
void reserve_scratch<kTarget>(AttendParams& /*params*/, const Context& /*context*/, Arena& /*arena*/) {}

template <>
void launch<kTarget>(const AttendParams& params, const Context& context) {
  const int wanted_groups = greater(ceil_div(params.heads, kMostHeads), ceil_div(context.threads, params.tokens));
  const int task_heads = round_up(ceil_div(params.heads, wanted_groups), kTileHeads);
  const int groups = ceil_div(params.heads, task_heads);
  with_cells([&]<class Cells>() {
    for_each_task(context.threads, int64_t{params.tokens} * groups, [&](int64_t task, int /*thread*/) {
      const auto first_head = static_cast<int>(task % groups) * task_heads;
      Attender<Cells>(params, static_cast<int>(task / groups), first_head,
                      lesser(task_heads, params.heads - first_head))
          .run();
    });
  });
}

}  // namespace csakit
