#include "moe/swiglu.h"

#include <cmath>

#include "csakit/moe.h"

namespace csakit {
namespace {

void check_scales(const Checker& check, const Swiglu& op) {
  const bool packed = op.scales.dtype == DType::kI32;
  check.require(!packed || op.power_of_two, "scales is packed, which needs power_of_two");
  const int64_t words = checked_scale_words(check, "output", op.output.shape[2], op.group_size, packed);
  const int64_t outer = op.transposed_scales ? words : op.output.shape[1];
  const int64_t inner = op.transposed_scales ? op.output.shape[1] : words;
  check.require(op.scales.shape[1] == outer && op.scales.shape[2] == inner, "scales must have the shape [experts, ",
                outer, ", ", inner, "], but is ", op.scales);
}

}  // namespace

void run(const Swiglu& op, const Context& context) {
  const Checker check(op, context);
  const int64_t experts = op.output.shape[0];
  const int64_t rows = op.output.shape[1];
  const int64_t width = op.output.shape[2];
  const bool coded = op.output.dtype == DType::kE4m3;
  check.require<TypeError>(coded || op.output.dtype == op.input.dtype, "output must be ", op.input.dtype,
                           " like input, or ", DType::kE4m3, ", but is ", op.output.dtype);
  check.require(op.input.shape[2] == 2 * width, "input must be twice as wide as output, but they are ", op.input,
                " and ", op.output);
  check.require(width % kRun == 0 && width <= (1 << 24),
                "the width of output must be a multiple of 8 up to 2^24, but is ", width);
  check.require(coded == static_cast<bool>(op.scales), "output takes scales if and only if it is ", DType::kE4m3);
  if (coded) check_scales(check, op);
  check.require(!op.limited || !std::isnan(op.limit), "limit must be a number");
  check.require_countable("rows", experts, rows);
  if (!op.counts && experts == 1) check.require_countable("runs of 8 columns", rows, width / kRun);
  if (experts == 0 || rows == 0 || width == 0) return;
  launch_on(context, SwigluParams{
                         .input = Rows::of(op.input),
                         .output = Rows::of(op.output),
                         .scales = GroupScales::of(op.scales, op.transposed_scales),
                         .expert_scale_stride = Rows::of(op.scales).stride,
                         .counts = Ints::of(op.counts),
                         .experts = static_cast<int>(experts),
                         .rows = static_cast<int>(rows),
                         .width = static_cast<int>(width),
                         .group_size = coded ? static_cast<int>(op.group_size) : 0,
                         .limit = rounded_to(DType::kBf16, static_cast<float>(op.limit)),
                         .limited = op.limited,
                         .interleaved = op.interleaved,
                         .power_of_two = op.power_of_two,
                         .rounds = op.round_to_bf16,
                     });
}

}  // namespace csakit
