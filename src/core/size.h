// A size that may depend on lengths: a polynomial in named symbols, with whole coefficients. Two
// sizes are equal only if they are for every length.
#pragma once

#include <optional>
#include <ostream>
#include <utility>

#include "core/base.h"
#include "tilefuse/tensor.h"
#include "tilefuse/words.h"

namespace tilefuse {

/// All of these throw ValueError on overflow.
class Size {
 public:
  Size(Index constant = 0) : constant_(constant) {}  // NOLINT(google-explicit-constructor)
  /// A whole number, or sums of products of those and of symbols. Throws ValueError.
  static Size of(const Word& word);

  std::optional<Index> constant() const {
    return terms_.empty() ? std::optional(constant_) : std::nullopt;
  }
  /// If it is just a symbol, that one; otherwise null.
  const std::string* symbol() const;
  Index value(const Lengths& lengths) const;
  /// With each symbol replaced. Empty if one is not among `sizes`.
  std::optional<Size> with(const std::map<std::string, Size>& sizes) const;
  /// Each product of symbols, with its coefficient. The constant's has no symbol.
  std::vector<std::pair<std::vector<std::string>, Index>> terms() const;

  friend Size operator+(Size a, const Size& b);
  friend Size operator*(const Size& a, const Size& b);
  friend std::ostream& operator<<(std::ostream& stream, const Size& size);
  bool operator==(const Size& other) const = default;

 private:
  using Symbols = std::vector<std::string>;  ///< Sorted.

  void add(const Symbols& symbols, Index coefficient);

  Index constant_;
  std::vector<std::pair<Symbols, Index>> terms_;  ///< Sorted, and none is 0.
};

using Shape = std::vector<Size>;

std::ostream& operator<<(std::ostream& stream, const Shape& shape);

Size product_of(std::span<const Size> sizes);
bool is_constant(const Shape& shape);
Dims values_of(const Shape& shape, const Lengths& lengths);

/// Empty if they do not broadcast.
std::optional<Shape> broadcast(const Shape& one, const Shape& other);

}  // namespace tilefuse
