#include <cmath>

#include "ops/attention_backward.h"
#include "ops/training.h"
#include "support.h"

namespace tilefuse::test {
namespace {

Result gradient_of(const Array& array) {
  return {array.tensor().dtype, array.tensor().shape, 2 * tolerance(array.tensor().dtype)};
}

void copy(const Array& from, const Array& to) {
  Index element = 0;
  for (const double value : from.values()) to.set(element++, value);
}

/// The operator writes only dense memory, and the test's outputs have any layout.
void expect_attention_gradients(Random& random, const Array& q, const Array& k, const Array& v,
                                AttentionOptions options, const Batching& batching = {}) {
  const Tensor& queries = q;
  const Array out(queries.dtype, attention_shape(q, v));
  const Array lse(DType::kFloat32, {queries.shape[0], queries.shape[1], queries.shape[2]});
  options.lse = lse;
  attention(q, k, v, batching, out, options, {.backend = &find_backend("reference")});
  const Array d_out = random.array(queries.dtype, out.tensor().shape);
  const Array d_lse = random.array(DType::kFloat32, lse.tensor().shape);
  std::vector<Result> results{gradient_of(q), gradient_of(k), gradient_of(v)};
  const bool mask_counts = options.mask && options.mask->dtype != DType::kBool;
  if (mask_counts) results.push_back({DType::kFloat32, options.mask->shape, 1e-4});
  if (options.sinks) results.push_back({DType::kFloat32, options.sinks->shape, 1e-4});
  expect_conformance(random, results,
                     [&](const std::vector<Array>& outputs, const Context& context) {
                       std::vector<Array> dense;
                       dense.reserve(results.size());
                       for (const Result& result : results)
                         dense.emplace_back(result.dtype, result.shape);
                       AttentionGradients gradients{d_out, d_lse, dense[0], dense[1], dense[2]};
                       if (mask_counts) gradients.d_mask = dense[3];
                       if (options.sinks) gradients.d_sinks = dense.back();
                       attention_backward(q, {k, v}, batching, out, options, gradients, context);
                       for (std::size_t i = 0; i < dense.size(); ++i) copy(dense[i], outputs[i]);
                     });
}

TEST(Gradients, OfRandomAttentionMatchTheReference) {
  for (int seed = 0; seed < 100; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const DType dtype = random.float_type();
    const Index batch = random.between(1, 2);
    const Index kv_heads = random.between(1, 2);
    const Index heads = kv_heads * random.pick({1, 1, 2, 3});
    const Index queries =
        random.pick<Index>({0, 1, 2, random.between(3, 90), random.between(3, 90)});
    const Index keys = random.one_in(10) ? 0 : random.between(1, 150);
    const Index dim = random.pick<Index>({16, 32, 80, random.between(0, 40)});
    const Index value_dim = random.one_in(3) ? random.between(0, 50) : dim;
    const auto or_one = [&](Index size) { return random.one_in(2) ? size : 1; };
    const Array mask = random.array(random.one_in(3) ? DType::kBool : random.float_type(),
                                    {or_one(batch), or_one(heads), or_one(queries), keys});
    const Array sinks = random.array(DType::kFloat32, {heads});
    const Array lengths(DType::kInt32, {batch});
    for (Index i = 0; i < batch; ++i) lengths.set(i, static_cast<double>(random.between(0, keys)));
    AttentionOptions options{.causal = random.one_in(2), .dropout_seed = 7};
    if (random.one_in(2)) options.mask = mask;
    if (random.one_in(3)) options.sinks = sinks;
    if (random.one_in(3)) options.softcap = 2;
    if (random.one_in(3)) options.window.left = random.between(0, 40);
    if (random.one_in(3)) options.dropout_p = 0.25;
    Batching batching;
    if (random.one_in(3)) batching.kv_lens = lengths;
    expect_attention_gradients(random, random.array(dtype, {batch, heads, queries, dim}),
                               random.array(dtype, {batch, kv_heads, keys, dim}),
                               random.array(dtype, {batch, kv_heads, keys, value_dim}), options,
                               batching);
  }
}

TEST(Gradients, OfRandomNormsMatchTheReference) {
  for (int seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const DType dtype = random.float_type();
    const Index width = random.pick<Index>({64, 576, 0, random.between(3, 200)});
    const Dims shape{random.between(1, 3), random.between(0, 20), width};
    const Array x = random.array(dtype, shape, 3);
    const Array residual = random.array(dtype, shape);
    const Array weight = random.array(random.float_type(), {width});
    const Array d_out = random.array(dtype, shape);
    const Array d_sum = random.array(dtype, shape);
    const Norm norm{random.one_in(2), weight, {}, 1e-5};
    const Dropout dropout{random.pick({0.0, 0.3}), 5};
    const Result both{DType::kFloat32, {2, width}, 2e-5};
    expect_conformance(random, {gradient_of(x), both, gradient_of(x), gradient_of(x), both},
                       [&](const std::vector<Array>& out, const Context& context) {
                         norm_backward({norm, x}, {d_out, {}, out[0], {}, out[1]}, context);
                         norm_backward({norm, x, residual, dropout},
                                       {d_out, d_sum, out[2], out[3], out[4]}, context);
                       });
  }
}

TEST(Gradients, OfRandomActivationsMatchTheReference) {
  for (int seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const DType dtype = random.float_type();
    const Dims shape{random.between(0, 9), random.pick<Index>({1100, random.between(0, 90)})};
    const Array x = random.array(dtype, shape, random.pick({1.0, 4.0, 300.0}));
    const Array factor = random.array(dtype, shape);
    const Array d_out = random.array(dtype, shape);
    const Activating plain{random.pick({Activation::kNone, Activation::kRelu, Activation::kGelu,
                                        Activation::kGeluTanh, Activation::kSilu}),
                           x};
    const Activating gated{plain.activation, x, factor, {random.pick({0.0, 0.3}), 5}};
    expect_conformance(random, std::vector(5, gradient_of(x)),
                       [&](const std::vector<Array>& out, const Context& context) {
                         activate(plain, out[0], context);
                         activate(gated, out[1], context);
                         activate_backward(plain, d_out, out[2], {}, context);
                         activate_backward(gated, d_out, out[3], out[4], context);
                       });
  }
}

TEST(Gradients, OfRandomLossesMatchTheReference) {
  for (int seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Index rows = random.between(0, 9);
    const Index classes = random.pick<Index>({2500, random.between(1, 90)});
    const Array logits = random.array(random.float_type(), {rows, classes}, 3);
    const Array d_losses = random.array(DType::kFloat32, {rows});
    const Array labels(DType::kInt64, {rows}, random.layout());
    for (Index i = 0; i < rows; ++i)
      labels.set(i, random.one_in(4) ? -1 : static_cast<double>(random.between(0, classes - 1)));
    const Result per_row{DType::kFloat32, {rows}, 1e-5};
    expect_conformance(random, {per_row, per_row, gradient_of(logits)},
                       [&](const std::vector<Array>& out, const Context& context) {
                         cross_entropy(logits, labels, {out[0], out[1]}, {}, context);
                         cross_entropy(logits, labels, {d_losses, out[1]}, out[2], context);
                       });
  }
}

TEST(Gradients, OfAWeightReadATransposedX) {
  for (int seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const DType dtype = random.float_type();
    const Index tokens = random.between(2, 150);
    const Index outputs = random.between(2, 300);
    const Index inputs = random.between(1, 40);
    const Array d_out(dtype, {outputs, tokens}, Layout::kColumnMajor);
    const Array x(dtype, {inputs, tokens}, Layout::kColumnMajor);
    copy(random.array(dtype, {outputs, tokens}), d_out);
    copy(random.array(dtype, {inputs, tokens}), x);
    expect_conformance(random, {{dtype, {outputs, inputs}, tolerance(dtype)}},
                       [&](const std::vector<Array>& out, const Context& context) {
                         linear(d_out.tensor(), x.tensor(), out[0], {}, context);
                       });
  }
}

}  // namespace
}  // namespace tilefuse::test
