// Validated matrix products: an input with its prologue, and products with their epilogues. Linear
// layers, gates, and Q, K and V in one pass are all this problem.
#pragma once

#include "problem/norm.h"
#include "problem/rope.h"
#include "problem/sequence.h"
#include "problem/summation.h"
#include "problem/weight.h"
#include "tilefuse/linear.h"

namespace tilefuse {

/// The rows that products multiply: x and `more` side by side, then normalised.
struct Input {
  Rows x;
  std::span<const Rows> more = {};
  const NormProblem* norm = nullptr;  ///< Without rows of its own.
  /// What the rows may be rounded to on their way to the product.
  DType precision = DType::kFloat32;
  Summation summation = Summation::kFastest;

  static Input of(const Rows& x) { return {.x = x, .precision = x.dtype()}; }
  /// The input of the next product of a fused operator.
  Input followed_by(const Rows& next) const {
    return {.x = next, .precision = next.dtype(), .summation = summation};
  }

  Index width() const;
  Index nbytes() const;
};

struct RowAffine {
  float scale, shift;
};

/// scale * (x weight^T + bias) + residual, from `first_column` of all four on.
struct Term {
  WeightView weight;
  Rows bias = {};
  Rows residual = {};
  Index first_column = 0;
  Span scale = {};
  const RowAffine* row_affine = nullptr;  ///< One for each row, in place of scale and bias.
};

inline bool is_gated(Activation activation) {
  return activation == Activation::kSwiglu || activation == Activation::kGeglu;
}

/// Where a result goes that is cut into heads.
struct HeadOutput {
  HeadTensor values;
  HeadTensor scales = {};  ///< For int8.
  Index heads = 0;
  Index dim = 0;
  /// Rows fill one batch of this many tokens after another...
  Index tokens = 1;
  /// ...unless each has a slot. One with a negative page is not written.
  const Slot* slots = nullptr;
  bool rotates = false;
  /// An RMSNorm of each head, before it rotates. Only for heads that do.
  const NormProblem* norm = nullptr;

  TILEFUSE_INLINE Slot slot_of(Index row) const {
    return slots != nullptr ? slots[row] : Slot{row / tokens, row % tokens};
  }
};

/// activation(term), times `factor` if gated.
struct Product {
  Term term;
  Activation activation = Activation::kNone;  ///< Never one of the gated kinds.
  bool gated = false;
  Term factor = {};
  Rows out = {};
  const HeadOutput* heads = nullptr;  ///< In place of `out`.

  /// With `width` outputs. A gated kind of activation splits the columns of `whole` in two.
  static Product of(const Term& whole, Activation activation, Index width);

  TILEFUSE_INLINE Index width() const {
    return heads != nullptr ? heads->heads * heads->dim : out.width();
  }

  template <class Visit>
  void for_each_term(const Visit& visit) const {
    visit(term);
    if (gated) visit(factor);
  }
};

inline constexpr int kMaxProducts = 3;

/// Products that share their input.
struct LinearProblem {
  Input input;
  int count = 1;
  Product products[kMaxProducts];
  /// For heads that rotate: a token for each row, and no rows of its own.
  const RopeProblem* rotation = nullptr;

  Index rows() const { return input.x.count(); }
  std::span<const Product> all() const { return std::span(products).first(count); }
};

/// All that a planner needs to know of a linear problem.
struct LinearShape {
  Index rows = 0;
  Index columns = 0;                          ///< Of all outputs together.
  Index depth = 0;                            ///< In 32-bit words as they are multiplied.
  WeightLayout layout = WeightLayout::kRows;  ///< If they differ, the first in WeightLayout.
  bool gated = false;
  bool decodes = true;   ///< Whether weights must be converted before they are multiplied.
  bool integer = false;  ///< Whether any weight is multiplied as integers.
  Index head_size = 0;   ///< Of heads that a block must hold whole.
  Summation summation = Summation::kFastest;

  bool operator==(const LinearShape& other) const = default;
};

/// `paired`: x and the weights are to be multiplied as pairs of bfloat16, not as float32.
LinearShape shape_of(const LinearProblem& problem, bool paired);

/// Whether all of the product's weights are stored as this type.
bool has_weights_of(const Product& product, DType dtype);

/// down(up(input)). The back end finds room for the hidden values, which is why `up.out` is empty.
struct FfnProblem {
  Input input;
  Index hidden = 0;
  Product up;
  Product down;
};

void add_cost(Cost& cost, const Product& product, Index rows, Index columns, Index depth);
Cost cost_of(const LinearProblem& problem);
Cost cost_of(const FfnProblem& problem);

}  // namespace tilefuse
