// Finds the runs of large caches that a call's lists name, and gives each a place among the decoded rows.
//
// Maths:   a run's place is the count of those that were marked before it. That order varies, but the result does not.
// Traffic: every index is read once. A block marks in shared memory first, and so needs few atomics on L2.
// Threads: a block for each multiprocessor, whose teams take tokens in turn.
#pragma once

#include "attend/gpu.cuh"

namespace csakit {
namespace {

constexpr int kMarkThreads = 1024;
constexpr int kMarkTeam = 256;
constexpr int kMostMarkWords = 8 << 10;

/// Runs are numbered through both caches.
CSAKIT_HD uint32_t runs_of(const EntryList& list) { return ceil_div<uint32_t>(list.locations, kRunEntries); }
CSAKIT_HD uint32_t mark_words(const Lists& lists) {
  return ceil_div<uint32_t>(runs_of(lists.list[0]) + runs_of(lists.list[1]), 32);
}

__global__ void __launch_bounds__(kMarkThreads) clear_marks_kernel(const __grid_constant__ AttendParams params) {
  follow_previous();
  for (uint32_t i = threadIdx.x; i < mark_words(params.lists); i += kMarkThreads) params.expansion.marks[i] = 0;
  if (thread_index() == 0) *params.expansion.marked = 0;
}

/// For a whole warp. Its lanes often have the same word, and their atomics would take turns.
CSAKIT_DEVICE void mark(uint32_t* marks, uint32_t run, bool listed) {
  const uint32_t word = run / 32;
  const uint32_t bit = listed ? 1U << run % 32 : 0;
  const bool with_first = word == uniform(word);
  const uint32_t together = __reduce_or_sync(kWholeWarp, with_first ? bit : 0);
  const uint32_t bits = lane_index() == 0 ? together : with_first ? 0 : bit;
  if (bits != 0) atomicOr(marks + word, bits);
}

CSAKIT_DEVICE void mark_lists(const Lists& lists, int token, uint32_t* marks) {
  constexpr int kBatch = 4;
  const TokenLists own(lists, token);
  const int thread = thread_index() % kMarkTeam;
  for (int first = 0; first < own.live_slots(); first += kBatch * kMarkTeam) {
    int slots[kBatch];
    int32_t indices[kBatch];
    CSAKIT_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      slots[i] = own.slot_of_live(first + i * kMarkTeam + thread);
      indices[i] = lists.index(token, slots[i]);
    }
    CSAKIT_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const auto found = own.find(slots[i], indices[i]);
      const uint32_t before = slots[i] >= lists.first_slots ? runs_of(lists.list[0]) : 0;
      mark(marks, before + (found.real ? found.location / kRunEntries : 0), found.real);
    }
  }
}

__global__ void __launch_bounds__(kMarkThreads) mark_kernel(const __grid_constant__ AttendParams params) {
  __shared__ uint32_t marks[kMostMarkWords];
  const Expansion& expansion = params.expansion;
  const uint32_t words = mark_words(params.lists);
  // The kernel before has itself waited, so the lists can be read at once.
  release_next();
  for (uint32_t i = threadIdx.x; i < words; i += kMarkThreads) marks[i] = 0;
  __syncthreads();
  constexpr uint32_t kTeams = kMarkThreads / kMarkTeam;
  for (uint32_t token = blockIdx.x * kTeams + threadIdx.x / kMarkTeam; token < static_cast<uint32_t>(params.tokens);
       token += gridDim.x * kTeams) {
    mark_lists(params.lists, static_cast<int>(token), marks);
  }
  __syncthreads();
  wait_for_previous();
  for (uint32_t i = threadIdx.x; i < words; i += kMarkThreads) {
    uint32_t fresh = marks[i];
    if (fresh != 0) fresh &= ~atomicOr(expansion.marks + i, fresh);
    if (fresh == 0) continue;
    for (uint32_t place = atomicAdd(expansion.marked, __popc(fresh)); fresh != 0 && place < expansion.room; ++place) {
      const uint32_t run = 32 * i + __ffs(static_cast<int>(fresh)) - 1;
      expansion.places[run] = place;
      expansion.runs[place] = run;
      fresh &= fresh - 1;
    }
  }
}

void launch_marking(const AttendParams& params, const Context& context) {
  const int blocks = lesser(ceil_div(params.tokens, kMarkThreads / kMarkTeam), multiprocessors(context));
  launch_kernel(clear_marks_kernel, {.threads = kMarkThreads}, context, params);
  launch_kernel(mark_kernel, {.blocks = blocks, .threads = kMarkThreads}, context, params);
}

}  // namespace
}  // namespace csakit
