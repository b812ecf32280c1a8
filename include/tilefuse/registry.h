// Every operator by its name, built in or custom. docs/reference.md lists the arguments.
//
//   call("linear", {{"x", x}, {"weight", weight}, {"activation", "gelu"}, {"out", out}});
#pragma once

#include "tilefuse/operator.h"

namespace tilefuse {

/// The built-in ones first. Their shapes and types only say what they are checked on.
TILEFUSE_API std::vector<const OperatorDefinition*> operators();

/// For the life of the process. Throws ValueError for a name that is taken, or a faulty definition.
TILEFUSE_API void register_operator(OperatorDefinition definition);

/// Registers all of a plug-in's operators or none, and returns their names. Loading a file again
/// changes nothing. A plug-in is native code, and can do whatever the process can.
TILEFUSE_API std::vector<std::string> load_plugin(const std::string& path);

/// Inputs, outputs and attributes, in any order.
TILEFUSE_API void call(std::string_view op, std::span<const NamedValue> arguments,
                       const Context& context = {});

inline void call(std::string_view op, std::initializer_list<NamedValue> arguments,
                 const Context& context = {}) {
  call(op, std::span(arguments), context);
}

/// For a custom operator's inputs and attributes: its outputs, dense and without data.
TILEFUSE_API std::vector<Tensor> outputs_like(std::string_view op,
                                              std::span<const NamedValue> arguments);

}  // namespace tilefuse
