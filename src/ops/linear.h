// The part of the linear operators' interface that their relatives and fused layers share.
#pragma once

#include "ops/norm.h"
#include "problem/linear.h"

namespace tilefuse {

/// Floating point, and [..., in].
void check_x(const Checks& checks, const Tensor& x);

/// The weight's outputs, or half of them under a gated activation.
Index width_after(const Checks& checks, Activation activation, const char* name,
                  const Weight& weight);

/// A weight and its bias, with the names that errors give them.
struct Projection {
  const char* name;
  const Weight& weight;
  Argument bias;
};

/// Checks a projection that takes `depth` features from `source`, and returns it as a term.
Term checked_term(const Checks& checks, const Projection& projection, Index depth,
                  const char* source);

/// An Input, and the norm that it points to.
class CheckedInput {
 public:
  CheckedInput(const Checks& checks, const Rows& x, const std::optional<Norm>& norm,
               std::span<const Rows> more = {});
  CheckedInput(const CheckedInput&) = delete;
  CheckedInput& operator=(const CheckedInput&) = delete;

  const Input& get() const { return input_; }

 private:
  std::optional<NormProblem> norm_;
  Input input_;
};

/// Checks that writing `out` leaves the norm's parameters alone.
void check_apart_from_norm(const Checks& checks, Argument out, const std::optional<Norm>& norm);

/// For x of shape [tokens, in] or [batch, tokens, in], the shape in which attention takes heads.
Dims shape_in_heads(const Checks& checks, const Tensor& x, Index heads, Index dim);

/// For a tensor of that shape.
HeadOutput head_output(const Tensor& out);

void linear(std::span<const Tensor> x, const Weight& weight, const Tensor& out,
            const LinearOptions& options, Summation summation, const Context& context);

/// Checks the weights, biases and activation. Leaves the input, the residual and the output empty.
FfnProblem ffn_problem(const Checks& checks, Index depth, const Weight& up, const Weight& down,
                       const FfnOptions& options);

}  // namespace tilefuse
