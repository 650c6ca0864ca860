#include "select/selection.h"

#include "select/ranking.h"

namespace csakit {
namespace {

constexpr int64_t kPreferredScratch = int64_t{256} << 20;
/// Top-k reads rows up to this long directly as fast as through their maxima.
constexpr int kMaximaFrom = 8192;
/// A preview takes a multiprocessor from the scorer for each row, and lists up to twice k spans.
constexpr int kMostPreviewedRows = 8;
constexpr int kMostPreviewedPicks = 512;

Selection resolve(const Checker& check, const IndexTopk& op, const Context& context, Arena& arena) {
  return Selection::of(check, resolve(check, op.inputs, op.picks.max_length), op.picks, context, arena);
}

}  // namespace

Selection Selection::of(const Checker& check, const ScoreParams& scores, const Picks& picks, const Context& context,
                        Arena& arena) {
  const int64_t k = picks.indices.shape[1];
  check.require_range("k", k, 1, kMaxTopk);
  check.require_range("max_length", picks.max_length, 0, kMaxRowLength);
  Selection selection{.scores = scores, .topk = {}, .batch_rows = scores.rows};
  selection.scores.unscored_length = static_cast<int>(k);
  if (scores.extents.max_length > k && scores.rows > 0) {
    // A scratch row is the scores, then their maxima. Both parts are multiples of 16 bytes.
    const int64_t score_bytes = round_up(scores.extents.max_length, 4 * kMaximaSpan) * int64_t{sizeof(float)};
    const int64_t row_bytes = score_bytes + score_bytes / kMaximaSpan;
    const int64_t rows = clamped<int64_t>(arena.available_or(kPreferredScratch) / row_bytes, 1, scores.rows);
    selection.batch_rows = static_cast<int>(ceil_div<int64_t>(scores.rows, ceil_div<int64_t>(scores.rows, rows)));
    auto* scratch = arena.take<uint8_t>(selection.batch_rows * row_bytes);
    selection.scores.scores = {scratch, row_bytes, 0, DType::kF32};
    if (scratch != nullptr && context.device.is_cuda() && scores.extents.max_length > kMaximaFrom) {
      selection.scores.maxima = {scratch + score_bytes, row_bytes, 0, DType::kF32};
    }
  }
  TopkParams& topk = selection.topk;
  topk.scores = {selection.scores.scores.data, selection.scores.scores.stride, 0, DType::kF32};
  topk.maxima = selection.scores.maxima;
  topk.indices = Rows::of(picks.indices);
  topk.positions = Rows::of(picks.positions);
  topk.extents = scores.extents;
  topk.table = scores.keys.table;
  topk.k = topk.columns = static_cast<int>(k);
  topk.scored = static_cast<bool>(topk.scores);
  topk.previews = selection.scores.previewed =
      context.backend == Backend::kSm90 && topk.maxima && scores.extents.max_length > kLongestPreviewed / 2 &&
      scores.rows <= kMostPreviewedRows && scores.extents.rows_per_request == 1 && k <= kMostPreviewedPicks;
  return selection;
}

void Selection::run(const Context& context) const {
  Selection batch = *this;
  for (int first = 0; first < scores.rows; first += batch_rows) {
    batch.scores.first_row = batch.topk.first_row = first;
    batch.scores.rows = batch.topk.rows = lesser(batch_rows, scores.rows - first);
    if (scores.scores) launch_on(context, batch.scores);
    launch_on(context, batch.topk);
    batch.scores.order = Order::kAfter, batch.scores.gate = {};
  }
}

int64_t workspace_bytes(const IndexTopk& op, const Context& context) {
  Arena arena;
  resolve(Checker(op, context), op, context, arena);
  return arena.needed();
}

void run(const IndexTopk& op, const Context& context) {
  const Checker check(op, context);
  Arena arena(op.workspace);
  const Selection selection = resolve(check, op, context, arena);
  arena.require_fit(check);
  selection.run(context);
}

}  // namespace csakit
