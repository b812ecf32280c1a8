#include "registry/built_in.h"
#include "tilefuse/rope.h"

namespace tilefuse {
namespace built_in {
namespace {

RmsNormOptions rms_options(const OperatorCall& call) {
  return {number<double>(call, "eps").value_or(RmsNormOptions{}.eps)};
}

LayerNormOptions layer_options(const OperatorCall& call) {
  return {optional(call, "bias"), number<double>(call, "eps").value_or(LayerNormOptions{}.eps),
          number<double>(call, "dropout_p").value_or(0), seed_of(call)};
}

OperatorDefinition norm(const char* name, const char* summary, bool centered, bool adds) {
  OperatorDefinition definition{
      name,
      summary,
      {{"x", "..., width"}, {"weight", "width", "U"}},
      {{"out", "..., width"}},
      {{"eps", kNumber, centered ? LayerNormOptions{}.eps : RmsNormOptions{}.eps, 0.1}}};
  if (centered) definition.inputs.push_back(maybe("bias", "width", "U"));
  if (!adds) return definition;
  definition.inputs.insert(definition.inputs.begin() + 1, {"residual", "..., width"});
  definition.outputs.push_back({"sum", "..., width"});
  if (centered) definition.attributes = definition.attributes + dropout_attributes();
  return definition;
}

}  // namespace
}  // namespace built_in

Operators rowwise_operators() {
  using namespace built_in;
  using Call = const OperatorCall&;
  return {
      RegisteredOperator(norm("rms_norm", "RMSNorm over the last axis", false, false),
                         [](Call call, const Context& context) {
                           rms_norm(call.tensor("x"), call.tensor("weight"), call.tensor("out"),
                                    rms_options(call), context);
                         }),
      RegisteredOperator(norm("layer_norm", "LayerNorm over the last axis", true, false),
                         [](Call call, const Context& context) {
                           layer_norm(call.tensor("x"), call.tensor("weight"), call.tensor("out"),
                                      layer_options(call), context);
                         }),
      RegisteredOperator(norm("add_rms_norm", "x + residual, and its RMSNorm", false, true),
                         [](Call call, const Context& context) {
                           add_rms_norm(call.tensor("x"), call.tensor("residual"),
                                        call.tensor("weight"), call.tensor("out"),
                                        call.tensor("sum"), rms_options(call), context);
                         }),
      RegisteredOperator(
          norm("add_layer_norm", "dropout(x) + residual, and its LayerNorm", true, true),
          [](Call call, const Context& context) {
            add_layer_norm(call.tensor("x"), call.tensor("residual"), call.tensor("weight"),
                           call.tensor("out"), call.tensor("sum"), layer_options(call), context);
          }),
      RegisteredOperator({.name = "rope",
                          .summary = "The rotary embedding of [tokens, heads, dim]",
                          .inputs = {{"x", "tokens, heads, 2 * pairs + rest"},
                                     {"positions", "tokens", "index", false, position},
                                     {"inv_freq", "pairs", "float32", false, frequency}},
                          .outputs = {{"out", "tokens, heads, 2 * pairs + rest"}},
                          .attributes = {{"interleaved", kFlag, 0, 1}}},
                         [](Call call, const Context& context) {
                           rope(call.tensor("x"), call.tensor("positions"), call.tensor("inv_freq"),
                                call.tensor("out"), {flag(call, "interleaved")}, context);
                         })};
}

}  // namespace tilefuse
