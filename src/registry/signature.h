// A custom operator's declared shapes and types, applied to a call or to a node of a graph.
#pragma once

#include "registry/registry.h"

namespace tilefuse {

struct TensorType {
  DType dtype;
  Shape shape;

  bool operator==(const TensorType& other) const = default;
};

/// The type of this name, if there is one.
std::optional<DType> dtype_named(std::string_view name);

/// Throws ValueError for whatever would make every call fail, or a name unfit for Python.
void check_definition(const RegisteredOperator& op);

/// Checks the inputs, one for each spec, and gives the outputs. `call` has every attribute, and
/// gets the lengths that are known.
std::vector<TensorType> infer_outputs(const RegisteredOperator& op,
                                      std::span<const std::optional<TensorType>> inputs,
                                      OperatorCall& call);

}  // namespace tilefuse
