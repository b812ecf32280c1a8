// From a linear problem's input to the operands that its terms multiply. A few rows at a time are
// joined, normalised, reordered and rounded while they are in cache.
#pragma once

#include "backends/cpu/cpu_backend.h"
#include "backends/cpu/scratch.h"
#include "schedule/tiling.h"

namespace tilefuse {

/// Whether x and the weights are to be multiplied as pairs of bfloat16.
bool is_paired(const KernelTable& kernels, const LinearProblem& problem);

class Prologue {
 public:
  /// For passes of up to `rows` rows.
  Prologue(const CpuBackend& backend, const LinearProblem& problem, bool paired, Index rows);

  Index shared_floats() const { return shared_.floats(); }
  Index worker_floats() const { return worker_.floats(); }
  Split split(Index rows, const Machine& machine) const;

  /// Once before any rows.
  void start(const LinearProblem& problem, float* shared) const;
  void run_pass(const LinearProblem& problem, Range pass, const Machine& machine,
                Executor& executor, const Scratch& scratch) const;

  Operand operand(const Input& input, const Term& term, Index first, const float* shared) const;
  RotationTables rotation(const LinearProblem& problem, const float* shared) const {
    return {problem.rotation, shared + tables_};
  }

 private:
  /// Terms that want the same words share a form.
  struct Form {
    const QuantizedFormat* format;  ///< Null: x in order, and not rounded.
    Index offset, stride, span_stride;
  };

  /// `first` is the first row of the pass.
  void run(const LinearProblem& problem, Index first, Range rows, float* shared,
           float* scratch) const;
  int find_form(const WeightView& weight) const;
  void add_form(const WeightView& weight, Index rows);
  Rows join(const Input& input, Range rows, float* scratch) const;
  void normalize(const Input& input, const Rows& from, const Rows& to, const float* shared,
                 float* scratch) const;
  void convert(const Form& form, const Rows& rows, float* target, float* scratch) const;

  const KernelTable& kernels_;
  const IntegerTable& integers_;
  bool paired_;
  Index width_;
  DType type_;          ///< Of rows between the steps.
  bool joins_ = false;  ///< Also just to round an x that is wider than its precision.
  bool in_place_ = false;
  Index row_bytes_ = 0;  ///< What is read and written for one row; 0 if x is used as it is.
  int form_count_ = 0;
  Form forms_[2 * kMaxProducts];
  ScratchLayout shared_, worker_;
  Index norm_ = 0, turns_ = 0, tables_ = 0;                  // In shared scratch.
  Index joined_ = 0, normed_ = 0, row_ = 0, reordered_ = 0;  // In a worker's.
};

/// As the profiler names it.
inline const char* unit_of(const WeightView& weight, bool paired) {
  if (weight.is_integer()) return weight.format->bits == 4 ? "int4" : "int8";
  return paired ? "bfloat16" : "float32";
}

}  // namespace tilefuse
