// Views of a tensor, as arithmetic on its strides.
#pragma once

#include <optional>

#include "core/base.h"
#include "tilefuse/tensor.h"

namespace tilefuse::graph {

/// Empty if the elements would have to be copied.
std::optional<Tensor> reshaped(const Tensor& tensor, const Dims& shape);
Tensor permuted(const Tensor& tensor, std::span<const Index> axes);
Tensor expanded(const Tensor& tensor, const Dims& shape);

/// Gives tensors of one shape the fewest axes, at least one, in the order that the first lies in.
void coalesce(std::span<Tensor> tensors);

}  // namespace tilefuse::graph
