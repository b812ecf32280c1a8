// Where templates stop. Each instruction set fills one table; planning and threading, on the other
// side of it, compile once. A kernel does one worker's piece of work: it does not validate,
// allocate, throw or start threads.
#pragma once

#include "backends/cpu/integer_table.h"
#include "problem/activation.h"
#include "problem/cross_entropy.h"
#include "problem/elementwise.h"
#include "problem/merge.h"
#include "problem/norm.h"
#include "problem/rope.h"
#include "schedule/attention_backward.h"
#include "schedule/attention_tasks.h"
#include "schedule/linear.h"

namespace tilefuse {

struct AttentionWork {
  const AttentionProblem& problem;
  const AttentionScratch& layout;
  AttentionTask task;
  float* scratch;
  float* states;  ///< Shared by all workers; state_floats() each.
};

TILEFUSE_INLINE Index state_floats(const AttentionScratch& layout) {
  return layout.output_stride + kLineFloats;
}

struct BackwardWork {
  const AttentionBackwardProblem& problem;
  const BackwardScratch& layout;
  const BackwardUnit& unit;
  const Sequence& sequence;
  const Sequence* picked;  ///< If keys are picked, one for each query of the sequence.
  Range rows, keys;
  float* scratch;
  float* sums;  ///< Shared by all workers.
};

struct MergeWork {
  const AttentionState* parts;
  Index count;
  const AttentionState& merged;
  Range rows;
  float* scratch;  ///< One row.
};

/// Rows of x as a term multiplies them: words that end in zeros up to a whole cache line or, for an
/// integer product, SpanRows.
struct Operand {
  const float* data = nullptr;
  Index first_row = 0;  ///< The number of the row at `data`.
  Index stride = 0;
  Index span_stride = 0;
};

/// rope_table_floats() for each row of the operand.
struct RotationTables {
  const RopeProblem* problem = nullptr;
  const float* tables = nullptr;
};

struct LinearWork {
  const Product& product;
  const LinearPlan& plan;
  const IntegerTable& integers;
  bool paired;  ///< Whether x and the weights are multiplied as pairs of bfloat16.
  Operand term_x, factor_x;
  RotationTables rotation;
  Index depth;  ///< In elements.
  Range rows;   ///< At most plan.block_rows.
  Range columns;
  float* scratch;
};

/// Norms read weights and scratch up to a multiple of this many floats.
inline constexpr Index kNormPadding = 64;

struct NormWork {
  const NormProblem& problem;
  const float* weight;
  const float* bias;  ///< Or null.
  Range rows;
  bool bypass_cache;
  float* scratch;  ///< One row.
};

struct NormBackwardWork {
  const NormBackwardProblem& problem;
  const float* weight;  ///< Zeros past its end.
  Range rows;
  float* sums;     ///< Two rows: these rows' share of the parameters' gradients.
  float* scratch;  ///< Two rows.
};

inline constexpr Index kRopeScratchRows = 4;

/// A row of rope's scratch has a line to spare, for vectors that start inside the last one.
TILEFUSE_INLINE constexpr Index rope_row_floats(Index width) {
  return round_up(width, kLineFloats) + kLineFloats;
}

/// A token's cosines, then its sines.
TILEFUSE_INLINE Index rope_table_floats(const RopeProblem& problem) {
  return 2 * rope_row_floats(2 * problem.pairs);
}

struct RopeWork {
  const RopeProblem& problem;
  const double* turns_per_position;  ///< inv_freq / 2 pi.
  Range tokens;
  float* scratch;
};

struct KernelTable {
  RegisterTile tile;
  bool has_bfloat16_unit;
  void (*attention)(const AttentionWork& work);
  void (*merge_cuts)(const AttentionWork& work, Index cuts);
  void (*start_backward)(const BackwardWork& work);
  void (*attention_backward)(const BackwardWork& work);
  void (*finish_backward)(const BackwardWork& work);
  void (*merge_results)(const MergeWork& work);
  void (*rank_keys)(const AttentionWork& work, const HeadTensor& head_weights, float* ranks);
  void (*store_row)(Span source, Index width, Span target, std::byte* scale, float* scratch);
  /// Both read `sums` up to the end of a cache line.
  void (*add_weighted)(Span source, float weight, Index width, float* sums);
  void (*store_sums)(const float* sums, Index width, Span target);
  void (*linear)(const LinearWork& work);
  void (*norm)(const NormWork& work);
  void (*norm_backward)(const NormBackwardWork& work);
  void (*activation)(const ActivationProblem& problem, Range rows);
  void (*cross_entropy)(const CrossEntropyProblem& problem, Range rows);
  void (*elementwise)(const ElementwiseProblem& problem, Index row, Range columns, float* scratch);
  void (*rope)(const RopeWork& work);
  void (*rope_tables)(const RopeWork& work, Index token, float* tables);
  /// Puts `rows` at `target + row * stride`, padded to whole cache lines: as float32 or, if
  /// `paired`, as the bfloat16 that they are.
  void (*stage_rows)(const Rows& source, Range rows, bool paired, float* target, Index stride);
  /// Of a quantized weight: kPanelColumns rows, each padded to a whole cache line.
  void (*decode_panel)(const WeightView& weight, Index column, float* rows, Index stride);
  float (*probe_multiply_adds)(Index flops, bool paired);
  float (*probe_reads)(const std::byte* data, Index bytes, Index runs);
};

}  // namespace tilefuse
