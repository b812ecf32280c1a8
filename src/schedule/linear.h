// A product is cut into blocks of rows by columns; a block walks the depth in pieces. A few rows of
// x stay in L1 while the block's piece of the weights streams past them from L2.
//
// Invariant: each piece of depth is summed from zero and added to the total in order, and the size
// of a piece depends only on the depth and the caches. So a row's bits never depend on the cores,
// nor on the other rows if the weight is packed, and rounding errors grow with the piece rather
// than the depth.
#pragma once

#include "core/machine.h"
#include "core/parallel.h"
#include "problem/linear.h"

namespace tilefuse {

/// How weights reach the registers.
enum class WeightFeed : std::uint8_t {
  kStream,   ///< One tile of rows: read once from memory, in several long runs side by side.
  kInPlace,  ///< A few tiles: decoded in registers again for each, while the next block is fetched.
  kStaged,   ///< Many tiles: converted and made into panels once, in L2.
};

/// One worker's scratch, as offsets in floats.
struct LinearScratch {
  Index weights = 0, term = 0, factor = 0, partial = 0;
  Index biases = 0;      ///< Four rows: the bias and the scale of the term, then of the factor.
  Index spare = 0;       ///< Two rows, each as long as a head or as the staged columns.
  Index sum_stride = 0;  ///< From row to row of `term`, `factor` and `partial`.
  Index floats = 0;
};

struct LinearPlan {
  WeightFeed feed = WeightFeed::kStream;
  Index dot_depth = 0;    ///< The piece of depth for WeightLayout::kRows read in place.
  Index outer_depth = 0;  ///< For all else.
  Index pass_rows = 0;    ///< Rows of x that are held in float32 at once.
  Index block_rows = 0;
  Index block_columns = 0;
  Index staged_columns = 0;  ///< Columns that `scratch.weights` has room for.
  Index unit_columns = 0;    ///< Workers claim runs of units: this many columns of a row block.
  Index integer_bytes = 0;   ///< Of weights that an integer product keeps in L1.
  Split split;
  LinearScratch scratch;
  Index l1_bytes = 0;  ///< What the plan keeps in each cache.
  Index l2_bytes = 0;
};

LinearShape bucket_of(LinearShape shape);
LinearPlan plan_linear(const LinearShape& shape, const Machine& machine);

/// Such as "outer products, weights staged in L2".
std::string kernel_of(const LinearShape& shape, const LinearPlan& plan);

/// How many rows of `width` floats to hold at once: this bounds scratch however many rows come.
Index rows_per_pass(Index rows, Index width);

}  // namespace tilefuse
