#pragma once

#include "backends/reference/values.h"
#include "problem/activation.h"
#include "problem/cross_entropy.h"
#include "problem/norm.h"
#include "problem/rope.h"

namespace tilefuse::reference {

double activate(Activation activation, double x);
Values normalized(const NormProblem& problem, Values values);
Values rotated(const RopeProblem& problem, Index token, const Values& x);

void solve(const NormProblem& problem);
void solve(const NormBackwardProblem& problem);
void solve(const ActivationProblem& problem);
void solve(const CrossEntropyProblem& problem);
void solve(const RopeProblem& problem);

}  // namespace tilefuse::reference
