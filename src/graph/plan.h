// A graph at given lengths and strides: where every value lies, and the steps that compute them.
#pragma once

#include "graph/ir.h"

namespace tilefuse::graph {

/// A tensor whose address is known only at run time, unless it is a constant.
struct Place {
  enum class Home : std::uint8_t { kConstant, kGiven, kArena };

  Tensor tensor;
  Home home = Home::kConstant;
  Index index = 0;   ///< Among the inputs and then the outputs, or among the arena's values.
  Index offset = 0;  ///< In bytes.
};

struct Step {
  const Node* node;
  std::vector<Place> results;
  /// In place of the node's own work, copy this to the result.
  std::optional<Place> source = {};
};

struct Plan {
  std::vector<Place> places;  ///< By position.
  std::vector<Step> steps;
  std::vector<Index> arena_offsets;
  MemoryUse memory;
};

/// Without data. Checks that its size is within the limits.
Tensor dense_like(const Node& node, const Lengths& lengths);

/// `order` is the graph's latest. `given` is the inputs and then the outputs; their data is unused.
Plan make_plan(const Ir& ir, const std::vector<Node*>& order, const std::vector<Tensor>& given,
               const Lengths& lengths);

void run_plan(const Plan& plan, const std::vector<Tensor>& given, const Context& context);

}  // namespace tilefuse::graph
