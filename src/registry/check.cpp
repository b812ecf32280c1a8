#include "registry/check.h"

#include <algorithm>
#include <cmath>

#include "core/memory_pool.h"
#include "core/text.h"
#include "core/thread_pool.h"
#include "registry/elements.h"
#include "registry/example.h"

namespace tilefuse {
namespace {

constexpr int kMaxDraws = 4096;
constexpr double kInt8Bound = 1e-2;

using Memories = std::vector<std::vector<std::byte>>;
using Values = std::vector<double>;

double bound_of(DType dtype) {
  if (dtype == DType::kFloat16) return 1e-3;
  if (dtype == DType::kBFloat16) return 4e-3;
  if (dtype == DType::kInt8) return kInt8Bound;
  return dtype == DType::kFloat32 || dtype == DType::kFloat64 ? 1e-5 : 0;
}

/// Relative L2, or the worst element's if that is far above it. A lone sum that cancels has no
/// relative accuracy, so the norm counts as at least that of a few ones.
double error_of(const Values& actual, const Values& expected) {
  double squares = 4;
  double error_squares = 0;
  double largest = 1;
  double worst = 0;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    const double right = expected[i];
    if (!std::isfinite(right) &&
        (actual[i] == right || (std::isnan(actual[i]) && std::isnan(right))))
      continue;
    const double error = std::fabs(actual[i] - right);
    if (!std::isfinite(error)) return INFINITY;
    squares += right * right;
    error_squares += error * error;
    largest = std::max(largest, std::fabs(right));
    worst = std::max(worst, error);
  }
  return std::max(std::sqrt(error_squares / squares), worst / (2.5 * largest));
}

class Trial {
 public:
  /// Throws if the operator refuses the example.
  Trial(const RegisteredOperator& op, std::uint64_t seed)
      : op_(op), example_(op, seed), start_(memories()) {
    run("reference", 1);
    for (const Example::Array& array : example_.arrays)
      expected_.push_back(elements_of(array.tensor));
  }

  const std::string& description() const { return example_.description; }

  Verdict verdict_on(const std::string& isa) {
    try {
      run(isa, 3);
      const Memories on_three = memories();
      run(isa, 1);
      const bool is_repeatable = on_three == memories();
      Verdict verdict = compare();
      if (verdict.fault.empty() && !is_repeatable)
        verdict.fault = "three threads give other bits than one";
      return verdict;
    } catch (const std::exception& error) {
      return {INFINITY, 1, concat("it failed where its reference did not: ", error.what())};
    }
  }

 private:
  Memories memories() const {
    Memories all;
    for (const Example::Array& array : example_.arrays) all.push_back(array.memory);
    return all;
  }

  void run(const std::string& isa, int threads) {
    static ThreadPool& one = *new ThreadPool(1);
    static ThreadPool& three = *new ThreadPool(3);
    for (std::size_t i = 0; i < start_.size(); ++i)
      std::ranges::copy(start_[i], example_.arrays[i].memory.begin());
    const BorrowedScratch scratch(kPoisonedScratch);
    call(op_.name(), example_.arguments,
         {threads == 1 ? &one : &three, &find_backend(isa), example_.caches});
  }

  /// Inputs too, which must be as the reference left them. It overwrites the tensors.
  Verdict compare() {
    Verdict worst;
    for (std::size_t i = 0; i < start_.size(); ++i) {
      const auto& [name, is_output, tensor, memory, packed] = example_.arrays[i];
      const double error = error_of(elements_of(tensor), expected_[i]);
      double bound = bound_of(tensor.dtype);
      if (bound > 0)
        bound = std::max({bound, bound_of(example_.type), example_.has_int8 ? kInt8Bound : 0}) *
                example_.stages;
      if (error > bound)
        return {error, bound, concat(name, is_output ? " is wrong" : " was changed wrongly")};
      if (bound > 0 && error / bound >= worst.error / worst.bound && is_output)
        worst = {error, bound};
      if (!has_clean_gaps(example_.arrays[i]))
        return {INFINITY, bound, concat("memory around the elements of ", name, " was written")};
    }
    return worst;
  }

  static bool has_clean_gaps(const Example::Array& array) {
    const Values zeros(array.tensor.numel());
    set_elements(array.tensor, zeros);
    return std::ranges::count(array.memory, std::byte{0xff}) ==
           std::ssize(array.memory) - std::ssize(zeros) * dtype_size(array.tensor.dtype);
  }

  const RegisteredOperator& op_;
  Example example_;
  const Memories start_;
  std::vector<Values> expected_;
};

}  // namespace

CheckedExample check_example(const RegisteredOperator& op, std::uint64_t seed,
                             std::span<const std::string> isas) {
  for (const std::string& isa : isas) find_backend(isa);
  std::optional<Trial> trial;
  for (int draw = 0; !trial; ++draw) {
    try {
      trial.emplace(op, seed * kMaxDraws + draw);
    } catch (const std::invalid_argument& refusal) {
      if (draw + 1 == kMaxDraws)
        fail(op.name(), "it refused all ", kMaxDraws,
             " examples that were drawn, the last with: ", refusal.what());
    }
  }
  CheckedExample checked{trial->description()};
  for (const std::string& isa : isas) checked.verdicts.push_back(trial->verdict_on(isa));
  return checked;
}

}  // namespace tilefuse
