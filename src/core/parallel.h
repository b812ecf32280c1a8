// How work is shared out: workers claim runs of units from atomic counters as they go, so a slow or
// late core takes less. The runs depend only on the Split, never on who claims them.
#pragma once

#include "core/profile.h"

namespace tilefuse {

inline constexpr int kMaxQueues = 64;

struct Split {
  int workers = 1;
  /// With one queue, units are claimed in order. With several, each holds an equal part, and a
  /// worker empties its own before it helps with the others: its runs then follow each other in
  /// memory, and it can fetch the next one ahead.
  int queues = 1;
  /// Claims start long and shrink to `min_claim`, so that the workers finish together.
  Index min_claim = 1;
  Index max_claim = 1;

  Range units_of(int queue, Index units) const {
    return {units * queue / queues, units * (queue + 1) / queues};
  }

  /// The next run from what is `left` of a queue.
  Range claim(Range left) const {
    const Index share = left.size() * queues / (Index{2} * workers);
    return {left.begin, min_of(left.end, left.begin + clamp_to(share, min_claim, max_claim))};
  }
};

/// Calls `task(run, worker)` for runs that together cover [0, units) once.
template <class Task>
void run_tasks(Executor& executor, const Split& split, Index units, const Task& task) {
  if (units == 0) return;
  const auto workers = static_cast<int>(min_of(split.workers, ceil_div(units, split.min_claim)));
  note_split(executor, units);
  if (workers == 1) return task(Range{0, units}, 0);

  struct alignas(kCacheLine) Queue {
    Index next;  // Not std::atomic, whose constructor would write to every unused line.
    Index end;
  };
  struct Shared {
    const Split& split;
    const Task& task;
    Queue* queues;
  };
  Queue queues[kMaxQueues];
  for (int i = 0; i < split.queues; ++i) {
    const Range part = split.units_of(i, units);
    queues[i] = {part.begin, part.end};
  }
  Shared shared{split, task, queues};

  const Executor::Work drain = [](void* state, int worker) {
    const Shared& job = *static_cast<Shared*>(state);
    for (int i = 0; i < job.split.queues; ++i) {
      Queue& queue = job.queues[(worker + i) % job.split.queues];
      for (Index begin = __atomic_load_n(&queue.next, __ATOMIC_RELAXED); begin < queue.end;) {
        const Range run = job.split.claim({begin, queue.end});
        if (!__atomic_compare_exchange_n(&queue.next, &begin, run.end, true, __ATOMIC_RELAXED,
                                         __ATOMIC_RELAXED)) {
          continue;
        }
        job.task(run, worker);
        begin = run.end;
      }
    }
  };
  run_workers(executor, workers, drain, &shared);
}

}  // namespace tilefuse
