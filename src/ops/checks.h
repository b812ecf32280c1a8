// The checks that operators share. Each names the operator, the argument, what came and what is
// accepted.
#pragma once

#include <initializer_list>
#include <optional>
#include <span>

#include "core/base.h"
#include "core/text.h"

namespace tilefuse {

/// The most elements in a tensor (zero-sized axes counted as 1), and the most its strides may span.
inline constexpr Index kMaxElements = Index{1} << 40;

/// An argument by name. Null: an optional one that was not given.
struct Argument {
  const char* name;
  const Tensor* tensor;

  Argument(const char* label, const Tensor& value) : name(label), tensor(&value) {}
  Argument(const char* label, const Tensor* value) : name(label), tensor(value) {}
  Argument(const char* label, const std::optional<Tensor>& value)
      : name(label), tensor(value ? &*value : nullptr) {}
};

/// All of these pass an argument that was not given.
class Checks {
 public:
  explicit Checks(const char* op) : op_(op) {}

  const char* op() const { return op_; }

  template <class Error = ValueError, class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    tilefuse::fail<Error>(op_, parts...);
  }

  /// Sizes and strides within the limits, and data unless it is empty.
  void well_formed(Argument argument) const;
  /// Well formed, and float32, float16 or bfloat16.
  void floating(Argument argument) const;
  /// Well formed, and int32 or int64.
  void integral(Argument argument) const;
  /// Well formed, and of this type.
  void dtype(Argument argument, DType expected) const;
  /// Well formed, and of the type of `model`.
  void same_dtype(Argument argument, Argument model) const;

  /// `axes` describes the accepted shape, such as "[tokens, heads, dim]".
  void rank(Argument argument, int least, int most, const char* axes) const;
  void shape(Argument argument, const Dims& expected, const char* meaning) const;

  void eps(double value) const;
  void probability(const char* name, double value) const;

  /// `out` does not overlap itself or any of `apart`, and is each of `may_be` exactly or not at
  /// all.
  void writable(Argument out, std::span<const Argument> apart,
                std::initializer_list<Argument> may_be = {}) const;
  void writable(Argument out, std::initializer_list<Argument> apart,
                std::initializer_list<Argument> may_be = {}) const {
    writable(out, std::span(apart), may_be);
  }

 private:
  const char* op_;
};

/// All but the last entry.
inline Dims without_last(const Dims& dims) {
  return Dims(std::span(dims.begin(), dims.size() - 1));
}

inline Dims with_width(Dims shape, Index width) {
  shape.back() = width;
  return shape;
}

/// The same elements with a last axis of size 1.
Tensor as_column(const Tensor& tensor);

Tensor swap_axes(Tensor tensor, int one, int other);

}  // namespace tilefuse
