// The reference for attention and the operators around it.
#pragma once

#include "backends/reference/values.h"
#include "problem/attention_backward.h"
#include "problem/merge.h"

namespace tilefuse::reference {

/// `scale` is null unless the target is int8.
void store_row(const Values& values, Span target, std::byte* scale);

void solve(const AttentionProblem& problem);
void solve(const AttentionBackwardProblem& problem);
void solve(const AppendProblem& problem);
void solve(const QuantizeProblem& problem);
void solve(const MergeProblem& problem);
void solve(const SelectionProblem& problem);

}  // namespace tilefuse::reference
