#include "registry/example.h"

#include <algorithm>
#include <cmath>

#include "core/text.h"
#include "registry/elements.h"
#include "registry/signature.h"

namespace tilefuse {
namespace {

constexpr Index kSizes[] = {1,  1,  2,  2,  3,  4,  5,  7,   8,   15, 16,
                            17, 32, 33, 48, 64, 80, 97, 128, 200, 300};
constexpr double kMaxWork = 3e6;  // The product of all lengths.
constexpr double kMaxElements = 1e5;
constexpr Index kMargin = 256;
constexpr DType kFloats[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};
/// So small that little inputs take the paths of large ones.
constexpr CacheSizes kTinyCaches{2048, 16384, 4096};

}  // namespace

Example::Example(const RegisteredOperator& op, std::uint64_t seed)
    : stages(op.definition.stages), op_(op), engine_(seed) {
  type = types_["T"] = kFloats[below(3)];
  has_int8_cache_ = below(4) == 0;
  if (below(2) == 0) caches = kTinyCaches;
  draw_attributes();
  draw_lengths();
  const OperatorDefinition& definition = op.definition;
  // Mostly few options or nearly all, since many come only together.
  const Index odds = std::array<Index, 4>{0, 3, 7, 9}[below(4)];
  const auto is_given = [&](const TensorSpec& spec) {
    if (spec.type == "kv_scale") return has_int8_cache_;
    return spec.type != "unused" && (!spec.optional || below(10) < odds);
  };
  for (std::size_t i = 0; i < definition.inputs.size(); ++i) {
    if (is_given(definition.inputs[i])) add(definition.inputs[i], op.input_shapes[i], false);
  }
  for (std::size_t i = 0; i < definition.outputs.size(); ++i) {
    if (is_given(definition.outputs[i])) add(definition.outputs[i], op.output_shapes[i], true);
  }
  description += caches ? "tiny caches" : "this CPU's caches";
}

/// Not the standard library's, which differs between its makers.
double Example::gaussian() {
  double sum = -2;
  for (int i = 0; i < 4; ++i) sum += static_cast<double>(engine_() >> 11) * 0x1p-53;
  return sum * std::sqrt(3.0);
}

void Example::draw_attributes() {
  for (const AttributeSpec& spec : op_.definition.attributes) {
    const std::vector<Word>& others = spec.examples.words;
    const bool is_given = !others.empty() && below(op_.built_in != nullptr ? 4 : 2) == 0;
    const NamedValue value =
        named_word(spec.name, is_given ? others[below(std::ssize(others))] : spec.fallback);
    if (spec.kind == AttributeSpec::kInteger)
      lengths_[spec.name] = static_cast<Index>(value.number);
    if (is_given || op_.built_in == nullptr) arguments.push_back(value);
    if (is_given)
      description +=
          concat(spec.name, " ", value.text,
                 value.kind == NamedValue::Kind::kText ? "" : concat(value.number), ", ");
  }
}

void Example::draw_lengths() {
  std::vector<Index*> drawn;
  const auto draw = [&](Index& length) {
    length = below(100) == 0 ? 0 : kSizes[below(std::size(kSizes))];
    drawn.push_back(&length);
  };
  std::vector<DeclaredShape> shapes = op_.input_shapes;
  if (op_.built_in != nullptr)
    shapes.insert(shapes.end(), op_.output_shapes.begin(), op_.output_shapes.end());
  lead_.resize(
      std::ranges::any_of(shapes, &DeclaredShape::has_lead) ? std::array{0, 1, 1, 2}[below(4)] : 0);
  std::ranges::for_each(lead_, draw);
  for (const DeclaredShape& shape : shapes) {
    for (const Size& size : shape.sizes) {
      if (op_.built_in == nullptr && size.symbol() == nullptr) continue;
      for (const auto& term : size.terms()) {
        for (const std::string& symbol : term.first) {
          if (!lengths_.contains(symbol)) draw(lengths_[symbol]);
        }
      }
    }
  }
  const auto work = [&] {
    double product = 1;
    for (const Index* length : drawn) product *= static_cast<double>(max_of(*length, 1));
    return product;
  };
  while (work() > kMaxWork) {
    Index& length = *drawn[below(std::ssize(drawn))];
    length = ceil_div(length, 4);
  }
  if (!op_.definition.infer) return;
  OperatorCall call{arguments, lengths_};
  op_.definition.infer(call);
  lengths_ = call.lengths;
}

Dims Example::shape_of(const DeclaredShape& declared) const {
  std::vector<Index> sizes = declared.has_lead ? lead_ : std::vector<Index>();
  for (const Size& size : declared.sizes) sizes.push_back(size.value(lengths_));
  double elements = 1;
  for (const Index size : sizes)
    elements *= size < 0 ? INFINITY : static_cast<double>(max_of(size, 1));
  if (elements > kMaxElements) throw ValueError(concat("a tensor would have shape ", Dims(sizes)));
  return Dims(sizes);
}

DType Example::type_of(const TensorSpec& spec) {
  if (spec.type == "kv") return has_int8_cache_ ? DType::kInt8 : type;
  if (spec.type == "kv_scale") return DType::kFloat32;
  if (spec.type == "weight") return below(4) == 0 ? kFloats[below(3)] : type;
  if (spec.type == "index")
    return types_.emplace(spec.type, below(2) == 0 ? DType::kInt32 : DType::kInt64).first->second;
  return dtype_named(spec.type).value_or(
      types_.emplace(spec.type, kFloats[below(3)]).first->second);
}

/// Every byte starts as 0xff, which is a NaN in each floating-point type.
void Example::lay_out(Array& array, DType dtype, const Dims& shape) {
  constexpr const char* kLayouts[] = {
      "",           "", "", " with padded rows", " with a step of 2", " in column-major order",
      " misaligned"};
  const Index layout = below(std::size(kLayouts));
  Tensor& tensor = array.tensor = Tensor::dense(nullptr, dtype, shape);
  Index stride = layout == 4 ? 2 : 1;
  for (int place = 0; place < shape.size(); ++place) {
    const int axis = layout == 5 ? place : shape.size() - 1 - place;
    tensor.strides[axis] = std::exchange(
        stride, stride * max_of(shape[axis], 1) + (layout == 3 && place == 0 ? 3 : 0));
  }
  array.memory.assign(stride * dtype_size(dtype) + 2 * kMargin, std::byte{0xff});
  tensor.data = array.memory.data() + kMargin + (layout == 6 ? dtype_size(dtype) : 0);
  description += concat(array.name, " ", dtype, shape, kLayouts[layout]);
}

void Example::add(const TensorSpec& spec, const DeclaredShape& declared, bool is_output) {
  Array& array = arrays.emplace_back(Array{spec.name, is_output});
  const DType dtype = type_of(spec);
  lay_out(array, dtype, shape_of(declared));
  const Tensor& tensor = array.tensor;
  std::vector<double> values(is_output ? 0 : tensor.numel());
  const bool is_float = dtype <= DType::kFloat64;
  const double spread = spec.type == "weight" ? 1 / std::sqrt(max_of(tensor.shape.back(), 1)) : 1;
  for (Index i = 0; i < std::ssize(values); ++i) {
    if (spec.example) {
      values[i] = spec.example(i, lengths_);
    } else if (spec.type == "kv_scale") {
      values[i] = 0.01 + 0.001 * static_cast<double>(below(10));
    } else {
      values[i] = is_float ? gaussian() * spread
                           : static_cast<double>(dtype == DType::kInt8 ? below(255) - 127
                                                                       : min_of(below(4), 1));
    }
  }
  set_elements(tensor, values);
  has_int8 = has_int8 || spec.type == "kv_scale";
  if (op_.built_in != nullptr && spec.name == "rope_inv_freq")
    stages = 2;  // Its result is rounded.
  const Index form = spec.type == "weight" ? below(10) : 9;
  if (form < 4) {
    const auto scheme = static_cast<Scheme>(form);
    array.packed = quantize(tensor, scheme);
    has_int8 = has_int8 || scheme == Scheme::kW8A8 || scheme == Scheme::kW4A8;
    description += concat(" as ", scheme_name(scheme));
  } else if (form < 6) {
    array.packed = pack(tensor);
    description += " packed";
  }
  description += ", ";
  arguments.push_back(array.packed ? NamedValue(spec.name, *array.packed)
                                   : NamedValue(spec.name, tensor));
}

}  // namespace tilefuse
