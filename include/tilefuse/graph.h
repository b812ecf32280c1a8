// A graph of plain operators with symbolic lengths, and the program that it compiles to.
//
//   Graph graph;
//   graph.input("x", DType::kFloat32, {"tokens", 64});
//   graph.constant("w", weight);
//   graph.node("y", "linear", {"x", "w"});
//   graph.node("z", "gelu", {"y"});
//   graph.output("z");
//   Program(graph).run({x}, {z});
#pragma once

#include <map>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "tilefuse/context.h"
#include "tilefuse/tensor.h"

namespace tilefuse {

/// A number or a text: the name of a value, a type, or a size such as "2 * tokens + 1".
struct Word {
  // NOLINTBEGIN(google-explicit-constructor)
  template <class Number>
  requires std::is_arithmetic_v<Number> Word(Number number) : value(static_cast<double>(number)) {}
  Word(const char* text) : value(std::string(text)) {}
  Word(std::string text) : value(std::move(text)) {}
  // NOLINTEND(google-explicit-constructor)

  std::variant<double, std::string> value;
};

/// One word, or a list.
struct Words {
  Words() = default;
  Words(std::initializer_list<Word> list) : words(list) {}
  template <std::convertible_to<Word> One>
  Words(One one) : words{Word(std::move(one))} {}  // NOLINT(google-explicit-constructor)

  std::vector<Word> words;
};

inline constexpr std::int64_t kMaxGraphNodes = 1 << 20;

/// Only a description, in any order. Program checks it. docs/graphs.md lists the operators.
class Graph {
 public:
  using Attributes = std::map<std::string, Words>;

  void input(std::string name, DType dtype, Words shape);
  /// `value` must live until a Program has been made, which copies what it needs.
  void constant(std::string name, const Tensor& value);
  /// An operand is a name, a number, or "" for an optional one that is not given.
  void node(std::string name, std::string op, Words operands, Attributes attributes = {});
  void output(std::string name);

 private:
  friend struct GraphAccess;

  struct Entry {
    std::string name, op;
    Words operands;
    Attributes attributes;
    Tensor tensor = {};
  };

  std::vector<Entry> entries_;
  std::vector<std::string> outputs_;
};

struct ProgramOptions {
  bool fuse = true;  ///< If not, each node runs on its own, as it was given.
};

/// The values of symbols. One that is a whole axis of an input need not be given.
using Lengths = std::map<std::string, std::int64_t>;

/// An "input", a "constant", one call of a kernel, or an "output".
struct ProgramStep {
  std::string name, op;
  std::string type;                   ///< Such as "float32[tokens, 64]".
  std::vector<std::size_t> operands;  ///< The steps that it reads, perhaps through views.
  std::vector<std::string> patterns;  ///< That made it.
};

/// A pattern that was found at a node, and was not applied.
struct Refusal {
  std::string node, pattern, reason;
};

/// Of one run, in bytes. The kernels' own scratch is not counted.
struct MemoryUse {
  std::int64_t arena = 0;
  std::int64_t largest_live_set = 0;  ///< Which no arena could be smaller than.
  std::int64_t written = 0;           ///< To all values, outputs included.
};

/// Cheap to copy, and may run on several threads at once. Errors name the node.
class Program {
 public:
  explicit Program(const Graph& graph, const ProgramOptions& options = {},
                   const Context& context = {});

  /// Dense tensors without data. Inputs and outputs are in the order that the graph got them.
  std::vector<Tensor> outputs_like(const std::vector<Tensor>& inputs,
                                   const Lengths& lengths = {}) const;

  /// Tensors may have any strides. An output may overlap nothing.
  void run(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs,
           const Lengths& lengths = {}, const Context& context = {}) const;

  std::vector<ProgramStep> steps() const;
  const std::vector<Refusal>& refusals() const;
  MemoryUse memory_use(const std::vector<Tensor>& inputs, const Lengths& lengths = {}) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace tilefuse
