// The interface layer of every custom operator. Arguments have passed check_arguments().
#pragma once

#include "registry/registry.h"

namespace tilefuse {

/// Dense, and without data.
std::vector<Tensor> custom_outputs(const RegisteredOperator& op,
                                   std::span<const NamedValue> arguments);

void run_custom(const RegisteredOperator& op, std::span<const NamedValue> arguments,
                const Context& context);

}  // namespace tilefuse
