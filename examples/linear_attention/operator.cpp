// Causal linear attention (Katharopoulos et al., 2020). With f(x) = elu(x) + 1:
//
//   out[i] = sum over j <= i of (f(q[i]) . f(k[j])) v[j], over the sum of those weights + eps
//
// All earlier keys fold into one [dim, value_dim] state, so time is linear in the tokens.
#include <tilefuse/plugin.h>

#include <algorithm>
#include <cmath>

TILEFUSE_DECLARE_KERNEL(linear_attention);

namespace {

using std::int64_t;
using tilefuse::OperatorCall;

int64_t padded(int64_t count) { return (count + 15) / 16 * 16; }

// A unit is one head, in chunks of tokens. Work within a chunk grows with its square, and short
// chunks load the state more often, so a chunk is at most 32 tokens that fit the first cache.
tilefuse::Schedule schedule(const OperatorCall& call, const tilefuse::Hardware& hardware) {
  const int64_t heads = call.length("batch") * call.length("heads");
  const int64_t dim = padded(call.length("dim"));
  const int64_t width = padded(call.length("value_dim") + 1);
  const int64_t chunk = std::clamp<int64_t>(hardware.caches.l1 / 4 / (dim + width) / 16, 1, 2) * 16;
  return {
      .units = heads,
      .scratch_floats = dim * width + chunk * (3 * dim + 2 * width + chunk),
      .tile = {chunk, dim, width},
      .flops = 4 * heads * call.length("tokens") * call.length("dim") * call.length("value_dim")};
}

void reference(const OperatorCall& call) {
  const int64_t tokens = call.length("tokens");
  const int64_t dim = call.length("dim");
  const int64_t width = call.length("value_dim");
  const double *q = call.values("q"), *k = call.values("k"), *v = call.values("v");
  const auto feature = [](double x) { return x > 0 ? x + 1 : std::exp(x); };
  for (int64_t i = 0; i < call.length("batch") * call.length("heads") * tokens; ++i) {
    double* const out = call.values("out") + i * width;
    double total = call.number("eps");
    for (int64_t j = i - i % tokens; j <= i; ++j) {
      double weight = 0;
      for (int64_t d = 0; d < dim; ++d) weight += feature(q[i * dim + d]) * feature(k[j * dim + d]);
      for (int64_t d = 0; d < width; ++d) out[d] += weight * v[j * width + d];
      total += weight;
    }
    for (int64_t d = 0; d < width; ++d) out[d] /= total;
  }
}

}  // namespace

TILEFUSE_PLUGIN {
  return {{.name = "linear_attention",
           .summary = "Causal linear attention, with elu + 1 as its features",
           .inputs = {{"q", "batch, heads, tokens, dim"},
                      {"k", "batch, heads, tokens, dim"},
                      {"v", "batch, heads, tokens, value_dim"}},
           .outputs = {{"out", "batch, heads, tokens, value_dim"}},
           .attributes = {{.name = "eps", .fallback = 1e-6, .examples = 0.5}},
           .schedule = schedule,
           .kernels = linear_attention_kernels,
           .reference = reference}};
}
