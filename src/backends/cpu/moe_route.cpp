// Choosing experts. It is a thousandth of an expert layer's time, so it is scalar and in float64:
// the choice is then the same on every instruction set.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "backends/cpu/cpu_backend.h"
#include "backends/cpu/scratch.h"
#include "core/scalar.h"
#include "schedule/rowwise.h"

namespace tilefuse {
namespace {

constexpr double kLowest = -std::numeric_limits<double>::infinity();

/// Brings the `count` ids with the largest keys to the front, best first.
void rank(std::span<Index> ids, Index count, const double* keys) {
  std::ranges::partial_sort(ids, ids.begin() + count, [=](Index a, Index b) {
    return keys[a] != keys[b] ? keys[a] > keys[b] : a < b;
  });
}

class Router {
 public:
  static constexpr Index kFloatsPerExpert = 10;

  Router(const RouteProblem& problem, float* scratch)
      : problem_(problem),
        experts_(problem.logits.width()),
        logits_(reinterpret_cast<double*>(scratch)),
        keys_(logits_ + experts_),
        group_keys_(keys_ + experts_),
        ids_(reinterpret_cast<Index*>(group_keys_ + experts_)),
        group_ids_(ids_ + experts_) {}

  void route(Index token) {
    read(problem_.logits.row(token));
    make_keys();
    const Index top_k = problem_.ids.width();
    rank(candidates(), top_k, keys_);
    double total = problem_.normalize ? 0 : 1;
    for (Index k = 0; k < top_k; ++k) {
      keys_[k] = score(ids_[k]);
      if (problem_.normalize) total += keys_[k];
    }
    const double factor = has_nan_ ? std::nan("") : problem_.scale / (total > 0 ? total : 1);
    const Span weights = problem_.weights.row(token);
    const Span ids = problem_.ids.row(token);
    for (Index k = 0; k < top_k; ++k) {
      store_element(weights.at(k), weights.dtype, keys_[k] * factor);
      store_index(ids.at(k), ids.dtype, ids_[k]);
    }
  }

 private:
  /// NaN ranks last.
  double ordered(double value) {
    has_nan_ = has_nan_ || std::isnan(value);
    return std::isnan(value) ? kLowest : value;
  }

  void read(Span logits) {
    has_nan_ = false;
    for (Index e = 0; e < experts_; ++e)
      logits_[e] = ordered(load_element(logits.at(e), logits.dtype));
    largest_ = *std::max_element(logits_, logits_ + experts_);
    denominator_ = 1;
    // Normalizing would cancel the denominator.
    if (problem_.sigmoid || (problem_.normalize && !problem_.bias)) return;
    double sum = 0;
    for (Index e = 0; e < experts_; ++e) sum += score(e);
    denominator_ = std::max(sum, 1.0);
  }

  double score(Index expert) const {
    const double logit = logits_[expert];
    if (problem_.sigmoid) return 1 / (1 + std::exp(-logit));
    if (logit == kLowest) return 0;
    return (logit == largest_ ? 1 : std::exp(logit - largest_)) / denominator_;
  }

  /// Logits have the order of the scores, and keep it where those saturate.
  void make_keys() {
    const Span bias = problem_.bias ? problem_.bias.row(0) : Span{};
    for (Index e = 0; e < experts_; ++e) {
      keys_[e] =
          problem_.bias ? ordered(score(e) + load_element(bias.at(e), bias.dtype)) : logits_[e];
    }
  }

  std::span<Index> candidates() {
    const Index size = experts_ / problem_.groups;
    std::iota(group_ids_, group_ids_ + problem_.groups, 0);
    if (problem_.top_groups < problem_.groups) {
      for (Index group = 0; group < problem_.groups; ++group) {
        std::iota(ids_, ids_ + size, group * size);
        const bool takes_two = problem_.bias && size > 1;
        rank({ids_, ids_ + size}, takes_two ? 2 : 1, keys_);
        group_keys_[group] = ordered(keys_[ids_[0]] + (takes_two ? keys_[ids_[1]] : 0));
      }
      rank({group_ids_, group_ids_ + problem_.groups}, problem_.top_groups, group_keys_);
    }
    for (Index i = 0; i < problem_.top_groups; ++i)
      std::iota(ids_ + i * size, ids_ + (i + 1) * size, group_ids_[i] * size);
    return {ids_, ids_ + problem_.top_groups * size};
  }

  const RouteProblem& problem_;
  const Index experts_;
  double* const logits_;
  double* const keys_;
  double* const group_keys_;
  Index* const ids_;
  Index* const group_ids_;
  double largest_ = 0;
  double denominator_ = 1;
  bool has_nan_ = false;
};

}  // namespace

void CpuBackend::run(const RouteProblem& problem, const Resources& resources) const {
  constexpr Index kBytesLikeAnExpert = 256;
  const Index tokens = problem.logits.count();
  const Index experts = problem.logits.width();
  if (tokens == 0 || problem.ids.width() == 0) return;
  const Split split = plan_rowwise(tokens, experts * kBytesLikeAnExpert, machine(resources)).split;
  const Scratch scratch(0, experts * Router::kFloatsPerExpert, split.workers);
  run_tasks(resources.executor, split, tokens, [&](Range run, int worker) {
    Router router(problem, scratch.of(worker));
    for (Index token = run.begin; token < run.end; ++token) router.route(token);
  });
}

}  // namespace tilefuse
