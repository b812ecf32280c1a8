// Reading a rule's pattern, and finding it at a node.
#pragma once

#include <functional>

#include "graph/rule.h"

namespace tilefuse::graph {

struct Pattern {
  enum class Kind : std::uint8_t { kValue, kNumber, kLiteral, kNode };

  Kind kind = Kind::kValue;
  std::string_view name = {};
  double literal = 0;
  std::vector<Op> ops = {};
  std::vector<Pattern> operands = {};
  bool is_optional = false;
  bool may_be_shared = false;
  std::string_view spelling = {};  ///< Of the first operator.
  /// If set, the node must have these settings.
  Activation activation = Activation::kNone;
  const RegisteredOperator* custom = nullptr;

  using Names = std::function<Op(std::string_view name)>;
  /// `text` outlives the pattern. Throws ValueError.
  static Pattern parse(std::string_view text, const Names& names = op_named);
};

struct Found {
  Match::Bindings bindings;
  /// The nodes that matched a kNode, the root first, each with whether it may be shared.
  std::vector<std::pair<Node*, bool>> nodes;

  /// One that is not the root, and is used from outside; or null.
  const Node* shared_node() const;
};

/// Calls `accept` for each way in which the pattern fits, until that returns true.
bool find(const Pattern& pattern, Node& node, const std::function<bool(const Found&)>& accept);

}  // namespace tilefuse::graph
