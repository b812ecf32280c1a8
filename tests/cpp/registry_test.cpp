#include "support.h"

namespace tilefuse::test {
namespace {

constexpr DType kF32 = DType::kFloat32;

/// out = (x + shift) * gain, for dense float32.
OperatorDefinition affine(const std::string& name, const std::string& pattern = "") {
  const Kernels::Kernel kernel = [](const KernelTask& task) {
    const auto at = [&](const char* tensor) {
      return static_cast<float*>(task.call.tensor(tensor).data) + task.unit;
    };
    *at("out") = (*at("x") + *at("shift")) * static_cast<float>(task.call.number("gain"));
  };
  return {.name = name,
          .inputs = {{"x", "n", "float32"}, {"shift", "n", "float32"}},
          .outputs = {{"out", "n", "float32"}},
          .attributes = {{.name = "gain", .fallback = 1}},
          .schedule = [](const OperatorCall& call,
                         const Hardware&) { return Schedule{call.length("n")}; },
          .kernels = {kernel},
          .reference = [](const OperatorCall&) {},
          .pattern = pattern};
}

TEST(Registry, CallsABuiltInOperatorByName) {
  const Array x = array_of(kF32, {1, 2}, {1, 2});
  const Array out(kF32, {1, 2});
  const Weight packed = pack(array_of(kF32, {2, 2}, {1, 1, 1, -1}));
  call("linear",
       {{"out", out.tensor()}, {"x", x.tensor()}, {"weight", packed}, {"activation", "relu"}});
  EXPECT_EQ(out.values(), (std::vector<double>{3, 0}));
}

TEST(Registry, RefusesArgumentsThatDoNotFit) {
  const Array array = array_of(kF32, {1, 1}, {1});
  const Tensor& x = array;
  const Array out(kF32, {1, 1});
  const auto expect = [&](const char* op, const NamedValue& extra, const char* part) {
    const std::string error = error_of<std::exception>([&] {
      call(op, {{"x", x}, {"out", out.tensor()}, {"weight", x}, extra});
    });
    EXPECT_NE(error.find(part), std::string::npos) << error;
  };
  expect("liner", {"bias", x}, "the operator is 'liner'; expected one of attention");
  expect("linear", {"bais", x}, "an argument 'bais'; expected any of x, weight, bias");
  expect("linear", {"x", x}, "x is given twice");
  expect("linear", {"bias", 1}, "bias is a number; expected a tensor");
  expect("linear", {"bias", Weight(x)}, "bias is a packed weight");
  expect("linear", {"activation", 1}, "expected a text");
  expect("linear", {"heads", 1.5}, "expected a whole number");
  expect("linear", {"norm_centered", 2}, "expected 0 or 1");
  expect("linear", {"norm_eps", 0.1}, "norm_eps was given without norm_weight");
  expect("add_rms_norm", {"residual", x}, "sum is missing");
}

TEST(Registry, ACustomOperatorRunsByNameAndInAGraph) {
  register_operator(affine("shifted"));
  const Array x = array_of(kF32, {2}, {1, 2});
  const Array out(kF32, {2});
  EXPECT_EQ(
      outputs_like("shifted", std::vector<NamedValue>{{"x", x.tensor()}, {"shift", x.tensor()}})[0]
          .shape,
      Dims{2});
  call("shifted", {{"x", x.tensor()}, {"shift", x.tensor()}, {"gain", 3}, {"out", out.tensor()}});
  EXPECT_EQ(out.values(), (std::vector<double>{6, 12}));

  Graph graph;
  graph.input("x", kF32, {"tokens"});
  graph.node("y", "shifted", {"x", "x"}, {{"gain", 2}});
  graph.output("y");
  Program(graph).run({x}, {out});
  EXPECT_EQ(out.values(), (std::vector<double>{4, 8}));
  graph.input("other", kF32, {"rows"});
  graph.node("bad", "shifted", {"x", "other"});
  EXPECT_NE(error_of([&] {
              Program{graph};
            }).find("node 'bad': shifted: shift has shape [rows]; expected [tokens]"),
            std::string::npos);
}

TEST(Registry, APatternHandsOnItsNumbers) {
  register_operator(affine("moved", "div(#gain, sub(round(x), shift))"));
  Graph graph;
  graph.input("x", kF32, {2});
  graph.node("a", "round", {"x"});
  graph.node("b", "sub", {"a", "x"});
  graph.node("y", "div", {5, "b"});
  graph.output("y");
  const Array out(kF32, {2});
  Program(graph).run({array_of(kF32, {2}, {1, 2})}, {out});
  EXPECT_EQ(out.values(), (std::vector<double>{10, 20}));  // The kernel's, so the pattern fired.
}

TEST(Registry, AFaultyDefinitionIsRefused) {
  const std::size_t before = operators().size();
  const auto expect = [](const char* part, const std::function<void(OperatorDefinition&)>& change) {
    OperatorDefinition definition = affine("faulty");
    change(definition);
    const std::string error = error_of<std::exception>([&] { register_operator(definition); });
    EXPECT_NE(error.find(part), std::string::npos) << error;
  };
  expect("rope: an operator of this name", [](auto& d) { d.name = "rope"; });
  expect("gelu: graphs have", [](auto& d) { d.name = "gelu"; });
  expect("the name is 'my op'", [](auto& d) { d.name = "my op"; });
  expect("x is declared twice", [](auto& d) { d.inputs[1].name = "x"; });
  expect("in the shape of x", [](auto& d) { d.inputs[0].shape = "n m"; });
  expect("out has the size 'm'", [](auto& d) { d.outputs[0].shape = "m"; });
  expect("out starts with ...", [](auto& d) { d.outputs[0].shape = "..."; });
  expect("out has the type 'U'", [](auto& d) { d.outputs[0].type = "U"; });
  expect("x has the type 'weight'", [](auto& d) { d.inputs[0].type = "weight"; });
  expect("expected a reference", [](auto& d) { d.reference = {}; });
  expect("expected a portable kernel", [](auto& d) { d.kernels = {}; });
  expect("gain is a text", [](auto& d) { d.attributes[0].fallback = "one"; });
  const std::pair<const char*, const char*> patterns[] = {
      {"add(x, shift", "malformed"},
      {"add(x, shift) x", "malformed"},
      {"add(x shift)", "has 'x'"},
      {"mul(add(x, shift), 2x)", "malformed"},
      {"add(softmax(x), shift)", "has 'softmax'"},
      {"add(x, y)", "has 'y'"},
      {"tanh(x)", "lacks shift"},
      {"add(x, shift, x)", "3 operands"},
      {"add(tanh?(x), shift)", "one of : | ? *"},
      {"mul(add(x, shift), #loss)", "has '#loss'"},
      {"x", "outermost"}};
  for (const auto& pair : patterns) expect(pair.second, [&](auto& d) { d.pattern = pair.first; });
  EXPECT_EQ(operators().size(), before);
}

}  // namespace
}  // namespace tilefuse::test
