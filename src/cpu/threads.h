// Shares work among CPU threads. Tasks are handed out as threads ask for them, so a slow core delays no other.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/portable.h"

namespace csakit::inline CSAKIT_TARGET {

/// The numbers from 0 on, each given to one thread. A thread's own numbers ascend.
class Tickets {
 public:
  int64_t take() { return next_.fetch_add(1, std::memory_order_relaxed); }

 private:
  alignas(64) std::atomic<int64_t> next_ = 0;
};

/// At most `threads`, and few enough that each has `least` of the work: waking a thread costs microseconds.
inline int threads_for(int threads, int64_t work, int64_t least = 1) {
  return static_cast<int>(clamped<int64_t>(work / least, 1, threads));
}

/// Calls `body(thread)` for every number below `threads_for(threads, work, least)`, in parallel, and waits. The team
/// always has all the threads: GNU OpenMP ends those that a smaller team leaves out, and must then start them again.
template <class Body>
void on_threads(int threads, int64_t work, int64_t least, const Body& body) {
  const int working = threads_for(threads, work, least);
  if (working == 1) return body(0);
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int thread = 0; thread < working; ++thread) body(thread);
}

/// Calls `body(task, thread)` for every task below `tasks`, and waits.
template <class Body>
void for_each_task(int threads, int64_t tasks, const Body& body) {
  Tickets tickets;
  on_threads(threads, tasks, 1, [&](int thread) {
    for (int64_t task = tickets.take(); task < tasks; task = tickets.take()) body(task, thread);
  });
}

/// Calls `body(i)` for every i below `count`, `grain` neighbours to a task, and waits.
template <class Body>
void for_each_index(int threads, int64_t count, int64_t grain, const Body& body) {
  for_each_task(threads, ceil_div(count, grain), [&](int64_t task, int /*thread*/) {
    for (int64_t i = task * grain; i < lesser(count, (task + 1) * grain); ++i) body(i);
  });
}

}  // namespace csakit::inline CSAKIT_TARGET
