#include "registry/built_in.h"
#include "tilefuse/conv.h"
#include "tilefuse/qkv.h"

namespace tilefuse {
namespace built_in {
namespace {

Specs norm_specs() { return {maybe("norm_weight", "in", "U"), maybe("norm_bias", "in", "U")}; }
Attributes norm_attributes() {
  return {{"norm_centered", kFlag, 0, 1}, {"norm_eps", kNumber, kUnset, 0.1}};
}

std::optional<Norm> norm_of(const OperatorCall& call, const char* op) {
  if (!has_group(call, op, "norm_weight", {}, {"norm_bias", "norm_centered", "norm_eps"}))
    return std::nullopt;
  const bool centered = flag(call, "norm_centered");
  return Norm{centered, call.tensor("norm_weight"), optional(call, "norm_bias"),
              number<double>(call, "norm_eps")
                  .value_or(centered ? LayerNormOptions{}.eps : RmsNormOptions{}.eps)};
}

RegisteredOperator product() {
  return RegisteredOperator(
      {.name = "linear",
       .summary = "activation(scale * (norm(x) weight^T + bias) + residual)",
       .inputs = Specs{{"x", "..., in"},
                       {"weight", "out, in", "weight"},
                       maybe("bias", "out", "U"),
                       maybe("residual", "..., out"),
                       maybe("scale", "out", "U")} +
                 norm_specs(),
       .outputs = {{"out", "..., out"}},
       .attributes =
           Attributes{{"activation", kText, "none", {"relu", "gelu", "gelu_tanh", "silu"}},
                      {"heads", kInteger, kUnset}} +
           norm_attributes(),
       .stages = 2},
      [](const OperatorCall& call, const Context& context) {
        linear(call.tensor("x"), *weight(call, "weight"), call.tensor("out"),
               {optional(call, "bias"), activation(call, "linear", Activation::kNone),
                optional(call, "residual"), optional(call, "scale"), norm_of(call, "linear"),
                number<Index>(call, "heads")},
               context);
      });
}

RegisteredOperator feed_forward() {
  return RegisteredOperator(
      {.name = "ffn",
       .summary =
           "down(activation(up(x))) + residual, or with a gate down(activation(gate(x)) * up(x))",
       .inputs = Specs{{"x", "..., in"},
                       {"up", "hidden, in", "weight"},
                       {"down", "out, hidden", "weight"},
                       maybe("gate", "hidden, in", "weight"),
                       maybe("up_bias", "hidden"),
                       maybe("gate_bias", "hidden"),
                       maybe("down_bias", "out"),
                       maybe("residual", "..., out")} +
                 norm_specs(),
       .outputs = {{"out", "..., out"}},
       .attributes =
           Attributes{{"activation", kText, "silu", {"relu", "gelu"}}} + norm_attributes(),
       .stages = 2},
      [](const OperatorCall& call, const Context& context) {
        ffn(call.tensor("x"), *weight(call, "up"), *weight(call, "down"), call.tensor("out"),
            {weight(call, "gate"), activation(call, "ffn", Activation::kSilu),
             optional(call, "up_bias"), optional(call, "gate_bias"), optional(call, "down_bias"),
             optional(call, "residual"), norm_of(call, "ffn")},
            context);
      });
}

/// Without k_weight and v_weight, q_weight holds all three.
Specs qkv_specs() {
  return Specs{{"x", "batch * queries, in"},
               {"q_weight", "2 * group * kv_heads * half, in", "weight"},
               maybe("k_weight", "2 * kv_heads * half, in", "weight"),
               maybe("v_weight", "2 * kv_heads * half, in", "weight"),
               maybe("q_bias", "2 * group * kv_heads * half"),
               maybe("k_bias", "2 * kv_heads * half"),
               maybe("v_bias", "2 * kv_heads * half"),
               maybe("inv_freq", "half", "float32", frequency),
               maybe("positions", "batch * queries", "index", position)} +
         norm_specs();
}

Attributes qkv_attributes() { return Attributes{{"interleaved", kFlag, 0, 1}} + norm_attributes(); }

QkvWeights qkv_weights(const OperatorCall& call, const char* op) {
  QkvWeights weights{{*weight(call, "q_weight"), optional(call, "q_bias")}};
  if (!has_group(call, op, "k_weight", {"v_weight"}, {"k_bias", "v_bias"})) return weights;
  weights.k = {*weight(call, "k_weight"), optional(call, "k_bias")};
  weights.v = {*weight(call, "v_weight"), optional(call, "v_bias")};
  return weights;
}

QkvOptions qkv_options(const OperatorCall& call, const char* op) {
  return {norm_of(call, op), optional(call, "inv_freq"), optional(call, "positions"),
          flag(call, "interleaved")};
}

RegisteredOperator projections() {
  return RegisteredOperator(
      {.name = "qkv",
       .summary =
           "Queries, keys and values, rotated and in heads; q_weight alone may hold all three",
       .inputs = qkv_specs(),
       .outputs = {{"q", "batch * queries, group * kv_heads, 2 * half"},
                   {"k", "batch * queries, kv_heads, 2 * half"},
                   {"v", "batch * queries, kv_heads, 2 * half"}},
       .attributes = qkv_attributes(),
       .stages = 2},
      [](const OperatorCall& call, const Context& context) {
        qkv(call.tensor("x"), qkv_weights(call, "qkv"), call.tensor("q"),
            {call.tensor("k"), call.tensor("v")}, qkv_options(call, "qkv"), context);
      });
}

RegisteredOperator projections_to_cache() {
  constexpr const char* kCache = "batch * pages, kv_heads, page, 2 * half";
  constexpr const char* kScales = "batch * pages, kv_heads, page";
  return RegisteredOperator(
      {.name = "qkv_to_cache",
       .summary = "The same, with keys and values written to a paged cache",
       .inputs = qkv_specs() +
                 Specs{{"k_cache", kCache, "kv"},
                       {"v_cache", kCache, "kv"},
                       maybe("k_scale", kScales, "kv_scale"),
                       maybe("v_scale", kScales, "kv_scale")} +
                 paging_specs(),
       .outputs = {{"q", "batch * queries, group * kv_heads, 2 * half"}},
       .attributes = qkv_attributes(),
       .stages = 2},
      [](const OperatorCall& call, const Context& context) {
        qkv_to_cache(call.tensor("x"), qkv_weights(call, "qkv_to_cache"), call.tensor("q"),
                     {call.tensor("k_cache"), call.tensor("v_cache"), optional(call, "k_scale"),
                      optional(call, "v_scale")},
                     batching_of(call), qkv_options(call, "qkv_to_cache"), context);
      });
}

void convolve(const OperatorCall& call, const Context& context) {
  const auto setting = [&](const char* name, const char* last, Index otherwise) {
    const Index value = number<Index>(call, name).value_or(otherwise);
    return call.find(last) != nullptr ? Dims{value, *number<Index>(call, last)} : Dims{value};
  };
  ConvOptions options{.bias = optional(call, "bias"),
                      .stride = setting("stride", "width_stride", 1),
                      .padding = setting("padding", "width_padding", 0),
                      .dilation = setting("dilation", "width_dilation", 1),
                      .groups = number<Index>(call, "groups").value_or(1),
                      .activation = activation(call, "conv", Activation::kNone)};
  if (has_group(call, "conv", "norm_mean", {"norm_variance"},
                {"norm_weight", "norm_bias", "norm_eps"})) {
    options.batch_norm = {call.tensor("norm_mean"), call.tensor("norm_variance"),
                          optional(call, "norm_weight"), optional(call, "norm_bias"),
                          number<double>(call, "norm_eps").value_or(BatchNorm{}.eps)};
  }
  conv(call.tensor("x"), call.tensor("weight"), call.tensor("out"), options, context);
}

RegisteredOperator convolution() {
  const auto positive = [](Index element, const Lengths&) {
    return 0.5 + static_cast<double>(element % 3);
  };
  return RegisteredOperator(
      {.name = "conv",
       .summary = "activation(batch_norm(conv(x, weight) + bias)), over one or two axes",
       .inputs =
           {{"x",
             "batch, groups * in, stride * height - stride + dilation * rows - dilation + 1 - 2 * "
             "padding, stride * width - stride + dilation * taps - dilation + 1 - 2 * padding"},
            {"weight", "groups * out, in, rows, taps"},
            maybe("bias", "groups * out"),
            maybe("norm_mean", "groups * out", "U"),
            maybe("norm_variance", "groups * out", "U", positive),
            maybe("norm_weight", "groups * out", "U"),
            maybe("norm_bias", "groups * out", "U")},
       .outputs = {{"out", "batch, groups * out, height, width"}},
       .attributes = {{"stride", kInteger, 1, 2},
                      {"padding", kInteger, 0, 1},
                      {"dilation", kInteger, 1, 2},
                      {"groups", kInteger, 1, 2},
                      {"width_stride", kInteger, kUnset},
                      {"width_padding", kInteger, kUnset},
                      {"width_dilation", kInteger, kUnset},
                      {"activation", kText, "none", {"relu", "gelu"}},
                      {"norm_eps", kNumber, BatchNorm{}.eps}}},
      convolve);
}

}  // namespace
}  // namespace built_in

Operators product_operators() {
  using namespace built_in;
  return {product(), feed_forward(), projections(), projections_to_cache(), convolution()};
}

}  // namespace tilefuse
