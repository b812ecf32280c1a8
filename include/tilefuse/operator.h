// What defines an operator. All of this is inline, so a plug-in links against nothing.
#pragma once

#include <functional>
#include <string_view>

#include "tilefuse/error.h"
#include "tilefuse/weight.h"
#include "tilefuse/words.h"

namespace tilefuse {

/// An argument by name. It borrows what it is given.
struct NamedValue {
  enum class Kind : std::uint8_t { kTensor, kWeight, kNumber, kText };

  NamedValue() = default;
  NamedValue(std::string_view key, const Tensor& value)
      : name(key), kind(Kind::kTensor), tensor(&value) {}
  NamedValue(std::string_view key, const Weight& value)
      : name(key), kind(Kind::kWeight), weight(&value) {}
  NamedValue(std::string_view key, double value) : name(key), number(value) {}
  NamedValue(std::string_view key, std::string_view value)
      : name(key), kind(Kind::kText), text(value) {}

  std::string_view name;
  Kind kind = Kind::kNumber;
  const Tensor* tensor = nullptr;
  const Weight* weight = nullptr;
  double number = 0;
  std::string_view text;
};

struct TensorSpec {
  std::string name;
  /// Sizes between commas, such as "batch, heads, 2 * half". "..." may stand for the first axes.
  /// A symbol is a whole axis of some input, a whole-number attribute, or a length from `infer`.
  std::string shape;
  /// A capital letter: float32, float16 or bfloat16, and the same wherever the letter is. For an
  /// input, "index": int32 or int64. Or one type by its name, such as "float32" or "bool".
  std::string type = "T";
  bool optional = false;  ///< For an input.
  /// The values that it is checked on, in row-major order. Default: Gaussian, or 0 and 1.
  std::function<double(std::int64_t element, const Lengths& lengths)> example = {};
};

struct AttributeSpec {
  enum Kind : std::uint8_t { kNumber, kInteger, kFlag, kText };

  std::string name;
  Kind kind = kNumber;
  Word fallback = 0;
  Words examples = {};  ///< The other values that it is checked with.
};

/// One call, whose arguments fit the definition. Asking for a name that it lacks is a logic_error.
struct OperatorCall {
  std::span<const NamedValue> arguments;  ///< For a custom operator, with every attribute.
  Lengths lengths = {};                   ///< Of the symbols in the shapes.

  /// Null for an optional input that was not given.
  const NamedValue* find(std::string_view name) const {
    for (const NamedValue& argument : arguments) {
      if (argument.name == name) return &argument;
    }
    return nullptr;
  }
  const Tensor& tensor(std::string_view name) const {
    return *at(name, NamedValue::Kind::kTensor).tensor;
  }
  double number(std::string_view name) const { return at(name, NamedValue::Kind::kNumber).number; }
  std::string_view text(std::string_view name) const {
    return at(name, NamedValue::Kind::kText).text;
  }
  std::int64_t length(const std::string& symbol) const { return lengths.at(symbol); }

  /// For a reference, whose tensors are all dense float64.
  double* values(std::string_view name) const { return static_cast<double*>(tensor(name).data); }

 private:
  const NamedValue& at(std::string_view name, NamedValue::Kind kind) const {
    const NamedValue* const found = find(name);
    if (found == nullptr || found->kind != kind)
      throw std::logic_error("the call has no argument '" + std::string(name) + "' of that kind");
    return *found;
  }
};

/// What a schedule may depend on.
struct Hardware {
  int threads = 1;
  CacheSizes caches;
};

/// Threads claim the units in order. All of a phase's are done before the next phase starts.
struct Schedule {
  std::int64_t units = 0;
  int phases = 1;
  std::int64_t scratch_floats = 0;        ///< For each thread.
  std::int64_t shared_floats = 0;         ///< For all, and kept from phase to phase.
  std::array<std::int64_t, 4> tile = {};  ///< Sizes that the kernel is to use.
  std::int64_t flops = 0;                 ///< For the profiler.
};

/// Scratch starts on a cache line, and holds anything.
struct KernelTask {
  const OperatorCall& call;
  const Schedule& schedule;
  std::int64_t unit;
  int phase;
  float* scratch;
  float* shared;
};

/// One kernel, compiled for each instruction set. One that is null falls to the one before it.
struct Kernels {
  using Kernel = void (*)(const KernelTask& task);
  Kernel portable = nullptr, avx2 = nullptr, avx512 = nullptr;
};

struct OperatorDefinition {
  std::string name;
  std::string summary = {};
  std::vector<TensorSpec> inputs = {}, outputs = {};
  std::vector<AttributeSpec> attributes = {};
  /// Optional. Throws ValueError for what the shapes cannot forbid, and adds lengths that are no
  /// polynomial of the others. It may read attributes and lengths, but no tensor.
  std::function<void(OperatorCall& call)> infer = {};
  std::function<Schedule(const OperatorCall& call, const Hardware& hardware)> schedule = {};
  Kernels kernels = {};
  /// The specification, in plain loops. Outputs start as zeros.
  std::function<void(const OperatorCall& call)> reference = {};
  /// How many operators' worth of rounding error it may have.
  double stages = 1;
  /// Optional. What it may replace in a graph, such as "pow(relu(x), 2)".
  std::string pattern = {};
};

}  // namespace tilefuse
