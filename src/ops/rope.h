// The part of the rotary embedding's interface that attention shares.
#pragma once

#include "ops/checks.h"

namespace tilefuse {

void check_inv_freq(const Checks& checks, Argument inv_freq, Index dim);

/// As transformers makes them, with angles in float32: [..., 2 * len(inv_freq)] for positions
/// [...]. `cos` and `sin` are fresh memory of rotary_table_shape().
void make_rotary_tables(const Tensor& positions, const Tensor& inv_freq, double scale,
                        const Tensor& cos, const Tensor& sin);
Dims rotary_table_shape(const Tensor& positions, const Tensor& inv_freq);

}  // namespace tilefuse
