// An activation with its gate and dropout, or their gradients, a short run of a row at a time.
#pragma once

#include "backends/cpu/kernels/math.h"
#include "backends/cpu/kernels/norm.h"

namespace tilefuse::TILEFUSE_ISA {

struct Activated {
  NormBundle value, slope;
};

/// Of x * sigmoid(inner), for an x within which nothing overflows and beyond which nothing changes.
TILEFUSE_INLINE Activated sigmoid_gated(const NormBundle& x, const NormBundle& inner,
                                        const NormBundle& x_times_inner_slope) {
  const NormBundle gate = sigmoid(inner);
  return {gated_by(x, gate), gate * (1.0F - gate).times_plus(x_times_inner_slope, 1.0F)};
}

template <Activation kKind>
TILEFUSE_INLINE Activated activated(const NormBundle& x) {
  const NormBundle near = x.within(100);
  if constexpr (kKind == Activation::kRelu) {
    return {x.at_least(0), NormBundle::of([&](int i) { return x[i] <= 0 ? Vec{} : broadcast(1); })};
  } else if constexpr (kKind == Activation::kSilu) {
    return sigmoid_gated(x, x, near);
  } else if constexpr (kKind == Activation::kGeluTanh) {
    return sigmoid_gated(x, near * polynomial(near * near, kGeluCubic, kGeluLinear),
                         near * polynomial(near * near, 3 * kGeluCubic, kGeluLinear));
  } else if constexpr (kKind == Activation::kGelu) {
    const NormBundle tail = normal_tail(x.negative_magnitude().at_least(kFarthestTail));
    const NormBundle density = exp_nonpositive(near * near * -0.5F) * 0.398942280F;
    return {gelu(x), near.times_plus(density, x.if_negative(tail, 1.0F - tail))};
  } else {
    return {x, 1.0F};
  }
}

inline constexpr Index kActivationRun = 512;

struct ActivationRun {
  alignas(kCacheLine) float x[kActivationRun];
  float factor[kActivationRun];
  float weight[kActivationRun];  ///< Of the result: dropout's factor, times its gradient.
};

/// Leaves the result or x's gradient in `x`, and the factor's gradient in `factor`.
template <Activation kKind>
[[gnu::flatten, gnu::noinline]] void activate_run(ActivationRun& run, Index count, bool backward) {
  for (Index i = 0; i < count; i += kNormStep) {
    const auto times = [&](const NormBundle& values) {
      return values * NormBundle::at(run.weight + i);
    };
    const NormBundle x = NormBundle::at(run.x + i);
    if (backward) {
      const Activated found = activated<kKind>(x);
      times(found.slope * NormBundle::at(run.factor + i)).store_at(run.x + i);
      times(found.value).store_at(run.factor + i);
    } else {
      times(activated<kKind>(x).value * NormBundle::at(run.factor + i)).store_at(run.x + i);
    }
  }
}

inline auto activator_for(Activation activation) {
  switch (activation) {
    case Activation::kRelu: return activate_run<Activation::kRelu>;
    case Activation::kGelu: return activate_run<Activation::kGelu>;
    case Activation::kGeluTanh: return activate_run<Activation::kGeluTanh>;
    case Activation::kSilu: return activate_run<Activation::kSilu>;
    default: return activate_run<Activation::kNone>;
  }
}

inline void activation(const ActivationProblem& problem, Range rows) {
  const auto activate = activator_for(problem.activation);
  const Index width = problem.x.width();
  ActivationRun run{};
  for (Index row = rows.begin; row < rows.end; ++row) {
    for (Index first = 0; first < width; first += kActivationRun) {
      const Index count = min_of(kActivationRun, width - first);
      const auto read = [&](const Rows& source, float* target) {
        if (!source) return fill(target, count, 1);
        widen(source.row(row).from(first), count, target);
        prefetch_span(source.row(min_of(row + 1, rows.end - 1)).from(first), count);
      };
      read(problem.x, run.x);
      read(problem.factor, run.factor);
      read(problem.d_out, run.weight);
      if (problem.dropout) drop(run.weight, {first, first + count}, problem.dropout, row);
      activate(run, count, static_cast<bool>(problem.d_out));
      narrow(run.x, count, problem.out.row(row).from(first));
      if (problem.d_factor) narrow(run.factor, count, problem.d_factor.row(row).from(first));
    }
  }
}

}  // namespace tilefuse::TILEFUSE_ISA
