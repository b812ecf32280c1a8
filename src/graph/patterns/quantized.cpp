// x rounded to 8 bits at a fixed step, times an int8 weight. Either may be scaled back first.
#include "graph/rule.h"

namespace tilefuse::graph {
namespace {

Node* integer_product(Match& m) {
  if (m["w"]->dtype != DType::kInt8 || m.root.settings.input_step != 0) return nullptr;
  if (m.number("low") != -128 || m.number("high") != 127)
    return m.refuse("x is not cut off at -128 and 127");
  const double inverse = m.number("inverse");
  const double gain = m.number("step", 1) * inverse;
  if (!(inverse > 1e-20 && inverse < 1e20 && gain > 1e-20 && gain < 1e20))
    return m.refuse("a scale is not an ordinary positive number");
  if (m["scaled"]->dtype != DType::kFloat32) return m.refuse("x is scaled in 16 bits");
  for (const char* cast : {"outer", "inner", "wide"}) {
    if (m[cast] != nullptr && m[cast]->dtype == DType::kBool) return nullptr;
  }
  const bool is_turned = m["turned"] != nullptr;
  if (m["x"]->axes() == 0 || m["x"]->size(-1) != m.root.at(kX)->size(-1) ||
      m["w"]->shape != (is_turned ? m["turned"]->at(0) : m.root.at(kWeight))->shape)
    return nullptr;
  Node* const scales = m.as_vector(m["scales"] != nullptr ? m["scales"] : m.ir.number(1), *m["w"],
                                   is_turned ? 1 : 0);
  if (scales == nullptr) return m.refuse("the weight's scales change along its inputs");
  Node result = m.root;
  result.inputs[kX] = m["x"];
  result.inputs[kWeight] = is_turned ? m.ir.swap_axes(m["w"], 0, 1) : m["w"];
  result.inputs[kWeightScales] = scales;
  result.settings.input_step = 1 / inverse;
  result.settings.number = gain;
  return m.make(Op::kLinear, result.inputs, result.settings);
}

}  // namespace

Rules quantized_rules() {
  return {{"quantize + product + dequantize",
           "linear(mul?(outer:cast?(reshape?(inner:cast?(clamp(round(scaled:mul(x, #inverse)), "
           "#low, #high)))), "
           "#step), turned:permute?(mul?(wide:cast(w), scales)))",
           integer_product}};
}

}  // namespace tilefuse::graph
