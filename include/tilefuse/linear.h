// Matrix products, with what comes just before and after them.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "tilefuse/norm.h"
#include "tilefuse/weight.h"

namespace tilefuse {

/// The gated kinds give activation(first half of the columns) * second half.
enum class Activation : std::uint8_t { kNone, kRelu, kGelu, kGeluTanh, kSilu, kSwiglu, kGeglu };

/// From "relu", "gelu", "gelu_tanh", "silu", "swiglu" or "geglu". `op` starts the error message.
TILEFUSE_API Activation parse_activation(std::string_view name,
                                         const char* op = "parse_activation");

struct LinearOptions {
  std::optional<Tensor> bias = {};  ///< [out]
  Activation activation = Activation::kNone;
  std::optional<Tensor> residual = {};  ///< [..., out]; may be the output itself.
  std::optional<Tensor> scale = {};     ///< [out], or one number without axes.
  std::optional<Norm> norm = {};        ///< Applied to x first.
  /// Cuts the result into this many heads, laid out as attention takes them: [tokens, heads, dim]
  /// for x of shape [tokens, in], and [batch, heads, tokens, dim] for [batch, tokens, in].
  std::optional<std::int64_t> heads = {};
};

/// Checks x and weight, and returns the shape of `out`.
TILEFUSE_API Dims linear_shape(const Tensor& x, const Weight& weight,
                               const LinearOptions& options = {});
TILEFUSE_API Dims linear_shape(std::span<const Tensor> x, const Weight& weight,
                               const LinearOptions& options = {});

/// out = activation(scale * (norm(x) weight^T + bias) + residual), for x of shape [..., in].
/// `out` has x's type; the other operands may each have any floating-point type.
TILEFUSE_API void linear(const Tensor& x, const Weight& weight, const Tensor& out,
                         const LinearOptions& options = {}, const Context& context = {});

/// The same for tensors joined along their last axis, without building the joined tensor.
TILEFUSE_API void linear(std::span<const Tensor> x, const Weight& weight, const Tensor& out,
                         const LinearOptions& options = {}, const Context& context = {});

struct FfnOptions {
  std::optional<Weight> gate = {};
  Activation activation = Activation::kSilu;
  std::optional<Tensor> up_bias = {};
  std::optional<Tensor> gate_bias = {};
  std::optional<Tensor> down_bias = {};
  std::optional<Tensor> residual = {};  ///< Added last; may be the output itself.
  std::optional<Norm> norm = {};        ///< Applied to x first.
};

/// Checks x and down, and returns the shape of `out`.
TILEFUSE_API Dims ffn_shape(const Tensor& x, const Weight& down);

/// out = down(activation(up(x))) + residual or, with a gate,
/// down(activation(gate(x)) * up(x)) + residual. The hidden values are at least as precise as x.
TILEFUSE_API void ffn(const Tensor& x, const Weight& up, const Weight& down, const Tensor& out,
                      const FfnOptions& options = {}, const Context& context = {});

}  // namespace tilefuse
