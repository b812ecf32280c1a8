#include <thread>

#include "graph/arena.h"
#include "support.h"

namespace tilefuse::test {
namespace {

constexpr DType kF32 = DType::kFloat32;

std::vector<std::string> ops_of(const Program& program) {
  std::vector<std::string> ops;
  for (const ProgramStep& step : program.steps()) ops.push_back(step.op);
  return ops;
}

TEST(Graph, RunsAtAnyLength) {
  const Array weight = array_of(kF32, {2, 2}, {1, 1, 1, -1});
  Graph graph;
  graph.node("z", "relu", {"y"});
  graph.node("y", "linear", {"x", "w"});
  graph.input("x", kF32, {"tokens", 2});
  graph.constant("w", weight);
  graph.output("z");
  const Program program(graph);
  EXPECT_EQ(ops_of(program), (std::vector<std::string>{"input", "linear", "output"}));
  const Array one(kF32, {1, 2});
  program.run({array_of(kF32, {1, 2}, {3, 1})}, {one});
  EXPECT_EQ(one.values(), (std::vector<double>{4, 2}));
  const Array two(kF32, {2, 2}, Layout::kColumnMajor);
  program.run({array_of(kF32, {2, 2}, {1, 2, 5, 4})}, {two});
  EXPECT_EQ(two.values(), (std::vector<double>{3, 0, 9, 1}));
}

TEST(Graph, FoldsConstantsAndKeepsItsOwnCopies) {
  Graph graph;
  graph.input("x", kF32, {"n", 1});
  const Array three = array_of(kF32, {1, 1}, {3});
  graph.constant("three", three);
  graph.node("nine", "mul", {"three", "three"});
  graph.node("ten", "add", {"nine", 1});
  graph.node("y", "matmul", {"x", "nine"});
  graph.node("z", "div", {"y", "ten"});
  graph.output("z");
  const Program program(graph);
  three.set(0, 100);
  EXPECT_EQ(ops_of(program),
            (std::vector<std::string>{"input", "constant", "linear", "div", "output"}));
  const Array z(kF32, {1, 1});
  program.run({array_of(kF32, {1, 1}, {20})}, {z});
  EXPECT_EQ(z.values()[0], 18);
}

TEST(Graph, AMalformedOneGetsAnErrorThatNamesTheNode) {
  const auto expect = [](const char* op, const Words& operands, const Graph::Attributes& attributes,
                         const char* part) {
    Graph graph;
    graph.input("x", kF32, {"n", 4});
    graph.input("y", kF32, {"m", 4});
    graph.node("bad", op, operands, attributes);
    graph.node("later", "relu", {"bad"});
    graph.output("later");
    const std::string error = error_of<std::exception>([&] { Program{graph}; });
    EXPECT_NE(error.find("'bad'"), std::string::npos) << error;
    EXPECT_NE(error.find(part), std::string::npos) << error;
  };
  expect("add", {"x", "later"}, {}, "cycle");
  expect("relu", {"bad"}, {}, "cycle");
  expect("add", {"x", "y"}, {}, "[n, 4] and 'y' has [m, 4]");
  expect("matmul", {"x", "y"}, {}, "expected [4, 4]");
  expect("frobnicate", {"x"}, {}, "expected one of add, attention");
  expect("add", {"x", "nowhere"}, {}, "'nowhere' is no node");
  expect("add", {"x"}, {}, "operand 1 is missing");
  expect("relu", {"x", "x"}, {}, "expected fewer");
  expect("relu", {"x"}, {{"axis", 0}}, "does not take");
  expect("softmax", {"x"}, {{"axis", 2}}, "from -2 to 1");
  expect("reshape", {"x"}, {{"shape", {"n", 5}}}, "as many elements");
  expect("reshape", {"x"}, {{"shape", "4 n"}}, "a size is '4 n'");
  expect("expand", {"x"}, {{"shape", {1e15, 1e15, "n", 4}}}, "too large");
  expect("permute", {"x"}, {{"axes", {0, 0}}}, "once");
  expect("slice", {"x"}, {{"axis", 1}, {"begin", 2}, {"length", 3}}, "a part of 4");
  expect("rms_norm", {"x"}, {{"eps", -1}}, "eps");
  expect("not", {"x"}, {}, "expected bool");
}

TEST(Graph, ABadRunIsRefusedBeforeAnythingIsWritten) {
  Graph graph;
  graph.input("x", kF32, {"n"});
  graph.input("y", kF32, {"2 * n"});
  graph.node("first", "relu", {"x"});
  graph.node("part", "slice", {"y"}, {{"axis", 0}, {"begin", "at"}, {"length", "n"}});
  graph.output("first");
  graph.output("part");
  const Program program(graph);
  const Array x = array_of(kF32, {1}, {1});
  const Array y = array_of(kF32, {2}, {2, 3});
  const Array first = array_of(kF32, {1}, {7});
  const Array part(kF32, {1});
  const auto expect = [&](const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs,
                          const Lengths& lengths, const char* text) {
    const std::string error =
        error_of<std::exception>([&] { program.run(inputs, outputs, lengths); });
    EXPECT_NE(error.find(text), std::string::npos) << error;
    EXPECT_EQ(first.values()[0], 7);
  };
  expect({x}, {first, part}, {}, "1 inputs; expected 2");
  expect({x, x}, {first, part}, {}, "node 'y'");
  expect({x, y}, {first, part}, {}, "'at' is no axis of an input");
  expect({x, y}, {first, part}, {{"at", 2}}, "node 'part'");
  expect({x, y}, {first, y}, {{"at", 0}}, "node 'part'");
  expect({x, y}, {first, x}, {{"at", 0}}, "overlap");
  expect({Tensor::dense(nullptr, kF32, {1}), y}, {first, part}, {{"at", 0}}, "node 'x'");
  expect({Array(DType::kFloat16, {1}), y}, {first, part}, {{"at", 0}}, "float16");
  program.run({x, y}, {first, part}, {{"at", 1}});
  EXPECT_EQ(part.values()[0], 3);
}

TEST(Graph, ALongChainNeedsNoDeepStackAndTwoValuesOfMemory) {
  constexpr int kNodes = 50000;
  Graph graph;
  for (int i = kNodes; i > 0; --i) graph.node(std::to_string(i), "add", {std::to_string(i - 1), 1});
  graph.input("0", kF32, {16});
  graph.output(std::to_string(kNodes));
  const Program program(graph);
  const Array x = array_of(kF32, {16}, std::vector<double>(16));
  const Array y(kF32, {16});
  program.run({x}, {y});
  EXPECT_EQ(y.values()[15], kNodes);
  EXPECT_EQ(program.memory_use({x}).arena, 2 * 16 * kFloatBytes);
}

TEST(Graph, RunsOnSeveralThreadsAtOnce) {
  Graph graph;
  graph.input("x", kF32, {"n"});
  graph.node("square", "mul", {"x", "x"});
  graph.node("y", "mean", {"square"});
  graph.output("y");
  const Program program(graph);
  const auto work = [&](double value) {
    for (Index n = 1; n < 200; ++n) {
      const Array y(kF32, {1});
      program.run({array_of(kF32, {n}, std::vector<double>(n, value))}, {y});
      EXPECT_EQ(y.values()[0], value * value);
    }
  };
  const std::jthread other(work, 2);
  work(3);
}

TEST(Graph, EachPlainOperatorMatchesTheReference) {
  struct Case {
    const char* op;
    Words operands;
  };
  const Case cases[] = {{"add", {"x", "y"}},
                        {"sub", {2, "x"}},
                        {"mul", {"y", "x"}},
                        {"div", {"x", "big"}},
                        {"pow", {"big", 1.7}},
                        {"pow", {"x", 3}},
                        {"sqrt", {"big"}},
                        {"rsqrt", {"big"}},
                        {"tanh", {"x"}},
                        {"sigmoid", {"x"}},
                        {"round", {"x"}},
                        {"clamp", {"x", -0.5, 1}},
                        {"masked_fill", {"x", "flipped", 4}},
                        {"gelu", {"x"}},
                        {"mean", {"big"}},
                        {"variance", {"x"}},
                        {"softmax", {"x"}},
                        {"concat", {"x", "big"}}};
  for (int seed = 0; seed < 8 * std::ssize(cases); ++seed) {
    const auto& [op, operands] = cases[seed % std::size(cases)];
    SCOPED_TRACE(testing::Message() << op << " " << seed);
    Random random(seed);
    const Dims shape{random.between(1, 5), random.pick<Index>({3, 17, 64, 1100})};
    const Array x = random.array(random.float_type(), shape, 2);
    const Array y = random.array(random.float_type(), {random.one_in(2) ? 1 : shape[1]});
    const Array mask = random.array(DType::kBool, shape);
    Graph graph;
    graph.input("x", x.tensor().dtype, {"rows", "width"});
    graph.input("y", y.tensor().dtype, {y.tensor().shape[0] == 1 ? Word(1) : Word("width")});
    graph.input("mask", DType::kBool, {"rows", "width"});
    graph.node("flipped", "not", {"mask"});
    graph.node("big", "add", {"x", 20}, {{"dtype", "float32"}});
    graph.node("z", op, operands,
               op == std::string("concat") ? Graph::Attributes{{"axis", 1}} : Graph::Attributes{});
    graph.output("z");
    const Program program(graph);
    const Tensor like = program.outputs_like({x, y, mask})[0];
    expect_conformance(random, {{like.dtype, like.shape, tolerance(like.dtype)}},
                       [&](const std::vector<Array>& outputs, const Context& context) {
                         program.run({x, y, mask}, {outputs[0]}, {}, context);
                       });
  }
}

TEST(Arena, ValuesThatLiveTogetherLieApart) {
  for (int seed = 0; seed < 50; ++seed) {
    Random random(seed);
    std::vector<graph::Lifetime> values;
    values.reserve(100);
    for (Index step = 0; step < 100; ++step)
      values.push_back(
          {random.between(0, 5000), step, step + random.between(0, random.one_in(10) ? 60 : 3)});
    const graph::Arena arena = graph::pack_arena(values);
    EXPECT_GE(arena.bytes, arena.largest_live_set);
    for (std::size_t i = 0; i < values.size(); ++i) {
      const Index end = arena.offsets[i] + values[i].bytes;
      EXPECT_LE(end, arena.bytes);
      for (std::size_t j = i + 1; j < values.size() && values[j].first_step <= values[i].last_step;
           ++j)
        EXPECT_GE(max_of(arena.offsets[i], arena.offsets[j]),
                  min_of(end, arena.offsets[j] + values[j].bytes));
    }
  }
}

}  // namespace
}  // namespace tilefuse::test
