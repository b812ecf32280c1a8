// The gradients of attention, for a run of queries against a run of keys. Scores are made again as
// in attention_panel.h, with the same hooks, and become weights by the saved log-sum-exp:
//
//   d_score = weight * (d_out . v - delta)     dq += d_score k
//   dk += d_score q                            dv += weight d_out
#pragma once

#include "backends/cpu/kernels/attention_backward_operands.h"

namespace tilefuse::TILEFUSE_ISA {

static_assert(kBackwardGroup % kTileColumns == 0);

TILEFUSE_INLINE bool is_huge(float lse) { return __builtin_fabsf(lse) > 256 && lse != -kInfinity; }

/// One tile of queries. Transposed, they and d_out lie where the forward pass has its queries and
/// outputs; the lse and delta lie in its maxima and sums, and the correction in its factors.
template <class Unit>
class BackwardTile {
 public:
  /// `rows` count within `sequence`, whose first is the unit's `first_row`.
  BackwardTile(const BackwardWork& backward, const Sequence& sequence, Index first_row, Range rows,
               Range keys)
      : backward_(backward),
        layout_(backward.layout),
        shape_(backward.problem.forward.shape),
        first_row_(first_row),
        work_{backward.problem.forward,
              layout_.forward,
              {.sequence = sequence, .kv_head = backward.unit.kv_head, .rows = rows, .keys = keys},
              backward.scratch,
              nullptr},
        scores_(at(layout_.forward.scores)) {
    for_each_panel(rows, [&](Range panel) { stage(panel); });
  }

  void add_gradients() const {
    const Range rows = work_.task.rows;
    for_each_tile<Unit>(work_, [&](KeyTile<Unit>& tile) {
      finite_keys<Unit>(tile.staged_keys(), tile.keys().size(), shape_.dim,
                        layout_.forward.key_stride, at(layout_.finite_keys));
      for (Index row = rows.begin; row < rows.end; row += kBackwardGroup)
        add_group({row, min_of(row + kBackwardGroup, rows.end)}, tile);
    });
    for_each_panel(rows, [&](Range panel) { flush_dq(panel); });
  }

  /// Beside a mask of -1e9 on a whole row, the log of the sum is lost. This finds the sum again.
  void correct_weights() const {
    const Range rows = work_.task.rows;
    fill(at(layout_.forward.sums), round_up(rows.size(), kTileColumns), 0);
    for_each_tile<Unit>(work_, [&](KeyTile<Unit>& tile) {
      for_each_panel(rows, [&](Range panel) {
        const Range keys = reach_of(panel, tile);
        if (keys.size() <= 0) return;
        const Hooks hooks(work_, panel, keys, tile.keys());
        if (hooks.hides_all()) return;
        make_weights(panel, tile, hooks);
        float* const sums = per_row(layout_.forward.sums, panel);
        for (Index i = 0; i < keys.size() * kTileColumns; i += kLanes)
          store(sums + i % kTileColumns, load(sums + i % kTileColumns) + load(scores_ + i));
      });
    });
    const AttentionProblem& problem = work_.problem;
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Query query(work_, row);
      const float lse = query.number_in(problem.lse, work_.task.sequence);
      float sum = at(layout_.forward.sums)[row - rows.begin];
      if (problem.sinks)
        sum += __builtin_expf(query.number_in(problem.sinks, work_.task.sequence) - lse);
      if (is_huge(lse) && sum > 0) notes(row).correction = 1 / sum;
    }
  }

 private:
  using Hooks = ScoreHooks<QueriesInLanes>;
  static constexpr bool kPairs = Unit::kPack == 2;

  static Index words_of(Index elements) { return ceil_div(elements, Unit::kPack); }
  /// Pairs hold the queries as they are; otherwise they are staged with it.
  float late_scale() const { return kPairs ? static_cast<float>(work_.problem.scale) : 1; }

  float* at(Index offset) const { return backward_.scratch + offset; }
  float* per_row(Index offset, Range rows, Index floats = 1) const {
    return row_scratch(work_, offset, rows, floats);
  }
  RowNotes& notes(Index row) const {
    return reinterpret_cast<RowNotes*>(backward_.sums + backward_.unit.row_notes)[first_row_ + row];
  }

  template <class Body>
  TILEFUSE_INLINE static void for_each_panel(Range rows, const Body& body) {
    for (Index row = rows.begin; row < rows.end; row += kTileColumns)
      body(Range{row, min_of(row + kTileColumns, rows.end)});
  }

  /// Its size is not positive if there are none.
  Range reach_of(Range rows, const KeyTile<Unit>& tile) const {
    const Range reach = shape_.keys_of_any(work_.task.sequence, rows);
    return {max_of(max_of(reach.begin, tile.keys().begin), work_.task.keys.begin),
            min_of(reach.end, tile.keys().end)};
  }

  /// Of the rows that the keys' gradients sum.
  float* summed_rows(Index offset, Range rows, Index stride) const {
    return at(offset) + (rows.begin - work_.task.rows.begin) / Unit::kPack * stride;
  }

  template <class As>
  void load_rows(Range panel, float* q, float* d_out) const {
    const Sequence& sequence = work_.task.sequence;
    fill(q, kTileColumns * layout_.dim_stride, 0);
    fill(d_out, kTileColumns * layout_.value_stride, 0);
    for (Index lane = 0; lane < kTileColumns; ++lane) {
      const Query query(work_, min_of(panel.begin + lane, panel.end - 1));
      if constexpr (kPairs) {
        As::stage(query.in(work_.problem.q, sequence), shape_.dim, q + lane * layout_.dim_stride);
      } else {
        load_query<Unit>(work_, query, q + lane * layout_.dim_stride);
      }
      // A query that sees no key passes nothing on, not even NaN.
      if (query.number_in(work_.problem.lse, sequence) == -kInfinity) continue;
      As::stage(query.in(backward_.problem.d_out, sequence), shape_.value_dim,
                d_out + lane * layout_.value_stride);
    }
  }

  void stage(Range panel) const {
    const AttentionScratch& forward = layout_.forward;
    for (Index lane = 0; lane < kTileColumns; ++lane) {
      const Index row = min_of(panel.begin + lane, panel.end - 1);
      const Query query(work_, row);
      const float lse = query.number_in(work_.problem.lse, work_.task.sequence);
      describe_query(work_, panel.begin + lane, query);
      per_row(forward.maxima, panel)[lane] = lse == -kInfinity ? 0 : lse;
      per_row(forward.sums, panel)[lane] = notes(row).delta;
      per_row(forward.factors, panel)[lane] = notes(row).correction;
    }
    float* const q = summed_rows(layout_.query_rows, panel, layout_.dim_stride);
    float* const d_out = summed_rows(layout_.d_out_rows, panel, layout_.value_stride);
    load_rows<Unit>(panel, q, d_out);
    transpose(q, layout_.dim_stride, kTileColumns, words_of(shape_.dim),
              per_row(forward.queries, panel, forward.query_stride), kTileColumns);
    transpose(d_out, layout_.value_stride, kTileColumns, words_of(shape_.value_dim),
              per_row(forward.outputs, panel, forward.output_stride), kTileColumns);
    if constexpr (kPairs) load_rows<FloatUnit>(panel, q, d_out);
    for (Index i = 0; i < kTileColumns * layout_.dim_stride; i += kLanes)
      store(q + i, finite_or_zero<FloatUnit>(load(q + i)));
    if constexpr (kPairs) {
      pair_query_rows<Unit>(q, layout_.dim_stride);
      pair_query_rows<Unit>(d_out, layout_.value_stride);
    }
    fill(per_row(layout_.dq, panel, forward.query_stride), kTileColumns * forward.query_stride, 0);
  }

  /// results[key][lane] = rows[key] . transposed[lane] * scale
  template <int kRows>
  [[gnu::noinline]] static void dot_tiles(Scalars rows, const float* transposed, Index depth,
                                          Range keys, float scale, float* results) {
    for (Index key = keys.begin; key < keys.end; key += kRows) {
      Tile<Unit, kRows, kTileVectors> tile;
      add_outer_products<Float32>(tile, {rows.data + key * rows.row_stride, rows.row_stride, 1},
                                  as_panels(transposed), depth, [] {});
      float* const first = results + key * kTileColumns;
      tile.for_each([=](Index r, Index lane, Vec sum) {
        store(first + r * kTileColumns + lane, kPairs ? sum * scale : sum);
      });
    }
  }

  static void dots(const float* rows, Index stride, const float* transposed, Index depth,
                   Range keys, float scale, float* results) {
    for_each_height<kTileRows>(keys.size(), [&](auto height, Range part) {
      dot_tiles<height.value>({rows + keys.begin * stride, stride, 1}, transposed, words_of(depth),
                              part, scale, results);
    });
  }

  [[gnu::flatten, gnu::noinline]] void note_slopes_of_cap(Index keys) const {
    const auto inverse = static_cast<float>(1 / work_.problem.softcap);
    float* const slopes = at(layout_.slopes_of_cap);
    std::memcpy(slopes, scores_, keys * kTileColumns * kFloatBytes);
    map_vectors(slopes, keys * kTileVectors, kLanes, [=](const auto& scores) {
      const auto tangent = scaled_tanh(scores * inverse, 1);
      return 1.0F - tangent * tangent;
    });
  }

  [[gnu::flatten, gnu::noinline]] void exponentiate(Range panel, Index keys) const {
    for (Index lane = 0; lane < kTileColumns; lane += kLanes) {
      const Vec lse = load(per_row(layout_.forward.maxima, panel) + lane);
      const Vec correction = load(per_row(layout_.forward.factors, panel) + lane);
      // Another kernel may have made the lse, so a score can lie above it by its rounding.
      map_vectors(
          scores_ + lane, keys,
          kTileColumns, [=](const auto& scores) __attribute__((always_inline)) {
            return exp_nonpositive((scores - lse).at_most(60)) * correction;
          });
    }
  }

  void make_weights(Range panel, KeyTile<Unit>& tile, const Hooks& hooks) const {
    const AttentionScratch& forward = layout_.forward;
    dots(tile.staged_keys(), forward.key_stride,
         per_row(forward.queries, panel, forward.query_stride), shape_.dim, hooks.keys(),
         late_scale(), scores_);
    if (work_.problem.softcap != 0) note_slopes_of_cap(hooks.keys().size());
    hooks.before_softmax();
    exponentiate(panel, hooks.keys().size());
  }

  /// A panel's part of the group's weights and d_scores, which lie [key][kBackwardStride queries].
  struct Part {
    float* weights;
    float* d_scores;

    Part from(Index key) const {
      return {weights + key * kBackwardStride, d_scores + key * kBackwardStride};
    }
    void clear(Index keys) const {
      for (Index key = 0; key < keys; ++key) {
        fill(from(key).weights, kTileColumns, 0);
        fill(from(key).d_scores, kTileColumns, 0);
      }
    }
  };

  /// Calls `body(place in a panel, place in a group, lane)` for each vector of a panel's `keys`.
  template <class Body>
  TILEFUSE_INLINE static void for_each_vector(Index keys, const Body& body) {
    for (Index key = 0; key < keys; ++key) {
      TILEFUSE_UNROLL
      for (Index lane = 0; lane < kTileColumns; lane += kLanes)
        body(key * kTileColumns + lane, key * kBackwardStride + lane, lane);
    }
  }

  /// From the weights in the scores, and d_out . v in `products`. The part gets the weights that
  /// dropout keeps.
  [[gnu::noinline]] void make_d_scores(Range panel, const Hooks& hooks, const float* products,
                                       Part part) const {
    const Index keys = hooks.keys().size();
    const float* const scores = scores_;
    const auto deltas = Bundle<kTileVectors>::at(per_row(layout_.forward.sums, panel));
    const auto put = [=](Index i, Index place, Index lane, Vec weight) {
      const Vec kept = load(scores + i);
      const Vec d_score =
          multiply_add(kept, load(products + i), -weight * deltas[static_cast<int>(lane / kLanes)]);
      store(part.d_scores + place, weight == 0 ? Vec{} : d_score);
      store(part.weights + place, kept);
    };
    if (!work_.problem.dropout)
      return for_each_vector(
          keys, [=](Index i, Index place, Index lane) { put(i, place, lane, load(scores + i)); });
    for_each_vector(keys, [=](Index i, Index place, Index /*lane*/) {
      store(part.weights + place, load(scores + i));
    });
    hooks.after_softmax();
    for_each_vector(keys, [=](Index i, Index place, Index lane) {
      put(i, place, lane, load(part.weights + place));
    });
  }

  /// To the mask and the slopes, which are added to a score after its cap.
  [[gnu::noinline]] void pass_to_biases(Range panel, Range keys, const float* d_scores) const {
    const Sequence& sequence = work_.task.sequence;
    const HeadTensor& d_mask = backward_.problem.d_mask;
    for (Index lane = 0; lane < panel.size(); ++lane) {
      const Query query(work_, panel.begin + lane);
      const Span mask =
          d_mask ? d_mask.row(sequence.batch, query.head, sequence.first_token + query.token)
                 : Span{};
      float d_slope = 0;
      for (Index key = keys.begin; key < keys.end; ++key) {
        const float d_score = d_scores[(key - keys.begin) * kBackwardStride + lane];
        const Index position = sequence.position_of(key);
        const Index ahead = position - sequence.position - query.token;
        d_slope -= d_score * static_cast<float>(max_of(ahead, -ahead));
        if (d_mask)
          store_unaligned(mask.at(position), load_unaligned<float>(mask.at(position)) + d_score);
      }
      notes(panel.begin + lane).d_slope += d_slope;
    }
  }

  template <int kRows>
  [[gnu::noinline]] static void dq_tiles(Scalars k, Panels factors, Index keys, Range elements,
                                         float* dq) {
    for (Index first = elements.begin; first < elements.end; first += kRows) {
      Tile<Unit, kRows, kTileVectors> tile;
      add_outer_products<Float32>(tile, {k.data + first, 1, k.depth_stride}, factors, keys, [] {});
      float* const totals = dq + first * kTileColumns;
      tile.for_each([=](Index r, Index lane, Vec sum) {
        float* const total = totals + r * kTileColumns + lane;
        store(total, load(total) + sum);
      });
    }
  }

  /// Fills the panel's part for the keys `all`, and adds to dq.
  void add_panel(Range panel, Range all, KeyTile<Unit>& tile, Part whole) const {
    const AttentionScratch& forward = layout_.forward;
    const Range keys = reach_of(panel, tile);
    if (keys.size() <= 0) return whole.clear(all.size());
    const Hooks hooks(work_, panel, keys, tile.keys());
    if (hooks.hides_all()) return whole.clear(all.size());
    whole.clear(keys.begin - all.begin);
    whole.from(keys.end - all.begin).clear(all.end - keys.end);

    const Part part = whole.from(keys.begin - all.begin);
    make_weights(panel, tile, hooks);
    dots(tile.staged_value_rows(), forward.value_stride,
         per_row(forward.outputs, panel, forward.output_stride), shape_.value_dim, hooks.keys(), 1,
         at(layout_.products));
    make_d_scores(panel, hooks, at(layout_.products), part);
    if (backward_.problem.d_mask || backward_.problem.d_slopes)
      pass_to_biases(panel, keys, part.d_scores);
    if (work_.problem.softcap != 0) {
      const float* const slopes = at(layout_.slopes_of_cap);
      for_each_vector(keys.size(), [=](Index i, Index place, Index /*lane*/) {
        const Vec d_score = load(part.d_scores + place);
        store(part.d_scores + place, d_score == 0 ? d_score : d_score * load(slopes + i));
      });
    }
    add_dq(panel, hooks.keys(), part.d_scores);
  }

  /// `keys` count within the tile.
  void add_dq(Range panel, Range keys, const float* d_scores) const {
    const Index stride = layout_.forward.key_stride;
    const Index first = round_down(keys.begin, Unit::kPack);
    const Scalars k{at(layout_.finite_keys) + first * stride, 1, Unit::kPack * stride};
    Panels factors{reinterpret_cast<const std::byte*>(d_scores), kCacheLine,
                   kBackwardStride * kFloatBytes};
    if constexpr (kPairs) {
      pair_keys<Unit>(d_scores, keys, at(layout_.products));
      factors = as_panels(at(layout_.products));
    }
    for_each_height<kTileRows>(shape_.dim, [&](auto height, Range elements) {
      dq_tiles<height.value>(k, factors, words_of(keys.end - first), elements,
                             per_row(layout_.dq, panel, layout_.forward.query_stride));
    });
  }

  /// totals[key] += the sum over a group's queries of factors[key][query] * rows[query]
  struct KeySums {
    const float* factors;
    const float* rows;
    Index queries, width, stride;
    float* totals;
  };

  template <int kRows>
  [[gnu::noinline]] void key_tiles(const KeySums sums, Index first_key, Range keys) const {
    for (Index key = keys.begin; key < keys.end; key += kRows) {
      float* totals[kRows];
      for (Index r = 0; r < kRows; ++r) {
        totals[r] =
            sums.totals + work_.task.sequence.position_of(first_key + key + r) * sums.stride;
      }
      for (Index column = 0; column < sums.width; column += kTileColumns) {
        for (const float* total : totals) prefetch(address_of(total + column));
        Tile<Unit, kRows, kTileVectors> tile;
        add_outer_products<Float32>(tile,
                                    {sums.factors + key * kBackwardStride, kBackwardStride, 1},
                                    {reinterpret_cast<const std::byte*>(sums.rows + column),
                                     kCacheLine, sums.stride * kFloatBytes},
                                    sums.queries, [] {});
        tile.for_each([&](Index r, Index lane, Vec sum) __attribute__((always_inline)) {
          store(totals[r] + column + lane, load(totals[r] + column + lane) + sum);
        });
      }
    }
  }

  void add_group(Range rows, KeyTile<Unit>& tile) const {
    const Range keys = reach_of(rows, tile);
    if (keys.size() <= 0) return;
    const Part group{at(layout_.weights), at(layout_.d_scores)};
    for_each_panel(rows, [&](Range panel) {
      const Index lane = panel.begin - rows.begin;
      add_panel(panel, keys, tile, {group.weights + lane, group.d_scores + lane});
    });
    const BackwardUnit& unit = backward_.unit;
    Index steps = rows.size();
    if constexpr (kPairs) {
      pair_query_lanes<Unit>(group.d_scores, keys.size(), rows.size(), late_scale());
      pair_query_lanes<Unit>(group.weights, keys.size(), rows.size(), 1);
      steps = round_up(steps, kTileColumns) / 2;
    }
    const KeySums both[] = {
        {group.d_scores, summed_rows(layout_.query_rows, rows, layout_.dim_stride), steps,
         shape_.dim, layout_.dim_stride, backward_.sums + unit.dk},
        {group.weights, summed_rows(layout_.d_out_rows, rows, layout_.value_stride), steps,
         shape_.value_dim, layout_.value_stride, backward_.sums + unit.dv}};
    for (const KeySums& sums : both) {
      for_each_height<kTileRows>(keys.size(), [&](auto height, Range part) {
        key_tiles<height.value>(sums, keys.begin, part);
      });
    }
  }

  void flush_dq(Range panel) const {
    const Index stride = layout_.dim_stride;
    float* const rows = per_row(layout_.query_rows, panel, stride);
    transpose(per_row(layout_.dq, panel, layout_.forward.query_stride), kTileColumns, shape_.dim,
              kTileColumns, rows, stride);
    float* const totals = backward_.sums + backward_.unit.dq + (first_row_ + panel.begin) * stride;
    for (Index i = 0; i < panel.size() * stride; i += kLanes)
      store(totals + i, load(totals + i) + load(rows + i));
  }

  const BackwardWork& backward_;
  const BackwardScratch& layout_;
  const AttentionShape& shape_;
  const Index first_row_;
  const AttentionWork work_;
  float* const scores_;
};

}  // namespace tilefuse::TILEFUSE_ISA
