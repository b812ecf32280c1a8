// A call of any operator, drawn from its definition. A seed gives the same one on every machine.
#pragma once

#include <deque>
#include <random>

#include "registry/registry.h"

namespace tilefuse {

/// The operator may yet refuse it. Throws ValueError if its sizes came out impossible.
class Example {
 public:
  Example(const RegisteredOperator& op, std::uint64_t seed);

  /// An input or an output, in memory of its own between bytes that nothing may write.
  struct Array {
    std::string_view name;
    bool is_output = false;
    Tensor tensor;
    std::vector<std::byte> memory;
    std::optional<Weight> packed = {};
  };

  std::deque<Array> arrays;
  std::vector<NamedValue> arguments;
  std::optional<CacheSizes> caches;
  std::string description;
  DType type = DType::kFloat32;  ///< Of "T".
  double stages;
  bool has_int8 = false;  ///< In a cache, or as the activations of a product.

 private:
  Index below(Index count) { return static_cast<Index>(engine_() % count); }
  double gaussian();
  void draw_attributes();
  void draw_lengths();
  Dims shape_of(const DeclaredShape& declared) const;
  DType type_of(const TensorSpec& spec);
  void lay_out(Array& array, DType dtype, const Dims& shape);
  void add(const TensorSpec& spec, const DeclaredShape& declared, bool is_output);

  const RegisteredOperator& op_;
  std::mt19937_64 engine_;
  Lengths lengths_;
  std::vector<Index> lead_;
  std::map<std::string, DType> types_;
  bool has_int8_cache_ = false;
};

}  // namespace tilefuse
