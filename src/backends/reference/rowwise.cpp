#include "backends/reference/rowwise.h"

#include <cmath>

namespace tilefuse::reference {

Values normalized(const NormProblem& problem, Values values) {
  const auto count = static_cast<double>(values.size());
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
  for (double& value : values) value -= problem.centered ? mean : 0;
  const double spread = std::sqrt(dot(values, values) / count + problem.eps);
  for (Index i = 0; i < std::ssize(values); ++i) {
    const double weight = problem.weight_offset + get(problem.weight, 0, i);
    values[i] = values[i] / spread * weight + get(problem.bias, 0, i);
  }
  return values;
}

Values rotated(const RopeProblem& problem, Index token, const Values& x) {
  Values out = x;
  for (Index pair = 0; pair < problem.pairs; ++pair) {
    const Index one = problem.interleaved ? 2 * pair : pair;
    const Index other = one + (problem.interleaved ? 1 : problem.pairs);
    const double angle = get(problem.positions, token, 0) * get(problem.inv_freq, 0, pair);
    const auto cos = [&](Index i) {
      return problem.cos ? get(problem.cos, token, i) : std::cos(angle);
    };
    const auto sin = [&](Index i) {
      return problem.sin ? get(problem.sin, token, i) : std::sin(angle);
    };
    out[one] = x[one] * cos(one) - x[other] * sin(one);
    out[other] = x[other] * cos(other) + x[one] * sin(other);
  }
  return out;
}

void solve(const NormProblem& problem) {
  const Dropout& dropout = problem.dropout;
  for (Index row = 0; row < problem.x.count(); ++row) {
    Values values = read(problem.x.row(row), problem.x.width());
    if (problem.residual) {
      const std::uint64_t stream = substream(dropout.seed, row);
      for (Index i = 0; i < std::ssize(values); ++i) {
        const bool kept = draw<std::uint32_t>(stream, stream >> 32, i) >= dropout.threshold();
        values[i] = values[i] * (kept ? dropout.kept_factor() : 0) + get(problem.residual, row, i);
      }
      write(problem.sum.row(row), values);
    }
    write(problem.out.row(row), normalized(problem, values));
  }
}

void solve(const RopeProblem& problem) {
  for (Index row = 0; row < problem.x.count(); ++row) {
    const Values x = read(problem.x.row(row), problem.x.width());
    write(problem.out.row(row), rotated(problem, row / problem.heads, x));
  }
}

}  // namespace tilefuse::reference
