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
#include <vector>

#include "tilefuse/context.h"
#include "tilefuse/tensor.h"
#include "tilefuse/words.h"

namespace tilefuse {

inline constexpr std::int64_t kMaxGraphNodes = 1 << 20;

/// Only a description, in any order. Program checks it. docs/graphs.md lists the operators.
class Graph {
 public:
  using Attributes = std::map<std::string, Words>;

  TILEFUSE_API void input(std::string name, DType dtype, Words shape);
  /// `value` must live until a Program has been made, which copies what it needs.
  TILEFUSE_API void constant(std::string name, const Tensor& value);
  /// An operand is a name, a number, or "" for an optional one that is not given.
  TILEFUSE_API void node(std::string name, std::string op, Words operands,
                         Attributes attributes = {});
  TILEFUSE_API void output(std::string name);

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
  TILEFUSE_API explicit Program(const Graph& graph, const ProgramOptions& options = {},
                                const Context& context = {});

  /// A length that is a whole axis of an input need not be given.
  /// Dense tensors without data. Inputs and outputs are in the order that the graph got them.
  TILEFUSE_API std::vector<Tensor> outputs_like(const std::vector<Tensor>& inputs,
                                                const Lengths& lengths = {}) const;

  /// Tensors may have any strides. An output may overlap nothing.
  TILEFUSE_API void run(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs,
                        const Lengths& lengths = {}, const Context& context = {}) const;

  TILEFUSE_API std::vector<ProgramStep> steps() const;
  TILEFUSE_API const std::vector<Refusal>& refusals() const;
  TILEFUSE_API MemoryUse memory_use(const std::vector<Tensor>& inputs,
                                    const Lengths& lengths = {}) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace tilefuse
