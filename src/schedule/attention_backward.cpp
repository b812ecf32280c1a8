#include "schedule/attention_backward.h"

#include <algorithm>

#include "schedule/tiling.h"

namespace tilefuse {
namespace {

// Measured on Zen 3.
constexpr Index kMaxKeyTile = 96;
constexpr Index kMaxQueryTile = 512;
constexpr Index kMaxCuts = 32;
constexpr Index kWaveFloats = Index{4} << 20;
constexpr double kMultiplyAddsPerWorker = 50e3;

BackwardScratch lay_out(const AttentionShape& shape, const Machine& machine) {
  const Index panel = machine.tile.queries;
  const Index l2_floats = machine.caches.l2 / kFloatBytes;
  BackwardScratch scratch{.dim_stride = padded_stride(round_up(shape.dim, panel)),
                          .value_stride = padded_stride(round_up(shape.value_dim, panel))};
  const Index width = scratch.dim_stride + scratch.value_stride;
  const Index key_tile = fit(min_of(kMaxKeyTile, l2_floats / 3 / width), kLineFloats);
  const Index rows = scratch.query_tile =
      fit(min_of(kMaxQueryTile, l2_floats / width), kBackwardGroup);
  scratch.forward = attention_scratch(shape, rows, key_tile, panel);
  const Index keys = scratch.forward.score_stride;

  ScratchLayout layout;
  layout.add(scratch.forward.floats);
  scratch.query_rows = layout.add(rows * scratch.dim_stride);
  scratch.d_out_rows = layout.add(rows * scratch.value_stride);
  scratch.dq = layout.add(rows * scratch.forward.query_stride);
  scratch.finite_keys = layout.add(key_tile * scratch.forward.key_stride);
  scratch.weights = layout.add(kBackwardStride * keys);
  scratch.d_scores = layout.add(kBackwardStride * keys);
  scratch.products = layout.add(panel * keys);
  scratch.slopes_of_cap = layout.add(panel * keys);
  scratch.floats = layout.floats();
  return scratch;
}

/// Short runs give even one sequence a task for each core; long ones stage less.
Index cuts_of(const Sequence& sequence, Index key_tile) {
  const Index tiles = min_of(sequence.q_len, sequence.kv_len) / key_tile;
  return clamp_to(max_of(min_of(tiles / 2, 4), tiles / 4), 1, kMaxCuts);
}

void add_unit(BackwardWave& wave, BackwardUnit unit, const AttentionBackwardProblem& problem,
              const BackwardScratch& scratch) {
  const AttentionShape& shape = problem.forward.shape;
  const Sequence& sequence = problem.sequences[unit.sequence];
  const Index key_tile = scratch.forward.key_tile;
  const Index rows = sequence.q_len * shape.group;
  const Index cuts = unit.cuts = problem.has_picks() ? 1 : cuts_of(sequence, key_tile);
  ScratchLayout layout;
  layout.add(wave.floats);
  unit.dq = layout.add(rows * scratch.dim_stride);
  unit.dk = layout.add(sequence.kv_len * scratch.dim_stride);
  unit.dv = layout.add(sequence.kv_len * scratch.value_stride);
  unit.row_notes = layout.add(rows * Index{sizeof(RowNotes)} / kFloatBytes);
  wave.floats = layout.floats();

  const auto run = [&](Index length, Index i) {
    const Index size = round_up(ceil_div(length, cuts), key_tile);
    return Range{min_of(i * size, length), min_of((i + 1) * size, length)};
  };
  const Index index = std::ssize(wave.units);
  wave.phases.resize(max_of(std::ssize(wave.phases), cuts));
  for (Index i = 0; i < cuts; ++i) {
    const Range tokens = run(sequence.q_len, i);
    const Range folded{tokens.begin * shape.group, tokens.end * shape.group};
    wave.runs.push_back({index, folded, run(sequence.kv_len, i)});
    if (folded.size() == 0) continue;
    const Range reach = shape.keys_of_any(sequence, folded);
    for (Index phase = 0; phase < cuts; ++phase) {
      const Range all = run(sequence.kv_len, (i + cuts - phase) % cuts);
      const Range keys{max_of(all.begin, reach.begin), min_of(all.end, reach.end)};
      if (keys.size() > 0) wave.phases[phase].push_back({index, folded, keys});
    }
  }
  wave.units.push_back(unit);
}

}  // namespace

BackwardPlan plan_attention_backward(const AttentionBackwardProblem& problem,
                                     const Machine& machine) {
  const AttentionShape& shape = problem.forward.shape;
  BackwardPlan plan{.scratch = lay_out(shape, machine)};
  const double work =
      static_cast<double>(shape.batch * shape.kv_heads * shape.group * shape.q_len) *
      static_cast<double>(shape.kv_len * (shape.dim + shape.value_dim));
  // Tasks that would add to the same place of a broadcast mask's gradient never run together.
  const HeadTensor& d_mask = problem.d_mask;
  const bool shares_keys = d_mask && d_mask.first.step == 0;
  const bool shares_heads = d_mask && d_mask.head_stride == 0;
  const bool shares_batch = d_mask && d_mask.batch_stride == 0;
  plan.split.workers = shares_keys ? 1 : workers_for(work, kMultiplyAddsPerWorker, machine);

  for (Index sequence = 0; sequence < std::ssize(problem.sequences); ++sequence) {
    for (Index head = 0; head < shape.kv_heads; ++head) {
      const bool is_apart = head > 0 ? !shares_heads : !shares_batch;
      const bool is_full = !plan.waves.empty() && plan.waves.back().floats >= kWaveFloats &&
                           std::ssize(plan.waves.back().runs) >= machine.cores;
      if (plan.waves.empty() || is_full || !is_apart) plan.waves.emplace_back();
      add_unit(plan.waves.back(), {sequence, head}, problem, plan.scratch);
    }
  }
  for (BackwardWave& wave : plan.waves) {
    for (std::vector<BackwardTask>& tasks : wave.phases) {
      std::ranges::stable_sort(tasks, std::greater(), [](const BackwardTask& task) {
        return task.rows.size() * task.keys.size();
      });
    }
  }
  return plan;
}

}  // namespace tilefuse
