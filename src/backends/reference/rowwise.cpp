#include "backends/reference/rowwise.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace tilefuse::reference {
namespace {

const double kTanhScale = std::sqrt(2 / std::numbers::pi);
constexpr double kTanhCubic = 0.044715;

double normal_below(double x) { return std::erfc(-x / std::numbers::sqrt2) / 2; }
double gelu_tangent(double x) { return std::tanh(kTanhScale * (x + kTanhCubic * x * x * x)); }

double slope_of(Activation activation, double x) {
  if (activation == Activation::kNone) return 1;
  if (activation == Activation::kRelu || std::isinf(x)) return x <= 0 ? 0 : 1;
  if (activation == Activation::kGelu)
    return normal_below(x) + x * std::exp(-x * x / 2) / std::sqrt(2 * std::numbers::pi);
  if (activation == Activation::kSilu) return (1 + x / (1 + std::exp(x))) / (1 + std::exp(-x));
  const double tangent = gelu_tangent(x);
  return (1 + tangent + x * (1 - tangent * tangent) * kTanhScale * (1 + 3 * kTanhCubic * x * x)) /
         2;
}

double dropout_factor(const Dropout& dropout, Index row, Index i) {
  const std::uint64_t stream = substream(dropout.seed, row);
  const bool kept = draw<std::uint32_t>(stream, stream >> 32, i) >= dropout.threshold();
  return kept ? dropout.kept_factor() : 0;
}

Values input_of(const NormProblem& problem, Index row) {
  Values values = read(problem.x.row(row), problem.x.width());
  for (Index i = 0; problem.residual && i < std::ssize(values); ++i)
    values[i] = values[i] * dropout_factor(problem.dropout, row, i) + get(problem.residual, row, i);
  return values;
}

double mean_of(const Values& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

/// Centres them if the norm does, and returns what it divides them by.
double spread_of(const NormProblem& problem, Values& values) {
  const double mean = mean_of(values);
  for (double& value : values) value -= problem.centered ? mean : 0;
  return std::sqrt(dot(values, values) / static_cast<double>(values.size()) + problem.eps);
}

}  // namespace

double activate(Activation activation, double x) {
  if (activation == Activation::kNone) return x;
  if (x == kHidden) return 0;
  switch (activation) {
    case Activation::kRelu: return x < 0 ? 0 : x;
    case Activation::kGelu: return x * normal_below(x);
    case Activation::kGeluTanh: return x * (1 + gelu_tangent(x)) / 2;
    default: return x / (1 + std::exp(-x));
  }
}

Values normalized(const NormProblem& problem, Values values) {
  const double spread = spread_of(problem, values);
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
  for (Index row = 0; row < problem.x.count(); ++row) {
    const Values values = input_of(problem, row);
    if (problem.residual) write(problem.sum.row(row), values);
    write(problem.out.row(row), normalized(problem, values));
  }
}

void solve(const NormBackwardProblem& problem) {
  const NormProblem& forward = problem.forward;
  const Index width = forward.x.width();
  Values d_weight(width);
  Values d_bias(width);
  for (Index row = 0; row < forward.x.count(); ++row) {
    Values unit = input_of(forward, row);
    const double spread = spread_of(forward, unit);
    Values d = read(problem.d_out.row(row), width);
    for (Index i = 0; i < width; ++i) {
      unit[i] /= spread;
      d_weight[i] += d[i] * unit[i];
      d_bias[i] += d[i];
      d[i] *= get(forward.weight, 0, i);
    }
    const double mean = forward.centered ? mean_of(d) : 0;
    const double along = dot(d, unit) / static_cast<double>(width);
    for (Index i = 0; i < width; ++i)
      d[i] = (d[i] - mean - unit[i] * along) / spread + get(problem.d_sum, row, i);
    if (problem.d_residual) write(problem.d_residual.row(row), d);
    for (Index i = 0; i < width; ++i) d[i] *= dropout_factor(forward.dropout, row, i);
    write(problem.dx.row(row), d);
  }
  write(problem.d_parameters.row(0), d_weight);
  write(problem.d_parameters.row(1), d_bias);
}

void solve(const ActivationProblem& problem) {
  for (Index row = 0; row < problem.x.count(); ++row) {
    for (Index i = 0; i < problem.x.width(); ++i) {
      const double x = get(problem.x, row, i);
      const double factor = problem.factor ? get(problem.factor, row, i) : 1;
      const double weight = dropout_factor(problem.dropout, row, i) *
                            (problem.d_out ? get(problem.d_out, row, i) : 1);
      const double activated = activate(problem.activation, x);
      write(problem.out.row(row).from(i),
            {weight * factor * (problem.d_out ? slope_of(problem.activation, x) : activated)});
      if (problem.d_factor) write(problem.d_factor.row(row).from(i), {weight * activated});
    }
  }
}

void solve(const CrossEntropyProblem& problem) {
  for (Index row = 0; row < problem.logits.count(); ++row) {
    const Index label = problem.labels[row];
    Values d_logits(problem.logits.width());
    double lse = 0;
    if (label >= 0) {
      const Values logits = read(problem.logits.row(row), problem.logits.width());
      const double largest = std::ranges::max(logits);
      for (const double logit : logits) lse += std::exp(logit - largest);
      lse = largest + std::log(lse);
      for (Index i = 0; problem.d_logits && i < std::ssize(logits); ++i)
        d_logits[i] =
            (std::exp(logits[i] - lse) - (i == label ? 1 : 0)) * get(problem.losses, row, 0);
    }
    if (problem.d_logits) {
      write(problem.d_logits.row(row), d_logits);
      continue;
    }
    write(problem.losses.row(row), {label >= 0 ? lse - get(problem.logits, row, label) : 0});
    write(problem.lse.row(row), {lse});
  }
}

void solve(const RopeProblem& problem) {
  for (Index row = 0; row < problem.x.count(); ++row) {
    const Values x = read(problem.x.row(row), problem.x.width());
    write(problem.out.row(row), rotated(problem, row / problem.heads, x));
  }
}

}  // namespace tilefuse::reference
