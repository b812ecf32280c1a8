// A validated norm. With a residual, the norm is of dropout(x) + residual, which also goes to
// `sum`.
#pragma once

#include "core/profile.h"
#include "core/random.h"
#include "core/rows.h"

namespace tilefuse {

struct NormProblem {
  bool centered = false;  ///< LayerNorm subtracts the mean; RMSNorm does not.
  double eps = 0;
  float weight_offset = 0;
  Rows x = {}, residual = {};
  Rows weight = {}, bias = {};
  Rows out = {}, sum = {};
  Dropout dropout = {};  ///< Each row has the substream of its number.
};

inline Cost cost_of(const NormProblem& problem) {
  const Index per_element =
      (problem.centered ? 6 : 4) + (problem.residual ? 1 : 0) + (problem.bias ? 1 : 0);
  return {per_element * problem.x.count() * problem.x.width(),
          problem.x.nbytes() + problem.residual.nbytes() + problem.weight.nbytes() +
              problem.bias.nbytes() + problem.out.nbytes() + problem.sum.nbytes()};
}

/// The statistics and the sum are made again from the inputs, so nothing else has to be kept.
struct NormBackwardProblem {
  NormProblem forward;            ///< Without bias and outputs.
  Rows d_out = {}, d_sum = {};    ///< The second may be missing.
  Rows dx = {}, d_residual = {};  ///< Likewise.
  Rows d_parameters = {};         ///< The weight's row, and then the bias's.
};

inline Cost cost_of(const NormBackwardProblem& problem) {
  const Cost forward = cost_of(problem.forward);
  return {3 * forward.flops, forward.bytes + problem.d_out.nbytes() + problem.d_sum.nbytes() +
                                 problem.dx.nbytes() + problem.d_residual.nbytes()};
}

}  // namespace tilefuse
