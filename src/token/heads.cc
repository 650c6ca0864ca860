#include "token/heads.h"

#include "core/check.h"
#include "csakit/token.h"

namespace csakit {
namespace {

Rows rotary_part(const Tensor& heads) {
  Rows rows = Rows::of(heads);
  if (rows) rows.data += (heads.shape[2] - kRopeWidth) * size_of(heads.dtype);
  return rows;
}

bool is_aligned(const Rows& rows) {
  return (reinterpret_cast<int64_t>(rows.data) | rows.stride | rows.inner_stride) % 16 == 0;
}

}  // namespace

void run(const Rope& op, const Context& context) {
  const Checker check(op, context);
  check.require<TypeError>(!op.k || op.k.dtype == op.q.dtype, "k must be ", op.q.dtype, " like q, but is ", op.k.dtype);
  check.require(op.q.shape[2] >= kRopeWidth, "q must be at least 64 wide, but is ", op.q);
  const int64_t heads = op.q.shape[1] + op.k.shape[1];
  check.require_countable("heads", op.q.shape[0], heads);
  if (op.q.shape[0] == 0 || heads == 0) return;
  check.require(op.freqs.shape[0] > 0, "freqs is empty");
  const Rows q = rotary_part(op.q);
  const Rows k = rotary_part(op.k);
  launch_on(context, RopeParams{
                         .q = q,
                         .k = k,
                         .positions = Ints::of(op.positions),
                         .rope = RopeTable::of(op.freqs),
                         .tokens = op.q.shape[0],
                         .q_heads = static_cast<int>(op.q.shape[1]),
                         .k_heads = static_cast<int>(op.k.shape[1]),
                         .sine_sign = op.inverse ? -1.0F : 1.0F,
                         .aligned = is_aligned(q) && is_aligned(k),
                     });
}

void run(const NormRope& op, const Context& context) {
  const Checker check(op, context);
  const Tensor& output = op.output;
  const Tensor& input = op.input ? op.input : output;
  check.require<TypeError>(input.dtype != DType::kE4m3, "input is required for an output of ", output.dtype);
  check.require<TypeError>(output.dtype == input.dtype || output.dtype == DType::kE4m3, "output must be ", input.dtype,
                           " like input, or ", DType::kE4m3, ", but is ", output.dtype);
  const int64_t width = output.shape[2];
  check.require(width % kRopeWidth == 0 && width > 0 && width <= (1 << 20),
                "the width of output must be a multiple of 64 up to 2^20, but it is ", output);
  check.require(op.eps >= 0, "eps must not be negative, but is ", op.eps);
  check.require_countable("heads", output.shape[0], output.shape[1]);
  if (output.shape[0] == 0 || output.shape[1] == 0) return;
  check.require(op.freqs.shape[0] > 0, "freqs is empty");
  launch_on(context, NormRopeParams{
                         .input = Rows::of(input),
                         .output = Rows::of(output),
                         .weight = Rows::of(op.weight),
                         .positions = Ints::of(op.positions),
                         .rope = RopeTable::of(op.freqs),
                         .tokens = output.shape[0],
                         .heads = static_cast<int>(output.shape[1]),
                         .width = static_cast<int>(width),
                         .eps = static_cast<float>(op.eps),
                         .normalizes = op.normalize,
                         .weighted = static_cast<bool>(op.weight),
                     });
}

}  // namespace csakit
