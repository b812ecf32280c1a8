// One worker's share of a linear problem: each block of sums is finished while it is in cache.
#pragma once

#include "backends/cpu/kernels/epilogue.h"
#include "backends/cpu/kernels/linear_sums.h"

namespace tilefuse::TILEFUSE_ISA {

/// For an x whose rows lie side by side, as in a weight's gradient. It is read as an [in, out]
/// weight is, a block at a time, and each panel of that is transposed.
template <class Unit>
void stage_transposed(const Rows& source, Range rows, float* target, Index stride) {
  constexpr Index kWords = 32;
  constexpr Index kRows = 128;
  alignas(kCacheLine) float block[kWords * kRows] = {};
  alignas(kCacheLine) float edge[kPanelColumns * kWords];
  const StagedPanels panels{block, kWords * kPanelColumns};
  const Span first = source.row(rows.begin);
  const Index bytes = element_bytes(first.dtype);
  const auto column = [&](Index row, Index k) {
    return Span{first.at(k) + (row - rows.begin) * bytes, bytes, first.dtype};
  };
  for (Index row = rows.begin; row < rows.end; row += kRows) {
    const Index count = min_of(kRows, rows.end - row);
    for (Index start = 0; start < source.width(); start += kWords * Unit::kPack) {
      const Index depth = min_of(kWords * Unit::kPack, source.width() - start);
      const Index words = ceil_div(depth, Unit::kPack);
      const Index padded = round_up(words, kLineFloats);
      stage_steps<Unit>(count, depth, panels, [&](Index k) {
        prefetch_span(column(row, min_of(start + k + kLineFloats, source.width() - 1)), count);
        return column(row, start + k);
      });
      for (Index i = 0; i < count; i += kPanelColumns) {
        fill(panels.at(i, words), (padded - words) * kPanelColumns, 0);
        float* const place = target + (row + i) * stride + start / Unit::kPack;
        const bool is_whole = i + kPanelColumns <= count;
        transpose(panels.at(i, 0), kPanelColumns, padded, kPanelColumns, is_whole ? place : edge,
                  is_whole ? stride : kWords);
        for (Index r = 0; !is_whole && r < count - i; ++r)
          std::memcpy(place + r * stride, edge + r * kWords, padded * kFloatBytes);
      }
    }
  }
}

template <class Unit>
void stage_operand_for(const Rows& source, Range rows, float* target, Index stride) {
  if (source.is_transposed() && rows.size() > 1)
    return stage_transposed<Unit>(source, rows, target, stride);
  for (Index row = rows.begin; row < rows.end; ++row)
    Unit::stage(source.row(row), source.width(), target + row * stride);
}

inline void stage_operand(const Rows& source, Range rows, bool paired, float* target,
                          Index stride) {
  paired ? stage_operand_for<BFloat16Unit>(source, rows, target, stride)
         : stage_operand_for<FloatUnit>(source, rows, target, stride);
}

template <class Unit>
void linear_with(const LinearWork& work) {
  const Product& product = work.product;
  TermSums<Unit> term(work, product.term, work.term_x, work.plan.scratch.term);
  TermSums<Unit> factor(work, product.factor, work.factor_x, work.plan.scratch.factor);
  for (Index first = work.columns.begin; first < work.columns.end;
       first += work.plan.block_columns) {
    const Range columns{first, min_of(first + work.plan.block_columns, work.columns.end)};
    const bool more = columns.end < product.width();
    float* term_sums = term.compute(columns, more);
    finish_block(work, columns, term_sums, product.gated ? factor.compute(columns, more) : nullptr);
  }
}

inline void linear(const LinearWork& work) {
  work.paired ? linear_with<BFloat16Unit>(work) : linear_with<FloatUnit>(work);
}

}  // namespace tilefuse::TILEFUSE_ISA
