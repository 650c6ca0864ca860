// Method:  deal the row into 2k piles by position. The k-th largest of their maxima is a bound that k scores reach, and
//          few more do, whether the row is random, sorted or clustered. A second pass collects those in order. Should
//          they fill the buffer, it is cut to its best k and the bound rises, so the bound affects only the time.
// Traffic: the row is read twice, the second time from cache if it fits. All else stays in 100 KB of stack.
// Threads: one to a row.
#include <bit>
#include <cmath>
#include <limits>

#include "cpu/simd.h"
#include "cpu/threads.h"
#include "csakit/select.h"
#include "formats/numbers.h"
#include "select/ranking.h"
#include "select/topk.h"

namespace csakit {
namespace {

/// The scores that are compared at once, a bit of a mask for each.
constexpr int kBlock = 64;
constexpr int kMinPiles = 256;
constexpr int kMaxPiles = 2 * kMaxTopk;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int64_t kScoresPerThread = 1 << 15;

/// `rank_of` as a signed number, which every target can compare.
using Rank = int32_t;

CSAKIT_INLINE Rank signed_rank(float score) { return static_cast<Rank>(rank_of(score) ^ 0x80000000U); }
float signed_score(Rank rank) { return score_of(static_cast<uint32_t>(rank) ^ 0x80000000U); }

CSAKIT_INLINE float widened(float score) { return score; }
CSAKIT_INLINE float widened(uint16_t score) { return from_bf16(score); }

/// A list of scores, and the search for a cut among them.
class Ranking {
 public:
  Rank operator[](int i) const { return ranks_[i]; }

  void assign(const float* scores, int count) {
    for (int i = 0; i < count; ++i) ranks_[i] = signed_rank(scores[i]);
    count_ = count;
    store(ranks_ + count, Vector<Rank>(INT32_MIN));
  }

  [[nodiscard]] int count_above(Rank rank) const {
    int count = 0;
    for (int i = 0; i < round_up(count_, kLanes); ++i) count += ranks_[i] > rank ? 1 : 0;
    return count;
  }

  /// A rank that between `k` and `k + slack` scores reach or, if ties leave none, that of the k-th.
  [[nodiscard]] Rank cut(int k, int slack) const {
    Rank low = INT32_MAX;
    Rank high = INT32_MIN;
    for (int i = 0; i < count_; ++i) {
      low = lesser(low, ranks_[i]);
      high = greater(high, ranks_[i]);
    }
    for (int reach = count_; low < high && reach > k + slack;) {
      const auto middle = static_cast<Rank>((int64_t{low} + high) >> 1);
      if (const int above = count_above(middle); above >= k) {
        low = middle + 1;
        reach = above;
      } else {
        high = middle;
      }
    }
    return low;
  }

 private:
  alignas(kLineBytes) Rank ranks_[kMaxPiles + kBlock + kLanes];
  int count_;
};

/// Selects from one row of more than k scores of type T.
template <class T>
class Selector {
 public:
  Selector(const T* row, int length, int k)
      : row_(row), length_(length), k_(k), piles_(greater(round_up(2 * k, kBlock), kMinPiles)) {}

  /// The k positions, ascending.
  const int32_t* select() {
    float bound = first_bound();
    int position = collect<true>(0, bound, k_);
    // With k scores in hand that reach the bound, later ties lose. Nothing beats NaN.
    do {
      position = collect<false>(position, bound, piles_);
      bound = keep_best();
    } while (position < length_ && !std::isnan(bound));
    return positions_;
  }

 private:
  /// Leaving out NaN and the row's ragged end can only lower the bound.
  float first_bound() {
    if (length_ <= piles_) return -kInfinity;
    for (int pile = 0; pile < piles_; pile += kLanes) store(scores_ + pile, Floats(-kInfinity));
    for (int first = 0; first < length_; first += piles_) {
      const int count = lesser(piles_, length_ - first);
      for (int pile = 0; pile + kLanes <= count; pile += kLanes) {
        store(scores_ + pile, larger(load_widened(row_ + first + pile), load(scores_ + pile)));
      }
    }
    ranking_.assign(scores_, piles_);
    return signed_score(ranking_.cut(k_, k_ / 16));
  }

  /// Appends the scores from `position` on that beat the bound, a block at a time, until it has `enough`. Returns where
  /// it stopped.
  template <bool WithTies>
  int collect(int position, float bound, int enough) {
    const auto loses = [bound](auto score) { return WithTies ? score < bound : score <= bound; };
    int count = count_;
    for (; position < length_ && count < enough; position += kBlock) {
      const T* block = row_ + position;
      uint64_t winners = 0;
      if (position + kBlock <= length_) {
        CSAKIT_UNROLLED
        for (int i = 0; i < kBlock; i += kLanes) winners |= uint64_t{bits_of(loses(load_widened(block + i)))} << i;
        winners = ~winners;
      } else {
        for (int i = 0; i < length_ - position; ++i) winners |= uint64_t{!loses(widened(block[i]))} << i;
      }
      for (; winners != 0; winners &= winners - 1) positions_[count++] = position + std::countr_zero(winners);
    }
    count_ = count;
    return position;
  }

  /// Cuts the buffer to its best k, in order. Returns a score that they all reach.
  float keep_best() {
    for (int i = 0; i < count_; ++i) scores_[i] = widened(row_[positions_[i]]);
    ranking_.assign(scores_, count_);
    const Rank cut = ranking_.cut(k_, 0);
    int ties = k_ - ranking_.count_above(cut);
    int kept = 0;
    int i = 0;
    for (; ties > 0; ++i) {
      positions_[kept] = positions_[i];
      kept += ranking_[i] >= cut ? 1 : 0;
      ties -= ranking_[i] == cut ? 1 : 0;
    }
    for (const int k = k_; kept < k; ++i) {
      positions_[kept] = positions_[i];
      kept += ranking_[i] > cut ? 1 : 0;
    }
    count_ = kept;
    return signed_score(cut);
  }

  Ranking ranking_;
  alignas(kLineBytes) float scores_[kMaxPiles + kBlock];  ///< The piles' maxima, then the scores at `positions_`.
  int32_t positions_[kMaxPiles + kBlock];
  const T* row_;
  int length_, k_, piles_;
  int count_ = 0;
};

template <class T>
void select_row(const TopkParams& params, int row) {
  const Extent extent = params.extents[row];
  const bool ranks = extent.length > params.k;
  Selector<T> selector(ranks ? params.row_scores<T>(row, extent) : nullptr, extent.length, params.k);
  const int32_t* picks = ranks ? selector.select() : nullptr;
  const TopkOutput output = params.output(row, extent);
  for (int column = 0, end = params.columns; column < end; ++column)
    output.write(column, [&](int i) { return picks[i]; });
}

}  // namespace

template <>
void reserve_scratch<kTarget>(TopkParams& /*params*/, const Context& /*context*/, Arena& /*arena*/) {}

template <>
void launch<kTarget>(const TopkParams& params, const Context& context) {
  const int64_t most_work = int64_t{params.extents.max_length} + 8 * int64_t{params.columns};
  const auto select = params.scores.dtype == DType::kBf16 ? select_row<uint16_t> : select_row<float>;
  for_each_index(context.threads, params.rows, ceil_div(kScoresPerThread, most_work),
                 [&](int64_t row) { select(params, params.first_row + static_cast<int>(row)); });
}

}  // namespace csakit
