// Convolution over one or two axes, as a product whose patches are never built in memory.
#pragma once

#include "tilefuse/linear.h"

namespace tilefuse {

/// A batch norm in inference. Each tensor is [out].
struct BatchNorm {
  Tensor mean, variance;
  std::optional<Tensor> weight = {}, bias = {};
  double eps = 1e-5;
};

/// Each Dims has one entry for all axes, or one for each.
struct ConvOptions {
  std::optional<Tensor> bias = {};  ///< [out]
  Dims stride = {1};
  Dims padding = {0};  ///< Zeros on both sides.
  /// In place of `padding`: as much as keeps the size, with the odd element at the end.
  bool same_padding = false;
  Dims dilation = {1};
  std::int64_t groups = 1;
  std::optional<BatchNorm> batch_norm = {};
  Activation activation = Activation::kNone;  ///< Not a gated kind.
};

/// Checks x, weight and the geometry, and returns the shape of `out`.
TILEFUSE_API Dims conv_shape(const Tensor& x, const Tensor& weight,
                             const ConvOptions& options = {});

/// out = activation(batch_norm(conv(x, weight) + bias)), with PyTorch's shapes: x is
/// [batch, in, length] or [batch, in, height, width], and weight [out, in / groups, ...].
TILEFUSE_API void conv(const Tensor& x, const Tensor& weight, const Tensor& out,
                       const ConvOptions& options = {}, const Context& context = {});

}  // namespace tilefuse
