// The part of the expert layer's interface that its steps and fused layers share.
#pragma once

#include "ops/linear.h"
#include "problem/moe.h"
#include "tilefuse/moe.h"

namespace tilefuse {

/// Tokens' choices of experts, sorted by expert.
struct Choices {
  std::vector<Index> offsets;  ///< 0, then where each expert's rows end.
  std::vector<Index> places;   ///< The row of each choice.
  std::vector<Index> tokens;   ///< The token of each row.
};

/// `expert_ids` is integral and [..., top_k]; `owner` is what has the experts.
Choices sorted_choices(const Checks& checks, const Tensor& expert_ids, Index experts,
                       const char* owner);

/// Integral, with x's shape in all but the last axis.
void check_expert_ids(const Checks& checks, const Tensor& expert_ids, const Tensor& x);

/// Floating point, and [experts, out, in] with this `in`, which `source` has.
void check_experts(const Checks& checks, const char* name, const Weight& weight, Index depth,
                   const char* source);

GroupedProduct grouped_product(const Weight& weight, const Rows& bias, Activation activation,
                               Index width);

/// Checks the weights, the activation and the contents of `expert_ids`.
ExpertSet routed_experts(const Checks& checks, Index depth, const Weight& gate_up,
                         const Weight& down, Activation activation, const Tensor& expert_ids,
                         const Rows& weights);

}  // namespace tilefuse
