// A Llama model, as four operators for each layer. Weights are read where they lie in the file.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>

#include "files.h"

class Llama {
 public:
  Llama(const std::filesystem::path& folder, std::int64_t capacity)
      : config_(checked(read_json(folder / "config.json"))),
        weights_(folder / "model.safetensors"),
        capacity_(capacity) {
    const double theta = config_.value("rope_parameters", config_).value("rope_theta", 1e4);
    for (std::int64_t i = 0; i < dim_; i += 2)
      inv_freq_.push_back(
          static_cast<float>(std::pow(theta, -static_cast<double>(i) / static_cast<double>(dim_))));
    const std::size_t layers = config_.at("num_hidden_layers");
    caches_.resize(2 * layers, std::vector<float>(kv_heads_ * capacity * dim_));
  }

  bool ends_text(int token) const {
    const nlohmann::json ends = config_.value("eos_token_id", nlohmann::json());
    return std::find(ends.begin(), ends.end(), token) != ends.end();
  }

  /// Reads `tokens` after all earlier ones, and returns the likeliest next one.
  int next(const std::vector<int>& tokens) {
    using namespace tilefuse;
    const std::int64_t count = std::ssize(tokens);
    if (count == 0 || length_ + count > capacity_)
      throw std::runtime_error("expected 1 or more tokens, within the capacity");
    const Tensor table = weights_.at("model.embed_tokens.weight");
    const std::int64_t width = table.shape.back();
    std::vector<float> x_memory(count * width), q_memory(count * heads_ * dim_), attended(q_memory);
    std::vector<std::int64_t> positions(count);
    std::iota(positions.begin(), positions.end(), length_);
    for (std::int64_t i = 0; i < count; ++i) look_up(table, tokens[i], &x_memory[i * width]);
    const Tensor x = floats(x_memory, {1, count, width});
    const Tensor q = floats(q_memory, {1, heads_, count, dim_});
    const Tensor by_heads{attended.data(), DType::kFloat32, q.shape, {0, dim_, heads_ * dim_, 1}};

    for (std::size_t layer = 0; layer < caches_.size() / 2; ++layer) {
      const std::string prefix = "model.layers." + std::to_string(layer) + ".";
      const auto weight = [&](const char* name) { return weights_.at(prefix + name + ".weight"); };
      const auto cached = [&](std::int64_t first, std::int64_t size) {
        const auto view = [&](std::vector<float>& cache) {
          return Tensor{&cache[first * dim_],
                        DType::kFloat32,
                        {1, kv_heads_, size, dim_},
                        {0, capacity_ * dim_, dim_, 1}};
        };
        return KeysAndValues{view(caches_[2 * layer]), view(caches_[2 * layer + 1])};
      };
      qkv(x,
          {{weight("self_attn.q_proj")},
           Affine{weight("self_attn.k_proj")},
           Affine{weight("self_attn.v_proj")}},
          q, cached(length_, count),
          {.norm = norm(prefix + "input_layernorm"),
           .inv_freq = floats(inv_freq_, {dim_ / 2}),
           .positions = Tensor::dense(positions.data(), DType::kInt64, {1, count})});
      const auto [k, v] = cached(0, length_ + count);
      attention(q, k, v, by_heads, {.causal = true});
      linear(floats(attended, {1, count, heads_ * dim_}), weight("self_attn.o_proj"), x,
             {.residual = x});
      const std::vector<float> before(x_memory.begin(), x_memory.end());
      ffn(floats(before, x.shape), weight("mlp.up_proj"), weight("mlp.down_proj"), x,
          {.gate = weight("mlp.gate_proj"),
           .residual = x,
           .norm = norm(prefix + "post_attention_layernorm")});
    }
    length_ += count;

    const Tensor head = weights_.has("lm_head.weight") ? weights_.at("lm_head.weight") : table;
    std::vector<float> logits(head.shape[0]);
    linear(Tensor::dense(&x_memory[(count - 1) * width], DType::kFloat32, {width}), head,
           floats(logits, {head.shape[0]}), {.norm = norm("model.norm")});
    return static_cast<int>(std::ranges::max_element(logits) - logits.begin());
  }

 private:
  static nlohmann::json checked(nlohmann::json config) {
    const bool is_scaled =
        !config.value("rope_scaling", nlohmann::json()).is_null() ||
        config.value("rope_parameters", config).value("rope_type", "default") != "default";
    if (config.value("model_type", "") != "llama" || config.value("hidden_act", "silu") != "silu" ||
        is_scaled || config.value("attention_bias", false) || config.value("mlp_bias", false))
      throw std::runtime_error(
          "config.json is of another model; expected a Llama with SiLU, no biases and no rope "
          "scaling");
    return config;
  }

  static tilefuse::Tensor floats(const std::vector<float>& memory, const tilefuse::Dims& shape) {
    return tilefuse::Tensor::dense(memory.data(), tilefuse::DType::kFloat32, shape);
  }

  tilefuse::Norm norm(const std::string& name) const {
    return {.weight = weights_.at(name + ".weight"), .eps = config_.at("rms_norm_eps")};
  }

  /// A product with the number 1 turns a row of any type into float32.
  static void look_up(const tilefuse::Tensor& table, int token, float* row) {
    using namespace tilefuse;
    if (token < 0 || token >= table.shape[0])
      throw std::runtime_error("a token is not in the model's vocabulary");
    const std::int64_t width = table.shape.back();
    const auto* const first =
        static_cast<const char*>(table.data) + token * width * dtype_size(table.dtype);
    linear(floats({1}, {1}), Tensor::dense(first, table.dtype, {width, 1}),
           Tensor::dense(row, DType::kFloat32, {width}));
  }

  const nlohmann::json config_;
  const Checkpoint weights_;
  const std::int64_t capacity_;
  const std::int64_t heads_ = config_.at("num_attention_heads");
  const std::int64_t kv_heads_ = config_.value("num_key_value_heads", heads_);
  const std::int64_t dim_ = weights_.at("model.layers.0.self_attn.q_proj.weight").shape[0] /
                            std::max<std::int64_t>(heads_, 1);
  std::vector<float> inv_freq_;
  std::vector<std::vector<float>> caches_;
  std::int64_t length_ = 0;
};
