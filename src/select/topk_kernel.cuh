// Maths:   cut a row into spans and rank each by its largest score, ties to the lower span. The k best scores lie in
//          the k best spans: a score elsewhere has k others ahead of it. So select spans, cut those finer, and repeat
//          until a span is one score. No distribution can overflow a list, and rows of any length take a few levels.
// Traffic: the row once, or only its maxima where the scorer or `maxima_kernel` left them, then the k best spans.
// Threads: a block per row. On Hopper a few long rows get a cluster each, which holds the whole row in one level.
//
// Lengths are nearly always older than the kernel ahead, so a block plans from them before it waits for that kernel.
// It reads them again beside the scores, and starts over if they have changed. A wrong guess only costs time.
// Behind a long row's scorer it also previews the maxima so far. The k-th best of those is a threshold for the rest.
#pragma once

#include "cuda/usual.cuh"
#include "select/block_select.cuh"
#include "select/row_plan.cuh"
#include "select/shortlist.cuh"

namespace csakit {
namespace {

/// The pages that a block copies to shared memory, so that mapping the picks does not wait for global memory.
template <int Threads, class Blocks>
constexpr int kStagedPages = (kHopper && Blocks::kAlone && Threads == 512 ? 8 : 2) * Threads;

template <int Threads, class T, class Blocks>
constexpr bool kCanPreview =
    kHopper && Blocks::kAlone && sizeof(T) == 4 && ScoreArray<Threads>::kCapacity * kMaximaSpan == kLongestPreviewed;

/// The block's one object of a type whose constructor shared memory would refuse. It starts as anything.
template <class T>
CSAKIT_DEVICE T& shared_object() {
  __shared__ __align__(16) uint8_t bytes[sizeof(T)];
  return *reinterpret_cast<T*>(bytes);
}

/// Dynamic shared memory has the scores, a list of k picks or a shortlist, and room for pages.
template <int Threads>
CSAKIT_DEVICE PickList list_of() {
  return {reinterpret_cast<int32_t*>(dynamic_shared()) + ScoreArray<Threads>::kCapacity};
}

template <int Threads, class T, class Blocks>
CSAKIT_HD constexpr int list_words(int k) {
  return static_cast<int>(
      PickList::words_for(greater(k, kCanPreview<Threads, T, Blocks> ? Shortlist<Threads>::kMost : 0)));
}

template <int Threads, class T, class Blocks>
constexpr int dynamic_bytes(int k) {
  return 4 * (ScoreArray<Threads>::kCapacity + list_words<Threads, T, Blocks>(k) + kStagedPages<Threads, Blocks>);
}

/// The last level's picks.
struct Picked {
  Level level;
  PickList indices;

  CSAKIT_DEVICE int32_t operator()(int i) const { return level.number(indices[i]); }
};

/// Where the k best of the maxima lie, which may be unfinished or stale.
template <int Threads>
CSAKIT_DEVICE ScoreRange preview(RowPlan<float>& plan, int k, BlockSelect<Threads, OneBlock>& selector) {
  const LevelPlan<float> first = plan.levels[0];
  const Level level{{&plan.root}, first.parent_bits, 0, plan.elements};
  const ScoreArray<Threads> maxima(reinterpret_cast<float4*>(dynamic_shared()), ScoreArray<Threads>::kCapacity);
  SpanReader<Threads, float>(level, {first.data, first.length, true}).read(maxima, [] {});
  const ScoreRange range = selector.range_of_best(maxima, level.elements, k);
  __syncthreads();
  return range;
}

/// For a row of more than k scores. `meanwhile()` runs while the first level's are on their way, and sets
/// `guessed_right`. The range is a preview's, or unknown.
template <int Threads, class T, class Blocks>
CSAKIT_DEVICE Picked select_levels(RowPlan<T>& plan, int k, bool aligned, BlockSelect<Threads, Blocks>& selector,
                                   ScoreRange range, const auto& meanwhile, const bool& guessed_right) {
  auto* const array = reinterpret_cast<float4*>(dynamic_shared());
  const PickList list = list_of<Threads>();
  const LevelPlan<T>* next = plan.levels;
  LevelPlan<T> now = *next;
  Picked picked{{{&plan.root}, now.parent_bits, Blocks::kAlone ? now.bits : 0, plan.elements}, list};
  for (;;) {
    __builtin_assume(__isGlobal(now.data));
    const Level& level = picked.level;
    const QuadRow<T> source{now.data, now.length, aligned || now.whole};
    const ScoreArray<Threads> candidates(array, Blocks::kAlone ? level.spans() : 1 << now.parent_bits);
    SpanReader<Threads, T>(level, source).read(candidates, [&] {
      if (next == plan.levels) meanwhile();
    });
    int parents = 0;
    if constexpr (kCanPreview<Threads, T, Blocks>) {
      if (next == plan.levels && range.known) {
        parents = shared_object<Shortlist<Threads>>().list(candidates, k, range, list);
        range.known = parents > 0;
      }
    }
    if (parents == 0) {
      selector.select(candidates, Blocks::kAlone ? level.spans() : now.length, k, range, picked.indices);
      parents = k;
    }
    if (!Blocks::kAlone || now.last) break;
    __syncthreads();
    // Maxima from beyond the row's true end do not bound their scores, which the next level relies on.
    if (!guessed_right) break;
    if (next != plan.levels) {
      const Team all{thread_index(), Threads};
      all.share(k, [&](int i) { picked.indices[i] = picked(i); });
      __syncthreads();
      all.share(k, [&](int i) { list[i] = picked.indices[i]; });
      __syncthreads();
    }
    now = *++next;
    // Only the last parent can be cut short.
    const int in_last = lesser(now.length - (list[parents - 1] << now.parent_bits), 1 << now.parent_bits);
    // The list holds the parents, so the picks take the place of the scores.
    picked = {{list, now.parent_bits, now.bits, ((parents - 1) << now.parent_bits) + in_last},
              {reinterpret_cast<int32_t*>(array)}};
  }
  return picked;
}

template <int Threads>
CSAKIT_DEVICE void write_picks(const TopkParams& params, TopkOutput output, const Picked& pick, int2 columns) {
  // From the parameters, these may be constants.
  output.pool = params.pool, output.paged = static_cast<bool>(params.table);
  if (!params.seq_lens) output.tail = 0;
#pragma unroll 1
  for (int column = columns.x + thread_index(); column < columns.y; column += 2 * Threads) {
    const TopkOutput::Column found[] = {output.find(column, pick),
                                        output.find(lesser(column + Threads, columns.y - 1), pick)};
    output.store(column, found[0]);
    if (column + Threads < columns.y) output.store(column + Threads, found[1]);
  }
}

template <int Threads, class T, class Usual, class Blocks>
__global__ void __launch_bounds__(Threads, 1024 / Threads) topk_kernel(const __grid_constant__ TopkParams given) {
  const TopkParams params = assuming<Usual>(given);
  __shared__ BlockSelect<Threads, OneBlock> alone;
  __shared__ BlockSelect<Threads, Blocks> together;
  __shared__ bool guessed_right;
  auto& guess = shared_object<Guess>();
  auto& plan = shared_object<RowPlan<T>>();
  const int row = params.first_row + Blocks::number();
  int32_t* const pages = list_of<Threads>().words + list_words<Threads, T, Blocks>(params.k);
  const auto check_guess = [&] {
    if (thread_index() == 0) guessed_right = Guess::read(params, row) == guess;
  };
  const auto copy_pages = [&] {
    Team{thread_index(), Threads}.share(
        plan.staged_count, [pages, from = plan.staged_from](int i) { copy_async<4>(pages + i, from + i, true); });
  };
  // A scorer releases this kernel only once it can read the pages itself.
  const bool early_pages = kHopper && params.scored;
  const auto meanwhile = [&] {
    if (!early_pages) copy_pages();
    check_guess();
  };
  // The next kernel's loads would slow the scorer, which releases this one earlier for a preview.
  const bool previews = kCanPreview<Threads, T, Blocks> && params.previews;
  if (params.release_early && !(previews && suits_preview(params.extents[row].length))) release_next();
  alone.prepare();
  if constexpr (!Blocks::kAlone) together.prepare();
  for (;;) {
    // A team must agree on its guess.
    if (thread_index() == 0 && Blocks::rank() == 0) guess = Guess::read(params, row);
    if constexpr (!Blocks::kAlone) {
      Blocks::barrier();
      if (thread_index() == 0 && Blocks::rank() != 0) guess = Blocks::in_block(guess, 0);
    }
    if (thread_index() == 0) {
      plan.make(params, row, guess, ScoreArray<Threads>::kCapacity, Blocks::rank(), Blocks::blocks());
      plan.stage_pages(pages, kStagedPages<Threads, Blocks>, params.pool);
    }
    Blocks::barrier();
    ScoreRange range;
    if constexpr (kCanPreview<Threads, T, Blocks>) {
      if (previews && suits_preview(guess.extent.length)) {
        range = preview(plan, params.k, alone);
        if (params.release_early) release_next();
      }
    }
    if (early_pages) copy_pages();
    follow_previous();
    Picked picked{{{&plan.root}}, {&plan.root}};
    const bool team = !Blocks::kAlone && plan.together;
    if (team) {
      picked = select_levels(plan, params.k, params.aligned, together, {}, meanwhile, guessed_right);
    } else if (Blocks::rank() == 0 && plan.output.length > params.k) {
      picked = select_levels(plan, params.k, params.aligned, alone, range, meanwhile, guessed_right);
    } else {
      check_guess();
    }
    drain_copies();
    __syncthreads();
    const int2 columns = team ? together.team().my_columns(params) : int2{0, Blocks::rank() == 0 ? params.columns : 0};
    if (__builtin_expect(guessed_right, 1)) {
      write_picks<Threads>(params, plan.output, picked, columns);
      return together.close();
    }
    __syncthreads();
  }
}

}  // namespace
}  // namespace csakit
