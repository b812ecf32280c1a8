// Mixture of experts: routing, the fused layer, and its steps one by one. No token is dropped or
// padded. Index tensors are int32 or int64, and their contents are checked.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "tilefuse/linear.h"

namespace tilefuse {

inline constexpr std::int64_t kMaxExperts = std::int64_t{1} << 20;

enum class Scoring : std::uint8_t { kSoftmax, kSigmoid };

struct RouteOptions {
  Scoring scoring = Scoring::kSoftmax;
  /// Divides a token's weights by their sum.
  bool normalize = true;
  /// Multiplies the weights, last.
  double scale = 1;
  /// [experts]: added to the scores to choose experts, but not to their weights.
  std::optional<Tensor> correction_bias = {};
  /// The experts form this many equal runs, and a token chooses within its `top_groups` best. A run
  /// is as good as its best score or, with a correction bias, as the sum of its best two.
  std::int64_t groups = 1;
  std::int64_t top_groups = 1;
};

/// The shape of moe_route()'s results.
TILEFUSE_API Dims route_shape(const Tensor& logits, std::int64_t top_k);

/// From logits [..., experts], the best experts of each token, best first, and their weights. Both
/// results are [..., top_k], and `weights` may have any floating-point type. Ties go to the lower
/// id. A token with a NaN score gets distinct ids in range, and NaN weights.
TILEFUSE_API void moe_route(const Tensor& logits, const Tensor& weights, const Tensor& expert_ids,
                            const RouteOptions& options = {}, const Context& context = {});

/// An expert that every token takes: gate_up [2 * hidden, in] and down [out, hidden].
struct SharedExpert {
  Weight gate_up, down;
  /// One for each token. Default: ones.
  std::optional<Tensor> weights = {};
};

struct MoeOptions {
  Activation activation = Activation::kSilu;  ///< Not one of the gated kinds.
  std::optional<SharedExpert> shared = {};
  std::optional<Tensor> residual = {};  ///< Added last; may be the output itself.
};

/// Checks x and down, and returns the shape of `out`.
TILEFUSE_API Dims moe_shape(const Tensor& x, const Weight& down);

/// For x [..., in], the weighted sum of down[e](activation(gate[e](x)) * up[e](x)) over each
/// token's experts. `expert_ids` and `weights` are [..., top_k]; gate_up is
/// [experts, 2 * hidden, in], the gate first; down is [experts, out, hidden].
TILEFUSE_API void moe(const Tensor& x, const Tensor& expert_ids, const Tensor& weights,
                      const Weight& gate_up, const Weight& down, const Tensor& out,
                      const MoeOptions& options = {}, const Context& context = {});

struct Permuted {
  Tensor rows;     ///< [tokens * top_k, in]: by expert, and within one by token.
  Tensor offsets;  ///< [experts + 1]: 0, then where each expert's rows end.
  Tensor places;   ///< Like expert_ids: the row that each choice went to.
};

/// Tensors without data, of the types and shapes that moe_permute() writes.
TILEFUSE_API Permuted permuted_like(const Tensor& x, const Tensor& expert_ids,
                                    std::int64_t experts);

/// Copies each token of x once for each of its experts.
TILEFUSE_API void moe_permute(const Tensor& x, const Tensor& expert_ids, const Permuted& out,
                              const Context& context = {});

struct GroupedLinearOptions {
  std::optional<Tensor> bias = {};  ///< [groups, out]
  Activation activation = Activation::kNone;
  /// Called on the caller's thread for every group in order, empty ones too, as soon as its rows
  /// [begin, end) of `out` are final. If it throws, the later groups stay unwritten.
  std::function<void(std::int64_t group, std::int64_t begin, std::int64_t end)> on_group = {};
};

/// Checks x and weight, and returns the shape of `out`.
TILEFUSE_API Dims grouped_linear_shape(const Tensor& x, const Weight& weight,
                                       const GroupedLinearOptions& options = {});

/// linear() with weight[g] for rows offsets[g] to offsets[g + 1] of x [rows, in].
TILEFUSE_API void grouped_linear(const Tensor& x, const Weight& weight, const Tensor& offsets,
                                 const Tensor& out, const GroupedLinearOptions& options = {},
                                 const Context& context = {});

/// Checks rows and places, and returns the shape of `out`.
TILEFUSE_API Dims combine_shape(const Tensor& rows, const Tensor& places);

/// out[token] = residual[token] + the sum over k of weights[token, k] * rows[places[token, k]]
TILEFUSE_API void moe_combine(const Tensor& rows, const Tensor& places, const Tensor& weights,
                              const Tensor& out, const std::optional<Tensor>& residual = {},
                              const Context& context = {});

}  // namespace tilefuse
