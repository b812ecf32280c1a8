#pragma once

#include "tilefuse/context.h"
#include "tilefuse/tensor.h"

namespace tilefuse {

struct KeysAndValues {
  Tensor k, v;
};

/// Writes x, [..., dim], as int8 `out` times float32 `scale` [...], which is each row's largest
/// magnitude over 127. A row that holds NaN or infinity gets a scale of NaN.
TILEFUSE_API void quantize_kv(const Tensor& x, const Tensor& out, const Tensor& scale,
                              const Context& context = {});

}  // namespace tilefuse
