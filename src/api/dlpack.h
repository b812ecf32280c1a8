// From DLPack's tensors to ours. It needs only what DLPack 0.6 has.
#pragma once

#include <dlpack/dlpack.h>

#include "tilefuse/tensor.h"

namespace tilefuse {

DLDataType code_of(DType dtype);

/// Errors start with `op`, and call the tensor `name`.
Tensor view_of(const char* op, const char* name, const DLTensor& source);

}  // namespace tilefuse
