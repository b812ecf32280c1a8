#pragma once

#include "backends/reference/values.h"
#include "problem/conv.h"

namespace tilefuse::reference {

Values read_input(const Input& input, Index row);
Values multiply(const Product& product, const Values& x, Index row, Index columns);

void solve(const LinearProblem& problem);
void solve(const FfnProblem& problem);
void solve(const ConvProblem& problem);

}  // namespace tilefuse::reference
