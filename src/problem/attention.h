// A validated attention call. Query heads that share a key head are folded into one list of rows,
// token by token, so that every key read serves the whole group.
#pragma once

#include "core/random.h"
#include "problem/kv_cache.h"
#include "problem/summation.h"

namespace tilefuse {

/// All that a planner needs to know of an attention problem. If the sequences differ, the lengths
/// are the longest, and `batch` is as many such sequences as would hold all the queries.
struct AttentionShape {
  Index batch = 0;
  Index kv_heads = 0;
  Index group = 1;  ///< Query heads per key head.
  Index q_len = 0;
  Index kv_len = 0;
  Index dim = 0;
  Index value_dim = 0;
  Reach reach = {};
  Index query_tile = 0;  ///< The caller's choice, or 0.
  Index key_tile = 0;
  Summation summation = Summation::kFastest;

  bool operator==(const AttentionShape& other) const = default;

  TILEFUSE_INLINE Sequence whole_sequence(Index index) const {
    return {.batch = index, .q_len = q_len, .kv_len = kv_len, .position = kv_len - q_len};
  }

  /// The keys that at least one of these folded rows sees.
  TILEFUSE_INLINE Range keys_of_any(const Sequence& sequence, Range rows) const {
    return {sequence.visible_keys(rows.begin / group, reach).begin,
            sequence.visible_keys((rows.end - 1) / group, reach).end};
  }

  /// The keys that all of these folded rows see. Its size is negative if they share none.
  TILEFUSE_INLINE Range keys_of_all(const Sequence& sequence, Range rows) const {
    return {sequence.visible_keys((rows.end - 1) / group, reach).begin,
            sequence.visible_keys(rows.begin / group, reach).end};
  }
};

struct AttentionProblem {
  const char* op = "attention";
  AttentionShape shape;
  /// Empty: `shape.batch` sequences, all whole.
  std::span<const Sequence> sequences;
  double scale = 1;
  double softcap = 0;  ///< 0: none.
  Dropout dropout;
  HeadTensor q, out;
  KeyValueStore store;
  HeadTensor mask;                ///< Its width runs over keys.
  HeadTensor slopes, sinks, lse;  ///< Of width 1.
  /// To be done first, once nothing can fail any more.
  const AppendProblem* append = nullptr;

  Index sequence_count() const { return sequences.empty() ? shape.batch : std::ssize(sequences); }
  Sequence sequence(Index index) const {
    return sequences.empty() ? shape.whole_sequence(index) : sequences[index];
  }

  /// The generator's stream for one query; its counter is the key's position.
  TILEFUSE_INLINE std::uint64_t dropout_stream(const Sequence& of, Index head, Index token) const {
    return substream(substream(substream(dropout.seed, of.batch), head), of.first_token + token);
  }
};

/// For each query, the `top_k` keys with the largest sum over heads of weight * relu(q . k).
struct SelectionProblem {
  AttentionProblem scoring;  ///< With one key head, and no values.
  HeadTensor head_weights;   ///< Of width 1. Not given: ones.
  Index top_k = 0;
  HeadTensor out;  ///< Int32, with one head: positions in ascending order, then -1.
};

Cost cost_of(const AttentionProblem& problem);
Cost cost_of(const SelectionProblem& problem);

}  // namespace tilefuse
