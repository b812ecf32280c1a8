// Elementary functions on bundles of vectors. Each passes NaN through and reaches its limit at
// infinity.
#pragma once

#include "backends/cpu/simd/bundle.h"

namespace tilefuse::TILEFUSE_ISA {

/// The coefficients run from the highest power down.
template <int N, class... Rest>
TILEFUSE_INLINE Bundle<N> polynomial(const Bundle<N>& x, float highest, Rest... rest) {
  Bundle<N> sum = highest;
  ((sum = sum.times_plus(x, rest)), ...);
  return sum;
}

/// Adding this leaves the nearest integer, with the exponent's bias, in a float's lowest bits.
inline constexpr float kRounder = 0x1.8p23F + 127;

/// 2^(n + fraction) for `rounded` = n + kRounder and n >= -127, where it is exactly 0.
template <int N>
TILEFUSE_INLINE Bundle<N> power_of_two(const Bundle<N>& rounded, const Bundle<N>& fraction) {
  // A minimax fit on [-1/2, 1/2].
  return polynomial(fraction, 0.00132647369F, 0.00967151657F, 0.0555073376F, 0.24022242F,
                    0.693146978F, 1.0F) *
         Bundle<N>::of([&](int i) { return Vec(Bits(rounded[i]) << 23); });
}

/// e^x for x <= 0: exactly 1 at 0, exactly 0 below -87.7, and otherwise within 3e-7 + 2e-8 |x|.
template <int N>
TILEFUSE_INLINE Bundle<N> exp_nonpositive(const Bundle<N>& exponent) {
  constexpr float kLog2e = 1.44269504F;
  const Bundle<N> x = exponent.at_least(-88);
  const Bundle<N> rounded = x.times_plus(kLog2e, kRounder);
  return power_of_two(rounded, x.times_plus(kLog2e, kRounder - rounded));
}

TILEFUSE_INLINE Vec exp_nonpositive(Vec x) { return exp_nonpositive(Bundle<1>(x))[0]; }

/// Replaces `count` vectors, `stride` floats apart, by exp(vector - origin), and returns their sum.
TILEFUSE_INLINE Vec exp_and_sum(float* values, Index count, Index stride, Vec origin) {
  Vec sum{};
  map_vectors(
      values, count, stride, [&](const auto& scores) __attribute__((always_inline)) {
        const auto powers = exp_nonpositive(scores - origin);
        TILEFUSE_UNROLL
        for (const Vec& power : powers.parts) sum += power;
        return powers;
      });
  return sum;
}

template <int N>
TILEFUSE_INLINE Bundle<N> sigmoid(const Bundle<N>& x) {
  const Bundle<N> small = exp_nonpositive(x.negative_magnitude());
  return x.if_negative(small, 1.0F) / (1.0F + small);
}

/// x * gate for a gate that vanishes at -infinity, where the plain product would be NaN.
template <int N>
TILEFUSE_INLINE Bundle<N> gated_by(const Bundle<N>& x, const Bundle<N>& gate) {
  return x.at_least(-1e30F) * gate;
}

template <int N>
TILEFUSE_INLINE Bundle<N> silu(const Bundle<N>& x) {
  return gated_by(x, sigmoid(x));
}

inline constexpr float kGeluCubic = 0.0713548163F;
inline constexpr float kGeluLinear = 1.59576912F;

/// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
template <int N>
TILEFUSE_INLINE Bundle<N> gelu_tanh(const Bundle<N>& x) {
  return gated_by(x, sigmoid(x * polynomial(x * x, kGeluCubic, kGeluLinear)));
}

/// Phi(t), for t from kFarthestTail to 0.
template <int N>
TILEFUSE_INLINE Bundle<N> normal_tail(const Bundle<N>& t) {
  // A minimax fit of log2 Phi(t). The tail is within 5e-6 of itself to t = -3 and 3e-5 to t = -5,
  // where it is 3e-7; at the limit the fit is -127, and the tail 0.
  const Bundle<N> exponent =
      polynomial(t, 5.29131857e-08F, 2.98152032e-06F, 7.12589468e-05F, 0.000970434349F,
                 0.00859081346F, 0.0540352645F, -0.458456301F, 1.15123114F, -1.0F);
  const Bundle<N> rounded = exponent + kRounder;
  return power_of_two(rounded, exponent - (rounded - kRounder));
}

inline constexpr float kFarthestTail = -12.9954F;

/// x * Phi(x) = max(x, 0) + t * Phi(t) for t = -|x|, which has neither a division nor a branch.
template <int N>
TILEFUSE_INLINE Bundle<N> gelu(const Bundle<N>& x) {
  const Bundle<N> t = x.negative_magnitude().at_least(kFarthestTail);
  return t.times_plus(normal_tail(t), x.at_least(0));
}

/// factor * tanh(x), within 4e-7 of itself.
template <int N>
TILEFUSE_INLINE Bundle<N> scaled_tanh(const Bundle<N>& argument, float factor) {
  // A minimax fit of tanh(x) / x in x^2, up to where tanh rounds to 1.
  const Bundle<N> x = argument.within(9);
  const Bundle<N> square = x * x;
  return x *
         polynomial(square, factor * 1.34198278e-08F, factor * 2.06612667e-05F,
                    factor * 0.00349899632F, factor * 0.133839805F, factor) /
         polynomial(square, 7.80473174e-07F, 0.000329103878F, 0.0258902073F, 0.46717302F, 1.0F);
}

struct SineCosine {
  Vec sine;
  Vec cosine;
};

/// For an angle in whole turns, within [-1/2, 1/2]: Taylor series at half the angle, doubled.
TILEFUSE_INLINE SineCosine sine_cosine(Vec turns) {
  const Vec half = turns * 3.14159265F;
  const Bundle<1> square = half * half;
  const Vec sine = half * polynomial(square, -1.0F / 39916800, 1.0F / 362880, -1.0F / 5040,
                                     1.0F / 120, -1.0F / 6, 1.0F)[0];
  const Vec cosine = polynomial(square, 1.0F / 479001600, -1.0F / 3628800, 1.0F / 40320,
                                -1.0F / 720, 1.0F / 24, -0.5F, 1.0F)[0];
  return {2.0F * sine * cosine, (cosine - sine) * (cosine + sine)};
}

}  // namespace tilefuse::TILEFUSE_ISA
