#pragma once

#include "tilefuse/context.h"
#include "tilefuse/tensor.h"

namespace tilefuse {

struct RopeOptions {
  /// Pair element 2i with 2i + 1 (GPT-J), instead of i with i + len(inv_freq) (Llama).
  bool interleaved = false;
};

/// Rotates pair i of each head of x [tokens, heads, dim] by positions[token] * inv_freq[i], and
/// copies the elements past 2 * len(inv_freq). Angles are formed in float64. `out` may be x.
TILEFUSE_API void rope(const Tensor& x, const Tensor& positions, const Tensor& inv_freq,
                       const Tensor& out, const RopeOptions& options = {},
                       const Context& context = {});

}  // namespace tilefuse
