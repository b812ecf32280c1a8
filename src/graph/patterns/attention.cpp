// Attention as people write it by hand.
#include <cmath>

#include "graph/import.h"
#include "graph/rule.h"

namespace tilefuse::graph {
namespace {

/// x without a factor that was applied to it, perhaps before some views. `scale` gets the factor.
Node* unscaled(Ir& ir, Node* x, double& scale) {
  constexpr std::size_t kMaxViews = 8;
  std::vector<const Node*> views;
  const Node* below = x;
  for (; is_view(below->op) && views.size() < kMaxViews; below = below->at(0))
    views.push_back(below);
  if (below->op != Op::kMul) return x;
  const bool number_is_first = below->at(0)->op == Op::kNumber;
  const Node& factor = *below->at(number_is_first ? 0 : 1);
  Node* result = below->at(number_is_first ? 1 : 0);
  if (factor.op != Op::kNumber || result->dtype != x->dtype ||
      !std::isnormal(static_cast<float>(scale * factor.settings.number)))
    return x;
  scale *= factor.settings.number;
  for (auto view = views.rbegin(); view != views.rend(); ++view)
    result = ir.add({(*view)->op, {result}, x->dtype, (*view)->shape, (*view)->settings});
  return result;
}

bool is_whole_reshape(const Node& before, const Node& after) {
  return after.axes() >= 2 && before.size(-1) == after.size(-1) &&
         before.size(-2) == after.size(-2);
}

/// The reason why the steps between the products are not those of attention, or null.
const char* fault_of(const Match& m) {
  const Node& product = *m["scores"];
  const Node& softmax = *m["softmax"];
  const Node* const reshaped = m["reshaped"];
  const Shape& scores = reshaped != nullptr ? reshaped->shape : product.shape;
  if (softmax.shape != scores) return "a mask broadcasts the scores";
  if (softmax.axes() > 4) return "the scores have more than 4 axes";
  if (!is_whole_reshape(product, softmax) || !is_whole_reshape(*m.root.at(0), softmax))
    return "the scores are reshaped across queries or keys";
  if (m["k"]->axes() != product.axes() || m["v"]->axes() != m.root.axes())
    return "the batch shares one matrix";
  if (m["k"]->dtype != m["q"]->dtype || m["v"]->dtype != m["q"]->dtype ||
      m.root.dtype != m["q"]->dtype)
    return "queries, keys and values differ in type";
  for (const char* cast : {"cast1", "cast2", "cast3"}) {
    if (m[cast] != nullptr && !is_floating(m[cast]->dtype)) return "the scores become integers";
  }
  const bool has_bias = m["bias"] != nullptr || m["other_bias"] != nullptr;
  const double late_scale = m.number("late_scale", 1);
  if (m["late_scale"] != nullptr && (has_bias || !(late_scale > 0))) return "a mask is scaled";
  if (!std::isfinite(static_cast<float>(m.number("scale", 1) * late_scale)))
    return "the scale is not finite";
  if (m["hidden"] == nullptr) return nullptr;
  const double fill = m.number("fill");
  const bool is_lowest = m["filled"]->dtype == DType::kFloat16 && fill <= -65504;
  if (!(fill * late_scale <= -1e8) && !is_lowest)
    return "the mask's value is not low enough to hide a key";
  return has_bias && std::isfinite(fill) ? "it has a bias, and a mask with a finite value"
                                         : nullptr;
}

Node* joined_masks(const Match& m) {
  Ir& ir = m.ir;
  Node* bias = m["bias"] != nullptr ? m["bias"] : m["other_bias"];
  if (m["bias"] != nullptr && m["other_bias"] != nullptr)
    bias = ir.elementwise(Op::kAdd, {bias, m["other_bias"]}, DType::kFloat32);
  if (m["hidden"] == nullptr) return bias;
  if (bias == nullptr) return ir.elementwise(Op::kNot, {m["hidden"]}, DType::kBool);
  return ir.elementwise(Op::kMaskedFill, {bias, m["hidden"], m["fill"]}, bias->dtype);
}

Node* by_hand(Match& m) {
  if (const char* fault = fault_of(m)) return m.refuse(fault);
  Ir& ir = m.ir;
  Shape lead(m["softmax"]->shape.begin(), m["softmax"]->shape.end() - 2);
  lead.insert(lead.begin(), 2 - lead.size(), 1);
  const auto shape_in_heads = [&](const Node& x) {
    return Shape{lead[0], lead[1], x.size(-2), x.size(-1)};
  };
  const auto in_heads = [&](Node* x) { return ir.reshape(x, shape_in_heads(*x)); };
  double scale = m.number("scale", 1) * m.number("late_scale", 1);
  Node* const q = in_heads(unscaled(ir, m["q"], scale));
  Node* const k = ir.swap_axes(in_heads(unscaled(ir, m["k"], scale)), 2, 3);
  Settings settings{.empty_rows = m["softmax"]->settings.empty_rows};
  if (m["hidden"] != nullptr && std::isfinite(m.number("fill")))
    settings.empty_rows = EmptyRows::kMeanOfValues;
  return ir.reshape(ir.add({Op::kAttention,
                            {q, k, in_heads(m["v"]), joined_masks(m), ir.number(scale)},
                            m.root.dtype,
                            shape_in_heads(m.root),
                            settings}),
                    m.root.shape);
}

/// [batch, heads, 1, tokens, dim], if `repeated` has each of its heads several times in a row.
bool repeats_heads(const Node& once, const Node& several, const Node& repeated) {
  if (once.axes() != 5 || several.axes() != 5) return false;
  const Shape& s = several.shape;
  return once.shape == Shape{s[0], s[1], 1, s[3], s[4]} &&
         repeated.shape == Shape{s[0], s[1] * s[2], s[3], s[4]};
}

Node* share_heads(Match& m) {
  Node result = m.root;
  for (const int slot : {1, 2}) {
    const Node& several = *m[slot == 1 ? "keys" : "values"];
    if (!repeats_heads(*several.at(0), several, *m.root.at(slot)) ||
        several.size(1) != m["keys"]->size(1))
      return m.refuse("keys and values are not repeated head by head");
    const Shape& s = several.shape;
    result.inputs[slot] = m.ir.reshape(several.at(0), {s[0], s[1], s[3], s[4]});
  }
  return m.make(Op::kAttention, result.inputs, result.settings);
}

/// The same before the heads and the tokens change places.
Node* repeat_later(Match& m) {
  const Node& several = *m["several"];
  if (several.axes() != 5 || m.root.settings.axes != Dims{0, 2, 1, 3}) return nullptr;
  const Shape& s = several.shape;
  if (m["once"]->shape != Shape{s[0], s[1], s[2], 1, s[4]} ||
      m.root.shape != Shape{s[0], s[2] * s[3], s[1], s[4]})
    return nullptr;
  Ir& ir = m.ir;
  Node* const once = ir.swap_axes(ir.reshape(m["once"], {s[0], s[1], s[2], s[4]}), 1, 2);
  Node* const apart = ir.reshape(once, {s[0], s[2], 1, s[1], s[4]});
  return ir.reshape(ir.expand(apart, {s[0], s[2], s[3], s[1], s[4]}), m.root.shape);
}

}  // namespace

Rules attention_rules() {
  return {
      {"attention",
       "matmul(reshape?(cast3:cast?(softmax:softmax(cast2:cast?(mul?(filled:masked_fill?(add?(add?("
       "mul?(cast1:cast?(reshaped:reshape?(scores:matmul(q, k))), #scale), bias), other_bias), "
       "hidden, #fill), #late_scale))))), v)",
       by_hand},
      {"repeated key heads", "attention(q, reshape(keys:expand(k)), reshape(values:expand(v)))",
       share_heads},
      {nullptr, "permute(reshape(several:expand(once)))", repeat_later},
  };
}

}  // namespace tilefuse::graph
