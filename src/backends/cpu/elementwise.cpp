#include "backends/cpu/cpu_backend.h"
#include "backends/cpu/scratch.h"
#include "schedule/rowwise.h"

namespace tilefuse {

void CpuBackend::run(const ElementwiseProblem& problem, const Resources& resources) const {
  constexpr Index kPiece = 1024;
  if (problem.out.count() == 0 || problem.out.width() == 0) return;
  const Index width = problem.a.width();
  const Index piece = problem.takes_whole_rows() ? max_of(width, 1) : min_of(width, kPiece);
  const Index pieces = max_of(ceil_div(width, piece), 1);
  const Index units = problem.out.count() * pieces;
  const Split split = plan_rowwise(units, cost_of(problem).bytes / units, machine(resources)).split;
  const Scratch scratch(0, 2 * round_up(piece, kNormPadding), split.workers);
  run_tasks(resources.executor, split, units, [&](Range run, int worker) {
    for (Index unit = run.begin; unit < run.end; ++unit) {
      const Index first = unit % pieces * piece;
      kernels_.elementwise(problem, unit / pieces, {first, min_of(first + piece, width)},
                           scratch.of(worker));
    }
  });
}

}  // namespace tilefuse
