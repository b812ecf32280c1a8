// One spelling for each thing, so that the other patterns need no more.
#include <algorithm>
#include <cmath>

#include "graph/rule.h"

namespace tilefuse::graph {
namespace {

Node* join_permutations(Match& m) {
  Dims axes = m.root.settings.axes;
  for (int i = 0; i < axes.size(); ++i)
    axes[i] = m["first"]->settings.axes[static_cast<int>(axes[i])];
  return m.ir.permute(m["x"], axes);
}

/// einsum moves axes of size 1 about.
Node* permutation_as_reshape(Match& m) {
  std::vector<Index> moved;
  std::ranges::copy_if(m.root.settings.axes, std::back_inserter(moved),
                       [&](Index axis) { return m["x"]->shape[axis] != 1; });
  return m.root.axes() > 4 && std::ranges::is_sorted(moved) ? m.ir.reshape(m["x"], m.root.shape)
                                                            : nullptr;
}

/// The same: its extra axis is dropped before a permutation, and not after.
Node* squeeze_first(Match& m) {
  const Node& moved = *m["moved"];
  const auto last_unit = std::find(moved.shape.rbegin(), moved.shape.rend(), 1);
  if (moved.axes() <= 4 || m.root.axes() >= moved.axes() || last_unit == moved.shape.rend())
    return nullptr;
  const Index dropped = moved.settings.axes[static_cast<int>(moved.shape.rend() - last_unit - 1)];
  std::vector<Index> axes;
  for (const Index axis : moved.settings.axes) {
    if (axis != dropped) axes.push_back(axis - (axis > dropped ? 1 : 0));
  }
  Shape shape = m["x"]->shape;
  shape.erase(shape.begin() + dropped);
  return m.ir.reshape(m.ir.permute(m.ir.reshape(m["x"], shape), Dims(axes)), m.root.shape);
}

Node* unchanged(Match& m) { return m["x"]->dtype == m.root.dtype ? m["x"] : nullptr; }

Node* with_number(Match& m, Op op, double number) {
  return m.make(op, {m["x"], m.ir.number(number)});
}

Node* activated(Match& m, Activation kind) {
  return m.make(Op::kActivation, {m["x"]}, {.activation = kind});
}

Node* times_inverse_root(Match& m) {
  Node* const inverse = m.ir.elementwise(Op::kPow, {m["y"], m.ir.number(-0.5)}, DType::kFloat32);
  return m.make(Op::kMul, {m["x"], inverse});
}

}  // namespace

Rules tidying_rules() {
  return {
      {nullptr, "reshape(reshape(x))", [](Match& m) { return m.ir.reshape(m["x"], m.root.shape); }},
      {nullptr, "reshape(moved:permute(x))", squeeze_first},
      {nullptr, "permute(first:permute(x))", join_permutations},
      {nullptr, "permute(x)", permutation_as_reshape},
      {nullptr, "not(not(x))", unchanged},
      {nullptr, "mul(x, #n)", [](Match& m) { return m.number("n") == 1 ? unchanged(m) : nullptr; }},
      {nullptr, "mul(x, x)", [](Match& m) { return with_number(m, Op::kPow, 2); }},
      {nullptr, "sub(x, #n)", [](Match& m) { return with_number(m, Op::kAdd, -m.number("n")); }},
      {nullptr, "div(x, #n)",
       [](Match& m) {
         const double inverse = 1 / m.number("n");
         return std::isnormal(static_cast<float>(inverse)) ? with_number(m, Op::kMul, inverse)
                                                           : nullptr;
       }},
      {nullptr, "div(1, x)", [](Match& m) { return with_number(m, Op::kPow, -1); }},
      {nullptr, "pow(pow(x, 0.5), -1)", [](Match& m) { return with_number(m, Op::kPow, -0.5); }},
      {nullptr, "div(x, pow(y, 0.5))", times_inverse_root},
      {"silu", "mul(x, sigmoid(x))", [](Match& m) { return activated(m, Activation::kSilu); }},
      {"gelu_tanh",
       "mul(mul(x, 0.5), add(tanh(mul(add(x, mul(pow(x, 3), 0.044715)), 0.79788456)), 1))",
       [](Match& m) { return activated(m, Activation::kGeluTanh); }},
  };
}

}  // namespace tilefuse::graph
