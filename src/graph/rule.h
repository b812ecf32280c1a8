// A rule is a pattern, and a function that checks what a pattern cannot say and builds the result.
//
//   op(a, b)     a node and its first operands; add and mul match either way round
//   a|b(x)       either operator
//   op?(x, y)    that node, or else just x
//   name:op(x)   gives the node a name
//   name         any value; the same name twice is the same value
//   #name, 0.5   any number, and this number
//   op*(x)       a node that others may use too
//
// A rule is not applied if a node inside its match has a user outside it, unless that node is only
// a view, a cast or a negation of what the match takes in.
#pragma once

#include "graph/ir.h"

namespace tilefuse::graph {

class Match {
 public:
  using Bindings = std::vector<std::pair<std::string_view, Node*>>;

  Match(Ir& graph, Node& top, const Bindings& bindings)
      : ir(graph), root(top), bindings_(bindings) {}

  /// Null if it is part of something optional that was not there.
  Node* operator[](std::string_view name) const;
  double number(std::string_view name, double otherwise = 0) const {
    return (*this)[name] != nullptr ? (*this)[name]->settings.number : otherwise;
  }

  /// For a rewrite to return. One that returns null without a reason was just not meant.
  Node* refuse(const char* why) {
    reason = why;
    return nullptr;
  }

  /// A node in the root's place.
  Node* make(Op op, std::vector<Node*> inputs, const Settings& settings = {}) const {
    return ir.add({op, std::move(inputs), root.dtype, root.shape, settings});
  }
  /// The same, as a copy of `base` with the operand in `slot` set.
  Node* with(const Node& base, std::size_t slot, Node* operand) const;
  Node* like(const Node& base) const { return with(base, 0, base.at(0)); }

  /// `operand` as [size of the axis], if it changes along just that axis of `user`; otherwise null.
  Node* as_vector(Node* operand, const Node& user, int axis) const;

  Ir& ir;
  Node& root;
  const char* reason = nullptr;
  const RegisteredOperator* custom = nullptr;  ///< The rule's.

 private:
  const Bindings& bindings_;
};

struct Rule {
  const char* name;  ///< Null for one that only tidies up, and is not reported.
  const char* pattern;
  /// Returns what replaces the root, the root itself if that was changed in place, or null.
  Node* (*rewrite)(Match& match);
  const RegisteredOperator* custom = nullptr;  ///< That declared it.
};

using Rules = std::vector<Rule>;

/// Whether the value is computed from nothing at or after this position that does real work.
bool is_ready_before(const Node* node, Index position);

/// An inlined copy of a linear, for a user that holds its x.
Node* as_term(Ir& ir, const Node& product);

// In the order of the passes.
Rules tidying_rules();
Rules norm_rules();
Rules rotary_rules();
Rules attention_rules();
Rules product_rules();
Rules quantized_rules();
Rules epilogue_rules();
Rules conv_rules();
Rules heads_rules();
Rules add_norm_rules();
Rules prologue_rules();

/// Joins the products that share their x, which no pattern with one root can say.
void join_siblings(Ir& ir);

}  // namespace tilefuse::graph
