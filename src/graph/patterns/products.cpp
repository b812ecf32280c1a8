// A product with one matrix, and the steps that its epilogue takes in, in their order:
//
//   activation(scale * (x weight^T + bias) + residual) * factor
#include "graph/rule.h"

namespace tilefuse::graph {
namespace {

Node* as_linear(Match& m) {
  Node* matrix = m["w"];
  if (matrix->axes() == 3 && matrix->size(0) == 1 && m["shared"] != nullptr)
    matrix = m.ir.reshape(matrix, {matrix->size(1), matrix->size(2)});
  const Node& given = *m.root.at(1);
  if (matrix->shape != Shape{given.size(-2), given.size(-1)}) return nullptr;
  std::vector<Node*> inputs{m["x"], m.ir.swap_axes(matrix, 0, 1)};
  inputs.resize(kLinearSlots);
  return m.make(Op::kLinear, inputs);
}

bool has_same_rows(const Node& one, const Node& other) {
  return one.axes() > 0 && other.axes() > 0 && one.size(-1) == other.size(-1) && one.size(-1) != 0;
}

/// Whether the product has no step from `slot` on. The bias, the scale and the residual are first.
bool ends_before(const Node& product, Slot slot) {
  return product.settings.activation == Activation::kNone && product.at(kResidual) == nullptr &&
         (slot == kResidual || (product.at(kScale) == nullptr && product.at(slot) == nullptr));
}

Node* take_vector(Match& m, Slot slot) {
  const Node& product = *m["product"];
  Node* const vector = ends_before(product, slot) ? m.as_vector(m["vector"], product, -1) : nullptr;
  return vector != nullptr ? m.with(product, slot, vector) : nullptr;
}

Node* take_residual(Match& m) {
  const Node& product = *m["product"];
  if (!ends_before(product, kResidual))
    return m.refuse("the product already ends in an activation or a residual");
  if (product.shape != m.root.shape) return m.refuse("the sum broadcasts the product");
  return m.with(product, kResidual, m.ir.expand(m["residual"], m.root.shape));
}

Node* take_activation(Match& m) {
  if (m["product"]->settings.activation != Activation::kNone) return nullptr;
  Node* const product = m.like(*m["product"]);
  product->settings.activation = m.root.settings.activation;
  return product;
}

Node* gated(Match& m, const Node& term, const Node& factor) {
  if (term.settings.activation == Activation::kNone ||
      factor.settings.activation != Activation::kNone)
    return nullptr;
  if (term.shape != factor.shape || term.settings.input_step != 0 ||
      factor.settings.input_step != 0)
    return nullptr;
  return m.make(Op::kGated, {m["x"], as_term(m.ir, term), as_term(m.ir, factor)});
}

/// Gate and up as the two parts of one weight.
Node* gated_parts(Match& m) {
  const Node& whole = *m["whole"];
  if (whole.settings.activation != Activation::kNone || whole.settings.input_step != 0)
    return nullptr;
  Node parts[2];
  for (const Node* slice : {m["gate"], m["up"]}) {
    if (slice->settings.axis != whole.axes() - 1 || slice->settings.step != 1) return nullptr;
  }
  for (int i = 0; i < 2; ++i) {
    const Node& slice = *m[i == 0 ? "gate" : "up"];
    parts[i] = {Op::kLinear, whole.inputs, whole.dtype, slice.shape};
    for (const Slot slot : {kWeight, kBias, kResidual, kScale}) {
      Node* const operand = whole.at(slot);
      if (operand == nullptr) continue;
      parts[i].inputs[slot] = m.ir.slice(operand, slot == kWeight ? 0 : operand->axes() - 1,
                                         slice.settings.begin, slice.size(-1));
    }
  }
  parts[0].settings.activation = m["activated"]->settings.activation;
  return gated(m, parts[0], parts[1]);
}

Node* in_heads(Match& m) {
  const Node& product = *m["product"];
  const Node& heads = *m["heads"];
  if (m.root.settings.axes != Dims{0, 2, 1, 3} || product.settings.in_heads) return nullptr;
  if (heads.size(2) * heads.size(3) != product.size(-1) || product.size(-1) == 0) return nullptr;
  Node* const result = m.like(product);
  result->settings.in_heads = true;
  return result;
}

}  // namespace

Node* as_term(Ir& ir, const Node& product) {
  Node term{Op::kLinear, product.inputs, product.dtype, product.shape, product.settings};
  term.inputs[kX] = nullptr;
  term.inlined = true;
  return ir.add(term);
}

Rules product_rules() {
  return {
      {nullptr, "matmul(x, shared:expand?(w))", as_linear},
      // A product goes row by row, so it takes and gives its rows in any shape.
      {nullptr, "linear(rows:reshape(x))",
       [](Match& m) {
         return has_same_rows(*m["rows"], *m["x"]) ? m.with(m.root, kX, m["x"]) : nullptr;
       }},
      {nullptr, "reshape(product:linear())",
       [](Match& m) {
         return has_same_rows(m.root, *m["product"]) && m["product"]->at(kResidual) == nullptr
                    ? m.like(*m["product"])
                    : nullptr;
       }},
  };
}

Rules epilogue_rules() {
  return {
      {"product + bias", "add(product:linear(), vector)",
       [](Match& m) { return take_vector(m, kBias); }},
      {"product + scale", "mul(product:linear(), vector)",
       [](Match& m) { return take_vector(m, kScale); }},
      {"product + residual", "add(product:linear(), residual)", take_residual},
      {"product + activation", "activation(product:linear())", take_activation},
      {"gate and up", "mul(term:linear(x), factor:linear(x))",
       [](Match& m) { return gated(m, *m["term"], *m["factor"]); }},
      {"gate and up",
       "mul(activated:activation(gate:slice(whole:linear(x))), up:slice(whole:linear(x)))",
       gated_parts},
  };
}

Rules heads_rules() {
  return {{"product + reshape", "permute(heads:reshape(product:linear()))", in_heads}};
}

}  // namespace tilefuse::graph
