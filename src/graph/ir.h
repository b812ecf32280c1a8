// The graph as passes see it. Values are logical: nothing has strides until it is planned.
//
// A fused operator is a tree. An `inlined` operand has no memory: its user's kernel computes it.
#pragma once

#include <deque>

#include "core/memory_pool.h"
#include "core/size.h"
#include "registry/signature.h"
#include "tilefuse/graph.h"
#include "tilefuse/linear.h"

namespace tilefuse::graph {

enum class Op : std::uint8_t {
  kInput,
  kConstant,
  kNumber,
  kReshape,
  kPermute,
  kExpand,
  kSlice,
  kItem,  ///< Result number `axis` of an operator that has several.
  kCast,
  kNot,
  kAdd,
  kSub,
  kMul,
  kDiv,
  kPow,
  kTanh,
  kSigmoid,
  kRound,
  kClamp,
  kMaskedFill,
  kMean,
  kVariance,
  kSoftmax,
  kActivation,
  kDropout,
  kConcat,
  kMatmul,
  kLinear,
  kGated,     ///< (x, term, factor), of which the last two are inlined linears without an x.
  kProducts,  ///< (x, and an inlined linear without an x, or a rope of one, for each result)
  kNorm,      ///< (x, weight, bias)
  kAddNorm,   ///< (x, weight, bias, residual, seed) gives the norm and the sum.
  kRope,      ///< (x, cos, sin), with a cosine and a sine for each element.
  kAttention,
  kConv,
  kCustom  ///< With several results, it is read through items.
};

const char* name_of(Op op);
/// For a name that name_of() gives.
Op op_named(std::string_view name);

inline bool is_view(Op op) { return op >= Op::kReshape && op <= Op::kSlice; }

/// The operands of kLinear. For kConv, the residual is one number for each channel.
enum Slot : std::uint8_t { kX, kWeight, kBias, kResidual, kScale, kWeightScales, kLinearSlots };

/// What attention gives for a query that sees no key.
enum class EmptyRows : std::uint8_t { kZeros, kNan, kMeanOfValues };

struct Settings {
  /// A number's value, an eps, attention's scale, or a factor for a quantized weight's scales.
  double number = 0;
  double dropout_p = 0;
  /// If not 0, a linear rounds x to 8-bit multiples of this, and has an int8 weight.
  double input_step = 0;
  Index axis = 0;
  Size begin = 0;  ///< Of a slice, with `step`.
  Index step = 1;
  Dims axes = {};  ///< Of a permutation.
  Dims stride = {}, padding = {}, dilation = {};
  Index groups = 1;
  Activation activation = Activation::kNone;
  EmptyRows empty_rows = EmptyRows::kNan;
  bool centered = false, causal = false, interleaved = false;
  bool in_heads = false;  ///< A linear's result is [batch, heads, tokens, dim].
  const RegisteredOperator* custom = nullptr;
  std::vector<Word> attributes = {};  ///< A custom operator's, in the order of its definition.
  std::vector<TensorType> results = {};

  bool operator==(const Settings& other) const = default;
};

struct Node {
  Op op = Op::kInput;
  std::vector<Node*> inputs = {};  ///< Null: an optional one that is not given.
  DType dtype = DType::kFloat32;
  Shape shape = {};
  Settings settings = {};
  std::string name = {};
  std::vector<const char*> patterns = {};
  bool inlined = false;

  Tensor value = {};  ///< Of a constant or a number.
  std::shared_ptr<Buffer> memory = {};
  std::optional<Weight> packed = {};  ///< In place of a linear's weight.

  // Kept by Ir.
  Index rank = 0;      ///< Roughly where it is to run.
  Index position = 0;  ///< In the latest order(); -1 if it is newer.
  Index uses = 0;
  Node* replacement = nullptr;

  Node* at(std::size_t slot) const;
  /// Counts from the end if negative.
  const Size& size(int axis) const { return shape[axis < 0 ? axis + shape.size() : axis]; }
  bool has_items() const {
    return op == Op::kProducts || op == Op::kAddNorm || settings.results.size() > 1;
  }
  int axes() const { return static_cast<int>(shape.size()); }
};

/// Calls `visit` for each value that the node's kernel reads.
template <class Visit>
void for_each_read(const Node& node, const Visit& visit) {
  for (Node* input : node.inputs) {
    if (input != nullptr) input->inlined ? for_each_read(*input, visit) : visit(*input);
  }
}

class Ir {
 public:
  std::vector<Node*> inputs, outputs;

  Node* add(Node node);
  Node* number(double value);
  /// Each of these gives x itself if it would change nothing.
  Node* reshape(Node* x, const Shape& shape);
  Node* expand(Node* x, const Shape& shape);
  Node* permute(Node* x, const Dims& axes);
  Node* swap_axes(Node* x, int one, int other);
  Node* slice(Node* x, int axis, const Size& begin, const Size& length, Index step = 1);
  /// For operands that broadcast.
  Node* elementwise(Op op, std::vector<Node*> operands, DType dtype);

  /// Every user of `old` gets `fresh`, and what only `old` used is released.
  void replace(Node& old, Node& fresh);

  /// The nodes that the outputs need, each after its operands. Counts their uses afresh.
  std::vector<Node*> order();
  /// The same for `roots`, and without a change to any count.
  static std::vector<Node*> needed_by(const std::vector<Node*>& roots);

  /// New nodes take their name and their rank from this one.
  void work_on(const Node* node) { origin_ = node; }

 private:
  std::deque<Node> nodes_;
  const Node* origin_ = nullptr;
};

}  // namespace tilefuse::graph
