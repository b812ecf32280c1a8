// The built-in operators' entries: each reads a call's arguments into its C++ function's.
#pragma once

#include "core/text.h"
#include "registry/registry.h"
#include "tilefuse/attention.h"
#include "tilefuse/linear.h"

namespace tilefuse {

using Operators = std::vector<RegisteredOperator>;

Operators attention_operators();
Operators product_operators();
Operators rowwise_operators();
Operators expert_operators();

namespace built_in {

using Specs = std::vector<TensorSpec>;
using Attributes = std::vector<AttributeSpec>;
using Filler = decltype(TensorSpec::example);
using enum AttributeSpec::Kind;

/// The default of an attribute that is the operator's to choose, or that is off.
inline const Word kUnset = "";

inline TensorSpec maybe(const char* name, const char* shape, const char* type = "T",
                        Filler example = {}) {
  return {name, shape, type, true, std::move(example)};
}

template <class Item>
std::vector<Item> operator+(std::vector<Item> one, const std::vector<Item>& other) {
  one.insert(one.end(), other.begin(), other.end());
  return one;
}

inline std::optional<Tensor> optional(const OperatorCall& call, std::string_view name) {
  const NamedValue* const found = call.find(name);
  return found != nullptr ? std::optional(*found->tensor) : std::nullopt;
}

inline std::optional<Weight> weight(const OperatorCall& call, std::string_view name) {
  const NamedValue* const found = call.find(name);
  if (found == nullptr) return std::nullopt;
  return found->weight != nullptr ? *found->weight : Weight(*found->tensor);
}

template <class Number>
std::optional<Number> number(const OperatorCall& call, std::string_view name) {
  const NamedValue* const found = call.find(name);
  return found != nullptr ? std::optional(static_cast<Number>(found->number)) : std::nullopt;
}

inline bool flag(const OperatorCall& call, std::string_view name, bool otherwise = false) {
  return number<bool>(call, name).value_or(otherwise);
}

inline Activation activation(const OperatorCall& call, const char* op, Activation otherwise) {
  const NamedValue* const found = call.find("activation");
  if (found == nullptr) return otherwise;
  return found->text == "none" ? Activation::kNone : parse_activation(found->text, op);
}

/// Whether `first` is given. Without it, the others would mean nothing.
inline bool has_group(const OperatorCall& call, const char* op, const char* first,
                      std::initializer_list<const char*> needed,
                      std::initializer_list<const char*> others = {}) {
  const bool has = call.find(first) != nullptr;
  for (const char* name : needed) {
    if (has != (call.find(name) != nullptr))
      fail(op, has ? first : name, " was given without ", has ? name : first,
           "; expected both or neither");
  }
  for (const char* name : others) {
    if (!has && call.find(name) != nullptr)
      fail(op, name, " was given without ", first, "; expected that too");
  }
  return has;
}

inline std::uint64_t seed_of(const OperatorCall& call) {
  return number<Index>(call, "dropout_seed").value_or(0);
}

inline Attributes dropout_attributes() {
  return {{"dropout_p", kNumber, 0, 0.25}, {"dropout_seed", kInteger, 0, 7}};
}

inline double frequency(Index element, const Lengths& /*lengths*/) {
  return 1.0 / static_cast<double>(1 + element * element);
}

inline double position(Index element, const Lengths& /*lengths*/) {
  return static_cast<double>(element * 37 % 5000);
}

/// `batch` sequences with `queries` new tokens each, in `pages` pages each of `page` slots.
Specs paging_specs();
Batching batching_of(const OperatorCall& call);

}  // namespace built_in
}  // namespace tilefuse
