// A row of logits is read once in each pass, in runs that stay in L1.
#pragma once

#include "backends/cpu/kernels/attention_rows.h"
#include "backends/cpu/kernels/math.h"

namespace tilefuse::TILEFUSE_ISA {

inline constexpr Index kLogitRun = 1024;

/// Calls `visit(the run's logits, its columns)`. They end in -inf up to a whole vector.
template <class Visit>
TILEFUSE_INLINE void for_each_logit_run(Span logits, Index width, const Visit& visit) {
  alignas(kCacheLine) float values[kLogitRun];
  for (Index first = 0; first < width; first += kLogitRun) {
    const Index count = min_of(kLogitRun, width - first);
    widen(logits.from(first), count, values);
    prefetch_span(logits.from(first + count), min_of(count, width - first - count));
    for (Index i = count; i < round_up(count, kLanes); ++i) values[i] = -kInfinity;
    visit(values, Range{first, first + count});
  }
}

[[gnu::flatten]] inline void find_loss(const CrossEntropyProblem& problem, Index row) {
  const Span logits = problem.logits.row(row);
  Denominator whole;
  for_each_logit_run(logits, problem.logits.width(), [&](float* values, Range columns) {
    const Index vectors = ceil_div(columns.size(), kLanes);
    Vec largest = load(values);
    for (Index i = 1; i < vectors; ++i) largest = max_or_second(largest, load(values + i * kLanes));
    const float most = max_lanes(largest);
    whole.add(
        {most, sum_lanes(exp_and_sum(values, vectors, kLanes, softmax_origin(broadcast(most))))});
  });
  const auto chosen =
      static_cast<float>(load_element(logits.at(problem.labels[row]), logits.dtype));
  const float log_sum = __builtin_logf(whole.sum);
  store_unaligned(problem.losses.row(row).data, whole.largest - chosen + log_sum);
  store_unaligned(problem.lse.row(row).data, whole.largest + log_sum);
}

[[gnu::flatten]] inline void find_d_logits(const CrossEntropyProblem& problem, Index row) {
  const auto lse = load_unaligned<float>(problem.lse.row(row).data);
  const auto d_loss = load_unaligned<float>(problem.losses.row(row).data);
  const Index label = problem.labels[row];
  for_each_logit_run(
      problem.logits.row(row), problem.logits.width(), [&](float* values, Range columns) {
        map_vectors(values, ceil_div(columns.size(), kLanes), kLanes,
                    [=](const auto& logits) { return exp_nonpositive(logits - lse) * d_loss; });
        if (label >= columns.begin && label < columns.end) values[label - columns.begin] -= d_loss;
        narrow(values, columns.size(), problem.d_logits.row(row).from(columns.begin));
      });
}

inline void cross_entropy(const CrossEntropyProblem& problem, Range rows) {
  for (Index row = rows.begin; row < rows.end; ++row) {
    if (problem.labels[row] >= 0) {
      problem.d_logits ? find_d_logits(problem, row) : find_loss(problem, row);
    } else if (problem.d_logits) {
      write_span(problem.d_logits.row(row), problem.logits.width(), [](Index) { return Vec{}; });
    } else {
      store_unaligned(problem.losses.row(row).data, 0.0F);
      store_unaligned(problem.lse.row(row).data, 0.0F);
    }
  }
}

}  // namespace tilefuse::TILEFUSE_ISA
