#include <algorithm>

#include "graph/import.h"

namespace tilefuse::graph {

Node* Reading::any(std::size_t place) {
  Node* const operand = as_given(place);
  return operand->dtype == DType::kInt32 || operand->dtype == DType::kInt64 ? floating(place)
                                                                            : operand;
}

Node* Reading::as_given(std::size_t place) {
  if (!has(place)) fail("operand ", place, " is missing; expected a name or a number");
  operands_read_ = std::max(operands_read_, place + 1);
  return operands_[place];
}

Node* Reading::of_type(std::size_t place, DType dtype) {
  Node* const operand = as_given(place);
  if (operand->dtype != dtype)
    fail<TypeError>("'", operand->name, "' is ", operand->dtype, "; expected ", dtype);
  return operand;
}

Node* Reading::floating(std::size_t place) {
  Node* const operand = as_given(place);
  if (!is_floating(operand->dtype)) {
    fail<TypeError>("'", operand->name, "' is ", operand->dtype,
                    "; expected float32, float16 or bfloat16");
  }
  return operand;
}

Node* Reading::optional(std::size_t place, const Shape& shape) {
  if (!has(place)) return nullptr;
  Node* const operand = floating(place);
  if (operand->shape != shape)
    fail("'", operand->name, "' has shape ", operand->shape, "; expected ", shape);
  return operand;
}

Node* Reading::number(std::size_t place) {
  Node* const operand = any(place);
  if (operand->op != Op::kNumber)
    fail("operand ", place, " is '", operand->name, "'; expected a number");
  return operand;
}

void Reading::expect_axes(const Node& operand, int least, int most) const {
  if (operand.axes() < least || operand.axes() > most) {
    fail("'", operand.name, "' has shape ", operand.shape, "; expected ", least,
         most > least ? concat(" to ", most) : "", " axes");
  }
}

const std::vector<Word>& Reading::words(const char* name) {
  if (!has(name)) fail("the attribute '", name, "' is missing; expected it");
  attributes_read_.insert(name);
  return attributes_.at(name).words;
}

const Word& Reading::word(const char* name) {
  const std::vector<Word>& all = words(name);
  if (all.size() != 1) fail(name, " has ", all.size(), " entries; expected one");
  return all[0];
}

double Reading::real(const char* name, std::optional<double> otherwise) {
  if (!has(name) && otherwise) return *otherwise;
  const double* number = std::get_if<double>(&word(name).value);
  if (number == nullptr) fail<TypeError>(name, " is a text; expected a number");
  return *number;
}

Index Reading::integer(const char* name, Index least, Index most, std::optional<Index> otherwise) {
  const Size found = has(name) || !otherwise ? size(name) : *otherwise;
  const std::optional<Index> value = found.constant();
  if (!value || *value < least || *value > most)
    fail(name, " is ", found, "; expected a whole number from ", least, " to ", most);
  return *value;
}

int Reading::axis(const Node& x, std::optional<Index> otherwise) {
  expect_axes(x, 1, kMaxRank);
  return static_cast<int>(integer("axis", -x.axes(), x.axes() - 1, otherwise) + x.axes()) %
         x.axes();
}

Size Reading::size(const char* name) { return Size::of(word(name)); }

Shape Reading::sizes(const char* name) {
  const std::vector<Word>& all = words(name);
  if (all.size() > kMaxRank)
    fail(name, " has ", all.size(), " entries; expected at most ", kMaxRank);
  Shape shape;
  std::ranges::transform(all, std::back_inserter(shape), Size::of);
  return shape;
}

Dims Reading::integers(const char* name) {
  if (!has(name)) return {};
  const Shape found = sizes(name);
  if (!is_constant(found)) fail(name, " is ", found, "; expected whole numbers");
  return values_of(found, {});
}

DType Reading::dtype(std::optional<DType> otherwise) {
  if (!has("dtype") && otherwise) return *otherwise;
  const std::string* name = std::get_if<std::string>(&word("dtype").value);
  for (const DType known :
       {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kInt8, DType::kBool}) {
    if (name != nullptr && *name == dtype_name(known)) return known;
  }
  fail<TypeError>("dtype is '", name != nullptr ? *name : "a number",
                  "'; expected float32, float16, bfloat16, int8 or bool");
}

void Reading::check_all_was_read() const {
  for (std::size_t place = operands_read_; place < count(); ++place) {
    if (has(place)) fail("it has ", count(), " operands; expected fewer");
  }
  for (const auto& attribute : attributes_) {
    if (!attributes_read_.contains(attribute.first))
      fail("it has an attribute '", attribute.first, "', which this operator does not take");
  }
}

}  // namespace tilefuse::graph
