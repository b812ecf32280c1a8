#include "registry/signature.h"

#include <algorithm>
#include <set>

#include "ops/checks.h"

namespace tilefuse {
namespace {

bool is_letter(const std::string& type) {
  return type.size() == 1 && type[0] >= 'A' && type[0] <= 'Z';
}

bool is_identifier(const std::string& name) {
  const auto is_plain = [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= '0' && c <= '9') || c == '_';
  };
  return !name.empty() && name.size() <= 64 && name[0] >= 'a' && name[0] <= 'z' &&
         std::ranges::all_of(name, is_plain);
}

void check_names(const OperatorDefinition& definition) {
  const Checks checks(definition.name.c_str());
  constexpr const char* kAccepted =
      "expected up to 64 small letters, digits and _, with a letter first";
  if (!is_identifier(definition.name))
    fail("register_operator", "the name is '", definition.name, "'; ", kAccepted);
  std::set<std::string> names;
  const auto check = [&](const auto& specs) {
    for (const auto& spec : specs) {
      if (!is_identifier(spec.name))
        checks.fail("an argument's name is '", spec.name, "'; ", kAccepted);
      if (!names.insert(spec.name).second)
        checks.fail(spec.name, " is declared twice; expected it once");
    }
  };
  check(definition.inputs);
  check(definition.outputs);
  check(definition.attributes);
  if (names.size() > kMaxArguments)
    checks.fail("it has ", names.size(), " arguments; expected at most 64");
  if (std::ranges::count(definition.inputs, "out", &TensorSpec::name) +
          std::ranges::count(definition.attributes, "out", &AttributeSpec::name) >
      0)
    checks.fail("an input or attribute is named out; expected that name only for an output");
}

void check_tensors(const RegisteredOperator& op) {
  const Checks checks(op.name());
  const OperatorDefinition& definition = op.definition;
  std::set<std::string> known;  // Symbols, letters, and "...".
  for (const AttributeSpec& spec : definition.attributes) {
    if (spec.kind == AttributeSpec::kInteger) known.insert(spec.name);
  }
  for (std::size_t i = 0; i < definition.inputs.size(); ++i) {
    const TensorSpec& spec = definition.inputs[i];
    if (!is_letter(spec.type) && spec.type != "index" && !dtype_named(spec.type))
      checks.fail(spec.name, " has the type '", spec.type,
                  "'; expected a capital letter, index, or one such as float32");
    if (spec.optional) continue;
    known.insert({spec.type, op.input_shapes[i].has_lead ? "..." : ""});
    for (const Size& size : op.input_shapes[i].sizes)
      known.insert(size.symbol() != nullptr ? *size.symbol() : "");
  }
  for (std::size_t i = 0; i < definition.outputs.size(); ++i) {
    const TensorSpec& spec = definition.outputs[i];
    if (spec.optional)
      checks.fail("the output ", spec.name, " is optional; expected that only of an input");
    if (!dtype_named(spec.type) && !(is_letter(spec.type) && known.contains(spec.type)))
      checks.fail(spec.name, " has the type '", spec.type,
                  "'; expected an input's letter, or one such as float32");
    if (op.output_shapes[i].has_lead && !known.contains("..."))
      checks.fail(spec.name, " starts with ...; expected an input that does too");
    for (const Size& size : op.output_shapes[i].sizes) {
      for (const auto& term : size.terms()) {
        for (const std::string& symbol : term.first) {
          if (!known.contains(symbol) && !definition.infer)
            checks.fail(spec.name, " has the size '", symbol,
                        "'; expected an axis of an input, an attribute, or a function infer");
        }
      }
    }
  }
}

class Binder {
 public:
  Binder(const RegisteredOperator& op, OperatorCall& call)
      : op_(op), checks_(op.name()), call_(call) {
    for (const AttributeSpec& spec : op.definition.attributes) {
      if (spec.kind == AttributeSpec::kInteger)
        sizes_.emplace(spec.name, static_cast<Index>(call.number(spec.name)));
    }
  }

  void bind(std::size_t input, const TensorType& given) {
    const TensorSpec& spec = op_.definition.inputs[input];
    const DeclaredShape& declared = op_.input_shapes[input];
    bind_type(spec, given.dtype);
    const auto lead = std::ssize(given.shape) - std::ssize(declared.sizes);
    if (lead < 0 || (lead > 0 && !declared.has_lead))
      checks_.fail(spec.name, " has shape ", given.shape, "; expected [", spec.shape, "]");
    if (declared.has_lead && !lead_) lead_.emplace(given.shape.begin(), given.shape.begin() + lead);
    for (std::size_t axis = 0; axis < declared.sizes.size(); ++axis) {
      if (const std::string* symbol = declared.sizes[axis].symbol())
        sizes_.emplace(*symbol, given.shape[lead + axis]);
    }
  }

  /// With a symbolic length, `infer` has to wait for the run.
  void infer() {
    bool is_known = true;
    for (const auto& [symbol, size] : sizes_) {
      is_known = is_known && size.constant();
      if (size.constant()) call_.lengths[symbol] = *size.constant();
    }
    if (!is_known || !op_.definition.infer) return;
    try {
      op_.definition.infer(call_);
    } catch (const ValueError& error) {
      checks_.fail(error.what());
    }
    sizes_.insert(call_.lengths.begin(), call_.lengths.end());
  }

  Shape shape_of(const TensorSpec& spec, const DeclaredShape& declared) const {
    Shape shape = declared.has_lead ? *lead_ : Shape{};
    for (const Size& size : declared.sizes) {
      const std::optional<Size> found = size.with(sizes_);
      if (!found)
        checks_.fail(spec.name, " has the size ", size,
                     "; expected infer to give it, which takes lengths that are not symbolic");
      shape.push_back(*found);
    }
    if (shape.size() > kMaxRank)
      checks_.fail(spec.name, " would have shape ", shape, "; expected at most 8 axes");
    return shape;
  }

  DType dtype_of(const TensorSpec& spec) const {
    return is_letter(spec.type) ? types_.at(spec.type).first : *dtype_named(spec.type);
  }

 private:
  void bind_type(const TensorSpec& spec, DType dtype) {
    const Tensor like = Tensor::dense(this, dtype, {});
    const Argument given{spec.name.c_str(), like};
    if (spec.type == "index") return checks_.integral(given);
    if (!is_letter(spec.type)) return checks_.dtype(given, *dtype_named(spec.type));
    checks_.floating(given);
    const auto& [first, name] =
        types_.emplace(spec.type, std::pair(dtype, given.name)).first->second;
    checks_.same_dtype(given, {name, Tensor::dense(this, first, {})});
  }

  const RegisteredOperator& op_;
  const Checks checks_;
  OperatorCall& call_;
  std::map<std::string, Size> sizes_;
  std::map<std::string, std::pair<DType, const char*>> types_;
  std::optional<Shape> lead_;
};

}  // namespace

std::optional<DType> dtype_named(std::string_view name) {
  for (auto code = std::uint8_t{0}; code <= static_cast<std::uint8_t>(DType::kUInt8); ++code) {
    if (name == dtype_name(static_cast<DType>(code))) return static_cast<DType>(code);
  }
  return std::nullopt;
}

void check_definition(const RegisteredOperator& op) {
  const OperatorDefinition& definition = op.definition;
  check_names(definition);
  for (const auto& [part, is_there] :
       {std::pair{"a first input that is not optional",
                  !definition.inputs.empty() && !definition.inputs[0].optional},
        {"an output", !definition.outputs.empty()},
        {"a schedule", definition.schedule != nullptr},
        {"a portable kernel", definition.kernels.portable != nullptr},
        {"a reference", definition.reference != nullptr},
        {"stages of 1 or more", definition.stages >= 1}}) {
    if (!is_there) fail(op.name(), "its definition is not whole; expected ", part);
  }
  check_tensors(op);
  for (const AttributeSpec& spec : definition.attributes) {
    check_attribute(op, spec, named_word(spec.name, spec.fallback));
    for (const Word& example : spec.examples.words)
      check_attribute(op, spec, named_word(spec.name, example));
  }
}

std::vector<TensorType> infer_outputs(const RegisteredOperator& op,
                                      std::span<const std::optional<TensorType>> inputs,
                                      OperatorCall& call) {
  const OperatorDefinition& definition = op.definition;
  Binder binder(op, call);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i]) binder.bind(i, *inputs[i]);
  }
  binder.infer();
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i]) continue;
    const TensorSpec& spec = definition.inputs[i];
    const Shape expected = binder.shape_of(spec, op.input_shapes[i]);
    if (inputs[i]->shape != expected)
      fail(op.name(), spec.name, " has shape ", inputs[i]->shape, "; expected ", expected,
           ", which is [", spec.shape, "]");
  }
  std::vector<TensorType> outputs;
  outputs.reserve(definition.outputs.size());
  for (std::size_t i = 0; i < definition.outputs.size(); ++i)
    outputs.push_back({binder.dtype_of(definition.outputs[i]),
                       binder.shape_of(definition.outputs[i], op.output_shapes[i])});
  return outputs;
}

}  // namespace tilefuse
