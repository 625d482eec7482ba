// The vector type of this build. All kernels are written against it with the compiler's vector
// extensions, and compiled once for each instruction set.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__SSE__)
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
#define YOLOMETER_NATIVE_LANES 16
#elif defined(__AVX2__)
#define YOLOMETER_NATIVE_LANES 8
#else
#define YOLOMETER_NATIVE_LANES 4
#endif

// Tests set this to run any width on any processor.
#ifndef YOLOMETER_LANES
#define YOLOMETER_LANES YOLOMETER_NATIVE_LANES
#endif

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Ints{__VA_ARGS__})
#endif

namespace yolometer {

constexpr int kLanes = YOLOMETER_LANES;
#if defined(__aarch64__) || YOLOMETER_LANES == 16
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif
constexpr int kLineFloats = 16;  // in a cache line

using Index = std::int64_t;
using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
// A typedef, because Clang drops the alignment from an alias and then faults on such loads.
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
using AllLanes = std::integral_constant<int, kLanes>;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

ALWAYS_INLINE Vec splat(float x) { return x - Vec{}; }

// Both return `x` when it is NaN. GCC would spend a comparison and a blend on the portable form.
#if defined(__AVX512F__) && YOLOMETER_LANES == 16
ALWAYS_INLINE Vec at_least(Vec x, Vec floor) { return _mm512_maskz_max_ps(0xFFFF, floor, x); }
ALWAYS_INLINE Vec at_most(Vec x, Vec ceiling) { return _mm512_maskz_min_ps(0xFFFF, ceiling, x); }
#elif defined(__AVX2__) && YOLOMETER_LANES == 8
ALWAYS_INLINE Vec at_least(Vec x, Vec floor) { return _mm256_max_ps(floor, x); }
ALWAYS_INLINE Vec at_most(Vec x, Vec ceiling) { return _mm256_min_ps(ceiling, x); }
#else
ALWAYS_INLINE Vec at_least(Vec x, Vec floor) { return floor > x ? floor : x; }
ALWAYS_INLINE Vec at_most(Vec x, Vec ceiling) { return ceiling < x ? ceiling : x; }
#endif

ALWAYS_INLINE Vec square_root(Vec x) {
  UNROLL for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

// Lane i of the result is the sum of the lanes of x[i], which is overwritten. Every sum is formed
// in the same order, wherever its vector stands.
template <int Count = kLanes>
ALWAYS_INLINE Vec sum_of_each(Vec (&x)[kLanes]) {
  if constexpr (Count == 1) {
    return x[0];
  } else {
    [&]<int... Lane>(std::integer_sequence<int, Lane...>) INLINE_LAMBDA {
      UNROLL for (int i = 0; i < Count / 2; ++i) {
        const Vec a = x[2 * i], b = x[2 * i + 1];
        x[i] = SHUFFLE(a, b, 2 * Lane...) + SHUFFLE(a, b, 2 * Lane + 1 ...);
      }
    }(std::make_integer_sequence<int, kLanes>{});
    return sum_of_each<Count / 2>(x);
  }
}

ALWAYS_INLINE Vec load(const float* from, AllLanes = {}) {
  return *reinterpret_cast<const UnalignedVec*>(from);
}
ALWAYS_INLINE void store(float* to, Vec x, AllLanes = {}) {
  *reinterpret_cast<UnalignedVec*>(to) = x;
}

// The first `count` lanes only: no memory beyond them is touched, and the rest load as zero.
#if defined(__AVX512F__) && YOLOMETER_LANES == 16
constexpr bool kHasMasks = true;  // so a partial vector costs no more than a whole one
ALWAYS_INLINE Vec load(const float* from, int count) {
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
}
ALWAYS_INLINE void store(float* to, Vec x, int count) {
  _mm512_mask_storeu_ps(to, (1u << count) - 1, x);
}
#else
constexpr bool kHasMasks = false;
inline Vec load(const float* from, int count) {
  Vec x{};
  if (count == kLanes / 2) return std::memcpy(&x, from, sizeof x / 2), x;
  for (int lane = 0; lane < count; ++lane) x[lane] = from[lane];
  return x;
}
inline void store(float* to, Vec x, int count) {
  if (count == kLanes / 2) return void(std::memcpy(to, &x, sizeof x / 2));
  for (int lane = 0; lane < count; ++lane) to[lane] = x[lane];
}
#endif

// Calls body(first channel, lanes) for each vector of `channels`. `lanes` is AllLanes, known at
// compile time, for all but a last partial vector.
template <class Body>
ALWAYS_INLINE void for_each_vector(int channels, Body body) {
  int channel = 0;
  for (; channel + kLanes <= channels; channel += kLanes) body(channel, AllLanes{});
  if (channel < channels) body(channel, channels - channel);
}

// Into the second-level cache. The address need not be valid.
ALWAYS_INLINE void prefetch(std::uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

}  // namespace yolometer
