#include "graph/constants.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "graph/import.h"
#include "graph/steps.h"

namespace tilefuse::graph {
namespace {

/// As new constants.
std::vector<Node> evaluated(const std::vector<Node*>& nodes, const Context& context) {
  Ir part;
  part.outputs = nodes;
  std::vector<Node> constants;
  std::vector<Tensor> values;
  for (const Node* node : nodes) {
    Tensor value = at_node(node->name, [&] { return dense_like(*node, {}); });
    auto memory = std::make_shared<Buffer>(value.numel() * dtype_size(value.dtype));
    value.data = memory->data();
    values.push_back(value);
    constants.push_back({.op = Op::kConstant,
                         .dtype = node->dtype,
                         .shape = node->shape,
                         .value = value,
                         .memory = memory});
  }
  run_plan(make_plan(part, part.order(), values, {}), values, context);
  return constants;
}

class Folder {
 public:
  Folder(Ir& ir, const Context& context) : ir_(ir), context_(context), order_(ir.order()) {
    for (const Node* node : order_) {
      const auto is_known = [&](const Node* input) {
        return input == nullptr || constant_.contains(input);
      };
      if (node->op != Op::kInput && is_constant(node->shape) && node->settings.begin.constant() &&
          std::ranges::all_of(node->inputs, is_known)) {
        constant_.insert(node);
      }
    }
    // An inlined node cannot be computed apart from its user.
    for (auto node = order_.rbegin(); node != order_.rend(); ++node) {
      for (const Node* input : (*node)->inputs) {
        if (input != nullptr && input->inlined && !constant_.contains(*node))
          constant_.erase(input);
      }
    }
  }

  /// One at a time, so that there is never a plain copy of them all.
  void pack_weights() {
    std::unordered_map<const Node*, Weight> packed;
    for (Node* node : order_) {
      if (node->op != Op::kLinear || constant_.contains(node) ||
          !constant_.contains(node->at(kWeight)))
        continue;
      Node* const weight = node->at(kWeight);
      if (node->settings.input_step == 0) {
        if (!packed.contains(weight))
          packed.emplace(weight, pack(evaluated({weight}, context_)[0].value, context_));
        node->packed = packed.at(weight);
      } else if (constant_.contains(node->at(kWeightScales))) {
        const std::vector<Node> parts = evaluated({weight, node->at(kWeightScales)}, context_);
        node->packed = integer_weight(parts[0].value, parts[1].value, node->settings, context_);
      }
      if (node->packed) node->inputs[kWeight] = node->inputs[kWeightScales] = nullptr;
    }
  }

  void keep_the_rest() {
    std::vector<Node*> needed;
    std::unordered_set<const Node*> seen;
    const auto note = [&](Node* value) {
      if (!constant_.contains(value)) return;
      while (is_view(value->op)) value = value->at(0);  // A view may be far larger.
      if (value->op != Op::kNumber && seen.insert(value).second) needed.push_back(value);
    };
    for (const Node* node : order_) {
      if (!constant_.contains(node)) std::ranges::for_each(node->inputs, note);
    }
    std::ranges::for_each(ir_.outputs, note);
    std::vector<Node> constants = evaluated(needed, context_);
    for (std::size_t i = 0; i < needed.size(); ++i) {
      ir_.work_on(needed[i]);
      needed[i]->replacement = ir_.add(std::move(constants[i]));
    }
    ir_.work_on(nullptr);
  }

 private:
  Ir& ir_;
  const Context& context_;
  const std::vector<Node*> order_;
  std::unordered_set<const Node*> constant_;
};

}  // namespace

void fold_constants(Ir& ir, bool packs, const Context& context) {
  Folder folder(ir, context);
  if (packs) folder.pack_weights();
  folder.keep_the_rest();
}

}  // namespace tilefuse::graph
