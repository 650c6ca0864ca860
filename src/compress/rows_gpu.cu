// Maths:   pools projected rows into entries, finishes them, and updates the state.
// Traffic: each row of a window is read once; bound by memory in a prefill and by latency in a decode.
// Threads: a block takes a few events or writes of one compressor. All its threads pool, then a warp finishes each
// entry.
#include "compress/gpu.cuh"
#include "compress/pool_jobs.cuh"

namespace csakit {
namespace {

constexpr int kMaxThreads = 512;
constexpr int kMaxJobs = 4;

/// Per compressor, the first blocks take the events and the rest the writes.
struct Blocks {
  int for_events, for_writes, jobs;
};

template <int Ratio, class T>
__global__ void __launch_bounds__(kMaxThreads) rows_kernel(const __grid_constant__ RowsWork work, Blocks blocks) {
  __shared__ JobList<kMaxJobs> jobs;
  __shared__ __align__(16) float pooled[kMaxJobs][kEntryWidth];
  const CompressParams& params = work.params;
  const PlanView& plan = params.plan;
  const BranchParams& branch = params.branches[blockIdx.y];
  const int block = block_index();
  const bool events = block < blocks.for_events;
  const int first = (events ? block : block - blocks.for_events) * blocks.jobs;
  const int index = first + warp_index();
  const bool assigned = warp_index() < blocks.jobs && index < (events ? plan.event_count : plan.write_count);
  if (thread_index() == 0) jobs.clear();
  __syncthreads();
  follow_previous();

  const Window window = assigned && events ? plan.event(index) : Window{};
  const bool ready = window && work.segments.hold(window);
  if (assigned && lane_index() == 0) {
    if (window && !ready) jobs.add_event(window, warp_index());
    if (const Write write = events ? Write{} : plan.write(index)) jobs.add_write(plan, write);
  }
  __syncthreads();
  const Slice<T> slice{branch.rows.row<T>(0),
                       branch.rows.stride / int{sizeof(T)},
                       branch.width,
                       0,
                       0,
                       branch.width == kEntryWidth ? 9 : 7};
  jobs.pool<Ratio>(branch, plan, slice, [&](const Job& job) { return pooled[job.target]; }, Team::block(), [] {});
  jobs.copy(branch, slice);
  __syncthreads();
  if (!window) return;
  const float* row = ready ? branch.pooled_scratch + int64_t{index} * branch.width : pooled[warp_index()];
  finish_event(params, branch, window, index, row);
}

}  // namespace

template <>
void launch<kTarget>(const RowsWork& work, const Context& context) {
  const CompressParams& params = work.params;
  const PlanView& plan = params.plan;
  const auto launch_for = [&](int events, int writes, int threads) {
    // One job a block spreads a few over the GPU. A window of 128 rows is always enough for a block.
    const int jobs = threads < kMaxThreads ? kMaxJobs : 1;
    const Blocks blocks{ceil_div(events, jobs), ceil_div(writes, jobs), jobs};
    const Grid grid{blocks.for_events + blocks.for_writes, threads, 0, params.branch_count};
    with_ratio(plan, [&]<int Ratio>() {
      const bool wide = params.branches[0].rows.dtype != DType::kBf16;
      launch_kernel(wide ? rows_kernel<Ratio, float> : rows_kernel<Ratio, uint16_t>, grid, context, work, blocks);
    });
  };
  const bool pooled_already = plan.decode && params.hidden;
  const bool few = plan.event_count * params.branch_count <= multiprocessors(context);
  const int threads =
      !pooled_already && (few || (plan.ratio != 4 && !(plan.decode && plan.online))) ? kMaxThreads : 32 * kMaxJobs;
  if (plan.decode) return launch_for(plan.event_count, params.hidden ? 0 : plan.write_count, threads);
  launch_for(plan.event_count, 0, threads);
  launch_for(0, plan.write_count, plan.online ? kMaxThreads : 32 * kMaxJobs);
}

}  // namespace csakit
