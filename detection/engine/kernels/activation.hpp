// Activation functions on a few vectors at a time. NaN stays NaN in all of them.
//
// An exponential is one long chain of dependent steps. Each step is written for all the vectors
// before the next, so that the processor has other chains to work on while it waits.
#pragma once

#include "simd.hpp"

#define EACH_VECTOR UNROLL for (int i = 0; i < N; ++i)

namespace yolometer {

enum class Activation { linear, relu, relu6, leaky, mish, swish, logistic, hard_swish };
constexpr int kActivations = 8;

constexpr float kLargestExponent = 87.f;  // within plus and minus this, exp is a normal float

// Relative error 2e-7, and twice that near the ends of the range.
template <int N>
ALWAYS_INLINE void clamped_exp(Vec (&x)[N], float lowest, float highest) {
  constexpr float kRounder = 12582912.f;  // 1.5 x 2^23: adding it leaves an integer in the low bits
  Vec shifted[N], power[N];
  EACH_VECTOR x[i] = at_least(at_most(x[i], splat(highest)), splat(lowest));
  EACH_VECTOR shifted[i] = x[i] * 1.44269504f + kRounder;
  EACH_VECTOR x[i] -= (shifted[i] - kRounder) * 0.693147181f;  // within +-ln(2) / 2
  EACH_VECTOR power[i] = x[i] * 0.00829031470f + 0.0418979302f;
  EACH_VECTOR power[i] = power[i] * x[i] + 0.166676358f;
  EACH_VECTOR power[i] = power[i] * x[i] + 0.499991506f;
  EACH_VECTOR power[i] = power[i] * x[i] + 0.999999701f;
  EACH_VECTOR power[i] = power[i] * x[i] + 1.f;
  EACH_VECTOR x[i] = (Vec)((Bits)power[i] + ((Bits)shifted[i] << 23));  // times 2^integer
}

// 1 / (1 + exp(-x)), with a relative error of 6e-7. After the range is reduced, exp(r) is a ratio
// of two quadratics that differ in one sign, so it shares the division and needs no polynomial.
template <int N>
ALWAYS_INLINE void quick_sigmoid(Vec (&x)[N]) {
  constexpr float kRounder = 12582912.f + 127;  // as above, with the bias of a float's exponent
  constexpr float kLinear = 6.01503049f, kConstant = 12.0301363f, kLimit = 84.f;
  Vec shifted[N], even[N];
  EACH_VECTOR x[i] = at_least(at_most(x[i], splat(kLimit)), splat(-kLimit));
  EACH_VECTOR shifted[i] = x[i] * -1.44269504f + kRounder;
  EACH_VECTOR x[i] += (shifted[i] - kRounder) * 0.693147181f;
  EACH_VECTOR even[i] = x[i] * x[i] + kConstant;
  EACH_VECTOR {
    const Vec above = even[i] + kLinear * x[i], below = even[i] - kLinear * x[i];
    x[i] = above / (below * (Vec)((Bits)shifted[i] << 23) + above);
  }
}

template <Activation Kind, int N>
ALWAYS_INLINE void activate(Vec (&x)[N], float slope) {
  if constexpr (Kind == Activation::relu) {
    EACH_VECTOR x[i] = at_least(x[i], Vec{});
  } else if constexpr (Kind == Activation::relu6) {
    EACH_VECTOR x[i] = at_most(at_least(x[i], Vec{}), splat(6.f));
  } else if constexpr (Kind == Activation::leaky) {
    EACH_VECTOR x[i] = x[i] < 0.f ? x[i] * slope : x[i];
  } else if constexpr (Kind == Activation::hard_swish) {
    EACH_VECTOR x[i] *= at_most(at_least(x[i] * (1.f / 6) + 0.5f, Vec{}), splat(1.f));
  } else if constexpr (Kind == Activation::swish) {
    Vec gate[N];
    EACH_VECTOR gate[i] = x[i];
    quick_sigmoid(gate);
    EACH_VECTOR x[i] *= gate[i];
  } else if constexpr (Kind != Activation::linear) {
    Vec e[N];
    EACH_VECTOR e[i] = Kind == Activation::mish ? x[i] : -x[i];
    // Mish squares the result.
    clamped_exp(e, -kLargestExponent, Kind == Activation::mish ? 30.f : kLargestExponent);
    if constexpr (Kind == Activation::mish) {
      // tanh(ln(1 + e)) = n / (n + 2) with n = e (e + 2): one exponential and one division.
      EACH_VECTOR e[i] *= e[i] + 2.f;
      EACH_VECTOR x[i] *= e[i] / (e[i] + 2.f);
    } else {
      EACH_VECTOR x[i] = 1.f / (1.f + e[i]) + (x[i] - x[i]);  // the last term keeps NaN
    }
  }
}

}  // namespace yolometer
