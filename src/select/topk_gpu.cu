// Maths:   cut a row into spans and rank each by its largest score, ties to the lower span. The k best scores lie in
//          the k best spans: a score elsewhere has k others ahead of it. So select spans, cut those finer, and repeat
//          until a span is one score. No distribution can overflow a list, and rows of any length take a few levels.
// Traffic: the row once, or only its maxima where the scorer or `maxima_kernel` left them, then the k best spans.
// Threads: a block per row.
#include <bit>

#include "cuda/usual.cuh"
#include "select/span_maxima.cuh"
#include "select/topk.h"

namespace csakit {
namespace {

constexpr int kMaximaShift = 4;
static_assert(1 << kMaximaShift == kMaximaSpan);

/// How a launch sizes its levels. Spans of two are never used, so that a quad has one parent.
struct LevelSizes {
  int direct;    ///< Rows up to this long take one level.
  int capacity;  ///< The most spans in a level; at least 4k.
  int fan_out;   ///< log2 of the most spans that a pick is cut into.

  /// The first level's spans: as many as the second level will have, or those of the maxima.
  CSAKIT_HD int first_shift(int length, int k, bool maxima) const {
    if (length <= direct) return 0;
    int shift = maxima && length > k << kMaximaShift ? kMaximaShift : 2;
    while (((length - 1) >> shift) >= (shift < fan_out ? lesser(capacity, k << shift << 1) : capacity)) ++shift;
    return maxima && shift == kMaximaShift + 1 && length > k << (shift + 1) ? shift + 1 : shift;
  }

  CSAKIT_HD int next_shift(int shift, bool maxima) const {
    if (shift <= fan_out) return 0;
    const int finest = greater(shift - fan_out, 2);
    return maxima && shift >= kMaximaShift + 2 ? greater(finest, int{kMaximaShift}) : finest;
  }
};

/// Plain picks through a page table, for aligned rows that start at column 0 and have dense int32 lengths.
struct UsualTopk {
  CSAKIT_HD static void fix(auto& params, const auto& fix) {
    fix(params.pool, 1), fix(params.seq_lens.data, nullptr), fix(params.offsets.data, nullptr);
    fix(params.table.present, true), fix(params.aligned, true);
    fix(params.extents.starts.data, nullptr), fix_dense_int32(params.extents.lengths, fix);
  }
};

template <int Threads, class T, class Usual>
__global__ void __maxnreg__(Threads == 512 ? 96 : 80)
    topk_kernel(const __grid_constant__ TopkParams given, LevelSizes sizes) {
  const TopkParams params = assuming<Usual>(given);
  __shared__ Prefetcher<Threads> prefetcher;
  __shared__ BlockSelect<Threads> selector;
  const ScoreArray array{reinterpret_cast<float4*>(dynamic_shared())};
  int32_t* parents = reinterpret_cast<int32_t*>(array.quads) + sizes.capacity;
  const int row = params.first_row + block_index();
  const int k = params.k;

  if (params.release_early) release_next();
  selector.prepare();
  // The scorer has waited for whatever wrote the lengths and the table.
  if (!params.scored) follow_previous();
  const Extent extent = params.extents[row];
  const TopkOutput output = params.output(row, extent);
  const int length = extent.length;
  // A sector of the table for each thread, so that mapping the picks need not wait for memory.
  const int page = 8 * thread_index();
  if (page < output.pages.count && page <= length >> output.pages.shift)
    prefetcher.touch(thread_index(), output.pages.pages + page);
  const QuadRow<T> scores(params.row_scores<T>(row, extent), length, params.aligned);
  const QuadRow<T> maxima(params.maxima.row<T>(block_index()), ((scores.end() - 1) >> kMaximaShift) + 1, true);
  // A span is 2^shift scores, and the maxima serve where they are fine enough.
  int shift = sizes.first_shift(scores.end(), k, static_cast<bool>(params.maxima));
  int coarse = params.maxima && shift >= kMaximaShift && shift != kMaximaShift + 1 ? kMaximaShift : 0;
  Spans spans{parents, 0, 0, shift - coarse, ((scores.end() - 1) >> shift) + 1};
  if (params.scored) follow_previous();

  int32_t* picks = parents;
  for (float floor = -INFINITY; length > k;) {
    const QuadRow<T> source = coarse != 0 ? maxima : scores;
    const Candidates candidates = SpanReader<Threads, T>(array, spans, source).read(floor);
    floor = selector.select(candidates, k, picks);
    __syncthreads();
    if (shift == 0) break;
    if (__builtin_expect(spans.parent_count != 0, 0)) {
      Team::block().share(k, [&](int i) { picks[i] = spans.number(picks[i]); });
      __syncthreads();
      Team::block().share(k, [&](int i) { parents[i] = picks[i]; });
      __syncthreads();
    }
    picks = reinterpret_cast<int32_t*>(array.quads);
    const int finer = sizes.next_shift(shift, coarse != 0);
    if (finer < kMaximaShift || finer == kMaximaShift + 1 || shift < kMaximaShift + 2) coarse = 0;
    spans = {parents, k, shift - coarse, finer - coarse, k << (shift - finer)};
    shift = finer;
  }
#pragma unroll 1
  for (int column = thread_index(); column < params.columns; column += Threads) {
    output.write(column, [&](int i) { return spans.place(picks[i]) - scores.begin(); });
  }
  drain_copies();
}

constexpr int kMaximaThreads = 512;

/// Spreads the first read of a few long rows over the whole GPU.
template <class T>
__global__ void __launch_bounds__(kMaximaThreads)
    maxima_kernel(const __grid_constant__ TopkParams params, int blocks_per_row) {
  constexpr int kBatch = 4;
  follow_previous();
  const int row = block_index() / blocks_per_row;
  const Extent extent = params.extents[row];
  const QuadRow<T> scores(params.row_scores<T>(row, extent), extent.length, false);
  const int stride = 4 * kMaximaThreads * blocks_per_row;
  for (int base = 4 * (block_index() % blocks_per_row * kMaximaThreads + thread_index());
       base - 4 * lane_index() < scores.end(); base += kBatch * stride) {
    typename QuadRow<T>::Quad loaded[kBatch];
    CSAKIT_UNROLL
    for (int j = 0; j < kBatch; ++j) loaded[j] = scores.load(base + j * stride);
    CSAKIT_UNROLL
    for (int j = 0; j < kBatch; ++j) {
      const int first = base + j * stride;
      float top = largest(scores.scores(loaded[j]));
      if (__builtin_expect(first < scores.end() && !scores.is_whole(first), 0)) {
#pragma unroll 1
        for (int place = first; place < first + 4; ++place) top = max_or_nan(top, scores.on_edge(place));
      }
      top = max_or_nan(top, partner_value(top, 1));
      top = max_or_nan(top, partner_value(top, 2));
      if (first < scores.end() && first % kMaximaSpan == 0) {
        store_floats<1>(params.maxima.row(row), sizeof(T) == 4 ? DType::kF32 : DType::kBf16, first / kMaximaSpan, &top);
      }
    }
  }
}

template <int Threads, class T>
void launch_topk(const TopkParams& params, int capacity, int direct, const Context& context) {
  const LevelSizes sizes{direct, capacity,
                         lesser(static_cast<int>(std::bit_width(static_cast<unsigned>(capacity / params.k))) - 1, 10)};
  const int shared_bytes = 4 * (capacity + params.k);
  TopkParams call = params;
  const auto offsets = reinterpret_cast<uintptr_t>(params.scores.data) | params.scores.stride;
  call.aligned = offsets % (4 * sizeof(T)) == 0 && (params.scored || !params.extents.starts);
  auto kernel = topk_kernel<Threads, T, AnyOptions>;
  if constexpr (sizeof(T) == 4) kernel = is_usual<UsualTopk>(call) ? topk_kernel<Threads, T, UsualTopk> : kernel;
  launch_kernel(kernel, {params.rows, Threads, shared_bytes}, context, call, sizes);
}

template <class T>
void launch_for(const TopkParams& params, const Context& context) {
  const int multiprocessor_count = multiprocessors(context);
  const int longest = params.extents.max_length;
  if (params.maxima && !params.scored) {
    const int blocks_per_row = lesser(ceil_div(2 * multiprocessor_count, params.rows), longest / (4 * kMaximaThreads));
    launch_kernel(maxima_kernel<T>, {params.rows * blocks_per_row, kMaximaThreads}, context, params, blocks_per_row);
  }
  // With rows to spare, smaller blocks hide each other's barriers.
  const bool many = params.rows > multiprocessor_count && params.k <= 1024;
  const bool large = !many && (params.k > 512 || longest > 131072);
  const int capacity = large ? 16384 : 8192;
  const int direct = greater(8192, 4 * params.k);
  if (many) return launch_topk<256, T>(params, capacity, direct, context);
  launch_topk<512, T>(params, capacity, direct, context);
}

}  // namespace

template <>
void reserve_scratch<kTarget>(TopkParams& params, const Context& context, Arena& arena) {
  if (params.extents.max_length <= 32768 || 2 * params.rows > multiprocessors(context)) return;
  const int64_t row_bytes = round_up(params.extents.max_length + 3, 4 * kMaximaSpan) / kMaximaSpan * int64_t{4};
  params.maxima = {arena.take<uint8_t>(params.rows * row_bytes), row_bytes, 0, params.scores.dtype};
}

template <>
void launch<kTarget>(const TopkParams& params, const Context& context) {
  if (params.scores.dtype == DType::kF32) return launch_for<float>(params, context);
  launch_for<uint16_t>(params, context);
}

}  // namespace csakit
