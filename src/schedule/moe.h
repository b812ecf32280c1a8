// Grouped products run in waves: as many whole groups as have `wave_rows` rows together, or a piece
// of one that has more. That bounds scratch, and keeps it in the last cache. Within a wave, tasks
// are runs of one group's columns, cut by cost, so that it does not matter how uneven groups are.
#pragma once

#include <vector>

#include "problem/moe.h"
#include "schedule/linear.h"

namespace tilefuse {

struct GroupedPlan {
  struct Piece {
    Group group;
    LinearPlan plan;
  };
  struct Task {
    Index piece = 0;
    Range rows, columns;
  };
  struct Wave {
    Range rows;
    Range tasks;  ///< They get cheaper towards the end, so that the workers finish together.
    Split split;
  };

  std::vector<Piece> pieces;
  std::vector<Task> tasks;
  std::vector<Wave> waves;
  Index scratch_floats = 0;  ///< For each worker.
};

/// The most rows in a wave. Plans for the same groups and machine have the same waves.
Index wave_rows(std::span<const Group> groups, const Machine& machine);

/// `shape.rows` is ignored.
GroupedPlan plan_grouped(const LinearShape& shape, std::span<const Group> groups,
                         const Machine& machine);

}  // namespace tilefuse
