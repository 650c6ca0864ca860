#include "select/scores.h"

#include "formats/cache_check.h"

namespace csakit {
namespace {

Keys paged_keys(const Checker& check, const IndexInputs& inputs, Format format) {
  check.require(!inputs.key_scales && !inputs.starts, "key_scales and starts are for contiguous keys, not paged ones");
  const Cache cache = checked_cache(check, {nullptr, "keys"}, inputs.keys, format, kIndexWidth, inputs.page_size);
  check.require(inputs.page_size >= kKeyRun, "scoring needs a page_size of 16 or more, but it is ", inputs.page_size);
  check.require_aligned({nullptr, "keys"}, inputs.keys, 16);
  return {cache, PageTable::of(inputs.page_table, cache.page_shift), {}, cache.layout.data_bytes, 4};
}

Keys contiguous_keys(const Checker& check, const IndexInputs& inputs, Format format) {
  const Tensor& keys = inputs.keys;
  const Tensor& scales = inputs.key_scales;
  check.require<TypeError>(keys.dtype == inputs.queries.dtype, "without a page_table, keys must be ",
                           inputs.queries.dtype, " like the queries, but is ", keys.dtype);
  check.require(keys.shape[1] == inputs.queries.shape[2], "without a page_table, keys must be ",
                inputs.queries.shape[2], " wide like the queries, but is ", keys);
  check.require((format == Format::kBf16) != static_cast<bool>(scales), "key_scales goes with FP8 and FP4 keys");
  const DType scale_type = format == Format::kFp8 ? DType::kF32 : DType::kI32;
  check.require<TypeError>(!scales || scales.dtype == scale_type, "key_scales must be ", scale_type, ", but is ",
                           scales.dtype);
  check.require_range("the number of keys", keys.shape[0], 0, kMaxRowLength);
  const Rows data = Rows::of(keys);
  const Rows scale_rows = Rows::of(scales);
  check.require_range("the stride of keys", greater(data.stride, scale_rows.stride), 0, int64_t{1} << 24);
  const Cache cache{data.data, data.stride, keys.shape[0], 0, layout_of(format, kIndexWidth), format};
  return {cache, {}, scale_rows, static_cast<int>(data.stride), static_cast<int>(scale_rows.stride)};
}

}  // namespace

ScoreParams resolve(const Checker& check, const IndexInputs& inputs, int64_t max_length, const Queries& queries) {
  const int64_t rows = inputs.lengths.shape[0];
  ScoreParams params;
  params.queries = queries;
  params.keys =
      inputs.page_table ? paged_keys(check, inputs, queries.format) : contiguous_keys(check, inputs, queries.format);
  const int64_t width =
      inputs.page_table ? lesser(inputs.page_table.shape[1], kMaxRowLength) * inputs.page_size : inputs.keys.shape[0];
  params.extents = {
      .lengths = Ints::of(inputs.lengths),
      .starts = Ints::of(inputs.starts),
      .requests = Ints::of(inputs.requests),
      .width = static_cast<int>(lesser(width, kMaxRowLength)),
      .max_length = static_cast<int>(lesser(lesser(width, kMaxRowLength), max_length)),
      .rows_per_request = rows_per_request(check, rows, inputs.page_table, inputs.requests),
  };
  params.rows = static_cast<int>(rows);
  return params;
}

ScoreParams resolve(const Checker& check, const IndexInputs& inputs, int64_t max_length) {
  check.require_range("the number of heads", inputs.queries.shape[1], 1, kMaxIndexHeads);
  Queries queries;
  queries.values = Rows::of(inputs.queries);
  queries.scales = Rows::of(inputs.query_scales);
  queries.weights = Rows::of(inputs.weights);
  queries.heads = static_cast<int>(inputs.queries.shape[1]);
  queries.format = format_of_codes(check, "queries", inputs.queries, inputs.query_scales);
  return resolve(check, inputs, max_length, queries);
}

void run(const IndexScores& op, const Context& context) {
  const Checker check(op, context);
  ScoreParams params = resolve(check, op.inputs, op.scores.shape[1]);
  check.require(!op.inputs.page_table || !(op.ends || op.by_key), "ends and by_key are for contiguous keys");
  check.require(!op.by_key || op.scores.shape[1] >= op.inputs.keys.shape[0],
                "with by_key, scores needs a column for every key, but is ", op.scores);
  params.by_key = op.by_key;
  params.clean = op.clean;
  params.columns = op.scores.shape[1];
  params.extents.ends = op.ends;
  params.scores = Rows::of(op.scores);
  if (params.rows > 0 && (params.extents.max_length > 0 || op.clean)) launch_on(context, params);
}

}  // namespace csakit
