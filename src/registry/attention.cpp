#include "ops/checks.h"
#include "registry/built_in.h"

namespace tilefuse {
namespace built_in {
namespace {

Filler offsets_by(const char* symbol) {
  return [=](Index element, const Lengths& lengths) {
    return static_cast<double>(element * lengths.at(symbol));
  };
}

Filler a_little_under(const char* one, const char* other = nullptr) {
  return [=](Index element, const Lengths& lengths) {
    return static_cast<double>(
        max_of(lengths.at(one) * (other != nullptr ? lengths.at(other) : 1) - element % 3, 0));
  };
}

double slope(Index element, const Lengths& /*lengths*/) {
  return 0.25 / static_cast<double>(1 + element);
}

/// Sums of these are exact, so that ranks cannot differ by rounding.
double small_integer(Index element, const Lengths& /*lengths*/) {
  return static_cast<double>(element * element % 251 % 7 - 3);
}

Specs option_specs(const char* mask, const char* key_scales, const char* picks) {
  const auto each_query_picks = [](Index element, const Lengths&) {
    return element % 2 == 0 ? 0.0 : -1.0;
  };
  return {maybe("mask", mask, "bool"),
          maybe("alibi_slopes", "group * kv_heads", "float32", slope),
          maybe("sinks", "group * kv_heads", "U"),
          maybe("rope_inv_freq", "1", "float32", frequency),
          maybe("key_indices", picks, "index", each_query_picks),
          maybe("k_scale", key_scales, "kv_scale"),
          maybe("v_scale", key_scales, "kv_scale")};
}

Attributes reach_attributes(bool causal) {
  return {{"causal", kFlag, causal, !causal},
          {"window_left", kInteger, kUnset, {0, 20}},
          {"window_right", kInteger, kUnset, 3}};
}

Attributes option_attributes(bool causal) {
  return reach_attributes(causal) +
         Attributes{{"scale", kNumber, kUnset, 0.1},
                    {"softcap", kNumber, kUnset, 2},
                    {"rope_interleaved", kFlag}} +
         dropout_attributes();
}

Window window_of(const OperatorCall& call) {
  return {number<Index>(call, "window_left"), number<Index>(call, "window_right")};
}

AttentionOptions options_of(const OperatorCall& call, bool causal) {
  return {.causal = flag(call, "causal", causal),
          .scale = number<double>(call, "scale"),
          .window = window_of(call),
          .mask = optional(call, "mask"),
          .alibi_slopes = optional(call, "alibi_slopes"),
          .softcap = number<double>(call, "softcap"),
          .sinks = optional(call, "sinks"),
          .dropout_p = number<double>(call, "dropout_p").value_or(0),
          .dropout_seed = seed_of(call),
          .rope_inv_freq = optional(call, "rope_inv_freq"),
          .rope_interleaved = flag(call, "rope_interleaved"),
          .k_scale = optional(call, "k_scale"),
          .v_scale = optional(call, "v_scale"),
          .key_indices = optional(call, "key_indices"),
          .lse = optional(call, "lse")};
}

void attend(const OperatorCall& call, const Context& context) {
  attention(call.tensor("q"), call.tensor("k"), call.tensor("v"), batching_of(call),
            call.tensor("out"), options_of(call, false), context);
}

RegisteredOperator dense() {
  return RegisteredOperator(
      {.name = "attention",
       .summary = "Attention on [batch, heads, tokens, dim]",
       .inputs =
           Specs{{"q", "batch, group * kv_heads, queries, dim"},
                 {"k", "batch, kv_heads, keys, dim", "kv"},
                 {"v", "batch, kv_heads, keys, value_dim", "kv"},
                 maybe("q_lens", "batch", "index", a_little_under("queries")),
                 maybe("kv_lens", "batch", "index", a_little_under("keys"))} +
           option_specs("batch, 1, queries, keys", "batch, kv_heads, keys", "batch, queries, 2"),
       .outputs = {{"out", "batch, group * kv_heads, queries, value_dim"},
                   maybe("lse", "batch, group * kv_heads, queries", "float32")},
       .attributes = option_attributes(false)},
      attend);
}

Specs packed_outputs() {
  return {{"out", "batch * queries, group * kv_heads, value_dim"},
          maybe("lse", "batch * queries, group * kv_heads", "float32")};
}

RegisteredOperator packed() {
  return RegisteredOperator(
      {.name = "attention_varlen",
       .summary = "Attention on packed sequences, [tokens, heads, dim]",
       .inputs = Specs{{"q", "batch * queries, group * kv_heads, dim"},
                       {"k", "batch * keys, kv_heads, dim", "kv"},
                       {"v", "batch * keys, kv_heads, value_dim", "kv"},
                       {"cu_seqlens_q", "batch + 1", "index", false, offsets_by("queries")},
                       {"cu_seqlens_k", "batch + 1", "index", false, offsets_by("keys")}} +
                 option_specs("queries, keys", "batch * keys, kv_heads", "batch * queries, 2"),
       .outputs = packed_outputs(),
       .attributes = option_attributes(false)},
      attend);
}

RegisteredOperator paged() {
  return RegisteredOperator(
      {.name = "paged_attention",
       .summary = "Attention on a paged cache, after writing the new tokens to it",
       .inputs =
           Specs{{"q", "batch * queries, group * kv_heads, dim"},
                 {"k_cache", "batch * pages, kv_heads, page, dim", "kv"},
                 {"v_cache", "batch * pages, kv_heads, page, value_dim", "kv"},
                 maybe("k_new", "batch * queries, kv_heads, dim"),
                 maybe("v_new", "batch * queries, kv_heads, value_dim")} +
           paging_specs() +
           option_specs("1, pages * page", "batch * pages, kv_heads, page", "batch * queries, 2"),
       .outputs = packed_outputs(),
       .attributes = option_attributes(true)},
      [](const OperatorCall& call, const Context& context) {
        std::optional<KeysAndValues> fresh;
        if (has_group(call, "paged_attention", "k_new", {"v_new"}))
          fresh = {call.tensor("k_new"), call.tensor("v_new")};
        paged_attention(call.tensor("q"), {call.tensor("k_cache"), call.tensor("v_cache")}, fresh,
                        batching_of(call), call.tensor("out"), options_of(call, true), context);
      });
}

RegisteredOperator append() {
  return RegisteredOperator(
      {.name = "append_to_cache",
       .summary = "Writes new keys or values to the last slots of their sequences",
       .inputs = Specs{{"new", "batch * queries, heads, dim"},
                       {"cache", "batch * pages, heads, page, dim", "kv"},
                       maybe("scale", "batch * pages, heads, page", "kv_scale")} +
                 paging_specs()},
      [](const OperatorCall& call, const Context& context) {
        append_to_cache(call.tensor("new"), call.tensor("cache"), batching_of(call),
                        optional(call, "scale"), context);
      });
}

Tensor part_of(const Tensor& stacked, Index part) {
  const auto rest = [](const Dims& dims) { return Dims(std::span(dims.begin() + 1, dims.end())); };
  const Index offset =
      stacked.numel() > 0 ? part * stacked.strides[0] * dtype_size(stacked.dtype) : 0;
  return {static_cast<std::byte*>(stacked.data) + offset, stacked.dtype, rest(stacked.shape),
          rest(stacked.strides)};
}

RegisteredOperator merge() {
  return RegisteredOperator(
      {.name = "merge_attention",
       .summary = "Joins results over separate keys, which are stacked along a first axis",
       .inputs = {{"outs", "parts, rows, dim"}, {"lses", "parts, rows", "float32"}},
       .outputs = {{"out", "rows, dim"}, {"lse", "rows", "float32"}}},
      [](const OperatorCall& call, const Context& context) {
        constexpr Index kMaxParts = Index{1} << 20;
        const Checks checks("merge_attention");
        const Tensor& outs = call.tensor("outs");
        const Tensor& lses = call.tensor("lses");
        checks.floating({"outs", outs});
        checks.floating({"lses", lses});
        checks.rank({"outs", outs}, 2, kMaxRank, "[parts, ..., dim]");
        checks.shape({"lses", lses}, without_last(outs.shape), "that of outs without dim");
        if (outs.shape[0] > kMaxParts)
          checks.fail("outs has ", outs.shape[0], " parts; expected at most 2^20");
        std::vector<AttentionResult> parts;
        parts.reserve(outs.shape[0]);
        for (Index i = 0; i < outs.shape[0]; ++i)
          parts.push_back({part_of(outs, i), part_of(lses, i)});
        merge_attention(parts, {call.tensor("out"), call.tensor("lse")}, context);
      });
}

RegisteredOperator selection() {
  return RegisteredOperator(
      {.name = "select_keys",
       .summary = "The best keys of each query, as many as out is wide",
       .inputs = {{"q", "batch, heads, queries, dim", "T", false, small_integer},
                  {"k", "batch, 1, keys, dim", "T", false, small_integer},
                  maybe("head_weights", "batch, heads, queries", "T", small_integer),
                  maybe("k_scale", "batch, 1, keys", "unused"),
                  maybe("q_lens", "batch", "index", a_little_under("queries")),
                  maybe("kv_lens", "batch", "index", a_little_under("keys")),
                  maybe("cu_seqlens_q", "", "unused"),
                  maybe("cu_seqlens_k", "", "unused"),
                  maybe("block_table", "", "unused")},
       .outputs = {{"out", "batch, queries, top_k", "int32"}},
       .attributes = reach_attributes(true)},
      [](const OperatorCall& call, const Context& context) {
        select_keys(call.tensor("q"), call.tensor("k"), batching_of(call), call.tensor("out"),
                    {flag(call, "causal", true), window_of(call), optional(call, "k_scale"),
                     optional(call, "head_weights")},
                    context);
      });
}

RegisteredOperator quantizing() {
  return RegisteredOperator({.name = "quantize_kv",
                             .summary = "Rounds each row to int8, with a float32 scale",
                             .inputs = {{"x", "..., dim"}},
                             .outputs = {{"out", "..., dim", "int8"}, {"scale", "...", "float32"}}},
                            [](const OperatorCall& call, const Context& context) {
                              quantize_kv(call.tensor("x"), call.tensor("out"),
                                          call.tensor("scale"), context);
                            });
}

}  // namespace

Specs paging_specs() {
  const auto backwards = [](Index element, const Lengths& lengths) {
    return static_cast<double>(lengths.at("batch") * lengths.at("pages") - 1 - element);
  };
  return {{"block_table", "batch, pages", "index", false, backwards},
          {"kv_lens", "batch", "index", false, a_little_under("pages", "page")},
          maybe("cu_seqlens_q", "batch + 1", "index", offsets_by("queries"))};
}

Batching batching_of(const OperatorCall& call) {
  return {optional(call, "q_lens"), optional(call, "kv_lens"), optional(call, "cu_seqlens_q"),
          optional(call, "cu_seqlens_k"), optional(call, "block_table")};
}

}  // namespace built_in

Operators attention_operators() {
  using namespace built_in;
  return {dense(), packed(), paged(), append(), merge(), selection(), quantizing()};
}

}  // namespace tilefuse
