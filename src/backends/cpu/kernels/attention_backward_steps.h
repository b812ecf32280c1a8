// The three steps of attention's backward pass, for one run of a unit's rows and keys.
#pragma once

#include "backends/cpu/kernels/attention_backward.h"

namespace tilefuse::TILEFUSE_ISA {

/// Calls `visit(tile)` for `rows` against those of `keys` that they reach.
template <class Visit>
void for_each_query_tile(const BackwardWork& work, Range rows, Range keys, const Visit& visit) {
  const AttentionShape& shape = work.problem.forward.shape;
  const Index step = work.layout.query_tile;
  const bool is_paired =
      is_all_bfloat16(work.problem.forward) && work.problem.d_out.first.dtype == DType::kBFloat16;
  for (Index row = rows.begin; row < rows.end;) {
    // With picked keys, each token is a sequence of its own.
    const Index token = work.picked != nullptr ? row / shape.group : 0;
    const Sequence& sequence = work.picked != nullptr ? work.picked[token] : work.sequence;
    const Index first = token * shape.group;
    const Index end = min_of(min_of(row + step, rows.end), first + sequence.q_len * shape.group);
    const Range part{row - first, end - first};
    Range reach = shape.keys_of_any(sequence, part);
    if (work.picked == nullptr)
      reach = {max_of(reach.begin, keys.begin), min_of(reach.end, keys.end)};
    row = end;
    if (reach.size() <= 0) continue;
    if (kHasBFloat16Unit && is_paired) {
      visit(BackwardTile<BFloat16Unit>(work, sequence, first, part, reach));
      continue;
    }
    visit(BackwardTile<FloatUnit>(work, sequence, first, part, reach));
  }
}

TILEFUSE_INLINE Span row_in(const BackwardWork& work, const HeadTensor& tensor, Index row) {
  const Index group = work.problem.forward.shape.group;
  return tensor.row(work.sequence.batch, work.unit.kv_head * group + row % group,
                    work.sequence.first_query + row / group);
}

inline void start_backward(const BackwardWork& work) {
  const AttentionBackwardProblem& problem = work.problem;
  const BackwardScratch& layout = work.layout;
  const auto clear = [&](Index offset, Range range, Index stride) {
    fill(work.sums + offset + range.begin * stride, range.size() * stride, 0);
  };
  clear(work.unit.dq, work.rows, layout.dim_stride);
  clear(work.unit.dk, work.keys, layout.dim_stride);
  clear(work.unit.dv, work.keys, layout.value_stride);

  auto* const notes = reinterpret_cast<RowNotes*>(work.sums + work.unit.row_notes);
  const Index width = problem.forward.shape.value_dim;
  float* const out = work.scratch + layout.d_out_rows;
  Range huge{work.rows.end, work.rows.begin};
  for (Index row = work.rows.begin; row < work.rows.end; ++row) {
    const auto number = [&](const HeadTensor& tensor) {
      return static_cast<float>(load_element(row_in(work, tensor, row).data, tensor.first.dtype));
    };
    Vec products{};
    widen(row_in(work, problem.forward.out, row), width, out);
    read_span(row_in(work, problem.d_out, row), width,
              [&](Index i, Vec d_out) { products = multiply_add(d_out, load(out + i), products); });
    notes[row] = {sum_lanes(products) - (problem.d_lse ? number(problem.d_lse) : 0), 1};
    if (is_huge(number(problem.forward.lse))) huge = {min_of(huge.begin, row), row + 1};
  }
  for_each_query_tile(work, huge, {0, work.sequence.kv_len},
                      [](const auto& tile) { tile.correct_weights(); });
}

inline void attention_backward(const BackwardWork& work) {
  for_each_query_tile(work, work.rows, work.keys, [](const auto& tile) { tile.add_gradients(); });
}

inline void finish_backward(const BackwardWork& work) {
  const AttentionBackwardProblem& problem = work.problem;
  const AttentionShape& shape = problem.forward.shape;
  const BackwardScratch& layout = work.layout;
  const auto scale = static_cast<float>(problem.forward.scale);
  for (Index row = work.rows.begin; row < work.rows.end; ++row) {
    const float* const dq = work.sums + work.unit.dq + row * layout.dim_stride;
    write_span(row_in(work, problem.dq, row), shape.dim,
               [=](Index i) { return load(dq + i) * scale; });
  }
  for (Index key = work.keys.begin; key < work.keys.end; ++key) {
    const auto place = [&](const HeadTensor& tensor) {
      return tensor.row(work.sequence.batch, work.unit.kv_head, work.sequence.first_key + key);
    };
    narrow(work.sums + work.unit.dk + key * layout.dim_stride, shape.dim, place(problem.dk));
    narrow(work.sums + work.unit.dv + key * layout.value_stride, shape.value_dim,
           place(problem.dv));
  }
}

}  // namespace tilefuse::TILEFUSE_ISA
