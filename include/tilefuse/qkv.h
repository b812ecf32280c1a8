// Queries, keys and values in one product, which also rotates them and writes them where attention
// reads them.
#pragma once

#include "tilefuse/attention.h"
#include "tilefuse/linear.h"

namespace tilefuse {

struct Affine {
  Weight weight;
  std::optional<Tensor> bias = {};
};

/// Without k and v, q holds all three, one after another.
struct QkvWeights {
  Affine q;
  std::optional<Affine> k = {}, v = {};
};

struct QkvOptions {
  std::optional<Norm> norm = {};  ///< Applied to x first.
  /// As in rope(): rotates q and k. `positions` has x's shape without its last axis.
  std::optional<Tensor> inv_freq = {};
  std::optional<Tensor> positions = {};
  bool interleaved = false;
};

struct QkvShapes {
  Dims q, k, v;
};

/// [tokens, heads, dim] for x of shape [tokens, in]; [batch, heads, tokens, dim] for
/// [batch, tokens, in].
TILEFUSE_API QkvShapes qkv_shapes(const Tensor& x, const QkvWeights& weights, std::int64_t heads,
                                  std::int64_t kv_heads);

/// The outputs have x's type and any strides, so k and v may be views of a contiguous cache.
TILEFUSE_API void qkv(const Tensor& x, const QkvWeights& weights, const Tensor& q,
                      const KeysAndValues& kv, const QkvOptions& options = {},
                      const Context& context = {});

/// A paged cache, as in paged_attention(). The scales are for int8.
struct PagedStore {
  Tensor k, v;
  std::optional<Tensor> k_scale = {}, v_scale = {};
};

/// The shape of qkv_to_cache()'s q.
TILEFUSE_API Dims query_shape(const Tensor& x, const QkvWeights& weights, const PagedStore& cache);

/// For x of shape [tokens, in]. Keys and values go to the last slots of their sequences, so
/// `kv_lens` counts them, and those slots are the default positions.
TILEFUSE_API void qkv_to_cache(const Tensor& x, const QkvWeights& weights, const Tensor& q,
                               const PagedStore& cache, const Batching& batching,
                               const QkvOptions& options = {}, const Context& context = {});

}  // namespace tilefuse
