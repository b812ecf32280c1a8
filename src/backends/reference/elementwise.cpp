#include "backends/reference/elementwise.h"

#include <algorithm>
#include <cmath>

#include "backends/reference/values.h"

namespace tilefuse::reference {
namespace {

double applied(const ElementwiseProblem& problem, double a, double b) {
  switch (problem.function) {
    case Function::kAdd: return a + b;
    case Function::kSub: return a - b;
    case Function::kMul: return a * b;
    case Function::kDiv: return a / b;
    case Function::kPow: return std::pow(a, problem.number);
    case Function::kTanh: return std::tanh(a);
    case Function::kSigmoid: return 1 / (1 + std::exp(-a));
    case Function::kRound: return std::nearbyint(a);
    case Function::kClamp:
      return std::min<double>(std::max<double>(a, problem.number), problem.limit);
    case Function::kNot: return a == 0 ? 1 : 0;
    case Function::kFill: return b != 0 ? problem.number : a;
    default: return a;
  }
}

Values of_whole_row(Function function, Values values) {
  const auto sum = [&] { return std::accumulate(values.begin(), values.end(), 0.0); };
  const auto count = static_cast<double>(values.size());
  if (function == Function::kMean) return {sum() / count};
  if (function == Function::kVariance) {
    const double mean = sum() / count;
    for (double& value : values) value -= mean;
    return {dot(values, values) / count};
  }
  double largest = kHidden;
  for (const double value : values) largest = std::max(largest, value);
  for (double& value : values) value = std::exp(value - (largest == kHidden ? 0 : largest));
  const double total = sum();
  for (double& value : values)
    value = total == 0 && function == Function::kSafeSoftmax ? 0 : value / total;
  return values;
}

void put(Span place, double value) {
  if (place.dtype == DType::kBool) {
    *place.data = std::byte{value != 0};
  } else if (place.dtype == DType::kInt8) {
    const double within = std::isnan(value) ? 0 : std::clamp(value, -128.0, 127.0);
    store_unaligned(place.data, static_cast<std::int8_t>(within));
  } else {
    write(place, {value});
  }
}

}  // namespace

void solve(const ElementwiseProblem& problem) {
  for (Index row = 0; row < problem.out.count(); ++row) {
    Values values = read(problem.a.row(row), problem.a.width());
    if (problem.takes_whole_rows()) values = of_whole_row(problem.function, values);
    for (Index i = 0; i < std::ssize(values); ++i)
      put(problem.out.row(row).from(i), applied(problem, values[i], get(problem.b, row, i)));
  }
}

}  // namespace tilefuse::reference
