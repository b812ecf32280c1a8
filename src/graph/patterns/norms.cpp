// RMSNorm and LayerNorm as people spell them, and a norm of a sum.
#include <cmath>

#include "graph/import.h"
#include "graph/rule.h"

namespace tilefuse::graph {
namespace {

Node* spelled_out(Match& m, bool centered) {
  Node* const x = m["x"];
  const double eps = m.number("eps");
  if (!(eps >= 0 && std::isfinite(eps))) return m.refuse("eps is negative or not finite");
  if (x->shape != m.root.shape) return m.refuse("its weight broadcasts the result");
  Node* const weight = m["weight"] != nullptr ? m.as_vector(m["weight"], *x, -1) : nullptr;
  if (m["weight"] != nullptr && weight == nullptr)
    return m.refuse("its weight changes along another axis than the last");
  return m.make(Op::kNorm, {x, weight, nullptr}, {.number = eps, .centered = centered});
}

bool widens(const Node* cast) {
  return cast == nullptr || (cast->dtype == DType::kFloat32 && is_floating(cast->at(0)->dtype));
}

Node* rms_norm(Match& m) { return widens(m["wide"]) ? spelled_out(m, false) : nullptr; }

Node* centre(Match& m) {
  Node* const norm = m.with(m.root, kX, m["x"]);
  norm->settings.centered = true;
  return norm;
}

Node* take_parameter(Match& m, Slot slot) {
  const Node& norm = *m["norm"];
  if (norm.at(slot) != nullptr || norm.at(kBias) != nullptr) return nullptr;
  Node* const vector = m.as_vector(m["vector"], norm, -1);
  return vector != nullptr ? m.with(norm, slot, vector) : nullptr;
}

Node* add_norm(Match& m) {
  Node& sum = *m["sum"];
  const Node* const dropout = m["dropout"];
  if (m["x"]->shape != sum.shape || m["residual"]->shape != sum.shape) return nullptr;
  if (sum.position < 0 || !is_ready_before(m.root.at(kWeight), sum.position) ||
      !is_ready_before(m.root.at(kBias), sum.position))
    return m.refuse("the norm's parameters may depend on the sum");
  Settings settings = m.root.settings;
  settings.dropout_p = dropout != nullptr ? dropout->settings.dropout_p : 0;
  Node* const both =
      m.make(Op::kAddNorm, {m["x"], m.root.at(kWeight), m.root.at(kBias), m["residual"], m["seed"]},
             settings);
  Node* const normed = m.make(Op::kItem, {both});
  m.ir.work_on(&sum);
  m.ir.replace(sum, *m.ir.add({Op::kItem, {both}, sum.dtype, sum.shape, {.axis = 1}}));
  return normed;
}

}  // namespace

Rules norm_rules() {
  return {
      {"rms_norm", "mul(x, pow(add(mean(pow(wide:cast?(x), 2)), #eps), -0.5))", rms_norm},
      {"rms_norm", "mul(mul(x, weight), pow(add(mean(pow(x, 2)), #eps), -0.5))", rms_norm},
      {"layer_norm", "mul(mul?(sub(x, mean(x)), weight), pow(add(variance(x), #eps), -0.5))",
       [](Match& m) { return spelled_out(m, true); }},
      {"layer_norm", "norm(sub(x, mean(x)))", centre},
      {nullptr, "mul(norm:norm(), vector)", [](Match& m) { return take_parameter(m, kWeight); }},
      {nullptr, "add(norm:norm(), vector)", [](Match& m) { return take_parameter(m, kBias); }},
      {nullptr, "norm(wide:cast(x))",
       [](Match& m) { return widens(m["wide"]) ? m.with(m.root, kX, m["x"]) : nullptr; }},
      {nullptr, "cast(norm:norm())",
       [](Match& m) {
         return m["norm"]->dtype == DType::kFloat32 && is_floating(m.root.dtype)
                    ? m.like(*m["norm"])
                    : nullptr;
       }},
  };
}

Rules add_norm_rules() {
  return {
      {"add + dropout + norm", "norm(sum:add*(dropout:dropout(x, seed), residual))", add_norm},
      {"add + norm", "norm(sum:add*(x, residual))", add_norm},
  };
}

}  // namespace tilefuse::graph
