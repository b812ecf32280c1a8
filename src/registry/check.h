// One example of an operator, run on instruction sets and set against its reference.
#pragma once

#include "registry/registry.h"

namespace tilefuse {

struct Verdict {
  double error = 0, bound = 1;  ///< Of the tensor that is worst against its bound.
  std::string fault = {};       ///< Empty if it passed.
};

struct CheckedExample {
  std::string description;
  std::vector<Verdict> verdicts;  ///< One for each instruction set.
};

/// Throws ValueError if the operator accepts none of the many calls that are drawn for the seed.
CheckedExample check_example(const RegisteredOperator& op, std::uint64_t seed,
                             std::span<const std::string> isas);

}  // namespace tilefuse
