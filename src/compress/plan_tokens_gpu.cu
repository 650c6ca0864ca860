// Threads: one to a record or request; bound by latency.
#include "compress/plan_tokens.h"
#include "cuda/ptx.cuh"

namespace csakit {
namespace {

constexpr int kThreads = 128;

template <class Params>
__global__ void __launch_bounds__(kThreads) visit_kernel(const __grid_constant__ Params params) {
  const int i = block_index() * kThreads + thread_index();
  follow_previous();
  if (i < params.count()) params.visit(i);
}

template <class Params>
void visit_all(const Params& params, const Context& context) {
  launch_kernel(visit_kernel<Params>, {ceil_div(params.count(), kThreads), kThreads}, context, params);
}

}  // namespace

template <>
void launch<kTarget>(const AddressParams& params, const Context& context) {
  visit_all(params, context);
}

template <>
void launch<kTarget>(const PageParams& params, const Context& context) {
  visit_all(params, context);
}

}  // namespace csakit
