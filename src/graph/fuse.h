// The passes that apply the rules. Each sweeps the graph a bounded number of times.
#pragma once

#include "graph/ir.h"

namespace tilefuse::graph {

std::vector<Refusal> fuse(Ir& ir);

}  // namespace tilefuse::graph
