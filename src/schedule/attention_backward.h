// One key head of one sequence is a unit. Its queries and its keys are each cut into the same
// number of runs, and in phase p the queries of run i meet the keys of run i - p. So no two tasks
// of a phase add to the same gradient, and nothing is computed twice.
//
// Invariant: the cuts depend only on the sequence and the caches, so the order of every sum does
// not depend on the cores or the batch.
#pragma once

#include <vector>

#include "problem/attention_backward.h"
#include "schedule/attention.h"

namespace tilefuse {

/// The queries whose weights are kept until they are summed into the keys' gradients.
inline constexpr Index kBackwardGroup = 64;
inline constexpr Index kBackwardStride = padded_stride(kBackwardGroup);

/// One worker's scratch, in floats. It begins with the forward pass's, whose hooks it shares.
struct BackwardScratch {
  AttentionScratch forward;
  Index query_tile = 0;
  Index dim_stride = 0, value_stride = 0;  ///< Of rows, in whole register tiles.
  // For each query of the tile:
  Index query_rows = 0, d_out_rows = 0, dq = 0;
  Index finite_keys = 0;
  // For each key of the tile, a group's or a panel's:
  Index weights = 0, d_scores = 0, products = 0, slopes_of_cap = 0;
  Index floats = 0;
};

struct BackwardUnit {
  Index sequence = 0;
  Index kv_head = 0;
  Index cuts = 1;
  /// Its float32 sums, as offsets in the wave's scratch.
  Index dq = 0, dk = 0, dv = 0, row_notes = 0;
};

/// What a unit keeps for each folded row.
struct RowNotes {
  float delta;       ///< d_out . out - d_lse
  float correction;  ///< Of the weights, where a huge lse has lost the log of their sum.
  float d_slope;
  float unused;
};

struct BackwardTask {
  Index unit = 0;
  Range rows, keys;  ///< The rows are folded.
};

/// Units whose sums are in memory together.
struct BackwardWave {
  std::vector<BackwardUnit> units;
  std::vector<BackwardTask> runs;  ///< Each row and each key once.
  std::vector<std::vector<BackwardTask>> phases;
  Index floats = 0;
};

struct BackwardPlan {
  BackwardScratch scratch;
  Split split;
  std::vector<BackwardWave> waves;
};

BackwardPlan plan_attention_backward(const AttentionBackwardProblem& problem,
                                     const Machine& machine);

}  // namespace tilefuse
