// Maths:   adds every part of a prefill's projected rows to the first.
// Traffic: the parts come from L2 in one round of loads.
// Threads: a thread to four columns.
#include "compress/parted_row.cuh"

namespace csakit {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) add_kernel(const __grid_constant__ CompressParams params, int parts) {
  release_next();
  const BranchParams& branch = params.branches[blockIdx.y];
  const int first = 4 * (block_index() * kThreads + thread_index());
  if (first >= params.plan.tokens * branch.columns()) return;
  const PartedRow<4> row(params.plan, branch, parts, 0, first);
  float* to = branch.rows.row<float>(0) + first;
  settle(to);
  wait_for_previous();
  row.at(0).store(to);
}

}  // namespace

template <>
void add_parts<kTarget>(const CompressParams& params, const Tiling& tiling, const Context& context) {
  const int columns = greater(params.branches[0].columns(), params.branches[1].columns());
  launch_kernel(add_kernel, {ceil_div(params.plan.tokens * columns / 4, kThreads), kThreads, 0, params.branch_count},
                context, params, tiling.parts[0]);
}

}  // namespace csakit
