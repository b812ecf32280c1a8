#include "graph/custom.h"

#include <algorithm>

namespace tilefuse::graph {
namespace {

constexpr std::size_t kMaxPatternLetters = 400;

Node* add_custom(Ir& ir, std::vector<Node*> operands, Settings settings) {
  const RegisteredOperator& op = *settings.custom;
  const std::vector<NamedValue> attributes = attributes_of(settings);
  for (std::size_t i = 0; i < attributes.size(); ++i)
    check_attribute(op, op.definition.attributes[i], attributes[i]);
  std::vector<std::optional<TensorType>> types(operands.size());
  for (std::size_t i = 0; i < operands.size(); ++i) {
    if (operands[i] != nullptr) types[i] = {operands[i]->dtype, operands[i]->shape};
  }
  OperatorCall call{attributes};
  settings.results = infer_outputs(op, types, call);
  const TensorType first = settings.results[0];
  return ir.add({Op::kCustom, std::move(operands), first.dtype, first.shape, std::move(settings)});
}

/// The operators that a pattern may name: those whose name and operands say all that they do.
struct Spelling {
  std::string_view name;
  Op op;
  std::size_t operands;
  Activation activation = Activation::kNone;
};

constexpr Spelling kSpellings[] = {{"add", Op::kAdd, 2},
                                   {"sub", Op::kSub, 2},
                                   {"mul", Op::kMul, 2},
                                   {"div", Op::kDiv, 2},
                                   {"pow", Op::kPow, 2},
                                   {"tanh", Op::kTanh, 1},
                                   {"sigmoid", Op::kSigmoid, 1},
                                   {"round", Op::kRound, 1},
                                   {"clamp", Op::kClamp, 3},
                                   {"masked_fill", Op::kMaskedFill, 3},
                                   {"mean", Op::kMean, 1},
                                   {"variance", Op::kVariance, 1},
                                   {"matmul", Op::kMatmul, 2},
                                   {"relu", Op::kActivation, 1, Activation::kRelu},
                                   {"gelu", Op::kActivation, 1, Activation::kGelu},
                                   {"gelu_tanh", Op::kActivation, 1, Activation::kGeluTanh},
                                   {"silu", Op::kActivation, 1, Activation::kSilu}};

class PatternReader {
 public:
  explicit PatternReader(const RegisteredOperator& op) : op_(op), definition_(op.definition) {}

  Pattern read() {
    if (definition_.pattern.size() > kMaxPatternLetters)
      fail("has over 400 letters; expected fewer");
    if (definition_.outputs.size() != 1) fail("is for several outputs; expected one");
    Pattern pattern;
    try {
      pattern =
          Pattern::parse(definition_.pattern, [&](std::string_view name) { return op_of(name); });
    } catch (const ValueError& error) {
      fail(error.what());
    }
    if (pattern.kind != Pattern::Kind::kNode || pattern.ops[0] == Op::kCustom)
      fail("has no plain operator outermost; expected one");
    complete(pattern);
    for (const TensorSpec& spec : definition_.inputs) {
      if (!spec.optional && !names_.contains(spec.name))
        fail("lacks ", spec.name, "; expected every input that is not optional");
    }
    return pattern;
  }

 private:
  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    tilefuse::fail(op_.name(), "its pattern ", parts...);
  }

  Op op_of(std::string_view name) const {
    if (name == definition_.name) return Op::kCustom;
    std::string known;
    for (const Spelling& spelling : kSpellings) {
      if (spelling.name == name) return spelling.op;
      known += concat(spelling.name, ", ");
    }
    throw ValueError(concat("has '", name, "'; expected one of ", known, "or ", definition_.name));
  }

  void complete(Pattern& pattern) {
    const auto is_named = [&](const auto& spec) { return spec.name == pattern.name; };
    const auto is_number = [&](const AttributeSpec& spec) {
      return is_named(spec) && spec.kind != AttributeSpec::kText;
    };
    if (pattern.kind == Pattern::Kind::kValue && std::ranges::none_of(definition_.inputs, is_named))
      fail("has '", pattern.name, "'; expected the name of an input");
    if (pattern.kind == Pattern::Kind::kNumber &&
        std::ranges::none_of(definition_.attributes, is_number))
      fail("has '#", pattern.name, "'; expected the name of an attribute that is a number");
    if (pattern.kind != Pattern::Kind::kNode) {
      names_.insert(pattern.name);
      return;
    }
    if (!pattern.name.empty() || pattern.ops.size() > 1 || pattern.is_optional ||
        pattern.may_be_shared)
      fail("has one of : | ? *; expected only operators, names and numbers");
    if (pattern.ops[0] == Op::kCustom) {
      pattern.name = "#";
      if (!names_.insert(pattern.name).second ||
          pattern.operands.size() > definition_.inputs.size())
        fail("has itself twice, or with too many operands; expected it once");
      pattern.custom = &op_;
    } else {
      const Spelling& spelling = *std::ranges::find(kSpellings, pattern.spelling, &Spelling::name);
      if (pattern.operands.size() != spelling.operands)
        fail("gives ", spelling.name, " ", pattern.operands.size(), " operands; expected ",
             spelling.operands);
      pattern.activation = spelling.activation;
    }
    for (Pattern& operand : pattern.operands) complete(operand);
  }

  const RegisteredOperator& op_;
  const OperatorDefinition& definition_;
  std::set<std::string_view> names_;
};

/// The operator itself, inside the match, is named "#". It hands on its attributes.
Node* replace_by_custom(Match& m) {
  const OperatorDefinition& definition = m.custom->definition;
  Settings settings{.custom = m.custom};
  for (const AttributeSpec& spec : definition.attributes) {
    const Word& inner =
        m["#"] != nullptr ? m["#"]->settings.attributes[settings.attributes.size()] : spec.fallback;
    if (m[spec.name] != nullptr && inner != spec.fallback)
      return m.refuse("an attribute is set already");
    settings.attributes.push_back(m[spec.name] != nullptr ? m.number(spec.name) : inner);
  }
  std::vector<Node*> operands;
  operands.reserve(definition.inputs.size());
  for (const TensorSpec& spec : definition.inputs) operands.push_back(m[spec.name]);
  try {
    Node* const result = add_custom(m.ir, operands, settings);
    if (result->dtype == m.root.dtype && result->shape == m.root.shape) return result;
  } catch (const std::invalid_argument&) {
    return m.refuse("the operator does not take these operands");
  }
  return m.refuse("the operator would give another type or shape");
}

}  // namespace

std::vector<NamedValue> attributes_of(const Settings& settings) {
  std::vector<NamedValue> all;
  all.reserve(settings.attributes.size());
  for (const Word& word : settings.attributes)
    all.push_back(named_word(settings.custom->definition.attributes[all.size()].name, word));
  return all;
}

Node* lower_custom(const RegisteredOperator& op, Reading& reading) {
  const OperatorDefinition& definition = op.definition;
  std::vector<Node*> operands;
  for (const TensorSpec& spec : definition.inputs) {
    const std::size_t place = operands.size();
    operands.push_back(spec.optional && !reading.has(place) ? nullptr : reading.as_given(place));
  }
  Settings settings{.custom = &op};
  for (const AttributeSpec& spec : definition.attributes)
    settings.attributes.push_back(reading.has(spec.name.c_str()) ? reading.word(spec.name.c_str())
                                                                 : spec.fallback);
  Node* const node = add_custom(reading.ir, operands, settings);
  const Index output = reading.integer("out", 0, std::ssize(definition.outputs) - 1, 0);
  const auto& [dtype, shape] = node->settings.results[output];
  if (!is_graph_type(dtype))
    reading.fail<TypeError>("its result is ", dtype, "; expected floating point, int8 or bool");
  return node->has_items() ? reading.ir.add({Op::kItem, {node}, dtype, shape, {.axis = output}})
                           : node;
}

Pattern pattern_of(const RegisteredOperator& op) { return PatternReader(op).read(); }

std::vector<std::pair<Rule, Pattern>> custom_rules() {
  std::vector<std::pair<Rule, Pattern>> rules;
  for (const RegisteredOperator* op : registered_operators()) {
    if (!op->definition.pattern.empty())
      rules.emplace_back(Rule{op->name(), nullptr, replace_by_custom, op}, pattern_of(*op));
  }
  return rules;
}

}  // namespace tilefuse::graph
