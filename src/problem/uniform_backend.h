// A back end that hands every kind of problem to one overloaded function.
#pragma once

#include "problem/backend.h"

namespace tilefuse {

template <class Solver, class... Problems>
class BackendFor : public Backend {
 public:
  using Backend::run;
  const char* name() const override { return Solver::kName; }
};

template <class Solver, class Problem, class... Others>
class BackendFor<Solver, Problem, Others...> : public BackendFor<Solver, Others...> {
 public:
  using BackendFor<Solver, Others...>::run;
  void run(const Problem& problem, const Resources& /*resources*/) const override {
    Solver::run(problem);
  }
};

/// `Solver` has a `kName`, and a static `run(problem)`.
template <class Solver>
using UniformBackend =
    BackendFor<Solver, AttentionProblem, AttentionBackwardProblem, AppendProblem, QuantizeProblem,
               MergeProblem, SelectionProblem, LinearProblem, FfnProblem, ConvProblem, RouteProblem,
               GroupedProblem, CombineProblem, MoeProblem, NormProblem, NormBackwardProblem,
               ActivationProblem, CrossEntropyProblem, ElementwiseProblem, RopeProblem>;

}  // namespace tilefuse
