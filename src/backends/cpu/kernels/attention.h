// The attention engine: one task's walk over its keys, with an online softmax.
//
// Its parts are apart so that a variant changes one of them:
//   attention_places.h  where a tile's keys and values are;
//   attention_keys.h    how they become operands of a unit;
//   attention_hooks.h   the options, as steps on a tile of scores;
//   attention_panel.h   the arithmetic for many queries, which lie in the vector lanes;
//   attention_few.h     the same for a few queries, with keys in the lanes.
// Both kinds of arithmetic keep, per query, the largest score so far, the sum of exp(score -
// largest) and the values weighted likewise. attention_merge.h joins such states.
#pragma once

#include "backends/cpu/kernels/attention_few.h"
#include "backends/cpu/kernels/attention_panel.h"

namespace tilefuse::TILEFUSE_ISA {

TILEFUSE_INLINE bool is_all_bfloat16(const AttentionProblem& problem) {
  const DType keys = problem.store.k.first.dtype;
  return keys == DType::kBFloat16 && problem.q.first.dtype == keys &&
         (!problem.store.v || problem.store.v.first.dtype == keys);
}

/// Calls `body` with the unit that multiplies the problem's queries and keys.
template <class Body>
TILEFUSE_INLINE void with_unit_for(const AttentionProblem& problem, const Body& body) {
  if (problem.store.k.first.dtype == DType::kInt8) return body(Int16Unit{});
  if (is_all_bfloat16(problem)) return body(BFloat16Unit{});
  return body(FloatUnit{});
}

template <class Queries, class Body>
TILEFUSE_INLINE void for_each_group(const AttentionWork& work, const Body& body) {
  const Range rows = work.task.rows;
  for (Index row = rows.begin; row < rows.end; row += kTileColumns) {
    body(Queries(work, {row, min_of(row + kTileColumns, rows.end)}));
  }
}

/// Tiles end at multiples of their size, and start at one too unless all of the sequence's queries
/// are in one group. So a query's sums do not depend on how the rows were cut into tasks.
template <class Unit, class Body>
TILEFUSE_INLINE void for_each_tile(const AttentionWork& work, const Body& body) {
  const Range keys = work.task.keys;
  const Index size = work.layout.key_tile;
  for (Index key = round_down(keys.begin, size); key < keys.end && keys.size() > 0; key += size) {
    KeyTile<Unit> tile(work, {work.task.few_queries ? max_of(key, keys.begin) : key,
                              min_of(key + size, keys.end)});
    body(tile);
  }
}

/// Adds one tile of keys to the state of one group of queries.
template <class Unit, class Queries>
TILEFUSE_INLINE void attend_to_tile(const AttentionWork& work, const Queries& queries,
                                    KeyTile<Unit>& tile) {
  const Range rows = queries.rows();
  const Range reach = work.problem.shape.keys_of_any(work.task.sequence, rows);
  const Range all = tile.keys();
  if (max_of(reach.begin, all.begin) >= min_of(reach.end, all.end)) return;
  // The causal diagonal and a window's edges are cut here, at the register tile.
  const Range keys{all.begin + round_down(max_of(reach.begin - all.begin, 0), Unit::kPack),
                   min_of(all.begin + round_up(reach.end - all.begin, Unit::kPack), all.end)};
  const typename Queries::Hooks hooks(work, rows, keys, all);
  if (hooks.hides_all()) return;

  const Grid scores = queries.score(tile, hooks);
  // A hidden key has weight 0, and 0 * NaN is NaN: such values go round the product.
  const bool detour = tile.hold_back_non_finite(hooks.hides_some());
  const Grid kept{work.scratch + work.layout.bias, scores.row_stride, scores.item_stride};
  if (detour) scores.copy_to(kept, rows.size(), keys.size());
  const Grid outputs = queries.weigh(tile, hooks);
  if (detour) tile.add_non_finite(kept, outputs, rows.size(), keys);
}

template <class Unit, class Queries>
void attend(const AttentionWork& work) {
  for_each_group<Queries>(work, [](const Queries& queries) { queries.start(); });
  for_each_tile<Unit>(work, [&](KeyTile<Unit>& tile) {
    for_each_group<Queries>(work,
                            [&](const Queries& queries) { attend_to_tile(work, queries, tile); });
  });
  for_each_group<Queries>(work, [](const Queries& queries) { queries.finish(); });
}

inline void attention(const AttentionWork& work) {
  with_unit_for(work.problem, [&]<class Unit>(Unit) {
    work.task.few_queries ? attend<Unit, FewQueries<Unit>>(work)
                          : attend<Unit, QueryPanel<Unit>>(work);
  });
}

}  // namespace tilefuse::TILEFUSE_ISA
