// Products on one x, such as queries, keys and values, with their rotary embedding.
#include <algorithm>
#include <unordered_map>

#include "graph/rule.h"
#include "problem/linear.h"

namespace tilefuse::graph {
namespace {

struct Sibling {
  Node* product;
  Node* rope = nullptr;  ///< Its only user.
};

/// One kernel has one pair of tables, which has an entry for each token and none for the heads.
bool can_rotate(const Node& rope, const Node* other, Index position) {
  const auto fits = [&](const Node* table) {
    return (table->axes() < 3 || table->size(-3) == 1) && is_ready_before(table, position);
  };
  return rope.at(kX)->settings.in_heads && fits(rope.at(1)) && fits(rope.at(2)) &&
         (other == nullptr || (other->at(1) == rope.at(1) && other->at(2) == rope.at(2) &&
                               other->settings == rope.settings && other->size(0) == rope.size(0) &&
                               other->size(2) == rope.size(2) && other->size(3) == rope.size(3)));
}

void join(Ir& ir, std::span<Sibling> group) {
  const Node& first = *group[0].product;
  ir.work_on(&first);
  Node all{Op::kProducts, {first.at(kX)}, first.dtype};
  const auto note = [&](const char* name) {
    if (std::ranges::count(all.patterns, std::string_view(name)) == 0) all.patterns.push_back(name);
  };
  const Node* rotation = nullptr;
  for (auto& [product, rope] : group) {
    Node* term = as_term(ir, *product);
    std::ranges::for_each(product->patterns, note);
    if (rope != nullptr && !can_rotate(*rope, rotation, first.position)) rope = nullptr;
    if (rope != nullptr) {
      term = ir.add(
          {Op::kRope, {term, rope->at(1), rope->at(2)}, rope->dtype, rope->shape, rope->settings});
      term->inlined = true;
      std::ranges::for_each((rotation = rope)->patterns, note);
    }
    all.inputs.push_back(term);
  }
  note("sibling products");
  Node* const joined = ir.add(all);
  for (Index i = 0; i < std::ssize(group); ++i) {
    Node& old = group[i].rope != nullptr ? *group[i].rope : *group[i].product;
    ir.work_on(&old);
    ir.replace(old, *ir.add({Op::kItem, {joined}, old.dtype, old.shape, {.axis = i}}));
  }
}

}  // namespace

void join_siblings(Ir& ir) {
  const std::vector<Node*> order = ir.order();
  std::unordered_map<const Node*, Node*> ropes;
  for (Node* node : order) {
    if (node->op == Op::kRope && node->at(kX)->uses == 1) ropes[node->at(kX)] = node;
  }
  std::vector<std::vector<Sibling>> groups;
  std::unordered_map<const Node*, std::size_t> open;  // By x.
  for (Node* node : order) {
    if (node->op != Op::kLinear || node->inlined || node->at(kResidual) != nullptr) continue;
    const auto place = open.find(node->at(kX));
    const std::vector<Sibling>* group = place != open.end() ? &groups[place->second] : nullptr;
    const auto is_ready = [&](const Node* operand) {
      return is_ready_before(operand, group->front().product->position);
    };
    if (group == nullptr || group->size() == kMaxProducts ||
        !std::ranges::all_of(node->inputs, is_ready)) {
      open[node->at(kX)] = groups.size();
      groups.emplace_back();
    }
    groups[open[node->at(kX)]].push_back({node, ropes[node]});
  }
  for (std::vector<Sibling>& group : groups) {
    if (group.size() > 1) join(ir, group);
  }
  ir.work_on(nullptr);
}

}  // namespace tilefuse::graph
