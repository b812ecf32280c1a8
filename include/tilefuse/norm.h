// Norms over the last axis. Outputs have x's shape and type, and may be x or residual itself.
#pragma once

#include <cstdint>
#include <optional>

#include "tilefuse/context.h"
#include "tilefuse/tensor.h"

namespace tilefuse {

struct RmsNormOptions {
  double eps = 1e-6;
};

struct LayerNormOptions {
  std::optional<Tensor> bias = {};
  double eps = 1e-5;
  /// Of x, before anything is added. What is dropped depends only on the seed, row and feature.
  double dropout_p = 0;
  std::uint64_t dropout_seed = 0;
};

/// A norm as a step of another operator.
struct Norm {
  bool centered = false;  ///< LayerNorm subtracts the mean; RMSNorm does not.
  Tensor weight;
  std::optional<Tensor> bias = {};
  double eps = 0;
  float weight_offset = 0;  ///< Added to each weight, in float32. Gemma's is 1.
};

/// out = x / sqrt(mean(x^2) + eps) * weight
TILEFUSE_API void rms_norm(const Tensor& x, const Tensor& weight, const Tensor& out,
                           const RmsNormOptions& options = {}, const Context& context = {});

/// out = (x - mean(x)) / sqrt(variance(x) + eps) * weight + bias
TILEFUSE_API void layer_norm(const Tensor& x, const Tensor& weight, const Tensor& out,
                             const LayerNormOptions& options = {}, const Context& context = {});

/// sum = x + residual, and out = rms_norm of that sum before it is rounded.
TILEFUSE_API void add_rms_norm(const Tensor& x, const Tensor& residual, const Tensor& weight,
                               const Tensor& out, const Tensor& sum,
                               const RmsNormOptions& options = {}, const Context& context = {});

/// sum = dropout(x) + residual, and out = layer_norm of that sum before it is rounded.
TILEFUSE_API void add_layer_norm(const Tensor& x, const Tensor& residual, const Tensor& weight,
                                 const Tensor& out, const Tensor& sum,
                                 const LayerNormOptions& options = {}, const Context& context = {});

}  // namespace tilefuse
