// One element at a time, at any alignment: the number formats in plain integer arithmetic.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/base.h"
#include "tilefuse/tensor.h"

namespace tilefuse {

template <class T>
TILEFUSE_INLINE T load_unaligned(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof(T));
  return value;
}

template <class T>
TILEFUSE_INLINE void store_unaligned(void* address, T value) {
  std::memcpy(address, &value, sizeof(T));
}

/// Exact for every type but int64 beyond 2^53.
double load_element(const std::byte* address, DType dtype);

/// To float32, float16 or bfloat16, rounding to nearest even.
void store_element(std::byte* address, DType dtype, double value);

/// To int32 or int64.
inline void store_index(std::byte* address, DType dtype, Index value) {
  dtype == DType::kInt32 ? store_unaligned(address, static_cast<std::int32_t>(value))
                         : store_unaligned(address, value);
}

}  // namespace tilefuse
