// The plan for operators that take one row at a time and are bound by memory: norms, the rotary
// embedding, conversions. Making it costs less than looking it up, so it is not cached.
#pragma once

#include "core/machine.h"
#include "core/parallel.h"

namespace tilefuse {

struct RowwisePlan {
  Split split;
  /// The results would leave the caches before anyone reads them, so they are written past them,
  /// which saves reading each line first.
  bool bypass_cache = false;
};

/// `row_bytes` is all that is read and written for one row.
RowwisePlan plan_rowwise(Index rows, Index row_bytes, const Machine& machine);

/// Sums over all rows are made in blocks of this many, whatever the cores, and added in order.
inline Index rows_per_partial_sum(Index rows) { return clamp_to(rows / 64, 16, 256); }

}  // namespace tilefuse
