// The list of operators. Entries are never removed, so references to them stay valid.
#pragma once

#include <optional>

#include "core/size.h"
#include "tilefuse/registry.h"

namespace tilefuse {

inline constexpr std::size_t kMaxArguments = 64;

struct DeclaredShape {
  bool has_lead = false;  ///< Whether it starts with "...".
  Shape sizes;
};

/// A built-in operator checks its own arguments. Its outputs may be optional, and it may write to a
/// cache among its inputs. Its specs are for its examples, and have more types: "weight" may be a
/// Weight, "kv" is T or int8, "kv_scale" comes with int8, and "unused" is in no example.
struct RegisteredOperator {
  using BuiltIn = void (*)(const OperatorCall& call, const Context& context);

  /// Throws ValueError for a shape that cannot be read.
  explicit RegisteredOperator(OperatorDefinition given, BuiltIn run = nullptr);

  const char* name() const { return definition.name.c_str(); }

  OperatorDefinition definition;
  BuiltIn built_in;
  std::vector<DeclaredShape> input_shapes, output_shapes;
};

std::vector<const RegisteredOperator*> registered_operators();
/// Null if there is none.
const RegisteredOperator* operator_or_null(std::string_view name);
const RegisteredOperator& find_operator(std::string_view name);

/// All or none. They have been checked, but for their names.
void add_operators(std::vector<RegisteredOperator> operators);

void check_attribute(const RegisteredOperator& op, const AttributeSpec& spec,
                     const NamedValue& argument);

/// Each is named once, is of the right kind, and has a valid value; none that is needed is missing.
void check_arguments(const RegisteredOperator& op, std::span<const NamedValue> arguments,
                     bool needs_outputs);

/// It borrows both.
NamedValue named_word(std::string_view name, const Word& word);

}  // namespace tilefuse
