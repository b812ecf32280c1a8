// The registry: plug-ins, calls by name, and the checker.
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <deque>

#include "api/dlpack.h"
#include "bindings.h"
#include "call.h"
#include "registry/check.h"
#include "registry/signature.h"
#include "tilefuse/c_api.h"

namespace tilefuse::python {
namespace {

using nb::handle;

nb::list described(const std::vector<TensorSpec>& specs, const std::vector<DeclaredShape>& shapes) {
  nb::list all;
  for (std::size_t i = 0; i < specs.size(); ++i) {
    nb::list sizes;
    for (const Size& size : shapes[i].sizes) sizes.append(size.terms());
    all.append(
        nb::make_tuple(specs[i].name, specs[i].type, specs[i].optional, shapes[i].has_lead, sizes));
  }
  return all;
}

nb::list describe_operators() {
  nb::list all;
  for (const RegisteredOperator* op : registered_operators()) {
    const OperatorDefinition& definition = op->definition;
    nb::list attributes;
    for (const AttributeSpec& spec : definition.attributes)
      attributes.append(
          nb::make_tuple(spec.name, static_cast<int>(spec.kind), spec.fallback.value));
    all.append(nb::make_tuple(definition.name, definition.summary, op->built_in != nullptr,
                              described(definition.inputs, op->input_shapes),
                              described(definition.outputs, op->output_shapes), attributes));
  }
  return all;
}

/// One for each in the definition.
std::vector<NamedValue> read_attributes(const Call& call, const OperatorDefinition& definition,
                                        handle values) {
  std::vector<NamedValue> all;
  for (const AttributeSpec& spec : definition.attributes) {
    const char* const name = spec.name.c_str();
    const handle value = PyTuple_GetItem(values.ptr(), std::ssize(all));
    if (spec.kind == AttributeSpec::kText) all.emplace_back(name, call.text(name, value, "a str"));
    if (spec.kind == AttributeSpec::kFlag) all.emplace_back(name, call.flag(name, value));
    if (spec.kind == AttributeSpec::kInteger) all.emplace_back(name, call.integer(name, value));
    if (spec.kind == AttributeSpec::kNumber) all.emplace_back(name, call.number(name, value));
  }
  return all;
}

/// `inputs` and `attributes` are tuples in the definition's order. Returns a list.
nb::object py_custom(handle name, handle inputs, handle attributes, handle given) {
  const RegisteredOperator& op = find_operator(nb::cast<std::string>(name));
  const OperatorDefinition& definition = op.definition;
  Call call(op.name(), inputs[0]);
  std::vector<NamedValue> arguments = read_attributes(call, definition, attributes);
  std::deque<Tensor> tensors;
  for (std::size_t i = 0; i < definition.inputs.size(); ++i) {
    const TensorSpec& spec = definition.inputs[i];
    if (!spec.optional || !inputs[i].is_none())
      arguments.emplace_back(spec.name,
                             tensors.emplace_back(call.input(spec.name.c_str(), inputs[i])));
  }
  std::vector<Output> outputs;
  for (const Tensor& like : outputs_like(op.name(), arguments))
    outputs.push_back(call.output(like.dtype, like.shape, given));
  for (std::size_t i = 0; i < outputs.size(); ++i)
    arguments.emplace_back(definition.outputs[i].name, outputs[i].tensor);
  call.run([&](const Context& context) { tilefuse::call(op.name(), arguments, context); });
  return call.finish(outputs);
}

/// With those that the operator's `infer` adds.
Lengths inferred_lengths(const std::string& name, const Lengths& lengths, handle attributes) {
  const RegisteredOperator& op = find_operator(name);
  const std::vector<NamedValue> arguments =
      read_attributes(Call(op.name(), framework_of(attributes)), op.definition, attributes);
  OperatorCall call{arguments, lengths};
  if (op.definition.infer) op.definition.infer(call);
  return call.lengths;
}

nb::tuple py_check_example(const std::string& name, std::uint64_t seed,
                           const std::vector<std::string>& isas) {
  const CheckedExample checked = check_example(find_operator(name), seed, isas);
  nb::list verdicts;
  for (const Verdict& verdict : checked.verdicts)
    verdicts.append(nb::make_tuple(verdict.error, verdict.bound, verdict.fault));
  return nb::make_tuple(checked.description, verdicts);
}

/// For the benchmark of the C interface.
void repeat_c_call(const std::string& op, const std::map<std::string, nb::object>& tensors,
                   Index count) {
  std::deque<Tensor> views;
  std::deque<DLTensor> records;
  std::vector<tilefuse_argument> arguments;
  for (const auto& [name, object] : tensors) {
    Tensor& view = views.emplace_back(import_tensor(op.c_str(), name.c_str(), object).tensor);
    records.push_back({view.data,
                       {kDLCPU, 0},
                       view.rank(),
                       code_of(view.dtype),
                       &view.shape[0],
                       &view.strides[0],
                       0});
    arguments.push_back({name.c_str(), &records.back()});
  }
  for (; count > 0; --count) {
    if (tilefuse_call(op.c_str(), arguments.data(), arguments.size(), nullptr) != TILEFUSE_OK)
      throw ValueError(tilefuse_error_message());
  }
}

}  // namespace

void bind_registry(nb::module_& module) {
  module.def("load_plugin", [](const nb::bytes& path) {
    return load_plugin({path.c_str(), path.size()});
  });
  module.def("describe_operators", describe_operators);
  define(module, "custom", py_custom);
  module.def("inferred_lengths", inferred_lengths);
  module.def("check_example", py_check_example);
  module.def("repeat_c_call", repeat_c_call);
}

}  // namespace tilefuse::python
