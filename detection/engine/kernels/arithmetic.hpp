// The multiply-add of each number format and instruction set, from which micro-kernels are made.
//
// Operands are words of 32 bits, which are kept in arrays of float: one FP32 channel, or a pair of
// int16 channels. `add` multiplies one word of a row by a vector of weights.
//
// AMX is not used: it has no int16 instruction, and one built from int8 waits for memory.
#pragma once

#include "simd.hpp"

#if defined(__aarch64__)
#include <arm_neon.h>
#elif defined(__x86_64__)
#include <cpuid.h>
#endif

namespace yolometer {

struct Fp32 {
  static constexpr const char* kName = "fp32";
  static constexpr bool kIsInt16 = false;
  using Sum = Vec;

  static bool is_usable() { return true; }
  static ALWAYS_INLINE Vec weights(const float* from) { return load(from); }
  static ALWAYS_INLINE Vec input(const float* from) { return splat(*from); }
  static ALWAYS_INLINE Sum add(Sum sum, Vec input, Vec weights) { return sum + input * weights; }
};

// Plain code, and the reference for the others.
struct Int16 {
  static constexpr const char* kName = "portable";
  static constexpr bool kIsInt16 = true;
  using Sum = Ints;

  static bool is_usable() { return true; }
  static ALWAYS_INLINE Ints weights(const float* from) { return (Ints)load(from); }
  static ALWAYS_INLINE Ints input(const float* from) {
    std::int32_t pair;
    std::memcpy(&pair, from, sizeof pair);
    return pair - Ints{};
  }
  static ALWAYS_INLINE Sum add(Sum sum, Ints input, Ints weights) {
    const auto low = [](Ints pairs) INLINE_LAMBDA { return (Ints)((Bits)pairs << 16) >> 16; };
    return sum + low(input) * low(weights) + (input >> 16) * (weights >> 16);
  }
};

template <class... Arithmetic>
struct Choice {};

// The x86 instructions are written in assembly. With intrinsics, GCC 12 copies the sums between
// registers within the loop, and VNNI would need a module of its own.
#if defined(__x86_64__) && YOLOMETER_LANES == YOLOMETER_NATIVE_LANES
struct Int16Madd : Int16 {
  static constexpr const char* kName = kLanes == 16 ? "avx512" : kLanes == 8 ? "avx2" : "sse2";

  static ALWAYS_INLINE Sum add(Sum sum, Ints input, Ints weights) {
#if defined(__AVX2__)
    Ints products;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
        : "+v"(sum), "=&v"(products)
        : "v"(input), "v"(weights));
#else
    sum += (Ints)_mm_madd_epi16((__m128i)input, (__m128i)weights);
#endif
    return sum;
  }
};

#if YOLOMETER_LANES == 4
using Int16Choice = Choice<Int16Madd, Int16>;
#else
// Tests set this, to run the kernel of 8 lanes on a processor that has only AVX-512's encoding.
#if YOLOMETER_LANES == 16 || defined(YOLOMETER_EVEX_VNNI)
#define YOLOMETER_VPDPWSSD "vpdpwssd"
inline bool has_vnni() { return __builtin_cpu_supports("avx512vnni"); }
#else
#define YOLOMETER_VPDPWSSD "%{vex%} vpdpwssd"
inline bool has_vnni() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & 1 << 4);
}
#endif

struct Int16Vnni : Int16 {
  static constexpr const char* kName = kLanes == 16 ? "avx512_vnni" : "avx_vnni";

  static bool is_usable() { return has_vnni(); }
  static ALWAYS_INLINE Sum add(Sum sum, Ints input, Ints weights) {
    asm(YOLOMETER_VPDPWSSD " %2, %1, %0" : "+v"(sum) : "v"(input), "v"(weights));
    return sum;
  }
};
using Int16Choice = Choice<Int16Vnni, Int16Madd, Int16>;
#endif

#elif defined(__aarch64__) && YOLOMETER_LANES == 4
struct Int16Neon : Int16 {
  static constexpr const char* kName = "neon";

  // The pairs' first channels in the low half, and their second ones in the high half.
  static ALWAYS_INLINE int16x8_t weights(const float* from) {
    const int16x8_t pairs = (int16x8_t)load(from);
    return vcombine_s16(vget_low_s16(vuzp1q_s16(pairs, pairs)),
                        vget_low_s16(vuzp2q_s16(pairs, pairs)));
  }
  static ALWAYS_INLINE Sum add(Sum sum, Ints input, int16x8_t weights) {
    const int16x8_t pair = (int16x8_t)input;
    const int32x4_t first = vmlal_laneq_s16((int32x4_t)sum, vget_low_s16(weights), pair, 0);
    return (Ints)vmlal_high_laneq_s16(first, weights, pair, 1);
  }
};
using Int16Choice = Choice<Int16Neon, Int16>;

#else
using Int16Choice = Choice<Int16>;
#endif

}  // namespace yolometer
