#include "problem/moe.h"

namespace tilefuse {

Product GroupedProduct::of(Index matrix) const {
  Product product = first;
  for (Term* term : {&product.term, &product.factor}) {
    if (term->weight.data != nullptr) term->weight.data += matrix * matrix_bytes;
    term->bias = term->bias.slice({matrix, matrix + 1});
  }
  return product;
}

Cost cost_of(const RouteProblem& problem) {
  return {4 * problem.logits.count() * problem.logits.width(),
          problem.logits.nbytes() + problem.bias.nbytes() + problem.weights.nbytes() +
              problem.ids.nbytes()};
}

Cost cost_of(const GroupedProblem& problem) {
  Cost cost;
  for (const Group& group : problem.groups) {
    Product product = problem.product.first;
    product.out = product.out.slice(group.rows);
    cost.bytes += problem.input.x.slice(group.rows).nbytes();
    add_cost(cost, product, group.rows.size(), product.width(), problem.input.width());
  }
  return cost;
}

Cost cost_of(const CombineProblem& problem) {
  return {problem.weights ? 2 * problem.rows.count() * problem.rows.width() : 0,
          problem.rows.nbytes() + problem.weights.nbytes() + problem.residual.nbytes() +
              problem.out.nbytes()};
}

Cost cost_of(const MoeProblem& problem) {
  Cost cost{0, problem.input.nbytes() + problem.residual.nbytes() + problem.out.nbytes()};
  for (const ExpertSet& set : problem.sets) {
    for (const Group& group : set.groups) {
      add_cost(cost, set.up.first, group.rows.size(), set.hidden, problem.input.width());
      add_cost(cost, set.down.first, group.rows.size(), problem.out.width(), set.hidden);
    }
  }
  return cost;
}

}  // namespace tilefuse
