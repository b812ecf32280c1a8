#pragma once

#include "problem/elementwise.h"

namespace tilefuse::reference {

void solve(const ElementwiseProblem& problem);

}  // namespace tilefuse::reference
