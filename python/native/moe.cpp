// Mixture of experts.
#include "tilefuse/moe.h"

#include "bindings.h"
#include "call.h"
#include "core/text.h"

namespace tilefuse::python {
namespace {

using nb::handle;

Scoring read_scoring(const Call& call, handle scoring) {
  const std::string_view name = call.text("scoring", scoring, "'softmax' or 'sigmoid'");
  if (name != "softmax" && name != "sigmoid")
    fail(call.op(), "scoring is '", name, "'; expected 'softmax' or 'sigmoid'");
  return name == "softmax" ? Scoring::kSoftmax : Scoring::kSigmoid;
}

nb::object py_route(handle logits, handle top_k, handle normalize, handle scoring, handle scale,
                    handle bias, handle groups, handle top_groups) {
  Call call("moe_route", logits);
  const Tensor input = call.input("logits", logits);
  const RouteOptions options{
      read_scoring(call, scoring),    call.flag("normalize", normalize),
      call.number("scale", scale),    call.optional("correction_bias", bias),
      call.integer("groups", groups), call.integer("top_groups", top_groups)};
  const Dims shape = route_shape(input, call.integer("top_k", top_k));
  Output weights = call.output(input.dtype, shape);
  Output ids = call.output(DType::kInt64, shape);
  call.run([&](const Context& context) {
    moe_route(input, weights.tensor, ids.tensor, options, context);
  });
  return nb::make_tuple(call.finish(weights), call.finish(ids));
}

/// `shared` is None or (gate_up, down, weights).
nb::object py_moe(handle x, handle expert_ids, handle weights, handle gate_up, handle down,
                  handle activation, handle shared, handle residual, handle given) {
  Call call("moe", x);
  const Tensor input = call.input("x", x);
  const Tensor ids = call.input("expert_ids", expert_ids);
  const Tensor shares = call.input("weights", weights);
  const Weight up_matrices = call.weight("gate_up", gate_up);
  const Weight down_matrices = call.weight("down", down);
  MoeOptions options{.activation = call.activation(activation),
                     .residual = call.optional("residual", residual)};
  if (!shared.is_none()) {
    options.shared = {call.weight("shared's gate_up", shared[0]),
                      call.weight("shared's down", shared[1]),
                      call.optional("shared_weights", shared[2])};
  }
  Output out = call.output(input.dtype, moe_shape(input, down_matrices), given);
  call.run([&](const Context& context) {
    moe(input, ids, shares, up_matrices, down_matrices, out.tensor, options, context);
  });
  return call.finish(out);
}

nb::object py_permute(handle x, handle expert_ids, handle experts) {
  Call call("moe_permute", x);
  const Tensor input = call.input("x", x);
  const Tensor ids = call.input("expert_ids", expert_ids);
  const Permuted like = permuted_like(input, ids, call.integer("experts", experts));
  Output rows = call.output(like.rows.dtype, like.rows.shape);
  Output offsets = call.output(like.offsets.dtype, like.offsets.shape);
  Output places = call.output(like.places.dtype, like.places.shape);
  call.run([&](const Context& context) {
    moe_permute(input, ids, {rows.tensor, offsets.tensor, places.tensor}, context);
  });
  return nb::make_tuple(call.finish(rows), call.finish(offsets), call.finish(places));
}

nb::object py_grouped_linear(handle x, handle weight, handle offsets, handle bias,
                             handle activation, handle on_group, handle given) {
  Call call("grouped_linear", x);
  const Tensor input = call.input("x", x);
  const Weight matrices = call.weight("weight", weight);
  const Tensor ends = call.input("offsets", offsets);
  GroupedLinearOptions options{call.optional("bias", bias), call.activation(activation)};
  Output out = call.output(input.dtype, grouped_linear_shape(input, matrices, options), given);
  // The hook gets views of the result, so that exists before it is written.
  nb::object result = call.is_diverted() ? nb::none() : call.finish(out);
  if (!on_group.is_none() && !call.is_diverted()) {
    options.on_group = [&](Index group, Index begin, Index end) {
      const nb::gil_scoped_acquire acquired;
      on_group(group, result[nb::slice(begin, end)]);
    };
  }
  call.run([&](const Context& context) {
    grouped_linear(input, matrices, ends, out.tensor, options, context);
  });
  return result;
}

nb::object py_combine(handle rows, handle places, handle weights, handle residual, handle given) {
  Call call("moe_combine", rows);
  const Tensor input = call.input("rows", rows);
  const Tensor picks = call.input("places", places);
  const Tensor shares = call.input("weights", weights);
  const std::optional<Tensor> addend = call.optional("residual", residual);
  Output out = call.output(input.dtype, combine_shape(input, picks), given);
  call.run([&](const Context& context) {
    moe_combine(input, picks, shares, out.tensor, addend, context);
  });
  return call.finish(out);
}

}  // namespace

void bind_moe(nb::module_& module) {
  define(module, "moe_route", py_route);
  define(module, "moe", py_moe);
  define(module, "moe_permute", py_permute);
  define(module, "grouped_linear", py_grouped_linear);
  define(module, "moe_combine", py_combine);
}

}  // namespace tilefuse::python
