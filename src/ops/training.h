// The row-by-row steps that a fused operator splits into for training, and their gradients. Each
// output is fresh memory of the shape of what it is the result or the gradient of. Private.
#pragma once

#include <optional>

#include "core/random.h"
#include "tilefuse/linear.h"

namespace tilefuse {

/// dropout(activation(x) * factor)
struct Activating {
  Activation activation;  ///< Not a gated kind.
  Tensor x;
  std::optional<Tensor> factor = {};
  Dropout dropout = {};
};

void activate(const Activating& step, const Tensor& out, const Context& context = {});
void activate_backward(const Activating& step, const Tensor& d_out, const Tensor& dx,
                       const std::optional<Tensor>& d_factor, const Context& context = {});

/// norm(dropout(x) + residual)
struct Normalizing {
  Norm norm;
  Tensor x;
  std::optional<Tensor> residual = {};
  Dropout dropout = {};
};

struct NormGradients {
  Tensor d_out;
  std::optional<Tensor> d_sum;
  Tensor dx;
  std::optional<Tensor> d_residual;
  Tensor d_parameters;  ///< [2, features]: the weight's and the bias's.
};

void norm_backward(const Normalizing& step, const NormGradients& gradients,
                   const Context& context = {});

/// The rotary embedding of x, [tokens, heads, dim], by halves, with a cosine and a sine for each
/// element in tables of [tokens, dim].
void rotate_by_tables(const Tensor& x, const Tensor& cos, const Tensor& sin, const Tensor& out,
                      const Context& context = {});

struct Losses {
  Tensor losses, lse;  ///< Float32, one for each row.
};

/// Of logits, [rows, classes], for `labels`, of which -1 is a row that does not count. With
/// `d_logits`, `losses` is read: the losses' gradient, and the lse from before.
void cross_entropy(const Tensor& logits, const Tensor& labels, const Losses& losses,
                   const std::optional<Tensor>& d_logits = {}, const Context& context = {});

}  // namespace tilefuse
