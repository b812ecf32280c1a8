// dropout(activation(x) * factor) on its own, or its gradients. Inference has it in a product's
// epilogue; training needs x afterwards.
#pragma once

#include "core/profile.h"
#include "core/random.h"
#include "core/rows.h"
#include "tilefuse/linear.h"

namespace tilefuse {

struct ActivationProblem {
  Activation activation = Activation::kNone;  ///< Never one of the gated kinds.
  Rows x = {}, factor = {};                   ///< The second may be missing.
  Dropout dropout = {};                       ///< Drawn as for a norm.
  /// With `d_out`, `out` is the gradient of x.
  Rows d_out = {}, out = {}, d_factor = {};
};

inline Cost cost_of(const ActivationProblem& problem) {
  return {0, problem.x.nbytes() + problem.factor.nbytes() + problem.d_out.nbytes() +
                 problem.out.nbytes() + problem.d_factor.nbytes()};
}

}  // namespace tilefuse
