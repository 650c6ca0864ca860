// Two passes over the lengths, on one thread.
#include "select/hints.h"

namespace csakit {

template <>
void launch<kTarget>(const ScheduleParams& params, const Context& /*context*/) {
  uint32_t total = 0;
  for (int row = 0; row < params.rows; ++row) total += params.units(row);
  ScheduleParams::Cursor cursor;
  for (uint32_t part = 0; part <= params.parts; ++part) {
    params.write(static_cast<int>(part), params.start_of(part, total), cursor);
  }
}

template <>
void launch<kTarget>(const TopkPlanParams& params, const Context& /*context*/) {
  int above[TopkPlanParams::kLevels] = {};
  for (int row = 0; row < params.rows; ++row) params.tally(row, above);
  const int threshold = params.threshold(above);
  int count = 0;
  for (int row = 0; row < params.rows; ++row) {
    if (params.length(row) > threshold) params.set(++count, row, params.length(row));
  }
  params.set(0, threshold, count);
  while (count < params.rows) params.set(++count, 0, 0);
}

}  // namespace csakit
