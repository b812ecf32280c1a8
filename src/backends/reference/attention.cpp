#include "backends/reference/attention.h"

#include <algorithm>
#include <cmath>

#include "backends/reference/values.h"

namespace tilefuse::reference {
namespace {

struct Query {
  const AttentionProblem& problem;
  Sequence sequence;
  Index head;
  Index token;

  Span in(const HeadTensor& tensor) const {
    return tensor.row(sequence.batch, head, sequence.first_query + token);
  }
  Index distance_to(Index position) const { return position - sequence.position - token; }

  bool reaches(Index position) const {
    const Reach reach = problem.shape.reach;
    return -reach.left <= distance_to(position) && distance_to(position) <= reach.right;
  }

  Values stored(const HeadTensor& tensor, const HeadTensor& scale, Index position,
                Index width) const {
    const Slot slot = problem.store.slot_of(sequence, position);
    const Index kv_head = head / problem.shape.group;
    Values values = read(tensor.row(slot.page, kv_head, slot.token), width);
    for (double& value : values)
      value *= scale ? get(scale.row(slot.page, kv_head, slot.token), 0) : 1;
    return values;
  }

  double product(Index position) const {
    const Index dim = problem.shape.dim;
    return dot(read(in(problem.q), dim),
               stored(problem.store.k, problem.store.k_scale, position, dim));
  }

  double score(Index position) const {
    const HeadTensor& mask = problem.mask;
    double bias =
        mask ? get(mask.row(sequence.batch, head, sequence.first_token + token), position) : 0;
    if (mask && mask.first.dtype == DType::kBool) bias = bias != 0 ? 0 : kHidden;
    if (bias == kHidden || !reaches(position)) return kHidden;
    double total = problem.scale * product(position);
    if (problem.softcap != 0) total = problem.softcap * std::tanh(total / problem.softcap);
    if (problem.slopes) total -= get(in(problem.slopes), 0) * std::fabs(distance_to(position));
    return total + bias;
  }

  double dropout_factor(Index position) const {
    const std::uint64_t stream = problem.dropout_stream(sequence, head, token);
    const auto drawn = draw<std::uint32_t>(stream, stream >> 32, position);
    return drawn < problem.dropout.threshold() ? 0 : problem.dropout.kept_factor();
  }
};

/// Replaces logits by their softmax, and returns the log of its denominator.
double softmax(Values& logits) {
  double largest = kHidden;
  for (const double logit : logits) largest = std::max(largest, logit);
  double sum = 0;
  for (double& logit : logits) {
    logit = logit == kHidden ? 0 : std::exp(logit - largest);
    sum += logit;
  }
  for (double& weight : logits) weight = sum == 0 ? 0 : weight / sum;
  return largest + std::log(sum);
}

void add_times(Values& total, double weight, const Values& values) {
  for (Index i = 0; i < std::ssize(total); ++i) total[i] += weight * values[i];
}

/// Where the weights have one more than the scores, that is the sink's.
struct Attended {
  Values scores, weights, out;
  double lse;
};

Attended attend(const Query& query) {
  const AttentionProblem& problem = query.problem;
  const Sequence& sequence = query.sequence;
  Values scores(sequence.kv_len);
  for (Index key = 0; key < sequence.kv_len; ++key)
    scores[key] = query.score(sequence.position_of(key));
  Values weights = scores;
  if (problem.sinks && !sequence.is_padding) weights.push_back(get(query.in(problem.sinks), 0));
  const double lse = softmax(weights);
  Values out(problem.shape.value_dim);
  for (Index key = 0; key < sequence.kv_len; ++key) {
    if (scores[key] == kHidden) continue;
    const Index position = sequence.position_of(key);
    add_times(out, weights[key] * query.dropout_factor(position),
              query.stored(problem.store.v, problem.store.v_scale, position, std::ssize(out)));
  }
  return {scores, weights, out, lse};
}

void add_to(Span place, Index i, double value) { write(place.from(i), {get(place, i) + value}); }

/// Writes the query's own gradient, and adds to those of its keys and values, by position.
void differentiate(const AttentionBackwardProblem& backward, const Query& query,
                   std::vector<Values>& dk, std::vector<Values>& dv) {
  const AttentionProblem& problem = query.problem;
  const Sequence& sequence = query.sequence;
  const Attended found = attend(query);
  const Values q = read(query.in(problem.q), problem.shape.dim);
  const Values d_out = read(query.in(backward.d_out), problem.shape.value_dim);
  // As the kernels do, from the result as it was stored.
  const double delta = dot(d_out, read(query.in(problem.out), std::ssize(d_out))) -
                       (backward.d_lse ? get(query.in(backward.d_lse), 0) : 0);
  Values dq(q.size());
  for (Index key = 0; key < sequence.kv_len; ++key) {
    if (found.scores[key] == kHidden) continue;
    const Index position = sequence.position_of(key);
    const double kept = found.weights[key] * query.dropout_factor(position);
    const Values v = query.stored(problem.store.v, {}, position, std::ssize(d_out));
    double d_score = kept * dot(d_out, v) - found.weights[key] * delta;
    add_times(dv[position], kept, d_out);
    if (backward.d_mask) {
      add_to(backward.d_mask.row(sequence.batch, query.head, sequence.first_token + query.token),
             position, d_score);
    }
    if (backward.d_slopes)
      add_to(query.in(backward.d_slopes), 0, -d_score * std::fabs(query.distance_to(position)));
    if (problem.softcap != 0)
      d_score /= std::pow(std::cosh(problem.scale * query.product(position) / problem.softcap), 2);
    add_times(dq, problem.scale * d_score,
              query.stored(problem.store.k, {}, position, std::ssize(q)));
    add_times(dk[position], problem.scale * d_score, q);
  }
  if (backward.d_sinks) add_to(query.in(backward.d_sinks), 0, -found.weights.back() * delta);
  write(query.in(backward.dq), dq);
}

void select(const SelectionProblem& problem, const Sequence& sequence, Index token) {
  Values ranks(sequence.kv_len);
  std::vector<std::int32_t> positions;
  for (Index key = 0; key < sequence.kv_len; ++key) {
    if (!Query{problem.scoring, sequence, 0, token}.reaches(key)) continue;
    positions.push_back(static_cast<std::int32_t>(key));
    for (Index head = 0; head < problem.scoring.shape.group; ++head) {
      const Query query{problem.scoring, sequence, head, token};
      const double weight = problem.head_weights ? get(query.in(problem.head_weights), 0) : 1;
      ranks[key] += weight * std::max(query.product(key), 0.0);
    }
  }
  std::ranges::stable_sort(positions, [&](Index a, Index b) {
    return !std::isnan(ranks[b]) && !(ranks[a] <= ranks[b]);
  });
  positions.resize(min_of(std::ssize(positions), problem.top_k));
  std::ranges::sort(positions);
  positions.resize(problem.top_k, -1);
  const Span out = problem.out.row(sequence.batch, 0, sequence.first_query + token);
  for (Index i = 0; i < problem.top_k; ++i) store_unaligned(out.at(i), positions[i]);
}

/// The stored format is defined in float32, so this one step is not in float64.
void move_row(Span source, Index width, Span target, std::byte* scale) {
  store_row(read(source, width), target, scale);
}

}  // namespace

void store_row(const Values& values, Span target, std::byte* scale) {
  if (scale == nullptr) return write(target, values);
  float largest = 0;
  for (const double value : values) {
    largest = std::isfinite(value) ? std::max(largest, static_cast<float>(std::fabs(value))) : NAN;
  }
  const float step = largest / kInt8Limit;
  store_unaligned(scale, step);
  for (Index i = 0; i < std::ssize(values); ++i) {
    const float steps = step > 0 ? std::nearbyint(static_cast<float>(values[i]) / step) : 0;
    store_unaligned(target.at(i),
                    static_cast<std::int8_t>(std::clamp(steps, -kInt8Limit, kInt8Limit)));
  }
}

void solve(const AttentionProblem& problem) {
  if (problem.append != nullptr) solve(*problem.append);
  for (Index index = 0; index < problem.sequence_count(); ++index) {
    const Sequence sequence = problem.sequence(index);
    for (Index head = 0; head < problem.shape.kv_heads * problem.shape.group; ++head) {
      for (Index token = 0; token < sequence.q_len; ++token) {
        const Query query{problem, sequence, head, token};
        const Attended found = attend(query);
        write(query.in(problem.out), found.out);
        if (problem.lse) write(query.in(problem.lse), {found.lse});
      }
    }
  }
}

void solve(const AttentionBackwardProblem& problem) {
  const AttentionProblem& forward = problem.forward;
  const AttentionShape& shape = forward.shape;
  Index first = 0;
  for (const Sequence& sequence : problem.sequences) {
    for (Index kv_head = 0; kv_head < shape.kv_heads; ++kv_head) {
      std::vector<Values> dk(sequence.kv_len, Values(shape.dim));
      std::vector<Values> dv(sequence.kv_len, Values(shape.value_dim));
      for (Index row = 0; row < sequence.q_len * shape.group; ++row) {
        const Index head = kv_head * shape.group + row % shape.group;
        const Index token = row / shape.group;
        differentiate(problem,
                      problem.has_picks()
                          ? Query{forward, forward.sequences[first + token], head, 0}
                          : Query{forward, sequence, head, token},
                      dk, dv);
      }
      for (Index key = 0; key < sequence.kv_len; ++key) {
        write(problem.dk.row(sequence.batch, kv_head, sequence.first_key + key), dk[key]);
        write(problem.dv.row(sequence.batch, kv_head, sequence.first_key + key), dv[key]);
      }
    }
    first += sequence.q_len;
  }
}

void solve(const AppendProblem& problem) {
  for (const Sequence& sequence : problem.sequences) {
    for (Index token = 0; token < sequence.q_len; ++token)
      problem.for_each_row(sequence, token, move_row);
  }
}

void solve(const QuantizeProblem& problem) {
  for (Index row = 0; row < problem.x.count(); ++row) {
    move_row(problem.x.row(row), problem.x.width(), problem.out.row(row),
             problem.scale.row(row).data);
  }
}

void solve(const MergeProblem& problem) {
  const AttentionState& merged = problem.merged;
  for (Index row = 0; row < merged.out.count(); ++row) {
    Values lses;
    for (const AttentionState& part : problem.parts) lses.push_back(get(part.lse, row, 0));
    Values weights = lses;
    write(merged.lse.row(row), {softmax(weights)});
    Values out(merged.out.width());
    for (Index part = 0; part < std::ssize(lses); ++part) {
      if (lses[part] == kHidden) continue;
      add_times(out, weights[part], read(problem.parts[part].out.row(row), std::ssize(out)));
    }
    write(merged.out.row(row), out);
  }
}

void solve(const SelectionProblem& problem) {
  for (Index index = 0; index < problem.scoring.sequence_count(); ++index) {
    const Sequence sequence = problem.scoring.sequence(index);
    for (Index token = 0; token < sequence.q_len; ++token) select(problem, sequence, token);
  }
}

}  // namespace tilefuse::reference
