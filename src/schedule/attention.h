// Attention is cut into tasks of (sequence, key head, tile of folded query rows); a task walks over
// its keys a tile at a time. attention_tasks.h lists the tasks for a plan.
//
// Invariant: whatever decides the order of summation (`key_tile`, has_few_queries(),
// keys_per_task()) depends only on the sequence's own shape and the caches, never on the batch or
// the cores.
#pragma once

#include "core/machine.h"
#include "core/parallel.h"
#include "problem/attention.h"

namespace tilefuse {

/// All that a worker touches between two tiles of keys, in floats. It fits in the L2 cache, unless
/// even the smallest tiles do not, or the caller chose them.
struct AttentionScratch {
  Index key_tile = 0;
  // From row to row.
  Index query_stride = 0, output_stride = 0, key_stride = 0, value_stride = 0, score_stride = 0;
  // Offsets. For each query of the tile:
  Index queries = 0, outputs = 0, maxima = 0, sums = 0;
  Index factors = 0, query_positions = 0, slopes = 0, streams_low = 0, streams_high = 0;
  // For each key of the tile:
  Index keys = 0, values = 0, key_rows = 0, value_rows = 0;
  Index key_positions = 0, key_scales = 0, value_scales = 0;
  // For one panel of queries:
  Index scores = 0, bias = 0, staging = 0, zeros = 0;
  /// Its queries or outputs as rows, before the first tile of keys and after the last. This shares
  /// the memory of those tiles.
  Index transit = 0;
  Index floats = 0;
};

AttentionScratch attention_scratch(const AttentionShape& shape, Index query_tile, Index key_tile,
                                   Index panel);

struct AttentionPlan {
  Index panel = 0;  ///< Queries that fill the vector lanes of a register tile.
  Index query_tile = 0;
  Split split;
  AttentionScratch many, few;
  bool takes_all_as_many = false;  ///< A query's bits then do not depend on the other queries.

  const AttentionScratch& layout(bool few_queries) const { return few_queries ? few : many; }
  Index scratch_floats() const { return max_of(many.floats, few.floats); }

  /// Too few rows to fill the lanes, as in decoding: keys go in the lanes instead.
  bool has_few_queries(Index rows) const { return rows <= panel / 2 && !takes_all_as_many; }

  /// A sequence with too few rows to share out has its keys cut at multiples of this.
  Index keys_per_task(Index rows) const;
};

AttentionShape bucket_of(AttentionShape shape);
AttentionPlan plan_attention(const AttentionShape& shape, const Machine& machine);

}  // namespace tilefuse
