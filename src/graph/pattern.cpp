#include "graph/pattern.h"

#include <algorithm>
#include <charconv>
#include <cmath>

namespace tilefuse::graph {
namespace {

class Parser {
 public:
  Parser(std::string_view text, const Pattern::Names& names) : rest_(text), names_(names) {}

  Pattern whole() {
    Pattern found = pattern();
    take(' ');
    if (!rest_.empty()) malformed(rest_);
    return found;
  }

  Pattern pattern() {
    if (take('#')) return {Pattern::Kind::kNumber, word()};
    std::string_view name = word();
    if (std::isalpha(static_cast<unsigned char>(name[0])) == 0)
      return {Pattern::Kind::kLiteral, {}, number(name)};
    Pattern node{Pattern::Kind::kNode};
    if (take(':')) node.name = std::exchange(name, word());
    if (node.name.empty() && (rest_.empty() || rest_[0] == ',' || rest_[0] == ')'))
      return {Pattern::Kind::kValue, name};
    node.ops.push_back(names_(node.spelling = name));
    while (take('|')) node.ops.push_back(names_(word()));
    node.is_optional = take('?');
    node.may_be_shared = take('*');
    if (!take('(')) malformed(rest_);
    while (!take(')')) {
      if (!node.operands.empty() && !take(',')) malformed(rest_);
      node.operands.push_back(pattern());
    }
    const bool is_free =
        is_view(node.ops[0]) || node.ops[0] == Op::kCast || node.ops[0] == Op::kNot;
    if (is_free && !node.operands.empty() && takes_in(node.operands[0])) node.may_be_shared = true;
    return node;
  }

 private:
  static bool takes_in(const Pattern& pattern) {
    return pattern.kind != Pattern::Kind::kNode || pattern.may_be_shared;
  }

  [[noreturn]] static void malformed(std::string_view place) {
    throw ValueError("is malformed at '" + std::string(place) +
                     "'; expected one such as pow(relu(x), 2)");
  }

  /// Not by the locale.
  static double number(std::string_view text) {
    double value = 0;
    if (std::from_chars(text.begin(), text.end(), value).ptr != text.end()) malformed(text);
    return value;
  }

  bool take(char letter) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(' '), rest_.size()));
    if (!rest_.starts_with(letter)) return false;
    rest_.remove_prefix(1);
    return true;
  }

  std::string_view word() {
    take(' ');
    const std::string_view found = rest_.substr(0, rest_.find_first_of(" ,:|?*()"));
    if (found.empty()) malformed(rest_);
    rest_.remove_prefix(found.size());
    return found;
  }

  std::string_view rest_;
  const Pattern::Names& names_;
};

using Then = std::function<bool()>;

class Matcher {
 public:
  Found found;

  bool match(const Pattern& pattern, Node* node, const Then& then) {
    if (node == nullptr) return false;
    const bool is_number = node->op == Op::kNumber;
    switch (pattern.kind) {
      case Pattern::Kind::kLiteral:  // As float32 sees it, within a digit.
        return is_number &&
               std::fabs(node->settings.number - pattern.literal) <=
                   2e-7 * std::fabs(pattern.literal) &&
               then();
      case Pattern::Kind::kNumber: return is_number && bind(pattern.name, node, then);
      case Pattern::Kind::kValue: return bind(pattern.name, node, then);
      default:
        return match_node(pattern, *node, then) ||
               (pattern.is_optional && match(pattern.operands[0], node, then));
    }
  }

 private:
  bool bind(std::string_view name, Node* node, const Then& then) {
    if (name.empty()) return then();
    for (const auto& [known, value] : found.bindings) {
      if (known == name) return value == node && then();
    }
    found.bindings.emplace_back(name, node);
    const bool matches = then();
    found.bindings.pop_back();
    return matches;
  }

  bool match_node(const Pattern& pattern, Node& node, const Then& then) {
    if (node.inlined || std::ranges::count(pattern.ops, node.op) == 0) return false;
    if (pattern.activation != Activation::kNone && pattern.activation != node.settings.activation)
      return false;
    if (pattern.custom != node.settings.custom) return false;
    for (std::size_t i = pattern.operands.size();
         pattern.custom != nullptr && i < node.inputs.size(); ++i) {
      if (node.at(i) != nullptr) return false;
    }
    const bool commutes = node.op == Op::kAdd || node.op == Op::kMul;
    found.nodes.emplace_back(&node, pattern.may_be_shared);
    const bool matches = bind(pattern.name, &node, [&] {
      return match_operands(pattern, node, 0, 0, then) ||
             (commutes && match_operands(pattern, node, 0, 1, then));
    });
    found.nodes.pop_back();
    return matches;
  }

  bool match_operands(const Pattern& pattern, const Node& node, std::size_t place, std::size_t swap,
                      const Then& then) {
    if (place == pattern.operands.size()) return then();
    return match(pattern.operands[place], node.at(place ^ swap),
                 [&] { return match_operands(pattern, node, place + 1, swap, then); });
  }
};

}  // namespace

Pattern Pattern::parse(std::string_view text, const Names& names) {
  return Parser(text, names).whole();
}

const Node* Found::shared_node() const {
  for (const auto& [inner, may_be_shared] : std::span(nodes).subspan(1)) {
    if (may_be_shared) continue;
    Index uses = 0;
    for (auto user = nodes.begin(); user != nodes.end(); ++user) {
      if (std::ranges::find(nodes, user->first, &std::pair<Node*, bool>::first) != user) continue;
      for (std::size_t i = 0; i < user->first->inputs.size(); ++i)
        uses += user->first->at(i) == inner ? 1 : 0;
    }
    const bool is_taken_in =
        std::ranges::count(bindings, inner, &std::pair<std::string_view, Node*>::second) > 1;
    if (uses < inner->uses || is_taken_in) return inner;
  }
  return nullptr;
}

bool find(const Pattern& pattern, Node& node, const std::function<bool(const Found&)>& accept) {
  if (std::ranges::count(pattern.ops, node.op) == 0) return false;
  Matcher matcher;
  return matcher.match(pattern, &node, [&] { return accept(matcher.found); });
}

Node* Match::operator[](std::string_view name) const {
  const auto found = std::ranges::find(bindings_, name, &Bindings::value_type::first);
  return found != bindings_.end() ? found->second : nullptr;
}

Node* Match::with(const Node& base, std::size_t slot, Node* operand) const {
  Node copy{base.op, base.inputs, root.dtype, root.shape, base.settings};
  copy.inputs[slot] = operand;
  return ir.add(copy);
}

Node* Match::as_vector(Node* operand, const Node& user, int axis) const {
  const Size& size = user.size(axis);
  Shape along(axis < 0 ? -axis : user.axes() - axis, 1);
  along[0] = size;
  along.insert(along.begin(), user.axes() - along.size(), 1);
  if (broadcast(operand->shape, along) != along) return nullptr;
  return ir.expand(ir.reshape(operand, {product_of(operand->shape)}), {size});
}

bool is_ready_before(const Node* node, Index position) {
  constexpr int kMaxVisits = 64;
  std::vector<const Node*> pending{node};
  for (int visits = 0; !pending.empty(); ++visits) {
    const Node* const next = pending.back();
    pending.pop_back();
    if (next == nullptr || (next->position >= 0 && next->position < position)) continue;
    if (next->position == position || next->op >= Op::kMatmul || next->op == Op::kItem ||
        visits > kMaxVisits)
      return false;
    for (std::size_t i = 0; i < next->inputs.size(); ++i) pending.push_back(next->at(i));
  }
  return true;
}

}  // namespace tilefuse::graph
