// A tensor of any type and strides, as numbers in row-major order. Slow, and for checking.
#pragma once

#include <vector>

#include "core/base.h"
#include "tilefuse/tensor.h"

namespace tilefuse {

std::vector<double> elements_of(const Tensor& tensor);
void set_elements(const Tensor& tensor, std::span<const double> values);

}  // namespace tilefuse
