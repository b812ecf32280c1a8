// From a step of a plan to a problem for a back end.
#pragma once

#include "graph/plan.h"
#include "ops/dispatch.h"

namespace tilefuse::graph {

/// One run's memory.
class Frame {
 public:
  Frame(const Plan& plan, const std::vector<Tensor>& given, const Context& with)
      : context(with), plan_(plan), given_(given), arena_(plan.memory.arena) {}

  Tensor at(const Place& place) const;
  Tensor at(const Node* node) const { return at(plan_.places[node->position]); }
  std::optional<Tensor> optional(const Node* node) const {
    return node != nullptr ? std::optional(at(node)) : std::nullopt;
  }
  /// Empty for null.
  Rows rows(const Node* node) const { return rows_of(optional(node)); }

  const Context& context;

 private:
  const Plan& plan_;
  const std::vector<Tensor>& given_;
  Buffer arena_;
};

/// Of a kNorm or kAddNorm, without its rows.
NormProblem norm_of(const Frame& frame, const Node& node);

/// A linear's int8 weight and its scales, as the kernels take them.
Weight integer_weight(const Tensor& codes, const Tensor& scales, const Settings& settings,
                      const Context& context);

/// For kMatmul, kLinear, kGated and kProducts.
void run_products(const Frame& frame, const Step& step);

}  // namespace tilefuse::graph
