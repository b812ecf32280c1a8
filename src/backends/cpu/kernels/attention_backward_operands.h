// The operands of attention's gradients, in the forms that a unit multiplies. Where a unit takes
// pairs, neighbouring keys are a pair, and so are the two queries in one lane of a panel.
#pragma once

#include "backends/cpu/kernels/attention.h"

namespace tilefuse::TILEFUSE_ISA {

static_assert(!kHasBFloat16Unit || kTileVectors == 2);

/// A hidden pair's gradient is 0, and 0 * NaN is NaN. A pair that is seen has NaN for a gradient.
template <class Unit>
TILEFUSE_INLINE Vec finite_or_zero(Vec words) {
  if constexpr (Unit::kPack == 1) return words - words == 0 ? words : Vec{};
  return Vec(Bits(words) & ~Bits((Shorts(words) & 0x7f80) == 0x7f80));
}

/// From rows of words along the elements, rows of words along the keys, kPack * `stride` apart.
template <class Unit>
void finite_keys(const float* rows, Index keys, Index dim, Index stride, float* target) {
  for (Index key = 0; key < keys; key += Unit::kPack) {
    for (Index i = 0; i * Unit::kPack < dim; i += kLanes) {
      const auto words = [&](Index of) {
        return of < keys ? finite_or_zero<Unit>(load(rows + of * stride + i)) : Vec{};
      };
      if constexpr (Unit::kPack == 1) {
        store(target + key * stride + i, words(key));
      } else {
        interleave(words(key), words(key + 1)).store_at(target + key * stride + 2 * i);
      }
    }
  }
}

/// A panel's rows become half as many, in place.
template <class Unit>
void pair_query_rows(float* rows, Index stride) {
  for (Index i = 0; i < kLanes * stride; i += kLanes)
    store(rows + i, Unit::pair(load(rows + i), load(rows + kLanes * stride + i), Vec{}));
}

/// In place, for `keys` rows of a group's factors. Lanes past `queries` become zeros.
template <class Unit>
void pair_query_lanes(float* factors, Index keys, Index queries, float scale) {
  for (Index first = 0; first < queries; first += kTileColumns) {
    Ints lanes{};
    for (int lane = 0; lane < kLanes; ++lane)
      lanes[lane] = lane - static_cast<int>(queries - first);
    for (float* row = factors; row < factors + keys * kBackwardStride; row += kBackwardStride) {
      const Vec low = lanes < 0 ? load(row + first) * scale : Vec{};
      const Vec high = lanes + kLanes < 0 ? load(row + first + kLanes) * scale : Vec{};
      store(row + first / 2, Unit::pair(low, high, Vec{}));
    }
  }
}

/// From a panel's part of a group, whose first row is for `keys.begin`, to [pair][kTileColumns].
template <class Unit>
void pair_keys(const float* factors, Range keys, float* target) {
  for (Index key = -(keys.begin % 2); key < keys.size(); key += 2, target += kTileColumns) {
    for (Index lane = 0; lane < kTileColumns; lane += kLanes) {
      const auto row = [&](Index of) {
        return of >= 0 && of < keys.size() ? load(factors + of * kBackwardStride + lane) : Vec{};
      };
      store(target + lane, Unit::pair(row(key), row(key + 1), Vec{}));
    }
  }
}

}  // namespace tilefuse::TILEFUSE_ISA
