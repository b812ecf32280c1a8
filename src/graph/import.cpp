#include "graph/import.h"

#include <unordered_map>

#include "ops/checks.h"

namespace tilefuse {

void Graph::input(std::string name, DType dtype, Words shape) {
  entries_.push_back(
      {std::move(name), "input", {}, {{"shape", std::move(shape)}}, {nullptr, dtype}});
}

void Graph::constant(std::string name, const Tensor& value) {
  entries_.push_back({std::move(name), "constant", {}, {}, value});
}

void Graph::node(std::string name, std::string op, Words operands, Attributes attributes) {
  if (op == "input" || op == "constant")
    fail("graph", "node '", name, "': the operator is '", op, "'; expected a call of Graph::", op);
  entries_.push_back({std::move(name), std::move(op), std::move(operands), std::move(attributes)});
}

void Graph::output(std::string name) { outputs_.push_back(std::move(name)); }

struct GraphAccess {
  using Entry = Graph::Entry;
  static const std::vector<Entry>& entries(const Graph& graph) { return graph.entries_; }
  static const std::vector<std::string>& outputs(const Graph& graph) { return graph.outputs_; }
};

namespace graph {
namespace {

using Entry = GraphAccess::Entry;

class Importer {
 public:
  Importer(const std::vector<Entry>& entries, Ir& ir)
      : entries_(entries), ir_(ir), made_(entries.size()), is_begun_(entries.size()) {
    if (std::ssize(entries) > kMaxGraphNodes)
      fail("graph", "it has ", entries.size(), " nodes; expected at most 2^20");
    for (std::size_t i = 0; i < entries.size(); ++i) {
      if (entries[i].name.empty()) fail("graph", "a node has no name; expected one");
      if (!places_.emplace(entries[i].name, i).second)
        fail("graph", "node '", entries[i].name, "' is there twice; expected a name of its own");
    }
    for (std::size_t i = 0; i < entries.size(); ++i) {
      make_with_operands(i);
      if (entries[i].op == "input") ir.inputs.push_back(made_[i]);
    }
  }

  Node* output(const std::string& name) const {
    if (!places_.contains(name)) fail("graph", "the output '", name, "' is no node; expected one");
    Node* const node = made_[places_.at(name)];
    if (!is_graph_type(node->dtype)) {
      fail<TypeError>("graph", "the output '", name, "' is ", node->dtype,
                      "; expected floating point, int8 or bool");
    }
    return node;
  }

 private:
  /// Empty for a number, and for an operand that is not given.
  std::optional<std::size_t> place_of(const Word& operand, const Entry& user) const {
    const std::string* name = std::get_if<std::string>(&operand.value);
    if (name == nullptr || name->empty()) return std::nullopt;
    const auto found = places_.find(*name);
    if (found == places_.end())
      fail("graph", "node '", user.name, "': its operand '", *name, "' is no node; expected one");
    return found->second;
  }

  void make_with_operands(std::size_t root) {
    for (std::vector<std::size_t> stack{root}; !stack.empty();) {
      const std::size_t index = stack.back();
      const Entry& entry = entries_[index];
      if (is_begun_[index]) {
        if (made_[index] == nullptr)
          made_[index] = at_node(entry.name, [&] { return make(entry); });
        stack.pop_back();
        continue;
      }
      is_begun_[index] = true;
      for (const Word& operand : entry.operands.words) {
        const auto place = place_of(operand, entry);
        if (!place || made_[*place] != nullptr) continue;
        if (is_begun_[*place]) {
          fail("graph", "node '", entry.name, "' is part of a cycle, through its operand '",
               entries_[*place].name, "'; expected no value that depends on itself");
        }
        stack.push_back(*place);
      }
    }
  }

  Node* make(const Entry& entry) {
    origin_.name = entry.name;
    ++origin_.rank;
    ir_.work_on(&origin_);
    std::vector<Node*> operands;
    for (const Word& operand : entry.operands.words) {
      const double* number = std::get_if<double>(&operand.value);
      const auto place = place_of(operand, entry);
      operands.push_back(place ? made_[*place] : nullptr);
      if (number != nullptr) operands.back() = ir_.number(*number);
    }
    Reading reading(ir_, entry.op, operands, entry.attributes);
    Node* const node = entry.op == "input" || entry.op == "constant" ? make_leaf(entry, reading)
                                                                     : lower(entry.op, reading);
    reading.check_all_was_read();
    for (const Size& size : node->shape) {
      if (size.constant().value_or(0) < 0)
        reading.fail("its shape is ", node->shape, "; expected no size below 0");
    }
    product_of(node->shape);  // Throws if that overflows.
    return node;
  }

  Node* make_leaf(const Entry& entry, Reading& reading) {
    const Tensor& value = entry.tensor;
    const bool is_index =
        (value.dtype == DType::kInt32 || value.dtype == DType::kInt64) && entry.op == "input";
    if (!is_graph_type(value.dtype) && !is_index) {
      reading.fail<TypeError>("it is ", value.dtype, "; expected float32, float16, bfloat16, int8 ",
                              "or bool, or an input of int32 or int64");
    }
    if (entry.op == "input") return ir_.add({Op::kInput, {}, value.dtype, reading.sizes("shape")});
    Checks("constant").well_formed({"it", value});
    const Shape shape(value.shape.begin(), value.shape.end());
    return ir_.add({.op = Op::kConstant, .dtype = value.dtype, .shape = shape, .value = value});
  }

  const std::vector<Entry>& entries_;
  Ir& ir_;
  std::unordered_map<std::string_view, std::size_t> places_;
  std::vector<Node*> made_;
  std::vector<bool> is_begun_;
  Node origin_;
};

}  // namespace

void import_graph(const Graph& graph, Ir& ir) {
  const Importer importer(GraphAccess::entries(graph), ir);
  ir.work_on(nullptr);
  for (const std::string& name : GraphAccess::outputs(graph))
    ir.outputs.push_back(importer.output(name));
}

}  // namespace graph
}  // namespace tilefuse
