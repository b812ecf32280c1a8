#include "schedule/moe.h"

#include <algorithm>

#include "schedule/tiling.h"

namespace tilefuse {
namespace {

// Measured on Zen 3.
constexpr Index kMaxWaveRows = 528;
constexpr Index kRowsLikeReading =
    4;  // Reading a weight takes as long as multiplying so many rows.
constexpr Index kMinTaskColumns = 64;
constexpr double kMultiplyAddsPerWorker = 100e3;

Index column_cost(Range rows) { return rows.size() + kRowsLikeReading; }

void add_wave(GroupedPlan& plan, LinearShape shape, std::vector<Group>& groups,
              const Machine& machine) {
  const Range rows{groups.front().rows.begin, groups.back().rows.end};
  std::ranges::stable_sort(groups, std::greater(), [](const Group& g) { return g.rows.size(); });
  Machine share = machine;
  share.cores = static_cast<int>(ceil_div(machine.cores, std::ssize(groups)));
  Index left = 0;
  for (const Group& group : groups) left += column_cost(group.rows) * shape.columns;
  const int workers = workers_for(static_cast<double>(left) * static_cast<double>(shape.depth),
                                  kMultiplyAddsPerWorker, machine);

  const Index first_task = std::ssize(plan.tasks);
  for (const Group& group : groups) {
    shape.rows = group.rows.size();
    const LinearPlan linear = plan_linear(shape, share);
    plan.scratch_floats = max_of(plan.scratch_floats, linear.scratch.floats);
    for (Index row = group.rows.begin; row < group.rows.end; row += linear.block_rows) {
      const Range block{row, min_of(row + linear.block_rows, group.rows.end)};
      for (Index column = 0; column < shape.columns;) {
        const Index fair = workers > 1 ? left / (Index{2} * workers) : left;
        const Index width =
            round_up(max_of(fair / column_cost(block), kMinTaskColumns), linear.unit_columns);
        const Range columns{column, min_of(column + width, shape.columns)};
        plan.tasks.push_back({std::ssize(plan.pieces), block, columns});
        left -= column_cost(block) * columns.size();
        column = columns.end;
      }
    }
    plan.pieces.push_back({group, linear});
  }
  plan.waves.push_back({rows, {first_task, std::ssize(plan.tasks)}, {.workers = workers}});
  groups.clear();
}

}  // namespace

Index wave_rows(std::span<const Group> groups, const Machine& machine) {
  const Index rows = groups.empty() ? 0 : groups.back().rows.end - groups.front().rows.begin;
  return min_of(rows, clamp_to(machine.caches.l2 / 512, 1, kMaxWaveRows));
}

GroupedPlan plan_grouped(const LinearShape& shape, std::span<const Group> groups,
                         const Machine& machine) {
  const Index most = wave_rows(groups, machine);
  GroupedPlan plan;
  std::vector<Group> wave;
  for (const Group& group : groups) {
    const Index size = even_piece(group.rows.size(), most, 1);
    for (Index row = group.rows.begin; row < group.rows.end; row += size) {
      const Range piece{row, min_of(row + size, group.rows.end)};
      if (!wave.empty() && piece.end - wave.front().rows.begin > most) {
        add_wave(plan, shape, wave, machine);
      }
      wave.push_back({group.matrix, piece});
    }
  }
  if (!wave.empty()) add_wave(plan, shape, wave, machine);
  return plan;
}

}  // namespace tilefuse
