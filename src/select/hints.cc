#include "select/hints.h"

#include "core/check.h"
#include "csakit/select.h"

namespace csakit {
namespace {

constexpr int64_t kMaxRows = int64_t{1} << 24;

Hint resolve(const Checker& check, const Tensor& lengths, const Tensor& entries) {
  check.require_range("the number of lengths", lengths.shape[0], 0, kMaxRows);
  return {Ints::of(lengths), Rows::of(entries), static_cast<int>(lengths.shape[0])};
}

}  // namespace

void run(const ScheduleScores& op, const Context& context) {
  const Checker check(op, context);
  check.require_range("the number of entries in schedule", op.schedule.shape[0], 2, kMaxRows);
  const auto parts = static_cast<uint32_t>(op.schedule.shape[0] - 1);
  launch_on(context, ScheduleParams{resolve(check, op.lengths, op.schedule), parts, op.remainder_last});
}

void run(const PlanTopk& op, const Context& context) {
  const Checker check(op, context);
  check.require(op.plan.shape[0] == op.lengths.shape[0] + 1, "plan must have ", op.lengths.shape[0] + 1,
                " rows, but is ", op.plan);
  const auto threshold = static_cast<int>(clamped<int64_t>(op.threshold, -1, INT32_MAX));
  launch_on(context, TopkPlanParams{resolve(check, op.lengths, op.plan), threshold});
}

}  // namespace csakit
