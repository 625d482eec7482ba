// Winograd's transforms along one axis, for filters of 3 taps.
//
// Filter and input are evaluated as polynomials at a few points, multiplied there, and
// interpolated back. Transformed input i is multiplied by transformed weight `weight_of(i)` and
// added to product `product_of(i)`.
#pragma once

#include "simd.hpp"

namespace yolometer {

template <int Outputs>
struct AtStrideOne {
  static constexpr int kStride = 1, kOutputs = Outputs;
  static constexpr int kInputs = Outputs + 2, kWeights = kInputs, kProducts = kInputs;
  static constexpr int weight_of(int input) { return input; }
  static constexpr int product_of(int input) { return input; }
};

// 4 outputs from 6 multiplications, not 12, at the points 0, +-a, +-b and infinity. Points on
// either side of 1 round several times less than the usual +-1 and +-2.
struct F4x3 : AtStrideOne<4> {
  static constexpr const char* kName = "winograd 4x4";
  static constexpr float a = 0.625f, b = 1.5f, aa = a * a, bb = b * b;

  static ALWAYS_INLINE void filter(const Vec (&g)[3], Vec (&u)[6]) {
    constexpr float at_a = 1 / (2 * aa * (aa - bb)), at_b = 1 / (2 * bb * (bb - aa));
    u[0] = g[0] * (1 / (aa * bb));
    u[1] = (g[0] + aa * g[2] + a * g[1]) * at_a;
    u[2] = (g[0] + aa * g[2] - a * g[1]) * at_a;
    u[3] = (g[0] + bb * g[2] + b * g[1]) * at_b;
    u[4] = (g[0] + bb * g[2] - b * g[1]) * at_b;
    u[5] = g[2];
  }

  static ALWAYS_INLINE void input(const Vec (&d)[6], Vec (&v)[6]) {
    const Vec even_a = d[4] - bb * d[2], odd_a = d[3] - bb * d[1];
    const Vec even_b = d[4] - aa * d[2], odd_b = d[3] - aa * d[1];
    v[0] = d[4] + aa * bb * d[0] - (aa + bb) * d[2];
    v[1] = even_a + a * odd_a;
    v[2] = even_a - a * odd_a;
    v[3] = even_b + b * odd_b;
    v[4] = even_b - b * odd_b;
    v[5] = d[5] + aa * bb * d[1] - (aa + bb) * d[3];
  }

  static ALWAYS_INLINE void output(const Vec (&m)[6], Vec (&y)[4]) {
    const Vec even_a = m[1] + m[2], odd_a = m[1] - m[2];
    const Vec even_b = m[3] + m[4], odd_b = m[3] - m[4];
    y[0] = m[0] + even_a + even_b;
    y[1] = a * odd_a + b * odd_b;
    y[2] = aa * even_a + bb * even_b;
    y[3] = m[5] + aa * a * odd_a + bb * b * odd_b;
  }
};

// 6 outputs from 8 multiplications, not 18, at the points 0, +-1/2, +-1, +-2 and infinity.
struct F6x3 : AtStrideOne<6> {
  static constexpr const char* kName = "winograd 6x6";
  static constexpr float kPoints[3] = {0.5f, 1.f, 2.f};

  // The square of the point that lies `offset` pairs after this one.
  static constexpr float square(int pair, int offset) {
    return kPoints[(pair + offset) % 3] * kPoints[(pair + offset) % 3];
  }

  static ALWAYS_INLINE void filter(const Vec (&g)[3], Vec (&u)[8]) {
    u[0] = -g[0];
    UNROLL for (int pair = 0; pair < 3; ++pair) {
      const float p = kPoints[pair], pp = p * p;
      const float at_p = 1 / (2 * pp * (pp - square(pair, 1)) * (pp - square(pair, 2)));
      u[2 * pair + 1] = (g[0] + pp * g[2] + p * g[1]) * at_p;
      u[2 * pair + 2] = (g[0] + pp * g[2] - p * g[1]) * at_p;
    }
    u[7] = g[2];
  }

  static ALWAYS_INLINE void input(const Vec (&d)[8], Vec (&v)[8]) {
    v[0] = d[6] - d[0] + 5.25f * (d[2] - d[4]);
    UNROLL for (int pair = 0; pair < 3; ++pair) {
      const float sum = square(pair, 1) + square(pair, 2);
      const float product = square(pair, 1) * square(pair, 2);
      const Vec even = d[6] - sum * d[4] + product * d[2], odd = d[5] - sum * d[3] + product * d[1];
      v[2 * pair + 1] = even + kPoints[pair] * odd;
      v[2 * pair + 2] = even - kPoints[pair] * odd;
    }
    v[7] = d[7] - d[1] + 5.25f * (d[3] - d[5]);
  }

  static ALWAYS_INLINE void output(const Vec (&m)[8], Vec (&y)[6]) {
    const Vec even_a = m[1] + m[2], even_b = m[3] + m[4], even_c = m[5] + m[6];
    const Vec odd_a = m[1] - m[2], odd_b = m[3] - m[4], odd_c = m[5] - m[6];
    y[0] = m[0] + even_b + even_a + even_c;
    y[1] = odd_b + 0.5f * odd_a + 2.f * odd_c;
    y[2] = even_b + 0.25f * even_a + 4.f * even_c;
    y[3] = odd_b + 0.125f * odd_a + 8.f * odd_c;
    y[4] = even_b + 0.0625f * even_a + 16.f * even_c;
    y[5] = m[7] + odd_b + 0.03125f * odd_a + 32.f * odd_c;
  }
};

// At stride 2: 4 outputs from 9 multiplications, not 12. The even inputs meet the outer taps, which
// is F(4, 2) at the points +-a, +-b and infinity. The odd inputs meet the middle tap. They are
// taken to the same finite points, so that both phases share their products and one transform back.
struct F4x3Stride2 {
  static constexpr const char* kName = "winograd stride 2";
  static constexpr int kStride = 2, kOutputs = 4, kInputs = 9, kWeights = 6, kProducts = 5;
  static constexpr int weight_of(int input) { return input < 5 ? input : 5; }
  static constexpr int product_of(int input) { return input % 5; }
  static constexpr float a = 0.5f, b = 1.25f, aa = a * a, bb = b * b;

  static ALWAYS_INLINE void filter(const Vec (&g)[3], Vec (&u)[6]) {
    u[0] = g[0] + a * g[2], u[1] = g[0] - a * g[2];
    u[2] = g[0] + b * g[2], u[3] = g[0] - b * g[2];
    u[4] = g[2], u[5] = g[1];
  }

  static ALWAYS_INLINE void input(const Vec (&d)[9], Vec (&v)[9]) {
    UNROLL for (int phase = 0; phase < 2; ++phase) {
      const Vec* const x = d + phase;
      const Vec odd_a = x[6] - bb * x[2], even_a = x[4] - bb * x[0];
      const Vec odd_b = x[6] - aa * x[2], even_b = x[4] - aa * x[0];
      v[5 * phase] = odd_a + a * even_a, v[5 * phase + 1] = odd_a - a * even_a;
      v[5 * phase + 2] = odd_b + b * even_b, v[5 * phase + 3] = odd_b - b * even_b;
    }
    v[4] = d[8] + aa * bb * d[0] - (aa + bb) * d[4];
  }

  // The points' scales are applied here and not to the filter, so its middle tap is stored once.
  static ALWAYS_INLINE void output(const Vec (&m)[5], Vec (&y)[4]) {
    constexpr float at_a = 1 / (2 * a * (aa - bb)), at_b = 1 / (2 * b * (bb - aa));
    const Vec even_a = m[0] - m[1], odd_a = m[0] + m[1], even_b = m[2] - m[3], odd_b = m[2] + m[3];
    y[0] = at_a * even_a + at_b * even_b;
    y[1] = a * at_a * odd_a + b * at_b * odd_b;
    y[2] = aa * at_a * even_a + bb * at_b * even_b;
    y[3] = m[4] + aa * a * at_a * odd_a + bb * b * at_b * odd_b;
  }
};

// Applies a transform of one axis to both: read(y, x) gives each of In x In vectors, and
// write(y, x, vector) takes each of Out x Out.
template <int In, int Out, void Transform(const Vec (&)[In], Vec (&)[Out]), class Read, class Write>
ALWAYS_INLINE void transform_square(Read read, Write write) {
  Vec half_done[Out][In];
  UNROLL for (int x = 0; x < In; ++x) {
    Vec column[In], result[Out];
    UNROLL for (int y = 0; y < In; ++y) column[y] = read(y, x);
    Transform(column, result);
    UNROLL for (int y = 0; y < Out; ++y) half_done[y][x] = result[y];
  }
  UNROLL for (int y = 0; y < Out; ++y) {
    Vec result[Out];
    Transform(half_done[y], result);
    UNROLL for (int x = 0; x < Out; ++x) write(y, x, result[x]);
  }
}

}  // namespace yolometer
