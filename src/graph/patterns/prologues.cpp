// What a product computes on the way to its x. The operand stays a node, and is only inlined.
#include "graph/rule.h"

namespace tilefuse::graph {
namespace {

Node* take_in(Match& m) {
  m["x"]->inlined = true;
  return &m.root;
}

Node* feed_forward(Match& m) {
  const Node& up = *m["x"];
  if (up.op == Op::kLinear && up.settings.activation == Activation::kNone) return nullptr;
  const bool ends_a_block =
      up.at(kX)->inlined && up.at(kX)->op >= Op::kLinear && up.at(kX)->op <= Op::kGated;
  return ends_a_block || up.settings.in_heads || m.root.settings.in_heads ? nullptr : take_in(m);
}

Node* concatenation(Match& m) {
  const Node& parts = *m["x"];
  if (parts.settings.axis != parts.axes() - 1)
    return m.refuse("it is along another axis than the last");
  return take_in(m);
}

}  // namespace

Rules prologue_rules() {
  return {
      {"norm + product", "linear|gated|products(x:norm())", take_in},
      {"concatenation + product", "linear|gated|products(x:concat())", concatenation},
      {"feed-forward block", "linear(x:linear|gated())", feed_forward},
  };
}

}  // namespace tilefuse::graph
