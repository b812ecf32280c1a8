// The pass that computes, once, whatever depends on no input and no length.
#pragma once

#include "graph/ir.h"

namespace tilefuse::graph {

/// Afterwards every constant has memory of its own. With `packs`, constant weights are packed.
void fold_constants(Ir& ir, bool packs, const Context& context);

}  // namespace tilefuse::graph
