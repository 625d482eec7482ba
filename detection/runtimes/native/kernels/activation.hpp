// Activation functions on vectors. NaN stays NaN in all of them.
#pragma once

#include "simd.hpp"

namespace yolometer {

enum class Activation { linear, relu, relu6, leaky, mish, swish, logistic };

// Relative error 2e-7. The argument is clamped so that the result's square is a normal float.
ALWAYS_INLINE Vec clamped_exp(Vec x) {
  x = at_least(at_most(x, splat(30.f)), splat(-40.f));
  constexpr float kRounder = 12582912.f;  // 1.5 x 2^23: adding it leaves an integer in the low bits
  const Vec shifted = x * 1.44269504f + kRounder;
  const Vec rest = x - (shifted - kRounder) * 0.693147181f;  // within +-ln(2) / 2
  Vec power = splat(0.00829031470f);
  power = power * rest + 0.0418979302f;
  power = power * rest + 0.166676358f;
  power = power * rest + 0.499991506f;
  power = power * rest + 0.999999701f;
  power = power * rest + 1.f;
  return (Vec)((Bits)power + ((Bits)shifted << 23));  // times 2^integer
}

template <Activation Kind>
ALWAYS_INLINE Vec activate(Vec x, float slope) {
  if constexpr (Kind == Activation::relu) {
    return at_least(x, Vec{});
  } else if constexpr (Kind == Activation::relu6) {
    return at_most(at_least(x, Vec{}), splat(6.f));
  } else if constexpr (Kind == Activation::leaky) {
    return x < 0.f ? x * slope : x;
  } else if constexpr (Kind == Activation::mish) {
    // tanh(ln(1 + e)) = n / (n + 2) with n = e (e + 2): one exponential and one division.
    const Vec e = clamped_exp(x), n = e * (e + 2.f);
    return x * (n / (n + 2.f));
  } else if constexpr (Kind == Activation::swish) {
    return x / (1.f + clamped_exp(-x));
  } else if constexpr (Kind == Activation::logistic) {
    return 1.f / (1.f + clamped_exp(-x)) + (x - x);  // the last term keeps NaN
  } else {
    return x;
  }
}

}  // namespace yolometer
