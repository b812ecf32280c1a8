// Attention over a dense batch, packed sequences or a paged cache. All three take every option.
//
// Query i of a sequence stands at position i + kv_len - q_len. Its score for a key is scale * q.k,
// then soft-capped, then less the ALiBi term, then masked. A query that sees no key gives zeros;
// a key that a query does not see never affects it, even if it holds NaN.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "tilefuse/context.h"
#include "tilefuse/kv_cache.h"
#include "tilefuse/tensor.h"

namespace tilefuse {

/// How far a query sees to each side of its position, inclusive. Not given: without bound.
struct Window {
  std::optional<std::int64_t> left = {};
  std::optional<std::int64_t> right = {};
};

/// Not given: the planner's choice.
struct AttentionTiles {
  std::optional<std::int64_t> queries = {};
  std::optional<std::int64_t> keys = {};
};

struct AttentionOptions {
  /// A query sees no key past its position.
  bool causal = false;
  /// Default: dim ** -0.5.
  std::optional<double> scale = {};
  Window window = {};
  /// Boolean (true keeps) or additive; broadcast to [batch, heads, q, kv], where q and kv count
  /// within a sequence.
  std::optional<Tensor> mask = {};
  /// [heads] or [batch, heads]; slope * |distance| is subtracted.
  std::optional<Tensor> alibi_slopes = {};
  /// score = softcap * tanh(score / softcap)
  std::optional<double> softcap = {};
  /// [heads]: one more logit in each denominator.
  std::optional<Tensor> sinks = {};
  /// What is dropped depends only on the seed and on (sequence, head, query, key).
  double dropout_p = 0;
  std::uint64_t dropout_seed = 0;
  /// As in rope(): rotates q, and k or k_new, at their positions. A paged cache holds rotated keys.
  std::optional<Tensor> rope_inv_freq = {};
  bool rope_interleaved = false;
  /// For int8 keys and values: float32, of their shape without dim. See quantize_kv().
  std::optional<Tensor> k_scale = {};
  std::optional<Tensor> v_scale = {};
  /// The only keys that each query may see: [batch, q, count] for a dense batch, and otherwise
  /// [tokens, count]. Distinct positions in any order; -1 is no key. See select_keys().
  std::optional<Tensor> key_indices = {};
  /// Tiles that do not fit a core's L2 cache are refused.
  AttentionTiles tiles = {};
  /// Output, float32, of out's shape without dim: the natural log of the softmax denominator.
  std::optional<Tensor> lse = {};
};

/// How the tokens of q and k divide into sequences. All are int32 or int64.
///
///   dense   q and k are [batch, heads, tokens, dim]; optionally q_lens and kv_lens
///   packed  q and k are [tokens, heads, dim]; cu_seqlens_q and cu_seqlens_k
///   paged   q is [tokens, heads, dim] and k [pages, heads, page_size, dim]; block_table and
///           kv_lens, and cu_seqlens_q unless each sequence has one query
struct Batching {
  std::optional<Tensor> q_lens = {};        ///< [batch]
  std::optional<Tensor> kv_lens = {};       ///< [batch]
  std::optional<Tensor> cu_seqlens_q = {};  ///< [batch + 1]: 0, then where each sequence ends.
  std::optional<Tensor> cu_seqlens_k = {};
  std::optional<Tensor> block_table = {};  ///< [batch, pages of a sequence]
};

/// The shape of `out`, which is q's with v's dim. The operator itself checks the rest.
TILEFUSE_API Dims attention_shape(const Tensor& q, const Tensor& v);

/// On [batch, heads, tokens, dim] tensors. Query heads are a multiple of key heads, and v may have
/// its own dim.
TILEFUSE_API void attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
                            const AttentionOptions& options = {}, const Context& context = {});

/// On a dense or packed batch. Rows of q that belong to no sequence give zeros.
TILEFUSE_API void attention(const Tensor& q, const Tensor& k, const Tensor& v,
                            const Batching& batching, const Tensor& out,
                            const AttentionOptions& options = {}, const Context& context = {});

/// On a paged cache. `fresh` has a key and a value for each token of q. They are written to the
/// last slots of their sequences first, so `kv_lens` counts them.
TILEFUSE_API void paged_attention(const Tensor& q, const KeysAndValues& cache,
                                  const std::optional<KeysAndValues>& fresh,
                                  const Batching& batching, const Tensor& out,
                                  const AttentionOptions& options = {},
                                  const Context& context = {});

/// The write that paged_attention() does, on its own and for one tensor: `fresh` stands in the
/// place of q, and `scale` is for an int8 cache.
TILEFUSE_API void append_to_cache(const Tensor& fresh, const Tensor& cache,
                                  const Batching& batching, const std::optional<Tensor>& scale = {},
                                  const Context& context = {});

/// `out` is [..., dim], and `lse` float32 [...].
struct AttentionResult {
  Tensor out, lse;
};

/// From attention over separate sets of keys, attention over them all. `merged` may be one of the
/// parts. A part whose lse is -inf is ignored.
TILEFUSE_API void merge_attention(std::span<const AttentionResult> parts,
                                  const AttentionResult& merged, const Context& context = {});

struct SelectOptions {
  bool causal = true;
  Window window = {};
  std::optional<Tensor> k_scale = {};       ///< For int8 keys.
  std::optional<Tensor> head_weights = {};  ///< Of q's shape without dim. Default: ones.
};

/// The shape of select_keys()'s result.
TILEFUSE_API Dims selection_shape(const Tensor& q, std::int64_t top_k);

/// The indexer of sparse attention. Ranks the keys that each query sees by the sum over its heads
/// of head_weight * relu(q.k), where k has one head, and writes the positions of the best as int32
/// `key_indices`: ascending, then -1 if there are too few. Ties go to the lower position.
TILEFUSE_API void select_keys(const Tensor& q, const Tensor& k, const Batching& batching,
                              const Tensor& key_indices, const SelectOptions& options = {},
                              const Context& context = {});

}  // namespace tilefuse
