// The gradients of attention() on a dense or packed batch. Private.
#pragma once

#include "tilefuse/attention.h"

namespace tilefuse {

/// Each output is fresh, dense memory of the shape of what it is the gradient of.
struct AttentionGradients {
  Tensor d_out;
  std::optional<Tensor> d_lse;
  Tensor dq, dk, dv;
  /// Float32. Not given: not wanted.
  std::optional<Tensor> d_mask = {}, d_slopes = {}, d_sinks = {};
};

/// The arguments are those of the forward call, with `out` and `options.lse` as it left them.
void attention_backward(const Tensor& q, const KeysAndValues& kv, const Batching& batching,
                        const Tensor& out, const AttentionOptions& options,
                        const AttentionGradients& gradients, const Context& context = {});

}  // namespace tilefuse
