// Threads: a thread per input row. Every block sums the requests' counts for itself, so no block waits for another.
//
// Neither kernel lets the next one start early: SGLang's read their plan before they wait.
#include <cub/block/block_scan.cuh>

#include "compress/planner.h"
#include "cuda/usual.cuh"

namespace csakit {
namespace {

constexpr int kThreads = 256;

struct Placed {
  NewTokens request;
  PlanCounts first;
};

/// SGLang's plans of a ring, which at ratio 4 lies in the window cache. The constants spare a dozen divisions.
template <int Ratio, int RingSize>
struct UsualPlan {
  CSAKIT_HD static void fix(auto& planner, const auto& fix) {
    const auto fix_dense_int64 = [&](auto& ints) { fix(ints.wide, true), fix(ints.stride, 1); };
    fix(planner.ratio, Ratio), fix(planner.ring_size, RingSize), fix(planner.window_page_size, 256);
    fix(planner.online, false), fix(planner.records, Records::kServing);
    fix(planner.req_to_token.present, Ratio == 4), fix(planner.req_to_token.shift, 0);
    fix(planner.page_table.present, false), fix(planner.page_table.rows, 0);
    fix(planner.positions.data, nullptr), fix(planner.lengths.data, nullptr);
    fix(planner.requests.data, nullptr), fix(planner.locations.data, nullptr);
    fix_dense_int64(planner.seq_lens), fix_dense_int64(planner.slots);
    if (Ratio == 4) fix_dense_int64(planner.full_to_state);
  }
};

template <class Usual>
__global__ void __launch_bounds__(kThreads) plan_prefill_kernel(const __grid_constant__ Planner given) {
  Planner planner = assuming<Usual>(given);
  planner.decode = false;
  using Scan = cub::BlockScan<PlanCounts, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  __shared__ cub::Uninitialized<Placed[kThreads]> placed;
  wait_for_previous();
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

template <class Usual>
__global__ void __launch_bounds__(kThreads) plan_decode_kernel(const __grid_constant__ Planner given) {
  Planner planner = assuming<Usual>(given);
  planner.decode = true;
  const int row = block_index() * kThreads + thread_index();
  wait_for_previous();
  if (row < planner.batch) planner.plan_token(planner.request(row, row), {row}, row);
  planner.pad(row, {planner.batch});
}

}  // namespace

template <>
void launch<kTarget>(const Planner& planner, const Context& context) {
  with_usual<UsualPlan<4, 8>, UsualPlan<4, 16>, UsualPlan<128, 128>, UsualPlan<128, 256>>(planner, [&]<class Usual>() {
    launch_kernel(planner.decode ? plan_decode_kernel<Usual> : plan_prefill_kernel<Usual>,
                  {ceil_div(planner.extent(), kThreads), kThreads}, context, planner);
  });
}

}  // namespace csakit
