// Packing values into one block of memory, by when they live.
#pragma once

#include <vector>

#include "core/base.h"

namespace tilefuse::graph {

struct Lifetime {
  Index bytes = 0;
  Index first_step = 0, last_step = 0;
};

struct Arena {
  std::vector<Index> offsets;
  Index bytes = 0;
  Index largest_live_set = 0;
};

/// `values` are in the order of their first steps. The largest is placed first, each in the lowest
/// gap among those that it lives beside. Time grows with the values times the most that live at
/// once.
Arena pack_arena(const std::vector<Lifetime>& values);

}  // namespace tilefuse::graph
