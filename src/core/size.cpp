#include "core/size.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "core/text.h"

namespace tilefuse {
namespace {

constexpr std::size_t kMaxTerms = 256;
constexpr std::size_t kMaxDegree = 64;

[[noreturn]] void overflow() { throw ValueError("a size is too large; expected at most 2^40"); }

Index plus(Index a, Index b) {
  if (__builtin_add_overflow(a, b, &a)) overflow();
  return a;
}

Index times(Index a, Index b) {
  if (__builtin_mul_overflow(a, b, &a)) overflow();
  return a;
}

}  // namespace

Size Size::of(const Word& word) {
  if (const double* number = std::get_if<double>(&word.value)) {
    if (!(std::fabs(*number) <= 0x1p53) || *number != std::floor(*number))
      throw ValueError(concat("a size is ", *number, "; expected a whole number"));
    return static_cast<Index>(*number);
  }
  const auto& text = std::get<std::string>(word.value);
  const auto malformed = [&] {
    return ValueError(concat("a size is '", text, "'; expected one such as '2 * tokens + 1'"));
  };
  const auto skip = [&](std::size_t from, const auto& kind) {
    while (from < text.size() && kind(static_cast<unsigned char>(text[from]))) ++from;
    return from;
  };
  const auto is_space = [](int letter) { return letter == ' '; };
  Size total;
  Size term = 1;
  for (std::size_t at = 0;;) {
    at = skip(at, is_space);
    if (text[at] == '-') {
      term = term * -1;
      ++at;
      continue;
    }
    const std::size_t end =
        skip(at, [](int letter) { return std::isalnum(letter) || letter == '_'; });
    if (end == at) throw malformed();
    Size factor;
    if (std::isdigit(text[at]) == 0) {
      factor.add({text.substr(at, end - at)}, 1);
    } else if (const auto read = std::from_chars(&text[at], &text[end], factor.constant_);
               read.ec != std::errc() || read.ptr != &text[end]) {
      throw malformed();
    }
    term = term * factor;
    at = skip(end, is_space);
    if (text[at] != '*') total = total + std::exchange(term, 1);
    if (at == text.size()) return total;
    if (text[at] != '-' && text[at] != '+' && text[at] != '*') throw malformed();
    if (text[at] != '-') ++at;
  }
}

void Size::add(const Symbols& symbols, Index coefficient) {
  if (symbols.empty()) {
    constant_ = plus(constant_, coefficient);
    return;
  }
  auto term = std::ranges::lower_bound(terms_, symbols, {}, &std::pair<Symbols, Index>::first);
  if (term == terms_.end() || term->first != symbols) term = terms_.emplace(term, symbols, 0);
  term->second = plus(term->second, coefficient);
  if (term->second == 0) terms_.erase(term);
  if (terms_.size() > kMaxTerms || symbols.size() > kMaxDegree)
    throw ValueError("a size is too long; expected at most 256 products of 64 symbols");
}

const std::string* Size::symbol() const {
  if (constant_ != 0 || terms_.size() != 1) return nullptr;
  const auto& [symbols, coefficient] = *terms_.begin();
  return coefficient == 1 && symbols.size() == 1 ? symbols.data() : nullptr;
}

Index Size::value(const Lengths& lengths) const {
  Index total = constant_;
  for (const auto& [symbols, coefficient] : terms_) {
    Index term = coefficient;
    for (const std::string& symbol : symbols) {
      const auto found = lengths.find(symbol);
      if (found == lengths.end())
        throw ValueError(concat("'", symbol, "' is no axis of an input; expected it in lengths"));
      term = times(term, found->second);
    }
    total = plus(total, term);
  }
  return total;
}

std::optional<Size> Size::with(const std::map<std::string, Size>& sizes) const {
  Size total = constant_;
  for (const auto& [symbols, coefficient] : terms_) {
    Size term = coefficient;
    for (const std::string& symbol : symbols) {
      const auto found = sizes.find(symbol);
      if (found == sizes.end()) return std::nullopt;
      term = term * found->second;
    }
    total = total + term;
  }
  return total;
}

std::vector<std::pair<std::vector<std::string>, Index>> Size::terms() const {
  auto all = terms_;
  all.emplace_back(Symbols{}, constant_);
  return all;
}

Size operator+(Size a, const Size& b) {
  a.add({}, b.constant_);
  for (const auto& [symbols, coefficient] : b.terms_) a.add(symbols, coefficient);
  return a;
}

Size operator*(const Size& a, const Size& b) {
  Size product = times(a.constant_, b.constant_);
  for (const auto& [symbols, coefficient] : b.terms_)
    product.add(symbols, times(a.constant_, coefficient));
  for (const auto& [first, coefficient] : a.terms_) {
    product.add(first, times(coefficient, b.constant_));
    for (const auto& [second, other] : b.terms_) {
      Size::Symbols both;
      std::ranges::merge(first, second, std::back_inserter(both));
      product.add(both, times(coefficient, other));
    }
  }
  return product;
}

std::ostream& operator<<(std::ostream& stream, const Size& size) {
  const char* joint = "";
  for (const auto& [symbols, coefficient] : size.terms_) {
    stream << std::exchange(joint, " + ");
    if (coefficient != 1) stream << coefficient << " * ";
    for (const std::string& symbol : symbols)
      stream << (&symbol == symbols.data() ? "" : " * ") << symbol;
  }
  if (size.constant_ != 0 || size.terms_.empty()) stream << joint << size.constant_;
  return stream;
}

std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  stream << '[';
  for (const Size& size : shape) stream << (&size == shape.data() ? "" : ", ") << size;
  return stream << ']';
}

Size product_of(std::span<const Size> sizes) {
  Size product = 1;
  for (const Size& size : sizes) product = product * size;
  return product;
}

bool is_constant(const Shape& shape) {
  return std::ranges::all_of(shape, [](const Size& size) { return size.constant().has_value(); });
}

Dims values_of(const Shape& shape, const Lengths& lengths) {
  Index values[kMaxRank];
  std::ranges::transform(shape, values, [&](const Size& size) { return size.value(lengths); });
  return Dims(std::span<const Index>(values, shape.size()));
}

std::optional<Shape> broadcast(const Shape& one, const Shape& other) {
  if (one.size() < other.size()) return broadcast(other, one);
  Shape both = one;
  auto place = both.end() - std::ssize(other);
  for (const Size& size : other) {
    if (*place == 1) *place = size;
    if (*place++ != size && size != 1) return std::nullopt;
  }
  return both;
}

}  // namespace tilefuse
