// Several vectors that take each step together. A function such as exp is one long chain of
// dependent steps, and a CPU cannot look far enough ahead to overlap many of them by itself.
#pragma once

#include "backends/cpu/simd/simd.h"

namespace tilefuse::TILEFUSE_ISA {

template <int kCount>
struct Bundle {
  Vec parts[kCount];

  Bundle() = default;
  // Implicit, so that formulas read as they would for scalars.
  TILEFUSE_INLINE Bundle(float value) : Bundle(broadcast(value)) {}  // NOLINT
  TILEFUSE_INLINE Bundle(Vec value) {                                // NOLINT
    TILEFUSE_UNROLL
    for (Vec& part : parts) part = value;
  }

  /// The bundle of `make(0)`, `make(1)`, ...
  template <class Make>
  TILEFUSE_INLINE static Bundle of(const Make& make) {
    Bundle bundle;
    TILEFUSE_UNROLL
    for (int i = 0; i < kCount; ++i) bundle.parts[i] = make(i);
    return bundle;
  }

  /// Vectors `stride` floats apart.
  TILEFUSE_INLINE static Bundle at(const float* address, Index stride = kLanes) {
    return of([&](int i) { return load(address + i * stride); });
  }
  TILEFUSE_INLINE void store_at(float* address, Index stride = kLanes) const {
    TILEFUSE_UNROLL
    for (int i = 0; i < kCount; ++i) store(address + i * stride, parts[i]);
  }

  TILEFUSE_INLINE Vec operator[](int i) const { return parts[i]; }

  TILEFUSE_INLINE friend Bundle operator+(const Bundle& a, const Bundle& b) {
    return of([&](int i) { return a[i] + b[i]; });
  }
  TILEFUSE_INLINE friend Bundle operator-(const Bundle& a, const Bundle& b) {
    return of([&](int i) { return a[i] - b[i]; });
  }
  TILEFUSE_INLINE friend Bundle operator*(const Bundle& a, const Bundle& b) {
    return of([&](int i) { return a[i] * b[i]; });
  }
  TILEFUSE_INLINE friend Bundle operator/(const Bundle& a, const Bundle& b) {
    return of([&](int i) { return a[i] / b[i]; });
  }

  /// this * b + c
  TILEFUSE_INLINE Bundle times_plus(const Bundle& b, const Bundle& c) const {
    return of([&](int i) { return multiply_add(parts[i], b[i], c[i]); });
  }
  /// NaN stays NaN.
  TILEFUSE_INLINE Bundle at_least(float floor) const {
    return of([&](int i) { return max_or_second(broadcast(floor), parts[i]); });
  }
  TILEFUSE_INLINE Bundle at_most(float limit) const {
    return of([&](int i) { return min_or_second(broadcast(limit), parts[i]); });
  }
  TILEFUSE_INLINE Bundle within(float limit) const { return at_least(-limit).at_most(limit); }
  TILEFUSE_INLINE Bundle if_negative(const Bundle& then, const Bundle& otherwise) const {
    return of([&](int i) { return parts[i] < 0 ? then[i] : otherwise[i]; });
  }
  TILEFUSE_INLINE Bundle negative_magnitude() const {
    return of([&](int i) { return Vec(Bits(parts[i]) | 0x80000000U); });
  }
};

/// Replaces `count` vectors, `stride` floats apart, by `function` of them, in order.
template <class Function>
TILEFUSE_INLINE void map_vectors(float* values, Index count, Index stride,
                                 const Function& function) {
  const auto advance = [&]<int kCount>() __attribute__((always_inline)) {
    for (; count >= kCount; count -= kCount, values += kCount * stride) {
      function(Bundle<kCount>::at(values, stride)).store_at(values, stride);
    }
  };
  advance.template operator()<4>();
  advance.template operator()<2>();
  advance.template operator()<1>();
}

}  // namespace tilefuse::TILEFUSE_ISA
