#include "compress/planner.h"

namespace csakit {

template <>
void launch<kTarget>(const Planner& planner, const Context& /*context*/) {
  PlanCounts total;
  for (int b = 0; b < planner.batch; ++b) {
    const NewTokens request = planner.request(b, total.rows);
    const int64_t end = total.rows + planner.rows_of(b);
    for (int64_t row = total.rows; row < end; ++row) planner.plan_token(request, total, static_cast<int>(row));
    total = total + planner.records_before(request, request.end);
    total.rows = end;
  }
  for (int i = 0; i < planner.extent(); ++i) planner.pad(i, total);
}

}  // namespace csakit
