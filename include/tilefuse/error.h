// Operators throw these before they write anything. Running out of memory is std::bad_alloc.
#pragma once

#include <stdexcept>

#include "tilefuse/version.h"

namespace tilefuse {

/// A shape, stride, overlap or option that the operator does not accept.
class TILEFUSE_API ValueError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

/// An element type that the operator does not accept.
class TILEFUSE_API TypeError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

}  // namespace tilefuse
