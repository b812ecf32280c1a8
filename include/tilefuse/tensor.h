// The view through which every operator sees memory. A Tensor owns nothing.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>

#include "tilefuse/version.h"

namespace tilefuse {

enum class DType : std::uint8_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat64,
  kBool,
  kInt32,
  kInt64,
  kInt8,
  kUInt8
};

/// PyTorch's name for the type, such as "bfloat16".
TILEFUSE_API const char* dtype_name(DType dtype);

/// Bytes per element.
TILEFUSE_API int dtype_size(DType dtype);

inline constexpr int kMaxRank = 8;

/// A shape or its strides. Throws ValueError past kMaxRank entries.
class Dims {
 public:
  Dims() = default;
  TILEFUSE_API Dims(std::initializer_list<std::int64_t> values);
  TILEFUSE_API explicit Dims(std::span<const std::int64_t> values);

  int size() const { return size_; }
  std::int64_t operator[](int axis) const { return values_[axis]; }
  std::int64_t& operator[](int axis) { return values_[axis]; }
  std::int64_t back() const { return values_[size_ - 1]; }
  std::int64_t& back() { return values_[size_ - 1]; }
  const std::int64_t* begin() const { return values_.data(); }
  const std::int64_t* end() const { return values_.data() + size_; }
  bool operator==(const Dims& other) const = default;

 private:
  std::array<std::int64_t, kMaxRank> values_{};
  int size_ = 0;
};

/// Any alignment works. Strides count elements and may be zero or negative.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Dims shape;
  Dims strides;

  /// A row-major view. Operators write only through their output arguments.
  TILEFUSE_API static Tensor dense(const void* data, DType dtype, const Dims& shape);

  int rank() const { return shape.size(); }
  TILEFUSE_API std::int64_t numel() const;
};

}  // namespace tilefuse
