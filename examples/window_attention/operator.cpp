// Attention over the last `window` keys, times sigmoid(gate) if there is a gate. In a graph, the
// pattern takes a gate that is written out into the kernel.
#include <tilefuse/plugin.h>

#include <algorithm>
#include <cmath>

TILEFUSE_DECLARE_KERNEL(window_attention);

namespace {

using std::int64_t;
using tilefuse::OperatorCall;

void infer(OperatorCall& call) {
  const int64_t window = call.length("window");
  if (window < 1)
    throw tilefuse::ValueError("window is " + std::to_string(window) + "; expected 1 or more");
}

// A unit is a tile of one head's queries.
tilefuse::Schedule schedule(const OperatorCall& call, const tilefuse::Hardware& hardware) {
  constexpr int64_t kQueries = 48;
  const int64_t heads = call.length("batch") * call.length("heads");
  const int64_t tokens = call.length("tokens");
  const int64_t stride = (call.length("dim") + 15) / 16 * 16;
  const int64_t keys = std::clamp<int64_t>(hardware.caches.l1 / 8 / stride / 16, 1, 4) * 16;
  return {
      .units = heads * ((tokens + kQueries - 1) / kQueries),
      .scratch_floats = 2 * (kQueries + keys) * stride + kQueries * keys,
      .tile = {kQueries, keys, stride},
      .flops = 4 * heads * tokens * std::min(call.length("window"), tokens) * call.length("dim")};
}

void reference(const OperatorCall& call) {
  const int64_t tokens = call.length("tokens");
  const int64_t dim = call.length("dim");
  const double *q = call.values("q"), *k = call.values("k"), *v = call.values("v");
  for (int64_t i = 0; i < call.length("batch") * call.length("heads") * tokens; ++i) {
    const int64_t first = i - std::min(i % tokens, call.length("window") - 1);
    std::vector<double> scores(i + 1 - first);
    for (int64_t j = first; j <= i; ++j) {
      for (int64_t d = 0; d < dim; ++d)
        scores[j - first] += q[i * dim + d] * k[j * dim + d] / std::sqrt(dim);
    }
    const double largest = std::ranges::max(scores);
    double total = 0;
    for (double& score : scores) total += score = std::exp(score - largest);
    for (int64_t d = 0; d < dim; ++d) {
      double& out = call.values("out")[i * dim + d];
      for (int64_t j = first; j <= i; ++j) out += scores[j - first] / total * v[j * dim + d];
      if (call.find("gate") != nullptr) out /= 1 + std::exp(-call.values("gate")[i * dim + d]);
    }
  }
}

}  // namespace

TILEFUSE_PLUGIN {
  constexpr const char* kShape = "batch, heads, tokens, dim";
  return {
      {.name = "window_attention",
       .summary = "Attention over the last keys, the query's own included, with an optional gate",
       .inputs = {{"q", kShape},
                  {"k", kShape},
                  {"v", kShape},
                  {.name = "gate", .shape = kShape, .optional = true}},
       .outputs = {{"out", kShape}},
       .attributes = {{"window", tilefuse::AttributeSpec::kInteger, 128, {1, 7, 50}}},
       .infer = infer,
       .schedule = schedule,
       .kernels = window_attention_kernels,
       .reference = reference,
       .pattern = "mul(window_attention(q, k, v), sigmoid(gate))"}};
}
