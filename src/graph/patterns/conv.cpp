// A convolution, with a scale and a shift for each channel, which is what a batch norm becomes.
#include "graph/rule.h"

namespace tilefuse::graph {
namespace {

Node* take_both(Match& m) {
  const Node& conv = *m["conv"];
  if (conv.settings.activation != Activation::kNone || conv.at(kResidual) != nullptr ||
      conv.at(kScale) != nullptr)
    return nullptr;
  if (m.root.dtype != conv.dtype) return m.refuse("it changes the type");
  Node result = conv;
  result.inputs[kScale] = m.as_vector(m["scale"], conv, 1);
  result.inputs[kResidual] = m.as_vector(m["shift"], conv, 1);
  if (result.inputs[kScale] == nullptr || result.inputs[kResidual] == nullptr)
    return m.refuse("its scale or shift changes along another axis than the channels");
  return m.make(Op::kConv, result.inputs, conv.settings);
}

Node* take_activation(Match& m) {
  const Node& conv = *m["conv"];
  if (conv.settings.activation != Activation::kNone || m.root.dtype != conv.dtype) return nullptr;
  Node* const result = m.like(conv);
  result->settings.activation = m.root.settings.activation;
  return result;
}

}  // namespace

Rules conv_rules() {
  return {
      {"convolution + batch norm", "add(mul(conv:conv(), scale), shift)", take_both},
      {"convolution + activation", "activation(conv:conv())", take_activation},
  };
}

}  // namespace tilefuse::graph
