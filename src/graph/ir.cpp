#include "graph/ir.h"

#include <algorithm>
#include <numeric>
#include <unordered_set>

namespace tilefuse::graph {
namespace {

constexpr const char* kNames[] = {
    "input",   "constant",  "number", "reshape",     "permute", "expand",   "slice",   "item",
    "cast",    "not",       "add",    "sub",         "mul",     "div",      "pow",     "tanh",
    "sigmoid", "round",     "clamp",  "masked_fill", "mean",    "variance", "softmax", "activation",
    "dropout", "concat",    "matmul", "linear",      "gated",   "products", "norm",    "add_norm",
    "rope",    "attention", "conv",   "custom"};
static_assert(std::size(kNames) == static_cast<std::size_t>(Op::kCustom) + 1);

Node* latest(Node* node) {
  while (node != nullptr && node->replacement != nullptr) node = node->replacement;
  return node;
}

/// Appends what `root` needs and then `root`, but for those of which `is_new` says otherwise.
/// It keeps its own stack, since a graph may be as deep as it is long.
template <class IsNew>
void append_needed(Node* root, std::vector<Node*>& order, const IsNew& is_new) {
  if (!is_new(root)) return;
  std::vector<std::pair<Node*, std::size_t>> stack{{root, 0}};
  while (!stack.empty()) {
    auto& [node, next] = stack.back();
    if (next == node->inputs.size()) {
      order.push_back(node);
      stack.pop_back();
      continue;
    }
    Node* const input = node->inputs[next] = node->at(next);
    ++next;
    if (input != nullptr && is_new(input)) stack.emplace_back(input, 0);
  }
}

}  // namespace

const char* name_of(Op op) { return kNames[static_cast<int>(op)]; }

Op op_named(std::string_view name) {
  const auto* found = std::ranges::find(kNames, name);
  if (found == std::end(kNames))
    throw std::logic_error("no operator is named " + std::string(name));
  return static_cast<Op>(found - kNames);
}

Node* Node::at(std::size_t slot) const {
  return slot < inputs.size() ? latest(inputs[slot]) : nullptr;
}

Node* Ir::add(Node node) {
  for (Node*& input : node.inputs) {
    input = latest(input);
    if (input != nullptr) ++input->uses;
  }
  if (origin_ != nullptr) {
    node.name = origin_->name;
    node.rank = origin_->rank;
  }
  node.position = -1;
  node.uses = 0;
  node.replacement = nullptr;
  return &nodes_.emplace_back(std::move(node));
}

Node* Ir::number(double value) {
  auto memory = std::make_shared<Buffer>(kFloatBytes);
  *memory->floats() = static_cast<float>(value);
  return add({.op = Op::kNumber,
              .settings = {.number = value},
              .value = Tensor::dense(memory->data(), DType::kFloat32, {}),
              .memory = memory});
}

Node* Ir::reshape(Node* x, const Shape& shape) {
  return x->shape == shape ? x : add({Op::kReshape, {x}, x->dtype, shape});
}

Node* Ir::expand(Node* x, const Shape& shape) {
  return x->shape == shape ? x : add({Op::kExpand, {x}, x->dtype, shape});
}

Node* Ir::permute(Node* x, const Dims& axes) {
  if (std::ranges::is_sorted(axes)) return x;
  Shape shape;
  for (const Index axis : axes) shape.push_back(x->shape[axis]);
  return add({Op::kPermute, {x}, x->dtype, shape, {.axes = axes}});
}

Node* Ir::swap_axes(Node* x, int one, int other) {
  Index axes[kMaxRank];
  std::iota(axes, axes + kMaxRank, 0);
  std::swap(axes[(one + x->axes()) % x->axes()], axes[(other + x->axes()) % x->axes()]);
  return permute(x, Dims(std::span<const Index>(axes, x->axes())));
}

Node* Ir::slice(Node* x, int axis, const Size& begin, const Size& length, Index step) {
  if (begin == 0 && step == 1 && length == x->shape[axis]) return x;
  Shape shape = x->shape;
  shape[axis] = length;
  return add({Op::kSlice, {x}, x->dtype, shape, {.axis = axis, .begin = begin, .step = step}});
}

Node* Ir::elementwise(Op op, std::vector<Node*> operands, DType dtype) {
  Shape shape;
  for (const Node* operand : operands) shape = broadcast(shape, operand->shape).value_or(shape);
  return add({op, std::move(operands), dtype, shape});
}

void Ir::replace(Node& old, Node& fresh) {
  fresh.uses += std::exchange(old.uses, 0);
  old.replacement = &fresh;
  std::vector<const Node*> unused{&old};
  while (!unused.empty()) {
    const Node* const node = unused.back();
    unused.pop_back();
    for (Node* operand : node->inputs) {
      Node* const input = latest(operand);
      if (input != nullptr && --input->uses == 0) unused.push_back(input);
    }
  }
}

std::vector<Node*> Ir::needed_by(const std::vector<Node*>& roots) {
  std::unordered_set<const Node*> seen;
  std::vector<Node*> needed;
  for (Node* root : roots)
    append_needed(root, needed, [&](const Node* node) { return seen.insert(node).second; });
  return needed;
}

std::vector<Node*> Ir::order() {
  for (Node*& output : outputs) output = latest(output);
  std::vector<Node*> ranked = needed_by(outputs);
  std::ranges::stable_sort(ranked, {}, &Node::rank);
  for (Node* node : ranked) node->uses = node->position = 0;
  std::vector<Node*> order;
  for (Node* root : ranked)
    append_needed(root, order, [](Node* node) { return std::exchange(node->position, 1) == 0; });
  for (Node* output : outputs) ++output->uses;
  for (std::size_t i = 0; i < order.size(); ++i) {
    order[i]->position = static_cast<Index>(i);
    for (Node* input : order[i]->inputs) {
      if (input != nullptr) ++input->uses;
    }
  }
  return order;
}

}  // namespace tilefuse::graph
