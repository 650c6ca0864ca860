#include "select/queries.h"

#include "select/prepare.h"

namespace csakit {

Queries resolve_raw(const Checker& check, const RawQueries& raw, const Tensor& freqs, Format format, bool hadamard,
                    int64_t max_heads) {
  check.require(freqs.shape[0] > 0, "freqs is empty");
  check.require_range("the number of heads", raw.queries.shape[1], 1, max_heads);
  return {
      .values = Rows::of(raw.queries),
      .scales = {},
      .weights = Rows::of(raw.weights),
      .positions = Ints::of(raw.positions),
      .rope = RopeTable::of(freqs),
      .heads = static_cast<int>(raw.queries.shape[1]),
      .weight_scale = static_cast<float>(raw.weight_scale),
      .format = format,
      .raw = true,
      .hadamard = hadamard,
  };
}

Format format_of_codes(const Checker& check, const char* name, const Tensor& codes, const Tensor& scales) {
  Format format = Format::kFp8;
  if (codes.dtype == DType::kU8) format = Format::kFp4;
  if (codes.dtype == DType::kBf16) format = Format::kBf16;
  const int width = layout_of(format, kIndexWidth).data_bytes / size_of(codes.dtype);
  check.require(codes.shape[2] == width, name, " is ", codes.dtype, " and so must be ", width, " wide, but is ", codes);
  check.require((format == Format::kFp4) == static_cast<bool>(scales), name, " takes scales if and only if it is FP4");
  return format;
}

void run(const PrepareQueries& op, const Context& context) {
  const Checker check(op, context);
  const Format format = format_of_codes(check, "codes", op.codes, op.code_scales);
  const PrepareParams params{
      .queries = resolve_raw(check, op.raw, op.freqs, format, op.hadamard, 1 << 16),
      .codes = Rows::of(op.codes),
      .code_scales = Rows::of(op.code_scales),
      .head_weights = Rows::of(op.head_weights),
      .tokens = op.codes.shape[0],
  };
  check.require_range("the number of tokens", params.tokens, 0, int64_t{1} << 24);
  check.require_countable("heads", params.tokens, params.queries.heads);
  if (params.tokens > 0) launch_on(context, params);
}

}  // namespace csakit
