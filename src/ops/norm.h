// The part of the norms' interface that fused layers share.
#pragma once

#include "ops/checks.h"
#include "problem/norm.h"
#include "tilefuse/norm.h"

namespace tilefuse {

/// Checks the parameters of a norm over `width` features. Leaves the rows empty. `is_step`:
/// of an operator that has other weights too.
NormProblem norm_problem(const Checks& checks, const Norm& parameters, Index width, bool is_step);

inline const char* name_of(const Norm& norm) { return norm.centered ? "layer_norm" : "rms_norm"; }

void apply_norm(const Tensor& x, const Norm& norm, const Tensor& out, const Context& context);

}  // namespace tilefuse
