#include "problem/linear.h"

#include <algorithm>
#include <numeric>

namespace tilefuse {

void add_cost(Cost& cost, const Product& product, Index rows, Index columns, Index depth) {
  product.for_each_term([&](const Term& term) {
    const WeightView& weight = term.weight;
    cost.flops += 2 * rows * columns * depth;
    cost.bytes += weight.format != nullptr ? columns * weight.panel_stride / kPanelColumns
                                           : columns * depth * weight.element_bytes;
    if (term.bias) cost.bytes += columns * dtype_size(term.bias.dtype());
    if (term.residual) cost.bytes += rows * columns * dtype_size(term.residual.dtype());
  });
  cost.bytes += product.heads != nullptr
                    ? rows * columns * dtype_size(product.heads->values.first.dtype)
                    : product.out.nbytes();
}

Index Input::width() const {
  Index total = x.width();
  for (const Rows& part : more) total += part.width();
  return total;
}

Index Input::nbytes() const { return x.count() * width() * dtype_size(x.dtype()); }

Product Product::of(const Term& whole, Activation activation, Index width) {
  Product product{.term = whole, .activation = activation};
  if (is_gated(activation)) {
    product.activation = activation == Activation::kSwiglu ? Activation::kSilu : Activation::kGelu;
    product.gated = true;
    product.factor = whole;
    product.factor.first_column += width;
  }
  return product;
}

bool has_weights_of(const Product& product, DType dtype) {
  bool all = true;
  product.for_each_term([&](const Term& term) { all = all && term.weight.dtype == dtype; });
  return all;
}

LinearShape shape_of(const LinearProblem& problem, bool paired) {
  LinearShape shape{.rows = problem.rows(),
                    .depth = ceil_div(problem.input.width(), paired ? 2 : 1),
                    .layout = WeightLayout::kPatches,
                    .decodes = false,
                    .summation = problem.input.summation};
  for (const Product& product : problem.all()) {
    shape.columns += product.width();
    shape.gated = shape.gated || product.gated;
    shape.decodes = shape.decodes || !(paired || has_weights_of(product, DType::kFloat32));
    product.for_each_term([&](const Term& term) {
      shape.layout = std::min(shape.layout, term.weight.layout);
      shape.integer = shape.integer || term.weight.is_integer();
    });
    const HeadOutput* heads = product.heads;
    if (heads != nullptr && heads->dim > 0 && (heads->rotates || heads->scales)) {
      shape.head_size = std::lcm(max_of(shape.head_size, 1), heads->dim);
    }
  }
  return shape;
}

Cost cost_of(const LinearProblem& problem) {
  Cost cost{0, problem.input.nbytes()};
  for (const Product& product : problem.all()) {
    add_cost(cost, product, problem.rows(), product.width(), problem.input.width());
  }
  return cost;
}

Cost cost_of(const FfnProblem& problem) {
  const Index rows = problem.input.x.count();
  Cost cost{0, problem.input.nbytes()};
  add_cost(cost, problem.up, rows, problem.hidden, problem.input.width());
  add_cost(cost, problem.down, rows, problem.down.width(), problem.hidden);
  return cost;
}

}  // namespace tilefuse
