// The trees of inlined nodes that are one matrix product, or one feed-forward block.
#include "core/scalar.h"
#include "graph/steps.h"
#include "graph/strides.h"
#include "ops/linear.h"
#include "ops/weight.h"

namespace tilefuse::graph {
namespace {

/// Holds what a problem points to.
class ProductReader {
 public:
  explicit ProductReader(const Frame& frame) : frame_(frame) {}

  Input input(const Node& x) {
    Input found{.precision = x.dtype};
    found.x = frame_.rows(x.inlined ? x.at(0) : &x);
    if (x.inlined && x.op == Op::kNorm) found.norm = &(norm_ = norm_of(frame_, x));
    if (x.inlined && x.op == Op::kConcat) {
      for (const Node* part : std::span(x.inputs).subspan(1)) more_.push_back(frame_.rows(part));
      found.more = more_;
    }
    return found;
  }

  /// Without its output.
  Product product(const Node& node) {
    if (node.op != Op::kGated) return {term(node), node.settings.activation};
    return {term(*node.at(1)), node.at(1)->settings.activation, true, term(*node.at(2))};
  }

  /// `node` may be a rope of a product.
  void add(LinearProblem& problem, const Node& node, const Tensor& out) {
    const Node& sums = node.op == Op::kRope ? *node.at(0) : node;
    HeadOutput& heads = heads_[problem.count];
    Product& added = problem.products[problem.count++] = product(sums);
    if (!sums.settings.in_heads) {
      added.out = Rows(out);
      return;
    }
    added.heads = &(heads = head_output(out));
    heads.rotates = node.op == Op::kRope;
    if (!heads.rotates) return;
    const auto table = [&](std::size_t slot) {
      return Rows(
          expanded(frame_.at(node.at(slot)), {out.shape[0], 1, out.shape[2], out.shape[3]}));
    };
    rotation_ = {.tokens = problem.rows(),
                 .pairs = heads.dim / 2,
                 .interleaved = node.settings.interleaved,
                 .cos = table(1),
                 .sin = table(2)};
    problem.rotation = &rotation_;
  }

 private:
  WeightView weight(const Node& node) {
    if (node.packed) return WeightAccess::view(*node.packed);
    const Tensor plain = frame_.at(node.at(kWeight));
    if (node.settings.input_step == 0) return WeightView::plain(plain);
    // An input may have changed since the last run.
    return WeightAccess::view(integers_.emplace_back(
        integer_weight(plain, frame_.at(node.at(kWeightScales)), node.settings, frame_.context)));
  }

  Term term(const Node& node) {
    return {.weight = weight(node),
            .bias = frame_.rows(node.at(kBias)),
            .residual = frame_.rows(node.at(kResidual)),
            .scale = node.at(kScale) != nullptr ? frame_.rows(node.at(kScale)).row(0) : Span{}};
  }

  const Frame& frame_;
  NormProblem norm_;
  std::vector<Rows> more_;
  std::vector<Weight> integers_;
  HeadOutput heads_[kMaxProducts];
  RopeProblem rotation_;
};

void run_matmul(const Frame& frame, const Node& node, const Tensor& out) {
  const Tensor b = frame.at(node.at(1));
  const Rows x = frame.rows(node.at(0));
  const Index count = b.rank() == 2 ? x.count() : out.shape[out.rank() - 2];
  Tensor starts = b;  // A row for each matrix.
  starts.shape[b.rank() - 2] = 1;
  LinearProblem problem;
  problem.products[0].term.weight = WeightView::plain(swap_axes(b, b.rank() - 2, b.rank() - 1));
  for (Index first = 0; first < x.count(); first += count) {
    problem.input = Input::of(x.slice({first, first + count}));
    if (b.numel() > 0) problem.products[0].term.weight.data = Rows(starts).row(first / count).data;
    problem.products[0].out = Rows(out).slice({first, first + count});
    dispatch("matmul", problem, frame.context);
  }
}

}  // namespace

Weight integer_weight(const Tensor& codes, const Tensor& scales, const Settings& settings,
                      const Context& context) {
  constexpr std::uint8_t kMiddle = 128;
  const Index outputs = codes.shape[0];
  const Index inputs = codes.shape[1];
  const Buffer unsigned_codes(codes.numel());
  std::vector<float> steps(outputs);
  for (Index row = 0; row < outputs; ++row) {
    const Span source = Rows(codes).row(row);
    std::byte* __restrict const target = unsigned_codes.data() + row * inputs;
    const auto move = [&](Index step) {
      for (Index i = 0; i < inputs; ++i) target[i] = source.data[i * step] ^ std::byte{kMiddle};
    };
    source.step == 1 ? move(1) : move(source.step);  // The first is vectorised.
    steps[row] = static_cast<float>(load_element(Rows(scales).row(0).at(row), scales.dtype) *
                                    settings.number);
  }
  const Dims groups{outputs, min_of(inputs, 1)};
  return from_codes({Tensor::dense(unsigned_codes.data(), DType::kUInt8, codes.shape),
                     Tensor::dense(steps.data(), DType::kFloat32, groups),
                     expanded(Tensor::dense(&kMiddle, DType::kUInt8, {}), groups)},
                    codes.shape, DType::kFloat32, {Scheme::kW8A8, kWholeRow, settings.input_step},
                    context);
}

void run_products(const Frame& frame, const Step& step) {
  const Node& node = *step.node;
  const Node& x = *node.at(kX);
  const Tensor out = frame.at(step.results[0]);
  if (node.op == Op::kMatmul) return run_matmul(frame, node, out);
  ProductReader reader(frame);
  if (x.inlined && (x.op == Op::kLinear || x.op == Op::kGated)) {
    FfnProblem problem{reader.input(*x.at(kX)), frame.at(&x).shape.back(), reader.product(x),
                       reader.product(node)};
    problem.down.out = Rows(out);
    return dispatch("ffn", problem, frame.context);
  }
  LinearProblem problem{.input = reader.input(x), .count = 0, .products = {}};
  for (std::size_t i = 0; i < step.results.size(); ++i)
    reader.add(problem, node.op == Op::kProducts ? *node.at(i + 1) : node,
               frame.at(step.results[i]));
  dispatch(node.op == Op::kProducts ? "products" : "linear", problem, frame.context);
}

}  // namespace tilefuse::graph
