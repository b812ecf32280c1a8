// The steps that tilefuse._torch splits fused operators into, and their gradients.
#include "ops/training.h"

#include "bindings.h"
#include "call.h"
#include "ops/linear.h"

namespace tilefuse::python {
namespace {

using nb::handle;

Dropout read_dropout(const Call& call, handle probability, handle seed) {
  return {call.number("dropout_p", probability),
          static_cast<std::uint64_t>(seed.is_none() ? 0 : call.integer("dropout_seed", seed))};
}

Tensor half_of(Tensor tensor, Index half) {
  tensor.shape.back() /= 2;
  const Index skipped = half * tensor.shape.back() * tensor.strides.back();
  if (tensor.data != nullptr)
    tensor.data = static_cast<std::byte*>(tensor.data) + skipped * dtype_size(tensor.dtype);
  return tensor;
}

/// With `halves`, the factor is the second half of x. Returns a list: the result or, given `d_out`,
/// the gradients of x and of `factor`.
nb::object py_activation(handle x, handle factor, handle activation, handle halves,
                         handle dropout_p, handle seed, handle d_out) {
  Call call("activation", x);
  const Tensor input = call.input("x", x);
  check_x(Checks(call.op()), input);
  Activating step{call.activation(activation), input, call.optional("factor", factor),
                  read_dropout(call, dropout_p, seed)};
  const bool in_halves = call.flag("halves", halves);
  if (in_halves) {
    if (step.factor || input.shape.back() % 2 != 0)
      fail(call.op(), "x has shape ", input.shape, "; halves need an even width, and no factor");
    step.x = half_of(input, 0);
    step.factor = half_of(input, 1);
  }
  std::vector<Output> outputs;
  const auto like = [&](const Tensor& tensor) {
    return outputs.emplace_back(call.output_like(tensor)).tensor;
  };
  if (d_out.is_none()) {
    const Tensor out = like(step.x);
    call.run([&](const Context& context) { activate(step, out, context); });
    return call.finish(outputs);
  }
  const Tensor given = call.input("out's gradient", d_out);
  const Tensor dx = like(input);
  std::optional<Tensor> d_factor;
  if (step.factor) d_factor = in_halves ? half_of(dx, 1) : like(*step.factor);
  call.run([&](const Context& context) {
    activate_backward(step, given, in_halves ? half_of(dx, 0) : dx, d_factor, context);
  });
  return call.finish(outputs);
}

/// Returns a list of gradients: x's, the weight's and the bias's in one, and the residual's.
nb::object py_norm_backward(handle x, handle residual, handle norm, handle dropout_p, handle seed,
                            handle d_out, handle d_sum) {
  Call call("norm_backward", x);
  const Normalizing step{call.given_norm(norm), call.input("x", x),
                         call.optional("residual", residual), read_dropout(call, dropout_p, seed)};
  check_x(Checks(call.op()), step.x);
  std::vector<Output> outputs;
  outputs.push_back(call.output_like(step.x));
  outputs.push_back(call.output(DType::kFloat32, {2, step.x.shape.back()}));
  if (step.residual) outputs.push_back(call.output_like(*step.residual));
  const NormGradients gradients{call.input("out's gradient", d_out),
                                call.optional("sum's gradient", d_sum), outputs[0].tensor,
                                step.residual ? std::optional(outputs[2].tensor) : std::nullopt,
                                outputs[1].tensor};
  call.run([&](const Context& context) { norm_backward(step, gradients, context); });
  return call.finish(outputs);
}

nb::object py_rotate_by_tables(handle x, handle cos, handle sin) {
  Call call("rope", x);
  const Tensor input = call.input("x", x);
  const Tensor tables[] = {call.input("cos", cos), call.input("sin", sin)};
  Output out = call.output_like(input);
  call.run([&](const Context& context) {
    rotate_by_tables(input, tables[0], tables[1], out.tensor, context);
  });
  return call.finish(out);
}

nb::object py_cross_entropy(handle logits, handle labels) {
  Call call("cross_entropy", logits);
  const Tensor input = call.input("logits", logits);
  const Tensor classes = call.input("labels", labels);
  Output losses = call.output(DType::kFloat32, classes.shape);
  Output lse = call.output(DType::kFloat32, classes.shape);
  call.run([&](const Context& context) {
    cross_entropy(input, classes, {losses.tensor, lse.tensor}, {}, context);
  });
  return nb::make_tuple(call.finish(losses), call.finish(lse));
}

nb::object py_cross_entropy_backward(handle logits, handle labels, handle d_losses, handle lse) {
  Call call("cross_entropy_backward", logits);
  const Tensor input = call.input("logits", logits);
  const Tensor classes = call.input("labels", labels);
  const Losses given{call.input("the losses' gradient", d_losses), call.input("lse", lse)};
  Output out = call.output_like(input);
  call.run(
      [&](const Context& context) { cross_entropy(input, classes, given, out.tensor, context); });
  return call.finish(out);
}

}  // namespace

void bind_training(nb::module_& module) {
  define(module, "activation", py_activation);
  define(module, "norm_backward", py_norm_backward);
  define(module, "rotate_by_tables", py_rotate_by_tables);
  define(module, "cross_entropy", py_cross_entropy);
  define(module, "cross_entropy_backward", py_cross_entropy_backward);
}

}  // namespace tilefuse::python
