// The validated gradients of a dense or packed attention call.
#pragma once

#include "problem/attention.h"

namespace tilefuse {

struct AttentionBackwardProblem {
  /// Its `out` and `lse` are inputs here.
  AttentionProblem forward;
  /// The caller's sequences. They are the forward problem's, unless that has one for each query.
  std::span<const Sequence> sequences;
  HeadTensor d_out, d_lse;  ///< The second may be missing.
  HeadTensor dq, dk, dv;    ///< Only the rows of sequences are written.
  /// Float32 and added to, wherever the forward problem reads the same place. Any may be missing.
  HeadTensor d_mask, d_slopes, d_sinks;

  bool has_picks() const {
    return !forward.sequences.empty() && forward.sequences.data() != sequences.data();
  }
};

/// Five products in place of two, and each tensor of the forward call once more.
inline Cost cost_of(const AttentionBackwardProblem& problem) {
  const AttentionShape& shape = problem.forward.shape;
  const Cost forward = cost_of(problem.forward);
  return {forward.flops / max_of(shape.dim + shape.value_dim, 1) *
              (3 * shape.dim + 2 * shape.value_dim),
          2 * forward.bytes};
}

}  // namespace tilefuse
