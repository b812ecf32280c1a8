#include "backends/reference/reference_backend.h"

#include "backends/reference/attention.h"
#include "backends/reference/moe.h"
#include "backends/reference/products.h"
#include "backends/reference/rowwise.h"

namespace tilefuse {
namespace {

using reference::solve;

class ReferenceBackend final : public Backend {
 public:
  const char* name() const override { return "reference"; }

  void run(const AttentionProblem& problem, const Resources& /*resources*/) const override {
    solve(problem);
  }
  void run(const AppendProblem& problem, const Resources& /*resources*/) const override {
    solve(problem);
  }
  void run(const QuantizeProblem& problem, const Resources& /*resources*/) const override {
    solve(problem);
  }
  void run(const MergeProblem& problem, const Resources& /*resources*/) const override {
    solve(problem);
  }
  void run(const SelectionProblem& problem, const Resources& /*resources*/) const override {
    solve(problem);
  }
  void run(const LinearProblem& problem, const Resources& /*resources*/) const override {
    solve(problem);
  }
  void run(const FfnProblem& problem, const Resources& /*resources*/) const override {
    solve(problem);
  }
  void run(const ConvProblem& problem, const Resources& /*resources*/) const override {
    solve(problem);
  }
  void run(const RouteProblem& problem, const Resources& /*resources*/) const override {
    solve(problem);
  }
  void run(const GroupedProblem& problem, const Resources& /*resources*/) const override {
    solve(problem);
  }
  void run(const CombineProblem& problem, const Resources& /*resources*/) const override {
    solve(problem);
  }
  void run(const MoeProblem& problem, const Resources& /*resources*/) const override {
    solve(problem);
  }
  void run(const NormProblem& problem, const Resources& /*resources*/) const override {
    solve(problem);
  }
  void run(const RopeProblem& problem, const Resources& /*resources*/) const override {
    solve(problem);
  }
};

}  // namespace

const Backend& reference_backend() {
  static const ReferenceBackend backend;
  return backend;
}

}  // namespace tilefuse
