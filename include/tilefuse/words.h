// The plain values that describe graphs and operators.
#pragma once

#include <concepts>
#include <cstdint>
#include <map>
#include <string>
#include <variant>
#include <vector>

namespace tilefuse {

/// A number or a text: the name of a value, a type, or a size such as "2 * tokens + 1".
struct Word {
  // NOLINTBEGIN(google-explicit-constructor)
  template <class Number>
  requires std::is_arithmetic_v<Number> Word(Number number) : value(static_cast<double>(number)) {}
  Word(const char* text) : value(std::string(text)) {}
  Word(std::string text) : value(std::move(text)) {}
  // NOLINTEND(google-explicit-constructor)

  bool operator==(const Word& other) const = default;

  std::variant<double, std::string> value;
};

/// One word, or a list.
struct Words {
  Words() = default;
  Words(std::initializer_list<Word> list) : words(list) {}
  template <std::convertible_to<Word> One>
  Words(One one) : words{Word(std::move(one))} {}  // NOLINT(google-explicit-constructor)

  std::vector<Word> words;
};

/// The values of symbols.
using Lengths = std::map<std::string, std::int64_t>;

}  // namespace tilefuse
