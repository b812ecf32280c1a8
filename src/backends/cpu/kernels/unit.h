// A unit is a kind of multiply-add. Its operands are 32-bit words that each hold kPack consecutive
// elements of the depth, so every product kernel serves every unit. Words travel as floats, and
// nothing but the unit does arithmetic on them.
#pragma once

#include <type_traits>
#include <utility>

#include "backends/cpu/kernels/codec.h"

namespace tilefuse::TILEFUSE_ISA {

struct FloatUnit {
  static constexpr Index kPack = 1;

  TILEFUSE_INLINE static void add_product(Vec& sum, Vec a, Vec b) { accumulate(sum, a, b); }
  TILEFUSE_INLINE static Vec total(Vec sum) { return sum; }

  /// `count` elements as words, followed by zeros up to the end of the cache line.
  TILEFUSE_INLINE static void stage(Span source, Index count, float* words) {
    widen(source, count, words);
  }
};

/// Decodes the next word of each lane from `count` elements, with zeros for those that are missing.
template <class Codec>
TILEFUSE_INLINE Vec load_pairs(Span source, Index count) {
  constexpr Index kElementBytes = Codec::kBytes / 2;
  if (source.step == kElementBytes && count >= Index{2} * kLanes) return Codec::decode(source.data);
  std::byte elements[sizeof(Vec)] = {};
  copy_elements<kElementBytes>(source, clamp_to(count, 0, Index{2} * kLanes), elements);
  return Codec::decode(elements);
}

template <int... kLane>
TILEFUSE_INLINE Bundle<2> interleave(Vec a, Vec b, std::integer_sequence<int, kLane...> /*lanes*/) {
  Bundle<2> words;
  words.parts[0] =
      Vec(__builtin_shufflevector(Shorts(a), Shorts(b), (kLane / 2 + kLane % 2 * 2 * kLanes)...));
  words.parts[1] = Vec(__builtin_shufflevector(Shorts(a), Shorts(b),
                                               (kLanes + kLane / 2 + kLane % 2 * 2 * kLanes)...));
  return words;
}

/// From two rows of 16-bit elements, the words (a[0], b[0]), (a[1], b[1]), ...
TILEFUSE_INLINE Bundle<2> interleave(Vec a, Vec b) {
  return interleave(a, b, std::make_integer_sequence<int, 2 * kLanes>{});
}

/// What the units that take two 16-bit elements to a word have in common.
template <class Unit, class Codec>
struct PairUnit {  // NOLINT(bugprone-crtp-constructor-accessibility): never an object.
  static constexpr Index kPack = 2;

  TILEFUSE_INLINE static Vec load(Span source, Index count) {
    return load_pairs<Codec>(source, count);
  }

  /// `count` elements as words, followed by zeros up to the end of the vector.
  TILEFUSE_INLINE static void stage(Span source, Index count, float* words) {
    for (Index i = 0; i < count; i += kPack * kLanes)
      store(words + i / kPack, load(source.from(i), count - i));
  }

  TILEFUSE_INLINE static Vec pair(Vec even, Vec odd, Vec inverse_step) {
    return Vec(Unit::round(even, inverse_step) | (Unit::round(odd, inverse_step) << 16));
  }

  /// Turns floats that end in zeros up to the end of a vector into words, in place.
  TILEFUSE_INLINE static void pack(float* values, Index count, Vec inverse_step) {
    for (Index i = 0; i < count; i += kPack * kLanes) {
      const auto rounded = [&](Index at) {
        return at < count ? Unit::round(load_unaligned<Vec>(values + at), inverse_step) : Bits{};
      };
      store(values + i / kPack, Vec(narrow_two(rounded(i), rounded(i + kLanes))));
    }
  }
};

#ifdef TILEFUSE_HAS_BFLOAT16_UNIT
struct BFloat16Unit : PairUnit<BFloat16Unit, Float32> {
  TILEFUSE_INLINE static void add_product(Vec& sum, Vec a, Vec b) {
    accumulate_bfloat16_pairs(sum, a, b);
  }
  TILEFUSE_INLINE static Vec total(Vec sum) { return sum; }

  /// For softmax weights, so neither ties nor NaN need care: a NaN is in their sum as well.
  TILEFUSE_INLINE static Bits round(Vec value, Vec /*inverse_step*/) {
    return (Bits(value) + 0x8000U) >> 16;
  }

  TILEFUSE_INLINE static Vec pair(Vec even, Vec odd, Vec /*inverse_step*/) {
    return round_to_bfloat16_pairs(even, odd);
  }

  TILEFUSE_INLINE static float quantize(float* values, Index count) {
    pack(values, count, Vec{});
    return 1;
  }
};
inline constexpr bool kHasBFloat16Unit = true;
#else
using BFloat16Unit = FloatUnit;
inline constexpr bool kHasBFloat16Unit = false;
#endif

/// Of `count` vectors, `stride` floats apart, lane by lane. NaN if any is NaN or infinite.
TILEFUSE_INLINE Vec largest_magnitudes(const float* values, Index count, Index stride) {
  Ints largest{};  // As integers, magnitudes keep their order, and NaN is above them all.
  for (Index i = 0; i < count; ++i) {
    const Ints magnitude = Ints(load(values + i * stride)) & 0x7fffffff;
    largest = magnitude > largest ? magnitude : largest;
  }
  return Vec(largest) + Vec(largest) * 0.0F;
}

/// The same over floats that end in zeros up to the end of a vector.
TILEFUSE_INLINE float largest_magnitude(const float* values, Index count) {
  const Vec largest = largest_magnitudes(values, ceil_div(count, kLanes), kLanes);
  return max_lanes(largest) + sum_lanes(largest * 0.0F);
}

struct Int8Pairs {
  static constexpr Index kBytes = 2;
  TILEFUSE_INLINE static Vec decode(const std::byte* at) { return load_int8_as_int16(at); }
};

/// Exact integer products of int8 data. The other operand is rounded to 16 bits: with 8, its
/// rounding would add as much error as the data's own.
struct Int16Unit : PairUnit<Int16Unit, Int8Pairs> {
  TILEFUSE_INLINE static void add_product(Vec& sum, Vec a, Vec b) {
    accumulate_int16_pairs(sum, a, b);
  }
  TILEFUSE_INLINE static Vec total(Vec sum) { return __builtin_convertvector(Ints(sum), Vec); }

  /// The finest step at which `depth` products cannot overflow their sum.
  TILEFUSE_INLINE static Vec step_for(Vec largest, Index depth) {
    const auto levels =
        static_cast<float>(clamp_to(((Index{1} << 24) - 1) / max_of(depth, 1), 1, 32767));
    return max_or_second(broadcast(1e-37F), largest / levels);
  }

  TILEFUSE_INLINE static Bits round(Vec value, Vec inverse_step) {
    return nearest_integers(value * inverse_step) & 0xffffU;
  }

  /// Packs `values`, and returns their step: NaN if any of them is not finite.
  TILEFUSE_INLINE static float quantize(float* values, Index count) {
    const Vec step = step_for(broadcast(largest_magnitude(values, count)), count);
    pack(values, count, 1 / step);
    return step[0];
  }
};

/// Calls `body` with the codec that loads the unit's words from elements of this type. Float32
/// also stands for words that are ready as they are.
template <class Unit, class Body>
TILEFUSE_INLINE void with_operand_codec(DType dtype, const Body& body) {
  if constexpr (Unit::kPack == 1) {
    with_codec(dtype, body);
  } else if constexpr (std::is_same_v<Unit, Int16Unit>) {
    dtype == DType::kInt8 ? body(Int8Pairs{}) : body(Float32{});
  } else {
    body(Float32{});
  }
}

/// The sums of a product that stay in registers.
template <class Unit, int kRows, int kColumns>
struct Tile {
  Vec sums[kRows][kColumns];

  // Not `= {}`, which for a large tile GCC turns into a memset that pins it to the stack.
  TILEFUSE_INLINE Tile() {
    for_each([](Index /*row*/, Index /*offset*/, Vec& sum) { sum = Vec{}; });
  }

  /// Calls `visit(row, column * kLanes, sum)` for each vector.
  template <class Visit>
  TILEFUSE_INLINE void for_each(const Visit& visit) {
    TILEFUSE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      TILEFUSE_UNROLL
      for (int c = 0; c < kColumns; ++c) visit(Index{r}, Index{c} * kLanes, sums[r][c]);
    }
  }

  /// sums[r][c] = make(r, c)
  template <class Make>
  TILEFUSE_INLINE void assign(const Make& make) {
    TILEFUSE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      TILEFUSE_UNROLL
      for (int c = 0; c < kColumns; ++c) sums[r][c] = make(Index{r}, Index{c});
    }
  }

  /// sums[r][c] += row(r) * column(c)
  template <class Row, class Column>
  TILEFUSE_INLINE void step(const Row& row, const Column& column) {
    if constexpr (kRows == 1) {  // No column is needed twice, and all might not fit.
      const Vec words = row(Index{0});
      TILEFUSE_UNROLL
      for (int c = 0; c < kColumns; ++c) Unit::add_product(sums[0][c], words, column(Index{c}));
      return;
    }
    Vec columns[kColumns];
    TILEFUSE_UNROLL
    for (int c = 0; c < kColumns; ++c) columns[c] = column(Index{c});
    TILEFUSE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vec words = row(Index{r});
      TILEFUSE_UNROLL
      for (int c = 0; c < kColumns; ++c) Unit::add_product(sums[r][c], words, columns[c]);
    }
  }
};

}  // namespace tilefuse::TILEFUSE_ISA
