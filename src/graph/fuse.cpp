#include "graph/fuse.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <unordered_set>

#include "graph/custom.h"

namespace tilefuse::graph {
namespace {

constexpr int kMaxSweeps = 8;
constexpr int kMaxRewritesOfANode = 16;

struct Pass {
  std::vector<std::pair<Rule, Pattern>> rules;
  bool merges_twins;

  Pass(std::initializer_list<Rules> lists, bool merges = true) : merges_twins(merges) {
    for (const Rules& list : lists) {
      for (const Rule& rule : list) rules.emplace_back(rule, Pattern::parse(rule.pattern));
    }
  }
};

/// As a hash and as an equality: whether two nodes compute the same.
struct Twins {
  std::size_t operator()(const Node* node) const {
    auto hash = std::bit_cast<std::uint64_t>(node->settings.number) + static_cast<int>(node->op);
    const auto mix = [&](std::uint64_t word) { hash = (hash ^ word) * 0x9e3779b97f4a7c15U; };
    for (const Node* input : node->inputs) mix(reinterpret_cast<std::uintptr_t>(input));
    for (const Size& size : node->shape) mix(size.constant().value_or(-1));
    mix(node->settings.begin.constant().value_or(-1));
    return hash;
  }
  bool operator()(const Node* a, const Node* b) const {
    return a->op == b->op && a->inputs == b->inputs && a->dtype == b->dtype &&
           a->shape == b->shape && a->settings == b->settings;
  }
};

class Rewriter {
 public:
  explicit Rewriter(Ir& ir) : ir_(ir) {}

  void run(const Pass& pass) {
    const std::size_t earlier = refusals_.size();
    bool changed = true;
    for (int sweep = 0; changed && sweep < kMaxSweeps; ++sweep) {
      refusals_.resize(earlier);  // Only the last sweep's still hold.
      changed = false;
      std::unordered_set<Node*, Twins, Twins> seen;
      for (Node* node : ir_.order()) {
        if (node->uses == 0 || node->op == Op::kInput || node->op == Op::kConstant) continue;
        for (std::size_t i = 0; i < node->inputs.size(); ++i) node->inputs[i] = node->at(i);
        for (int count = 0; node != nullptr && count < kMaxRewritesOfANode; ++count) {
          Node* const next = at_node(node->name, [&] { return rewritten(pass, *node); });
          if (next == nullptr && pass.merges_twins) changed = merge(*node, seen) || changed;
          changed = changed || next != nullptr;
          // One from before has had its turn.
          node = next != nullptr && (next->position < 0 || next == node) ? next : nullptr;
        }
      }
    }
    ir_.work_on(nullptr);
  }

  /// Those at nodes that no later rule took in.
  std::vector<Refusal> refusals() {
    ir_.order();
    std::vector<Refusal> left;
    for (auto [node, refusal] : refusals_) {
      while (node->replacement != nullptr && node->replacement->patterns.empty())
        node = node->replacement;
      if (node->uses > 0 && !node->inlined && node->op != Op::kItem) left.push_back(refusal);
    }
    return left;
  }

 private:
  bool merge(Node& node, std::unordered_set<Node*, Twins, Twins>& seen) {
    const auto [place, is_first] = seen.insert(&node);
    if (is_first || *place == &node) return false;
    if ((*place)->uses > 0) {
      ir_.replace(node, **place);
      return true;
    }
    seen.erase(place);
    seen.insert(&node);
    return false;
  }

  Node* rewritten(const Pass& pass, Node& node) {
    ir_.work_on(&node);
    for (const auto& [rule, pattern] : pass.rules) {
      if (Node* const result = applied(rule, pattern, node)) return result;
    }
    return nullptr;
  }

  Node* applied(const Rule& rule, const Pattern& pattern, Node& node) {
    Node* result = nullptr;
    std::string reason;
    find(pattern, node, [&](const Found& found) {
      if (const Node* shared = found.shared_node()) {
        if (reason.empty()) reason = concat("'", shared->name, "' has another user");
        return false;
      }
      Match match(ir_, node, found.bindings);
      match.custom = rule.custom;
      result = rule.rewrite(match);
      if (match.reason != nullptr) reason = match.reason;
      if (result != nullptr) credit(rule, found, *result, node);
      return result != nullptr;
    });
    if (result != nullptr && result != &node) ir_.replace(node, *result);
    if (result == nullptr && !reason.empty() && rule.name != nullptr)
      refusals_.push_back({&node, {node.name, rule.name, reason}});
    return result;
  }

  /// The node that does the work gets the rule's name, and those of the nodes that it took in.
  static void credit(const Rule& rule, const Found& found, Node& result, const Node& root) {
    Node* worker = &result;
    while (is_view(worker->op) || worker->op == Op::kItem) worker = worker->at(0);
    std::vector<const char*>& names = worker->patterns;
    const auto note = [&](const char* name) {
      const auto is_same = [&](const char* other) { return std::string_view(name) == other; };
      if (name != nullptr && std::ranges::none_of(names, is_same)) names.push_back(name);
    };
    for (auto taken = found.nodes.rbegin(); worker != &root && taken != found.nodes.rend();
         ++taken) {
      if (taken->first != worker) std::ranges::for_each(taken->first->patterns, note);
    }
    note(rule.name);
  }

  Ir& ir_;
  std::vector<std::pair<const Node*, Refusal>> refusals_;
};

}  // namespace

std::vector<Refusal> fuse(Ir& ir) {
  // What is spelled out is found before products take in its first and last steps.
  static const Pass joining[] = {
      {{tidying_rules(), norm_rules(), rotary_rules(), attention_rules()}},
      {{tidying_rules(), product_rules(), quantized_rules()}},
      {{tidying_rules(), product_rules(), epilogue_rules(), conv_rules()}}};
  // An inlined node belongs to its user, so from here on twins stay apart.
  static const Pass finishing[] = {{{heads_rules(), add_norm_rules()}, false},
                                   {{prologue_rules()}, false}};
  Rewriter rewriter(ir);
  if (const auto declared = custom_rules(); !declared.empty()) {
    Pass pass({tidying_rules()}, true);
    pass.rules.insert(pass.rules.end(), declared.begin(), declared.end());
    rewriter.run(pass);
  }
  for (const Pass& pass : joining) rewriter.run(pass);
  rewriter.run(finishing[0]);
  join_siblings(ir);
  rewriter.run(finishing[1]);
  return rewriter.refusals();
}

}  // namespace tilefuse::graph
