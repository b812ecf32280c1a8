#include "registry/built_in.h"
#include "tilefuse/moe.h"

namespace tilefuse {
namespace built_in {
namespace {

Filler any_below(const char* symbol) {
  return [=](Index element, const Lengths& lengths) {
    return static_cast<double>((element * 7 + element / 5) % max_of(lengths.at(symbol), 1));
  };
}

/// Far enough apart that rounding cannot change a choice, and with ties.
double logit(Index element, const Lengths& /*lengths*/) {
  return static_cast<double>(element * element % 251 % 23) / 8 - 1;
}

void route(const OperatorCall& call, const Context& context) {
  const NamedValue* const scoring = call.find("scoring");
  const bool is_sigmoid = scoring != nullptr && scoring->text == "sigmoid";
  if (scoring != nullptr && !is_sigmoid && scoring->text != "softmax")
    fail("moe_route", "scoring is '", scoring->text, "'; expected softmax or sigmoid");
  moe_route(
      call.tensor("logits"), call.tensor("weights"), call.tensor("expert_ids"),
      {is_sigmoid ? Scoring::kSigmoid : Scoring::kSoftmax, flag(call, "normalize", true),
       number<double>(call, "scale").value_or(1), optional(call, "correction_bias"),
       number<Index>(call, "groups").value_or(1), number<Index>(call, "top_groups").value_or(1)},
      context);
}

RegisteredOperator routing() {
  return RegisteredOperator(
      {.name = "moe_route",
       .summary = "The best experts of each token, as many as the results are wide",
       .inputs = {{"logits", "..., groups * experts", "T", false, logit},
                  maybe("correction_bias", "groups * experts", "float32")},
       .outputs = {{"weights", "..., top_k"}, {"expert_ids", "..., top_k", "index"}},
       .attributes = {{"scoring", kText, "softmax", "sigmoid"},
                      {"normalize", kFlag, 1, 0},
                      {"scale", kNumber, 1, 2.5},
                      {"groups", kInteger, 1, 4},
                      {"top_groups", kInteger, 1, 2}}},
      route);
}

RegisteredOperator layer() {
  return RegisteredOperator(
      {.name = "moe",
       .summary = "The weighted sum of each token's gated experts",
       .inputs = {{"x", "..., in"},
                  {"expert_ids", "..., top_k", "index", false, any_below("experts")},
                  {"weights", "..., top_k", "U"},
                  {"gate_up", "experts, 2 * hidden, in", "weight"},
                  {"down", "experts, out, hidden", "weight"},
                  maybe("shared_gate_up", "2 * hidden, in", "weight"),
                  maybe("shared_down", "out, hidden", "weight"),
                  maybe("shared_weights", "...", "U"),
                  maybe("residual", "..., out")},
       .outputs = {{"out", "..., out"}},
       .attributes = {{"activation", kText, "silu", "gelu"}},
       .stages = 2},
      [](const OperatorCall& call, const Context& context) {
        MoeOptions options{.activation = activation(call, "moe", Activation::kSilu),
                           .residual = optional(call, "residual")};
        if (has_group(call, "moe", "shared_gate_up", {"shared_down"}, {"shared_weights"}))
          options.shared = {*weight(call, "shared_gate_up"), *weight(call, "shared_down"),
                            optional(call, "shared_weights")};
        moe(call.tensor("x"), call.tensor("expert_ids"), call.tensor("weights"),
            *weight(call, "gate_up"), *weight(call, "down"), call.tensor("out"), options, context);
      });
}

RegisteredOperator permuting() {
  return RegisteredOperator(
      {.name = "moe_permute",
       .summary = "Copies each token once for each of its experts, in their order",
       .inputs = {{"x", "tokens, in"},
                  {"expert_ids", "tokens, top_k", "index", false, any_below("experts")}},
       .outputs = {{"rows", "tokens * top_k, in"},
                   {"offsets", "experts + 1", "index"},
                   {"places", "tokens, top_k", "index"}}},
      [](const OperatorCall& call, const Context& context) {
        moe_permute(call.tensor("x"), call.tensor("expert_ids"),
                    {call.tensor("rows"), call.tensor("offsets"), call.tensor("places")}, context);
      });
}

RegisteredOperator grouped() {
  const auto uneven = [](Index group, const Lengths& lengths) {
    const Index groups = max_of(lengths.at("groups"), 1);
    const Index row = lengths.at("rows") * group * group / (groups * groups);
    return static_cast<double>(row);
  };
  return RegisteredOperator(
      {.name = "grouped_linear",
       .summary = "linear with a weight for each run of rows",
       .inputs = {{"x", "rows, in"},
                  {"weight", "groups, out, in", "weight"},
                  {"offsets", "groups + 1", "index", false, uneven},
                  maybe("bias", "groups, out", "U")},
       .outputs = {{"out", "rows, out"}},
       .attributes = {{"activation", kText, "none", "gelu"}}},
      [](const OperatorCall& call, const Context& context) {
        grouped_linear(
            call.tensor("x"), *weight(call, "weight"), call.tensor("offsets"), call.tensor("out"),
            {optional(call, "bias"), activation(call, "grouped_linear", Activation::kNone)},
            context);
      });
}

RegisteredOperator combining() {
  return RegisteredOperator(
      {.name = "moe_combine",
       .summary = "The weighted sum of each token's rows",
       .inputs = {{"rows", "count, width"},
                  {"places", "..., top_k", "index", false, any_below("count")},
                  {"weights", "..., top_k", "U"},
                  maybe("residual", "..., width")},
       .outputs = {{"out", "..., width"}}},
      [](const OperatorCall& call, const Context& context) {
        moe_combine(call.tensor("rows"), call.tensor("places"), call.tensor("weights"),
                    call.tensor("out"), optional(call, "residual"), context);
      });
}

}  // namespace
}  // namespace built_in

Operators expert_operators() {
  using namespace built_in;
  return {routing(), layer(), permuting(), grouped(), combining()};
}

}  // namespace tilefuse
