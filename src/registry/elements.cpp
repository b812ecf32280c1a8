#include "registry/elements.h"

#include "core/scalar.h"

namespace tilefuse {
namespace {

std::byte* address_of(const Tensor& tensor, Index element) {
  Index offset = 0;
  for (int axis = tensor.rank() - 1; axis >= 0; element /= tensor.shape[axis--])
    offset += element % tensor.shape[axis] * tensor.strides[axis];
  return static_cast<std::byte*>(tensor.data) + offset * dtype_size(tensor.dtype);
}

void store_any(std::byte* address, DType dtype, double value) {
  switch (dtype) {
    case DType::kFloat64: return store_unaligned(address, value);
    case DType::kBool: return store_unaligned(address, value != 0);
    case DType::kInt8:
    case DType::kUInt8:
      return store_unaligned(address, static_cast<std::uint8_t>(static_cast<Index>(value)));
    case DType::kInt32:
    case DType::kInt64: return store_index(address, dtype, static_cast<Index>(value));
    default: return store_element(address, dtype, value);
  }
}

}  // namespace

std::vector<double> elements_of(const Tensor& tensor) {
  std::vector<double> values(tensor.numel());
  for (Index i = 0; i < std::ssize(values); ++i)
    values[i] = load_element(address_of(tensor, i), tensor.dtype);
  return values;
}

void set_elements(const Tensor& tensor, std::span<const double> values) {
  for (Index i = 0; i < std::ssize(values); ++i)
    store_any(address_of(tensor, i), tensor.dtype, values[i]);
}

}  // namespace tilefuse
