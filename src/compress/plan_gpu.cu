// Threads: a thread per input row. Every block sums the requests' counts for itself, so no block waits for another.
#include <cub/block/block_scan.cuh>

#include "compress/planner.h"
#include "cuda/ptx.cuh"

namespace csakit {
namespace {

constexpr int kThreads = 256;

struct Placed {
  NewTokens request;
  PlanCounts first;
};

__global__ void __launch_bounds__(kThreads) plan_prefill_kernel(const __grid_constant__ Planner planner) {
  using Scan = cub::BlockScan<PlanCounts, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  __shared__ cub::Uninitialized<Placed[kThreads]> placed;
  follow_previous();
  const int row = block_index() * kThreads + thread_index();
  PlanCounts total;
  for (int base = 0; base < planner.batch; base += kThreads) {
    const int index = base + thread_index();
    const bool real = index < planner.batch;
    // Whether a request has records depends on where its rows start, so the rows are summed first.
    const PlanCounts rows{real ? planner.rows_of(index) : 0};
    PlanCounts first;
    PlanCounts sum;
    Scan(storage).ExclusiveScan(rows, first, total, cuda::std::plus<>(), sum);
    __syncthreads();
    const NewTokens request = real ? planner.request(index, first.rows) : NewTokens{};
    Scan(storage).ExclusiveScan(rows + planner.records_before(request, request.end), first, total, cuda::std::plus<>(),
                                sum);
    placed.Alias()[thread_index()] = {request, first};
    __syncthreads();
    if (row >= total.rows && row < lesser<int64_t>(total.rows + sum.rows, planner.tokens)) {
      int owner = 0;
      for (int step = kThreads / 2; step > 0; step /= 2) {
        if (placed.Alias()[owner + step].first.rows <= row) owner += step;
      }
      planner.plan_token(placed.Alias()[owner].request, placed.Alias()[owner].first, row);
    }
    total = total + sum;
  }
  planner.pad(row, total);
}

__global__ void __launch_bounds__(kThreads) plan_decode_kernel(const __grid_constant__ Planner planner) {
  follow_previous();
  const int row = block_index() * kThreads + thread_index();
  if (row < planner.batch) planner.plan_token(planner.request(row, row), {row}, row);
  planner.pad(row, {planner.batch});
}

}  // namespace

template <>
void launch<kTarget>(const Planner& planner, const Context& context) {
  launch_kernel(planner.decode ? plan_decode_kernel : plan_prefill_kernel,
                {ceil_div(planner.extent(), kThreads), kThreads}, context, planner);
}

}  // namespace csakit
