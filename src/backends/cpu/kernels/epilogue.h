// From a block of sums to results: scale, bias, residual, activation, gate, rotation, and the
// stored type and layout.
#pragma once

#include "backends/cpu/kernel_table.h"
#include "backends/cpu/kernels/kv_cache.h"
#include "backends/cpu/kernels/rope.h"

namespace tilefuse::TILEFUSE_ISA {

/// One term of a block. Its bias is in float32 scratch, times its scale, and is zeros if it has
/// none.
struct FinishedTerm {
  const Term& term;
  float* sums;
  float* bias;
  float* scale;
  Range columns;

  /// `scratch` is two rows, `stride` apart.
  FinishedTerm(const Term& of, float* block_sums, float* scratch, Index stride, Range block_columns)
      : term(of),
        sums(block_sums),
        bias(scratch),
        scale(scratch + stride),
        columns{of.first_column + block_columns.begin, of.first_column + block_columns.end} {
    if (sums == nullptr) return;
    term.bias ? widen(term.bias.row(0).from(columns.begin), columns.size(), bias)
              : fill(bias, columns.size(), -0.0F);
    if (term.scale.data == nullptr) return;
    widen(term.scale.from(columns.begin), columns.size(), scale);
    if (term.bias) multiply_by_scale(bias);
  }

  Span residual(Index row) const { return term.residual.row(row).from(columns.begin); }

  TILEFUSE_INLINE void multiply_by_scale(float* values) const {
    for (Index i = 0; i < columns.size(); i += kLanes)
      store(values + i, load(values + i) * load(scale + i));
  }

  /// All but the bias.
  TILEFUSE_INLINE void apply(float* row_sums, Index row) const {
    if (term.scale.data != nullptr) multiply_by_scale(row_sums);
    if (term.row_affine != nullptr) {
      const RowAffine affine = term.row_affine[row];
      for (Index i = 0; i < columns.size(); i += kLanes) {
        store(row_sums + i, load(row_sums + i) * affine.scale + affine.shift);
      }
    }
    if (!term.residual) return;
    read_span(residual(row), columns.size(),
              [=](Index i, Vec value) { store(row_sums + i, load(row_sums + i) + value); });
  }
};

struct RowOfSums {
  float* term;
  const float* term_bias;
  const float* factor;  ///< Null unless gated.
  const float* factor_bias;
};

inline constexpr int kFinishVectors = kRegisters / 4;

/// Stores `activation(term) * factor` as `Codec` in whole vectors, from `i` up to `end`.
template <class Codec, int kCount, class Function>
TILEFUSE_INLINE void finish_vectors(const RowOfSums row, Index i, Index end, std::byte* out,
                                    const Function& activation) {
  using Values = Bundle<kCount>;
  for (; i + Index{kCount} * kLanes <= end; i += Index{kCount} * kLanes) {
    Values values = activation(Values::at(row.term + i) + Values::at(row.term_bias + i));
    if (row.factor != nullptr)
      values = values * (Values::at(row.factor + i) + Values::at(row.factor_bias + i));
    encode_bundle<Codec>(values, [=](Index offset, auto stored) {
      store_unaligned(out + i * Codec::kBytes + offset, stored);
    });
  }
  constexpr int kFewer = kCount == kFinishVectors ? kCount / 2 : 1;
  if constexpr (kCount > 1) finish_vectors<Codec, kFewer>(row, i, end, out, activation);
}

/// `out` comes by reference: copying a struct that was just written waits for every earlier store,
/// and the last row's are still on their way to memory.
template <class Function>
[[gnu::flatten, gnu::noinline]] void finish_sums(const RowOfSums& row, Index count, const Span& out,
                                                 Function activation) {
  if (out.step == element_bytes(out.dtype) && count % kLanes == 0) {
    return with_codec(out.dtype, [&]<class Codec>(Codec) {
      finish_vectors<Codec, kFinishVectors>(row, 0, count, out.data, activation);
    });
  }
  finish_vectors<Float32, kFinishVectors>(row, 0, round_up(count, kLanes),
                                          reinterpret_cast<std::byte*>(row.term), activation);
  narrow(row.term, count, out);
}

inline void finish_sums(const RowOfSums& row, Index count, const Span& out, Activation activation) {
  const auto with = [&](auto function) { finish_sums(row, count, out, function); };
  switch (activation) {
    case Activation::kRelu:
      return with([](const auto& x) __attribute__((always_inline)) { return x.at_least(0); });
    case Activation::kGelu:
      return with([](const auto& x) __attribute__((always_inline)) { return gelu(x); });
    case Activation::kGeluTanh:
      return with([](const auto& x) __attribute__((always_inline)) { return gelu_tanh(x); });
    case Activation::kSilu:
      return with([](const auto& x) __attribute__((always_inline)) { return silu(x); });
    default: return with([](const auto& x) __attribute__((always_inline)) { return x; });
  }
}

TILEFUSE_INLINE Span span_of(float* values) {
  return {reinterpret_cast<std::byte*>(values), kFloatBytes, DType::kFloat32};
}

/// Calls `visit(head, its elements among the columns, their place among the columns)`.
template <class Visit>
TILEFUSE_INLINE void for_each_head(Index dim, Range columns, const Visit& visit) {
  for (Index head = columns.begin / dim, done = 0; done < columns.size(); ++head) {
    const Range part{columns.begin + done - head * dim, min_of(dim, columns.end - head * dim)};
    visit(head, part, done);
    done += part.size();
  }
}

/// Reads `values`, and writes `normed`, up to the end of a vector.
inline void normalize_head(const NormProblem& norm, const float* values, Index dim, float* normed) {
  const Index whole = round_down(dim, kLanes);
  Vec squares{};
  for (Index i = 0; i < whole; i += kLanes)
    squares = multiply_add(load(values + i), load(values + i), squares);
  double total = sum_lanes(squares);
  for (Index i = whole; i < dim; ++i) total += values[i] * values[i];
  const auto scale =
      static_cast<float>(1 / __builtin_sqrt(total / static_cast<double>(dim) + norm.eps));
  const float offset = norm.weight_offset;
  read_span(norm.weight.row(0), dim, [=](Index i, Vec weight) {
    store(normed + i, load(values + i) * scale * (weight + offset));
  });
}

/// Heads that rotate, or go to int8, come whole.
inline void store_heads(const LinearWork& work, Index row, Range columns, float* values) {
  const HeadOutput& heads = *work.product.heads;
  const Slot slot = heads.slot_of(row);
  if (slot.page < 0) return;
  float* const spare = work.scratch + work.plan.scratch.spare;
  for_each_head(heads.dim, columns, [&](Index head, Range part, Index place) {
    const Span out = heads.values.row(slot.page, head, slot.token).from(part.begin);
    Span source = span_of(values + place);
    if (heads.rotates) {
      const RopeProblem& rotation = *work.rotation.problem;
      const float* tables =
          work.rotation.tables + (row - work.term_x.first_row) * rope_table_floats(rotation);
      float* const whole = spare + rope_row_floats(heads.dim);
      source = heads.scales ? span_of(whole) : out;
      if (heads.norm != nullptr) normalize_head(*heads.norm, values + place, heads.dim, whole);
      rotate_head(rotation, tables, heads.norm != nullptr ? whole : values + place, heads.dim,
                  spare, source);
    }
    if (heads.scales) {
      store_row(source, heads.dim, out, heads.scales.row(slot.page, head, slot.token).data, spare);
    } else if (!heads.rotates) {
      narrow(values + place, part.size(), out);
    }
  });
}

inline void prefetch_output(const Product& product, Index row, Range columns) {
  if (product.heads == nullptr) {
    return prefetch_span(product.out.row(row).from(columns.begin), columns.size());
  }
  const HeadOutput& heads = *product.heads;
  const Slot slot = heads.slot_of(row);
  if (slot.page < 0) return;
  for_each_head(heads.dim, columns, [&](Index head, Range part, Index /*place*/) {
    prefetch_span(heads.values.row(slot.page, head, slot.token).from(part.begin), part.size());
  });
}

/// `factor_sums` is null unless the product is gated.
inline void finish_block(const LinearWork& work, Range columns, float* term_sums,
                         float* factor_sums) {
  constexpr Index kRowsAhead = 3;
  const Product& product = work.product;
  const Index stride = work.plan.scratch.sum_stride;
  float* const biases = work.scratch + work.plan.scratch.biases;
  const FinishedTerm term(product.term, term_sums, biases, stride, columns);
  const FinishedTerm factor(product.factor, factor_sums, biases + 2 * stride, stride, columns);
  for (Index row = work.rows.begin; row < work.rows.end; ++row) {
    if (row + kRowsAhead < work.rows.end) {
      prefetch_output(product, row + kRowsAhead, columns);
      if (product.term.residual) prefetch_span(term.residual(row + kRowsAhead), columns.size());
    }
    const Index offset = (row - work.rows.begin) * stride;
    const RowOfSums sums{term.sums + offset, term.bias,
                         product.gated ? factor.sums + offset : nullptr, factor.bias};
    term.apply(sums.term, row);
    if (product.gated) factor.apply(factor.sums + offset, row);
    if (product.heads == nullptr) {
      finish_sums(sums, columns.size(), product.out.row(row).from(columns.begin),
                  product.activation);
    } else {
      finish_sums(sums, round_up(columns.size(), kLanes), span_of(sums.term), product.activation);
      store_heads(work, row, columns, sums.term);
    }
  }
}

}  // namespace tilefuse::TILEFUSE_ISA
