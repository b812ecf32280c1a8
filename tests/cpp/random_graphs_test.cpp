// Random graphs of whole patterns, their near misses and their parts, fused and not.
#include <cmath>
#include <set>

#include "support.h"

namespace tilefuse::test {
namespace {

constexpr Index kHeads = 2, kDim = 8, kWidth = kHeads * kDim;
constexpr DType kF32 = DType::kFloat32;

/// Every value that it builds on is [batch, tokens, kWidth].
class RandomGraph {
 public:
  explicit RandomGraph(Random& random)
      : random_(random),
        batch_(random.between(1, 3)),
        tokens_(random.pick<Index>({1, 2, 7, kDim, kWidth})) {
    values_.push_back(input({"batch", "tokens", kWidth}, {batch_, tokens_, kWidth}));
    for (Index count = random.between(1, 12); count > 0; --count) values_.push_back(step());
    graph.output(values_.back());
  }

  Graph graph;
  std::vector<Tensor> inputs;

 private:
  using Name = std::string;

  Name fresh() { return std::to_string(names_++); }

  Name input(const Words& sizes, const Dims& shape, double spread = 1, DType dtype = kF32) {
    Name name = fresh();
    inputs.push_back(arrays_.emplace_back(random_.array(dtype, shape, spread)));
    graph.input(name, dtype, sizes);
    return name;
  }

  Name parameter(const Dims& shape, double spread = 1) {
    Words sizes;
    sizes.words.assign(shape.begin(), shape.end());
    if (random_.one_in(2)) return input(sizes, shape, spread);
    Name name = fresh();
    graph.constant(name, arrays_.emplace_back(random_.array(kF32, shape, spread)));
    return name;
  }

  /// Now and then a value from inside a pattern gets another user.
  Name node(const char* op, const Words& operands, const Graph::Attributes& attributes = {}) {
    Name name = fresh();
    graph.node(name, op, operands, attributes);
    if (random_.one_in(25)) graph.output(name);
    return name;
  }

  Name any() {
    return values_[random_.one_in(3) ? random_.between(0, std::ssize(values_) - 1)
                                     : values_.size() - 1];
  }
  Name vector() { return parameter({kWidth}); }
  int last_axis() { return random_.one_in(6) ? -2 : -1; }

  Name product(const Name& x, Index outputs = kWidth, Index depth = kWidth) {
    if (random_.one_in(3)) return node("matmul", {x, parameter({depth, outputs}, 0.2)});
    return node("linear", {x, parameter({outputs, depth}, 0.2),
                           random_.one_in(2) ? parameter({outputs}) : ""});
  }

  Name activated(const Name& x) {
    return node(random_.pick({"relu", "gelu", "silu", "tanh"}), {x});
  }

  Name slice(const Name& x, Index begin, Index length) {
    return node("slice", {x}, {{"axis", -1}, {"begin", begin}, {"length", length}});
  }

  Name norm(Name x) {
    if (random_.one_in(3)) return node("layer_norm", {x, vector(), vector()}, {{"eps", 0.1}});
    if (random_.one_in(2)) x = node("sub", {x, node("mean", {x}, {{"axis", last_axis()}})});
    const Name squares = node("mean", {node("pow", {x, 2})}, {{"axis", last_axis()}});
    return node("mul", {vector(), node("div", {x, node("sqrt", {node("add", {squares, 0.1})})})});
  }

  Name swapped(const Name& x) { return node("permute", {x}, {{"axes", {0, 2, 1, 3}}}); }
  Name heads(const Name& x) {
    return swapped(node("reshape", {product(x)}, {{"shape", {"batch", "tokens", kHeads, kDim}}}));
  }

  Name rotated(const Name& x, const Name& cos, const Name& sin) {
    const Index cut = random_.one_in(5) ? 3 : kDim / 2;
    const Name turned = node("concat", {node("neg", {slice(x, cut, kDim - cut)}), slice(x, 0, cut)},
                             {{"axis", -1}});
    return node("add", {node("mul", {x, cos}), node("mul", {sin, turned})});
  }

  Name attention(const Name& x) {
    Name q = heads(x);
    Name k = heads(random_.one_in(4) ? any() : x);
    if (random_.one_in(2)) {
      const Name cos = input({"tokens", kDim}, {tokens_, kDim}, 0.5);
      const Name sin = input({"tokens", kDim}, {tokens_, kDim}, 0.5);
      q = rotated(q, cos, sin);
      k = rotated(k, cos, random_.one_in(4) ? cos : sin);
    }
    Name scores = node("matmul", {q, node("permute", {k}, {{"axes", {0, 1, 3, 2}}})});
    for (Index count = random_.between(0, 3); count > 0; --count) {
      const Index kind = random_.between(0, 2);
      if (kind == 0) scores = node("mul", {scores, random_.pick({0.25, -0.25})});
      if (kind == 1)
        scores = node("add", {scores, input({kHeads, 1, "tokens"}, {kHeads, 1, tokens_})});
      if (kind == 2) {
        const Name hidden = input({"tokens", "tokens"}, {tokens_, tokens_}, 1, DType::kBool);
        scores = node("masked_fill", {scores, hidden, random_.pick({-1e20, -2.0})});
      }
    }
    const Name weights = node("softmax", {scores}, {{"axis", last_axis()}});
    return node("reshape", {swapped(node("matmul", {weights, heads(x)}))},
                {{"shape", {"batch", "tokens", kWidth}}});
  }

  Name step() {
    const Name x = any();
    switch (random_.between(0, 11)) {
      case 0: return activated(x);
      case 1: return node(random_.pick({"add", "sub"}), {x, any()});
      case 2:
        return node(random_.pick({"add", "mul"}),
                    {random_.one_in(2) ? Word(vector()) : Word(0.5), x});
      case 3: return norm(x);
      case 4: return attention(norm(x));
      case 5: return product(node("concat", {x, any()}, {{"axis", 2}}), kWidth, 2 * kWidth);
      case 6: return node("mul", {activated(product(x)), product(x)});
      case 7: {
        const Name both = product(x, 2 * kWidth);
        return node("mul", {activated(slice(both, random_.pick({0, 5, 16}), kWidth)),
                            slice(both, 16, kWidth)});
      }
      case 8: return node("add", {product(activated(product(x))), any()});
      case 9: return node("add", {product(x), product(x)});
      default: return product(x);
    }
  }

  Random& random_;
  const Index batch_, tokens_;
  int names_ = 0;
  std::vector<Array> arrays_;
  std::vector<Name> values_;
};

TEST(Graph, RandomOnesGiveTheSameFusedAndUnfused) {
  std::set<std::string> patterns;
  for (int seed = 0; seed < 600; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const RandomGraph made(random);
    const auto results = [&](const Program& program, const Context& context) {
      std::vector<Array> outputs;
      for (const Tensor& like : program.outputs_like(made.inputs))
        outputs.emplace_back(like.dtype, like.shape, random.layout());
      program.run(made.inputs, {outputs.begin(), outputs.end()}, {}, context);
      return outputs;
    };
    const Program fused(made.graph);
    const Program plain(made.graph, {.fuse = false});
    const std::vector<Array> right = results(plain, {.backend = &find_backend("reference")});
    for (const Program& program : {fused, plain}) {
      const std::vector<Array> found = results(program, {.caches = random.caches()});
      for (std::size_t i = 0; i < right.size(); ++i) {
        EXPECT_TRUE(is_close(found[i].values(), right[i].values(), 1e-4)) << "output " << i;
        EXPECT_TRUE(found[i].gaps_are_untouched());
      }
    }
    for (const ProgramStep& step : fused.steps())
      patterns.insert(step.patterns.begin(), step.patterns.end());
  }
  EXPECT_GE(patterns.size(), 15);
}

}  // namespace
}  // namespace tilefuse::test
