// From a Graph to the passes' form of it. Everything that does not depend on a length is checked.
#pragma once

#include <set>

#include "core/text.h"
#include "graph/ir.h"

namespace tilefuse::graph {

/// Runs `call`, and has any error of it name the node.
template <class Call>
auto at_node(const std::string& name, const Call& call) {
  try {
    return call();
  } catch (const TypeError& error) {
    fail<TypeError>("graph", "node '", name, "': ", error.what());
  } catch (const ValueError& error) {
    fail("graph", "node '", name, "': ", error.what());
  }
}

/// One node, as the definition of its operator reads it. An attribute that is not read is an error.
class Reading {
 public:
  Reading(Ir& graph, const std::string& op, std::vector<Node*> operands,
          const Graph::Attributes& attributes)
      : ir(graph), op_(op), operands_(std::move(operands)), attributes_(attributes) {}

  template <class Error = ValueError, class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    tilefuse::fail<Error>(op_.c_str(), parts...);
  }

  std::size_t count() const { return operands_.size(); }
  /// Operands count from 0.
  Node* as_given(std::size_t place);
  /// Of any type but int32 and int64, which are only for seeds and custom operators.
  Node* any(std::size_t place);
  Node* of_type(std::size_t place, DType dtype);
  Node* floating(std::size_t place);
  /// Floating point, and of this shape; or null.
  Node* optional(std::size_t place, const Shape& shape);
  bool has(std::size_t place) const { return place < count() && operands_[place] != nullptr; }
  Node* number(std::size_t place);
  void expect_axes(const Node& operand, int least, int most) const;

  bool has(const char* name) const { return attributes_.contains(name); }
  const Word& word(const char* name);
  /// Without a default, it must be given.
  double real(const char* name, std::optional<double> otherwise = {});
  Index integer(const char* name, Index least, Index most, std::optional<Index> otherwise = {});
  /// Counted from the start.
  int axis(const Node& x, std::optional<Index> otherwise = {});
  Shape sizes(const char* name);
  Size size(const char* name);
  /// Empty if it is not given.
  Dims integers(const char* name);
  /// The attribute "dtype", or else `otherwise`.
  DType dtype(std::optional<DType> otherwise);

  void check_all_was_read() const;

  Ir& ir;

 private:
  const std::vector<Word>& words(const char* name);

  const std::string& op_;
  const std::vector<Node*> operands_;
  const Graph::Attributes& attributes_;
  std::size_t operands_read_ = 0;
  std::set<std::string> attributes_read_;
};

inline bool is_floating(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

/// Whether a node may compute it.
inline bool is_graph_type(DType dtype) {
  return is_floating(dtype) || dtype == DType::kInt8 || dtype == DType::kBool;
}

/// Checks the node, and makes it of the passes' operators.
Node* lower(const std::string& op, Reading& reading);

bool is_graph_operator(const std::string& name);

void import_graph(const Graph& graph, Ir& ir);

}  // namespace tilefuse::graph
