#pragma once

#include "problem/moe.h"

namespace tilefuse::reference {

void solve(const RouteProblem& problem);
void solve(const GroupedProblem& problem);
void solve(const CombineProblem& problem);
void solve(const MoeProblem& problem);

}  // namespace tilefuse::reference
