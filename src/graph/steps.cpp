#include "graph/steps.h"

#include <cmath>

#include "core/scalar.h"
#include "graph/custom.h"
#include "graph/strides.h"
#include "ops/checks.h"
#include "registry/custom.h"
#include "tilefuse/attention.h"
#include "tilefuse/conv.h"

namespace tilefuse::graph {
namespace {

constexpr float kOne = 1;
constexpr float kZero = 0;

Tensor repeated(const float& value, Index count) {
  return expanded(Tensor::dense(&value, DType::kFloat32, {}), {count});
}

/// `operands` broadcast to `out`.
void apply(const char* op, ElementwiseProblem problem, const Tensor& out,
           std::initializer_list<Tensor> operands, const Context& context) {
  Tensor all[3] = {out};
  std::size_t count = 1;
  for (const Tensor& operand : operands) all[count++] = expanded(operand, out.shape);
  coalesce({all, count});
  problem.out = Rows(all[0]);
  problem.a = Rows(all[1]);
  if (count > 2) problem.b = Rows(all[2]);
  dispatch(op, problem, context);
}

void copy(const Tensor& source, const Tensor& target, const Context& context) {
  apply("copy", {}, target, {source}, context);
}

Function function_of(const Node& node) {
  switch (node.op) {
    case Op::kNot: return Function::kNot;
    case Op::kAdd: return Function::kAdd;
    case Op::kSub: return Function::kSub;
    case Op::kMul: return Function::kMul;
    case Op::kDiv: return Function::kDiv;
    case Op::kPow: return Function::kPow;
    case Op::kTanh: return Function::kTanh;
    case Op::kSigmoid: return Function::kSigmoid;
    case Op::kRound: return Function::kRound;
    case Op::kClamp: return Function::kClamp;
    case Op::kMaskedFill: return Function::kFill;
    case Op::kMean: return Function::kMean;
    case Op::kVariance: return Function::kVariance;
    case Op::kSoftmax:
      return node.settings.empty_rows == EmptyRows::kZeros ? Function::kSafeSoftmax
                                                           : Function::kSoftmax;
    default: return Function::kCopy;
  }
}

void run_elementwise(const Frame& frame, const Node& node, const Tensor& out) {
  const auto number = [&](std::size_t slot) {
    return static_cast<float>(node.at(slot)->settings.number);
  };
  const char* const op = name_of(node.op);
  const Tensor a = frame.at(node.at(0));
  ElementwiseProblem problem{function_of(node)};
  if (problem.takes_whole_rows())
    return dispatch(op, ElementwiseProblem{problem.function, Rows(a), {}, Rows(out)},
                    frame.context);
  const bool takes_numbers = node.op == Op::kPow || node.op == Op::kClamp;
  if (takes_numbers) problem.number = number(1);
  if (node.inputs.size() > 2) (takes_numbers ? problem.limit : problem.number) = number(2);
  if (takes_numbers || node.inputs.size() == 1) return apply(op, problem, out, {a}, frame.context);
  apply(op, problem, out, {a, frame.at(node.at(1))}, frame.context);
}

Dropout dropout_of(const Frame& frame, const Node& node, const Node* seed) {
  return {node.settings.dropout_p,
          seed != nullptr ? load_unaligned<std::uint64_t>(frame.at(seed).data) : 0};
}

void run_activation(const Frame& frame, const Node& node, const Tensor& out) {
  Tensor both[] = {out, frame.at(node.at(0))};
  if (out.rank() == 0) coalesce(both);
  dispatch(name_of(node.op),
           ActivationProblem{.activation = node.settings.activation,
                             .x = Rows(both[1]),
                             .dropout = dropout_of(frame, node, node.at(1)),
                             .out = Rows(both[0])},
           frame.context);
}

void run_concat(const Frame& frame, const Node& node, Tensor out) {
  const auto axis = static_cast<int>(node.settings.axis);
  for (const Node* input : node.inputs) {
    const Tensor part = frame.at(input);
    out.shape = part.shape;
    if (part.numel() > 0) copy(part, out, frame.context);
    out.data = static_cast<std::byte*>(out.data) +
               part.shape[axis] * out.strides[axis] * dtype_size(out.dtype);
  }
}

void run_norm(const Frame& frame, const Step& step) {
  const Node& node = *step.node;
  NormProblem problem = norm_of(frame, node);
  problem.x = frame.rows(node.at(kX));
  problem.out = Rows(frame.at(step.results[0]));
  if (node.op == Op::kAddNorm) {
    problem.residual = frame.rows(node.at(kResidual));
    problem.sum = Rows(frame.at(step.results[1]));
    problem.dropout = dropout_of(frame, node, node.at(kResidual + 1));
  }
  dispatch(name_of(node.op), problem, frame.context);
}

/// The axes along which the tables repeat count as heads, and go last.
void run_rope(const Frame& frame, const Node& node, const Tensor& out) {
  Tensor tables[] = {expanded(frame.at(node.at(1)), out.shape),
                     expanded(frame.at(node.at(2)), out.shape)};
  RopeProblem problem{.tokens = 1,
                      .heads = 1,
                      .pairs = out.shape.back() / 2,
                      .interleaved = node.settings.interleaved};
  Index axes[kMaxRank];
  int count = 0;
  for (const bool of_heads : {false, true}) {
    for (int axis = 0; axis < out.rank() - 1; ++axis) {
      if (of_heads != (tables[0].strides[axis] == 0 && tables[1].strides[axis] == 0)) continue;
      axes[count++] = axis;
      (of_heads ? problem.heads : problem.tokens) *= out.shape[axis];
      if (of_heads) tables[0].shape[axis] = tables[1].shape[axis] = 1;
    }
  }
  axes[count] = count;
  problem.x = Rows(permuted(frame.at(node.at(kX)), axes));
  problem.out = Rows(permuted(out, axes));
  problem.cos = Rows(tables[0]);
  problem.sin = Rows(tables[1]);
  dispatch("rope", problem, frame.context);
}

/// The kernel gives zeros for a query that sees no key, and a plain softmax does not.
void fill_empty_rows(EmptyRows kind, const Tensor& v, const float* lse, const Tensor& out,
                     const Context& context) {
  const Index group = out.shape[1] / v.shape[1];
  const Index width = out.shape[3];
  std::vector<float> values;
  Index values_head = -1;
  const Rows rows(out);
  for (Index row = 0; row < rows.count(); ++row) {
    if (lse[row] != -INFINITY) continue;
    const Index head = row / out.shape[2] / group;
    values.resize(width, NAN);
    if (kind == EmptyRows::kMeanOfValues && std::exchange(values_head, head) != head) {
      const Tensor columns{Rows(v).row(head * v.shape[2]).data,
                           v.dtype,
                           {width, v.shape[2]},
                           {v.strides[3], v.strides[2]}};
      const Tensor means = Tensor::dense(values.data(), DType::kFloat32, {width, 1});
      dispatch("mean", ElementwiseProblem{Function::kMean, Rows(columns), {}, Rows(means)},
               context);
    }
    for (Index i = 0; i < width; ++i) store_element(rows.row(row).at(i), out.dtype, values[i]);
  }
}

void run_attention(const Frame& frame, const Node& node, const Tensor& out) {
  const Tensor v = frame.at(node.at(2));
  AttentionOptions options{.causal = node.settings.causal, .mask = frame.optional(node.at(3))};
  if (node.at(4) != nullptr) options.scale = node.at(4)->settings.number;
  const bool may_be_filled =
      options.mask && node.settings.empty_rows != EmptyRows::kZeros && v.shape[2] > 0;
  Buffer lse;
  if (may_be_filled) {
    lse = Buffer(Rows(out).count() * kFloatBytes);
    options.lse = Tensor::dense(lse.data(), DType::kFloat32, without_last(out.shape));
  }
  attention(frame.at(node.at(0)), frame.at(node.at(1)), v, out, options, frame.context);
  if (may_be_filled) fill_empty_rows(node.settings.empty_rows, v, lse.floats(), out, frame.context);
}

void run_conv(const Frame& frame, const Node& node, const Tensor& out) {
  const Settings& settings = node.settings;
  ConvOptions options{.bias = frame.optional(node.at(kBias)),
                      .stride = settings.stride,
                      .padding = settings.padding,
                      .dilation = settings.dilation,
                      .groups = settings.groups,
                      .activation = settings.activation};
  if (node.at(kScale) != nullptr) {
    options.batch_norm = {repeated(kZero, out.shape[1]), repeated(kOne, out.shape[1]),
                          frame.at(node.at(kScale)), frame.at(node.at(kResidual)), 0};
  }
  conv(frame.at(node.at(kX)), frame.at(node.at(kWeight)), out, options, frame.context);
}

void run_custom_step(const Frame& frame, const Step& step) {
  const Node& node = *step.node;
  const OperatorDefinition& definition = node.settings.custom->definition;
  std::vector<NamedValue> arguments = attributes_of(node.settings);
  std::deque<Tensor> tensors;
  for (std::size_t i = 0; i < node.inputs.size(); ++i) {
    if (node.at(i) != nullptr)
      arguments.emplace_back(definition.inputs[i].name, tensors.emplace_back(frame.at(node.at(i))));
  }
  for (std::size_t i = 0; i < step.results.size(); ++i)
    arguments.emplace_back(definition.outputs[i].name,
                           tensors.emplace_back(frame.at(step.results[i])));
  run_custom(*node.settings.custom, arguments, frame.context);
}

void run_step(const Frame& frame, const Step& step) {
  const Node& node = *step.node;
  const Tensor out = frame.at(step.results[0]);
  if (step.source) return copy(frame.at(*step.source), out, frame.context);
  switch (node.op) {
    case Op::kActivation:
    case Op::kDropout: return run_activation(frame, node, out);
    case Op::kConcat: return run_concat(frame, node, out);
    case Op::kMatmul:
    case Op::kLinear:
    case Op::kGated:
    case Op::kProducts: return run_products(frame, step);
    case Op::kNorm:
    case Op::kAddNorm: return run_norm(frame, step);
    case Op::kRope: return run_rope(frame, node, out);
    case Op::kAttention: return run_attention(frame, node, out);
    case Op::kConv: return run_conv(frame, node, out);
    case Op::kCustom: return run_custom_step(frame, step);
    default: return run_elementwise(frame, node, out);
  }
}

}  // namespace

Tensor Frame::at(const Place& place) const {
  Tensor tensor = place.tensor;
  if (place.home == Place::Home::kGiven) tensor.data = given_[place.index].data;
  if (place.home == Place::Home::kArena)
    tensor.data = arena_.data() + plan_.arena_offsets[place.index];
  // An empty input may have no address, and an operand without one counts as not given.
  if (tensor.data == nullptr) tensor.data = arena_.data();
  tensor.data = static_cast<std::byte*>(tensor.data) + place.offset;
  return tensor;
}

NormProblem norm_of(const Frame& frame, const Node& node) {
  const Index width = frame.at(node.at(kX)).shape.back();
  return {.centered = node.settings.centered,
          .eps = node.settings.number,
          .weight = Rows(frame.optional(node.at(kWeight)).value_or(repeated(kOne, width))),
          .bias = frame.rows(node.at(kBias))};
}

void run_plan(const Plan& plan, const std::vector<Tensor>& given, const Context& context) {
  const Frame frame(plan, given, context);
  for (const Step& step : plan.steps) at_node(step.node->name, [&] { run_step(frame, step); });
}

}  // namespace tilefuse::graph
