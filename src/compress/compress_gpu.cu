// Chooses the compressor's kernels. compress/gpu.cuh says how they divide the work.
#include "compress/gpu.cuh"

namespace csakit {

template <>
void reserve_scratch<kTarget>(CompressParams& params, const Context& /*context*/, Arena& arena) {
  for (int i = 0; i < params.branch_count; ++i) {
    BranchParams& branch = params.branches[i];
    branch.counters = arena.counters() + i * kCountersPerBranch;
    branch.pooled_scratch = arena.take<float>(int64_t{params.plan.event_count} * branch.width);
    if (params.plan.decode || !params.hidden) continue;
    const int64_t row_bytes = branch.columns() * int64_t{sizeof(float)};
    branch.rows = {arena.take<uint8_t>(params.plan.tokens * row_bytes), row_bytes, 0, DType::kF32};
  }
}

template <>
void launch<kTarget>(const CompressParams& params, const Context& context) {
  if (!params.hidden) return launch<kTarget>(RowsWork{params, {}}, context);
  params.streams() ? stream_weights<kTarget>(params, context) : multiply_tiles<kTarget>(params, context);
}

}  // namespace csakit
