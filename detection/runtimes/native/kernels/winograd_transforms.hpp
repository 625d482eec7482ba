// Winograd's F(4, 3) along one axis: 4 outputs of a 3-tap filter from 6 products, not 12.
//
// Filter and input are evaluated as polynomials at the points 0, +-a, +-b and infinity, multiplied
// there, and interpolated back. Points on either side of 1 round several times less than the
// usual +-1 and +-2.
#pragma once

#include "simd.hpp"

namespace yolometer {

struct F4x3 {
  static constexpr int kOutputs = 4, kPoints = 6;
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
