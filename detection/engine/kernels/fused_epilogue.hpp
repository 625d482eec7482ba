// The cheap epilogues, which a kernel applies to its sums while they are still in registers:
// y = x * scale + shift, then max(y, slope * y), then the residual. A slope of 1 is no activation.
#pragma once

#include "simd.hpp"

namespace yolometer {

// For one vector of each of some pixels. Every pointer is at the first of them.
struct FusedEpilogue {
  const float *scale, *shift;
  float slope;
  float* output;
  Index output_stride;
  const float* residual;  // may be null
  Index residual_stride;

  template <int Pixels, class Sum, class Lanes = AllLanes>
  ALWAYS_INLINE void finish(int channel, Sum sum, Lanes lanes = {}) const {
    const Vec factor = load(scale + channel, lanes), offset = load(shift + channel, lanes);
    Vec y[Pixels];
    UNROLL for (int i = 0; i < Pixels; ++i) {
      y[i] = sum(i) * factor + offset;
      y[i] = at_least(y[i], y[i] * slope);
    }
    if (residual) {
      UNROLL for (int i = 0; i < Pixels; ++i) y[i] +=
          load(residual + i * residual_stride + channel, lanes);
    }
    UNROLL for (int i = 0; i < Pixels; ++i)
        store(output + i * output_stride + channel, y[i], lanes);
  }
};

}  // namespace yolometer
