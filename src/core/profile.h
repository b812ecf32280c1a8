// The recording side of tilefuse/profile.h. Without a Profile, each of these costs one load.
#pragma once

#include "core/base.h"
#include "tilefuse/context.h"
#include "tilefuse/profile.h"

namespace tilefuse {

struct Cost {
  Index flops = 0;
  Index bytes = 0;
};

bool is_profiling();

/// The record of the call that this thread is in, or null.
ProfileRecord* open_record();

class Recording {
 public:
  explicit Recording(const char* op);
  ~Recording();
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;

  void stop_clock();
  void finish(const Cost& cost);

 private:
  ProfileRecord record_;
  ProfileRecord* outer_;
};

template <class Call, class CostOf>
void profiled(const char* op, const Call& call, const CostOf& cost) {
  if (!is_profiling()) return call();
  Recording recording(op);
  call();
  recording.stop_clock();
  recording.finish(cost());
}

/// Adds `describe()` to the open record's plan.
template <class Describe>
void note_plan(const char* unit, const Describe& describe) {
  ProfileRecord* const record = open_record();
  if (record == nullptr) return;
  record->unit = unit;
  record->plan += (record->plan.empty() ? "" : "; ") + describe();
}

/// For an operator that has no other plan than its units of work.
void note_split(const Executor& executor, Index units);

/// Executor::run, which also notes when each worker worked.
void run_workers(Executor& executor, int workers, Executor::Work work, void* state);

}  // namespace tilefuse
