#include "ops/norm.h"

#include "ops/dispatch.h"

namespace tilefuse {
namespace {

/// `residual` and `sum` are both null or both given.
struct NormTensors {
  const Tensor& x;
  const Tensor& out;
  const Tensor* residual = nullptr;
  const Tensor* sum = nullptr;
  Dropout dropout = {};
};

void normalize(const char* op, const NormTensors& tensors, const Norm& parameters,
               const Context& context) {
  const Checks checks(op);
  const Argument x{"x", tensors.x};
  const Argument out{"out", tensors.out};
  const Argument residual{"residual", tensors.residual};
  const Argument sum{"sum", tensors.sum};
  checks.floating(x);
  checks.rank(x, 1, kMaxRank, "[..., features]");
  NormProblem problem = norm_problem(checks, parameters, tensors.x.shape.back(), false);
  checks.floating(residual);
  checks.same_dtype(out, x);
  checks.same_dtype(sum, x);
  for (const Argument& other : {residual, out, sum}) checks.shape(other, tensors.x.shape, "like x");
  const Argument weight{"weight", parameters.weight};
  const Argument bias{"bias", parameters.bias};
  checks.writable(out, {weight, bias, sum}, {x, residual});
  checks.writable(sum, {weight, bias}, {x, residual});
  checks.probability("dropout_p", tensors.dropout.probability);

  problem.dropout = tensors.dropout;
  problem.x = Rows(tensors.x);
  problem.out = Rows(tensors.out);
  if (tensors.residual != nullptr) {
    problem.residual = Rows(*tensors.residual);
    problem.sum = Rows(*tensors.sum);
  }
  dispatch(op, problem, context);
}

}  // namespace

NormProblem norm_problem(const Checks& checks, const Norm& parameters, Index width, bool is_step) {
  for (const Argument argument : {Argument{is_step ? "norm's weight" : "weight", parameters.weight},
                                  {is_step ? "norm's bias" : "bias", parameters.bias}}) {
    checks.floating(argument);
    checks.shape(argument, {width}, "one value for each feature of x");
  }
  checks.eps(parameters.eps);
  return {.centered = parameters.centered,
          .eps = parameters.eps,
          .weight_offset = parameters.weight_offset,
          .weight = Rows(parameters.weight),
          .bias = rows_of(parameters.bias)};
}

void apply_norm(const Tensor& x, const Norm& norm, const Tensor& out, const Context& context) {
  normalize(name_of(norm), {x, out}, norm, context);
}

void rms_norm(const Tensor& x, const Tensor& weight, const Tensor& out,
              const RmsNormOptions& options, const Context& context) {
  normalize("rms_norm", {x, out}, {false, weight, {}, options.eps}, context);
}

void layer_norm(const Tensor& x, const Tensor& weight, const Tensor& out,
                const LayerNormOptions& options, const Context& context) {
  if (options.dropout_p != 0) {
    fail("layer_norm", "dropout_p is ", options.dropout_p, "; it is accepted by add_layer_norm");
  }
  normalize("layer_norm", {x, out}, {true, weight, options.bias, options.eps}, context);
}

void add_rms_norm(const Tensor& x, const Tensor& residual, const Tensor& weight, const Tensor& out,
                  const Tensor& sum, const RmsNormOptions& options, const Context& context) {
  normalize("add_rms_norm", {x, out, &residual, &sum}, {false, weight, {}, options.eps}, context);
}

void add_layer_norm(const Tensor& x, const Tensor& residual, const Tensor& weight,
                    const Tensor& out, const Tensor& sum, const LayerNormOptions& options,
                    const Context& context) {
  normalize("add_layer_norm", {x, out, &residual, &sum, {options.dropout_p, options.dropout_seed}},
            {true, weight, options.bias, options.eps}, context);
}

}  // namespace tilefuse
