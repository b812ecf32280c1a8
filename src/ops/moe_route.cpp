#include <cmath>

#include "ops/dispatch.h"
#include "ops/moe.h"

namespace tilefuse {
namespace {

void check_groups(const Checks& checks, const RouteOptions& options, Index experts, Index top_k) {
  if (options.groups < 1 || experts % options.groups != 0 || options.groups > max_of(experts, 1))
    checks.fail("groups is ", options.groups, "; expected a divisor of the ", experts, " experts");
  if (options.top_groups < 1 || options.top_groups > options.groups)
    checks.fail("top_groups is ", options.top_groups, "; expected 1 to ", options.groups);
  const Index within = experts / options.groups * options.top_groups;
  if (top_k > within) {
    checks.fail("top_k is ", top_k, "; expected at most ", within, ", the experts in ",
                options.top_groups, " of ", options.groups, " groups");
  }
}

}  // namespace

Dims route_shape(const Tensor& logits, std::int64_t top_k) {
  const Checks checks("moe_route");
  checks.floating({"logits", logits});
  checks.rank({"logits", logits}, 1, kMaxRank, "[..., experts]");
  const Index experts = logits.shape.back();
  if (experts > kMaxExperts) checks.fail("logits has ", experts, " experts; at most 2^20");
  if (top_k < 0 || top_k > experts)
    checks.fail("top_k is ", top_k, "; expected 0 to ", experts, ", the experts that logits has");
  return with_width(logits.shape, top_k);
}

void moe_route(const Tensor& logits, const Tensor& weights, const Tensor& expert_ids,
               const RouteOptions& options, const Context& context) {
  const Checks checks("moe_route");
  const Argument ids{"expert_ids", expert_ids};
  const Argument bias{"correction_bias", options.correction_bias};
  checks.integral(ids);
  checks.rank(ids, 1, kMaxRank, "[..., top_k]");
  const Dims shape = route_shape(logits, expert_ids.shape.back());
  checks.shape(ids, shape, "one row for each token of logits");
  checks.floating({"weights", weights});
  checks.shape({"weights", weights}, shape, "like expert_ids");
  checks.floating(bias);
  checks.shape(bias, {logits.shape.back()}, "one value for each expert");
  check_groups(checks, options, logits.shape.back(), shape.back());
  if (!std::isfinite(options.scale))
    checks.fail("scale is ", options.scale, "; expected a finite number");
  checks.writable({"weights", weights}, {ids, {"logits", logits}, bias});
  checks.writable(ids, {{"logits", logits}, bias});
  dispatch("moe_route",
           RouteProblem{.logits = Rows(logits),
                        .bias = rows_of(options.correction_bias),
                        .weights = Rows(weights),
                        .ids = Rows(expert_ids),
                        .sigmoid = options.scoring == Scoring::kSigmoid,
                        .normalize = options.normalize,
                        .scale = options.scale,
                        .groups = options.groups,
                        .top_groups = options.top_groups},
           context);
}

}  // namespace tilefuse
