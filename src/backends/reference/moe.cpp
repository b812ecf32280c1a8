#include "backends/reference/moe.h"

#include <algorithm>
#include <cmath>

#include "backends/reference/products.h"

namespace tilefuse::reference {
namespace {

Values scores_of(Values logits, bool sigmoid) {
  const double largest = std::ranges::max(logits);
  double sum = 0;
  for (double& value : logits) {
    if (sigmoid) {
      value = 1 / (1 + std::exp(-value));
    } else {
      sum += value = value == kHidden ? 0 : std::exp(value == largest ? 0 : value - largest);
    }
  }
  for (double& value : logits) value /= sum > 0 ? sum : 1;
  return logits;
}

std::vector<Index> best_first(const Values& keys) {
  std::vector<Index> order(keys.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](Index i) { return keys[i]; });
  return order;
}

/// Returns whether there was any.
bool hide_nan(Values& values) {
  const auto is_nan = [](double value) { return std::isnan(value); };
  const bool found = std::ranges::any_of(values, is_nan);
  std::ranges::replace_if(values, is_nan, kHidden);
  return found;
}

void route(const RouteProblem& problem, Index token) {
  const Index size = problem.logits.width() / problem.groups;
  Values keys = read(problem.logits.row(token), problem.logits.width());
  bool has_nan = hide_nan(keys);
  const Values scores = scores_of(keys, problem.sigmoid);
  for (Index e = 0; problem.bias && e < std::ssize(keys); ++e)
    keys[e] = scores[e] + get(problem.bias, 0, e);
  has_nan |= hide_nan(keys);

  Values group_keys(problem.groups);
  for (Index group = 0; problem.top_groups < problem.groups && group < problem.groups; ++group) {
    Values run(keys.begin() + group * size, keys.begin() + (group + 1) * size);
    std::ranges::sort(run, std::greater());
    group_keys[group] = run[0] + (problem.bias && size > 1 ? run[1] : 0);
  }
  has_nan |= hide_nan(group_keys);
  std::vector<Index> groups = best_first(group_keys);
  groups.resize(problem.top_groups);
  std::vector<Index> ids = best_first(keys);
  std::erase_if(ids, [&](Index id) { return std::ranges::count(groups, id / size) == 0; });
  ids.resize(problem.ids.width());

  double total = 0;
  for (const Index id : ids) total += scores[id];
  Values weights;
  for (const Index id : ids) {
    store_index(problem.ids.row(token).at(std::ssize(weights)), problem.ids.dtype(), id);
    const double share = problem.normalize && total > 0 ? scores[id] / total : scores[id];
    weights.push_back(has_nan ? std::nan("") : share * problem.scale);
  }
  write(problem.weights.row(token), weights);
}

void add(Values& sums, const Values& values, double weight) {
  for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += weight * values[i];
}

Values first_term(const Rows& residual, Index row, Index width) {
  return residual ? read(residual.row(row), width) : Values(width);
}

}  // namespace

void solve(const RouteProblem& problem) {
  for (Index token = 0; problem.ids.width() > 0 && token < problem.logits.count(); ++token)
    route(problem, token);
}

void solve(const GroupedProblem& problem) {
  for (const Group& group : problem.groups) {
    const Product product = problem.product.of(group.matrix);
    for (Index row = group.rows.begin; row < group.rows.end; ++row) {
      write(product.out.row(row),
            multiply(product, read_input(problem.input, row), row, product.width()));
    }
  }
}

void solve(const CombineProblem& problem) {
  const Index width = problem.out.width();
  for (Index row = 0; row < problem.out.count(); ++row) {
    Values sums = first_term(problem.residual, row, width);
    for (Index k = 0; k < problem.terms; ++k) {
      add(sums, read(problem.rows.row(row * problem.terms + k), width),
          problem.weights ? get(problem.weights, row, k) : 1);
    }
    write(problem.out.row(row), sums);
  }
}

void solve(const MoeProblem& problem) {
  const Index width = problem.out.width();
  std::vector<Values> sums;
  sums.reserve(problem.out.count());
  for (Index token = 0; token < problem.out.count(); ++token)
    sums.push_back(first_term(problem.residual, token, width));
  for (const ExpertSet& set : problem.sets) {
    for (const Group& group : set.groups) {
      for (Index row = group.rows.begin; row < group.rows.end; ++row) {
        const Values x = read_input(problem.input, set.tokens[row]);
        const Values hidden = multiply(set.up.of(group.matrix), x, row, set.hidden);
        add(sums[set.tokens[row]], multiply(set.down.of(group.matrix), hidden, row, width),
            set.weights[row]);
      }
    }
  }
  for (Index token = 0; token < problem.out.count(); ++token)
    write(problem.out.row(token), sums[token]);
}

}  // namespace tilefuse::reference
