// The operators that a Graph may name: each one's checks, its shape, and what it is made of.
#include <algorithm>
#include <cmath>
#include <functional>

#include "graph/custom.h"
#include "ops/checks.h"
#include "tilefuse/conv.h"

namespace tilefuse::graph {
namespace {

using Definition = std::function<Node*(Reading& node)>;

Node* reshape(Reading& node) {
  Node* const x = node.any(0);
  const Shape shape = node.sizes("shape");
  if (product_of(shape) != product_of(x->shape))
    node.fail("shape is ", shape, "; expected as many elements as ", x->shape, ", of '", x->name,
              "'");
  return node.ir.reshape(x, shape);
}

Node* expand(Reading& node) {
  Node* const x = node.any(0);
  const Shape shape = node.sizes("shape");
  if (broadcast(x->shape, shape) != shape)
    node.fail("shape is ", shape, "; expected one that ", x->shape, ", of '", x->name,
              "', broadcasts to");
  return node.ir.expand(x, shape);
}

Node* permute(Reading& node) {
  Node* const x = node.any(0);
  const Dims axes = node.integers("axes");
  bool is_whole = axes.size() == x->axes();
  for (int axis = 0; axis < x->axes(); ++axis)
    is_whole = is_whole && std::ranges::count(axes, axis) == 1;
  if (!is_whole) node.fail("axes is ", axes, "; expected each of 0 to ", x->axes() - 1, " once");
  return node.ir.permute(x, axes);
}

Node* slice(Reading& node) {
  Node* const x = node.any(0);
  const int axis = node.axis(*x);
  const Size begin = node.has("begin") ? node.size("begin") : 0;
  const Size length = node.size("length");
  const Index step = node.integer("step", 1, kMaxElements, 1);
  const Size spare = x->shape[axis] + (begin + (length + -1) * step + 1) * -1;
  if (begin.constant().value_or(0) < 0 || (spare.constant().value_or(0) < 0 && length != 0))
    node.fail("it takes ", length, " from ", begin, "; expected a part of ", x->shape[axis]);
  return node.ir.slice(x, axis, begin, length, step);
}

/// Numbers count for nothing, and two different types give float32.
DType promoted(const std::vector<Node*>& operands) {
  std::optional<DType> found;
  for (const Node* operand : operands) {
    if (operand->op != Op::kNumber && is_floating(operand->dtype))
      found = found.value_or(operand->dtype) == operand->dtype ? operand->dtype : DType::kFloat32;
  }
  return found.value_or(DType::kFloat32);
}

Node* elementwise(Reading& node, Op op, const std::vector<Node*>& operands) {
  if (operands.size() > 1 && !broadcast(operands[0]->shape, operands[1]->shape)) {
    node.fail("'", operands[0]->name, "' has shape ", operands[0]->shape, " and '",
              operands[1]->name, "' has ", operands[1]->shape, "; expected shapes that broadcast");
  }
  const DType dtype = node.dtype(promoted(operands));
  if (!is_floating(dtype)) node.fail<TypeError>("dtype is ", dtype, "; expected floating point");
  return node.ir.elementwise(op, operands, dtype);
}

Definition unary(Op op) {
  return [=](Reading& node) { return elementwise(node, op, {node.floating(0)}); };
}

Definition binary(Op op) {
  return [=](Reading& node) { return elementwise(node, op, {node.floating(0), node.floating(1)}); };
}

Definition with_number(Op op, double number) {
  return [=](Reading& node) {
    return elementwise(node, op, {node.floating(0), node.ir.number(number)});
  };
}

Definition activation(Activation kind) {
  return [=](Reading& node) {
    Node* const result = elementwise(node, Op::kActivation, {node.floating(0)});
    result->settings.activation = kind;
    return result;
  };
}

Node* cast(Reading& node) {
  Node* const x = node.any(0);
  const DType dtype = node.dtype({});
  return dtype == x->dtype ? x : node.ir.elementwise(Op::kCast, {x}, dtype);
}

Node* dropout(Reading& node) {
  Node* const x = node.floating(0);
  Node* const seed = node.of_type(1, DType::kInt64);
  node.expect_axes(*seed, 0, 0);
  const double probability = node.real("p");
  Checks("dropout").probability("p", probability);
  return node.ir.add({Op::kDropout, {x, seed}, x->dtype, x->shape, {.dropout_p = probability}});
}

/// Kernels go along the last axis.
Definition along_axis(Op op) {
  return [=](Reading& node) {
    const int axis = node.axis(*node.floating(0), -1);
    Node* const x = node.ir.swap_axes(node.floating(0), axis, -1);
    Node result{op, {x}, x->dtype, x->shape};
    if (op != Op::kSoftmax) result.shape.back() = 1;
    if (op == Op::kSoftmax && node.integer("safe", 0, 1, 0) == 1)
      result.settings.empty_rows = EmptyRows::kZeros;
    return node.ir.swap_axes(node.ir.add(result), axis, -1);
  };
}

Node* concatenate(Reading& node) {
  const Node& first = *node.floating(0);
  const int axis = node.axis(first);
  Node result{Op::kConcat, {}, first.dtype, first.shape, {.axis = axis}};
  Size total;
  for (std::size_t i = 0; i < node.count(); ++i) {
    const Node& part = *result.inputs.emplace_back(node.floating(i));
    node.expect_axes(part, first.axes(), first.axes());
    result.shape[axis] = part.shape[axis];
    node.optional(i, result.shape);
    total = total + part.shape[axis];
  }
  result.shape[axis] = total;
  result.dtype = promoted(result.inputs);
  return node.ir.add(result);
}

Node* matmul(Reading& node) {
  Node* const a = node.floating(0);
  Node* const b = node.floating(1);
  node.expect_axes(*a, 2, kMaxRank);
  node.expect_axes(*b, 2, a->axes());
  Shape expected = b->axes() == 2 ? b->shape : a->shape;
  expected.end()[-2] = a->size(-1);
  expected.back() = b->size(-1);
  node.optional(1, expected);
  Shape shape = a->shape;
  shape.back() = b->size(-1);
  return node.ir.add({Op::kMatmul, {a, b}, a->dtype, shape});
}

Node* linear(Reading& node) {
  Node* const x = node.floating(0);
  node.expect_axes(*x, 1, kMaxRank);
  node.expect_axes(*node.floating(1), 2, 2);
  Shape shape = x->shape;
  shape.back() = node.floating(1)->size(0);
  std::vector<Node*> inputs{x, node.optional(1, {shape.back(), x->size(-1)}),
                            node.optional(2, {shape.back()})};
  inputs.resize(kLinearSlots);
  return node.ir.add({Op::kLinear, inputs, x->dtype, shape});
}

double read_eps(Reading& node, double otherwise) {
  const double eps = node.real("eps", otherwise);
  Checks("a norm").eps(eps);
  return eps;
}

Definition norm(bool centered) {
  return [=](Reading& node) {
    Node* const x = node.floating(0);
    node.expect_axes(*x, 1, kMaxRank);
    const Shape width{x->size(-1)};
    return node.ir.add({Op::kNorm,
                        {x, node.optional(1, width), centered ? node.optional(2, width) : nullptr},
                        x->dtype,
                        x->shape,
                        {.number = read_eps(node, centered ? 1e-5 : 1e-6), .centered = centered}});
  };
}

/// x * scale + shift, which a convolution can take in, and which constants fold into two vectors.
Node* batch_norm(Reading& node) {
  Ir& ir = node.ir;
  Node* const x = node.floating(0);
  node.expect_axes(*x, 2, kMaxRank);
  for (const std::size_t statistic : {1, 2}) node.floating(statistic);
  const auto wide = [&](Op op, Node* a, Node* b) {
    return ir.elementwise(op, {a, b}, DType::kFloat32);
  };
  const auto vector = [&](std::size_t place, double otherwise) {
    return node.has(place) ? node.optional(place, {x->size(1)}) : ir.number(otherwise);
  };
  Node* const spread = wide(Op::kAdd, vector(2, 1), ir.number(read_eps(node, 1e-5)));
  Node* const scale = wide(Op::kMul, wide(Op::kPow, spread, ir.number(-0.5)), vector(3, 1));
  Node* const shift = wide(Op::kSub, vector(4, 0), wide(Op::kMul, vector(1, 0), scale));
  Shape channels(x->axes() - 1, 1);
  channels[0] = x->size(1);
  Node* const scaled = wide(Op::kMul, x, ir.reshape(scale, channels));
  return ir.elementwise(Op::kAdd, {scaled, ir.reshape(shift, channels)}, x->dtype);
}

Node* attention(Reading& node) {
  Node* const q = node.floating(0);
  Node* const k = node.of_type(1, q->dtype);
  Node* const v = node.of_type(2, q->dtype);
  for (const Node* operand : {q, k, v}) node.expect_axes(*operand, 4, 4);
  node.optional(1, {q->size(0), k->size(1), k->size(2), q->size(3)});
  node.optional(2, {k->size(0), k->size(1), k->size(2), v->size(3)});
  const Index kv_heads = k->size(1).constant().value_or(1);
  if (q->size(1) != k->size(1) &&
      (kv_heads < 1 || q->size(1).constant().value_or(0) % kv_heads != 0))
    node.fail("q has ", q->size(1), " heads; expected a multiple of k's ", k->size(1));
  Node* mask = nullptr;
  if (node.has(3)) {
    mask = node.any(3)->dtype == DType::kBool ? node.any(3) : node.floating(3);
    const Shape scores{q->size(0), q->size(1), q->size(2), k->size(2)};
    if (broadcast(mask->shape, scores) != scores)
      node.fail("'", mask->name, "' has shape ", mask->shape, "; expected one that broadcasts to ",
                scores);
  }
  Node* const scale = node.has("scale") ? node.ir.number(node.real("scale")) : nullptr;
  return node.ir.add(
      {Op::kAttention,
       {q, k, v, mask, scale},
       q->dtype,
       {q->size(0), q->size(1), q->size(2), v->size(3)},
       {.empty_rows = EmptyRows::kZeros, .causal = node.integer("causal", 0, 1, 0) == 1}});
}

/// A size along which the filter moves is no polynomial of a length, so it then has to be declared.
Node* convolution(Reading& node) {
  Node* const x = node.floating(0);
  Node* const weight = node.floating(1);
  node.expect_axes(*x, 3, 4);
  node.expect_axes(*weight, x->axes(), x->axes());
  const auto setting = [&](const char* name, Index otherwise) {
    return node.has(name) ? node.integers(name) : Dims{otherwise};
  };
  const Settings settings{.stride = setting("stride", 1),
                          .padding = setting("padding", 0),
                          .dilation = setting("dilation", 1),
                          .groups = node.integer("groups", 1, kMaxElements, 1)};
  Shape image = x->shape;
  image[0] = 1;
  Shape shape;
  if (node.has("shape")) {
    shape = node.sizes("shape");
    if (shape.size() != image.size() || shape[0] != x->size(0) || shape[1] != weight->size(0))
      node.fail("shape is ", shape, "; expected the batch, the filters, and x's other axes");
  } else {
    if (!is_constant(image) || !is_constant(weight->shape))
      node.fail("x has shape ", x->shape,
                "; with a length besides the batch, expected the attribute 'shape'");
    const auto like = [&](const Shape& sizes) {
      return Tensor::dense(&node, x->dtype, values_of(sizes, {}));
    };
    const Dims out = conv_shape(like(image), like(weight->shape),
                                {.stride = settings.stride,
                                 .padding = settings.padding,
                                 .dilation = settings.dilation,
                                 .groups = settings.groups});
    shape.assign(out.begin(), out.end());
    shape[0] = x->size(0);
  }
  return node.ir.add({Op::kConv,
                      {x, weight, node.optional(2, {shape[1]}), nullptr, nullptr},
                      x->dtype,
                      shape,
                      settings});
}

const std::map<std::string, Definition>& definitions() {
  static const std::map<std::string, Definition> all{
      {"reshape", reshape},
      {"expand", expand},
      {"permute", permute},
      {"slice", slice},
      {"concat", concatenate},
      {"cast", cast},
      {"not",
       [](Reading& node) {
         return node.ir.elementwise(Op::kNot, {node.of_type(0, DType::kBool)}, DType::kBool);
       }},
      {"add", binary(Op::kAdd)},
      {"sub", binary(Op::kSub)},
      {"mul", binary(Op::kMul)},
      {"div", binary(Op::kDiv)},
      {"neg", with_number(Op::kMul, -1)},
      {"sqrt", with_number(Op::kPow, 0.5)},
      {"rsqrt", with_number(Op::kPow, -0.5)},
      {"pow",
       [](Reading& node) {
         return elementwise(node, Op::kPow, {node.floating(0), node.number(1)});
       }},
      {"tanh", unary(Op::kTanh)},
      {"sigmoid", unary(Op::kSigmoid)},
      {"round", unary(Op::kRound)},
      {"clamp",
       [](Reading& node) {
         return elementwise(node, Op::kClamp, {node.floating(0), node.number(1), node.number(2)});
       }},
      {"masked_fill",
       [](Reading& node) {
         return elementwise(node, Op::kMaskedFill,
                            {node.floating(0), node.of_type(1, DType::kBool), node.number(2)});
       }},
      {"relu", activation(Activation::kRelu)},
      {"gelu", activation(Activation::kGelu)},
      {"gelu_tanh", activation(Activation::kGeluTanh)},
      {"silu", activation(Activation::kSilu)},
      {"dropout", dropout},
      {"mean", along_axis(Op::kMean)},
      {"variance", along_axis(Op::kVariance)},
      {"softmax", along_axis(Op::kSoftmax)},
      {"matmul", matmul},
      {"linear", linear},
      {"rms_norm", norm(false)},
      {"layer_norm", norm(true)},
      {"batch_norm", batch_norm},
      {"attention", attention},
      {"conv", convolution}};
  return all;
}

}  // namespace

Node* lower(const std::string& op, Reading& reading) {
  if (const auto found = definitions().find(op); found != definitions().end())
    return found->second(reading);
  const RegisteredOperator* const custom = operator_or_null(op);
  if (custom != nullptr && custom->built_in == nullptr) return lower_custom(*custom, reading);
  std::string known;
  for (const auto& definition : definitions())
    known += (known.empty() ? "" : ", ") + definition.first;
  throw ValueError(
      concat("the operator is '", op, "'; expected one of ", known, ", or a custom one"));
}

bool is_graph_operator(const std::string& name) {
  return definitions().contains(name) || name == "input" || name == "constant" || name == "output";
}

}  // namespace tilefuse::graph
