// For each row, log(sum(exp(logits))) - logits[label], or the gradient of that.
#pragma once

#include "core/profile.h"
#include "core/rows.h"

namespace tilefuse {

struct CrossEntropyProblem {
  Rows logits;
  const Index* labels = nullptr;  ///< A row with -1 is not read, and gives zeros.
  /// Float32, of width 1. With `d_logits`, the first holds the losses' gradient, and both are read.
  Rows losses = {}, lse = {};
  Rows d_logits = {};
};

inline Cost cost_of(const CrossEntropyProblem& problem) {
  return {0, problem.logits.nbytes() + problem.d_logits.nbytes()};
}

}  // namespace tilefuse
