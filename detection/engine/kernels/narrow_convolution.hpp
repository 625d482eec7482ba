// A convolution with so few filters that a pixel's outputs fit one vector of Lanes. Such layers
// come first in a small network, where the maps are largest and any cost per pixel counts.
//
// A task is a row of the output. Its sums are stored with no gaps between pixels, so the epilogue
// works on full vectors. Weights: [tap][input channel][Lanes].
#pragma once

#include "tile_product.hpp"

namespace yolometer {

template <int Lanes>
class NarrowConvolution final : public RowLayer {
 public:
  NarrowConvolution(const Filters& filters, Epilogue epilogue)
      : RowLayer(filters.window),
        inputs_(filters.inputs),
        outputs_(filters.outputs),
        weights_(Index{window_.taps()} * inputs_ * Lanes),
        repeated_(epilogue.repeated(std::max(kLanes / outputs_, 1))),
        epilogue_(std::move(epilogue)) {
    pack_taps(filters, {weights_.data(), 0, outputs_, Lanes});
  }

  const char* algorithm() const override { return "direct"; }

  Index row_scratch(int width) const override { return Index{width} * outputs_ + 2 * kLanes; }

  void compute_row(const View& input, int y, const Destination& to, float* scratch) const override {
    convolve_row(input, y, to.output.width, scratch);
    finish(scratch, to, {0, to.output.width, 0, outputs_});
  }

 private:
  typedef float Narrow __attribute__((vector_size(4 * Lanes), aligned(4), may_alias));
  static constexpr int kPixels = 8;  // at a time: independent sums hide the latency of each

  // A pixel's store runs on into the next pixels' sums, so they are stored from left to right.
  void convolve_row(const View& input, int y, int width, float* sums) const {
    const Axis& axis = window_.x;
    const int first = std::min<int>(ceil_div(axis.padding, axis.stride), width);
    int end = width;  // of the pixels whose windows lie within the row
    while (end > first && axis.source(end - 1, axis.size - 1) >= input.width) --end;
    int x = 0;
    if (end - first >= kPixels) {
      for (; x < first; ++x) convolve<1>(input, y, x, sums);
      for (; x < end; x += kPixels) {
        convolve<kPixels>(input, y, std::min(x, end - kPixels), sums);
      }
      x = end;
    }
    for (; x < width; ++x) convolve<1>(input, y, x, sums);
  }

  // Only a lone pixel's window may reach into the padding at the sides.
  template <int Pixels>
  ALWAYS_INLINE void convolve(const View& input, int y, int x, float* sums) const {
    const bool joins = Pixels > 1 && input.stride == inputs_ && window_.x.dilation == 1;
    const int span = joins ? window_.x.size : 1;
    const Index depth = span * inputs_, step = window_.x.stride * input.stride;
    Narrow totals[Pixels] = {};
    for (int tap_y = 0; tap_y < window_.y.size; ++tap_y) {
      for (int tap_x = 0; tap_x < window_.x.size; tap_x += span) {
        const int source_y = window_.y.source(y, tap_y), source_x = window_.x.source(x, tap_x);
        if (!input.contains(source_y, source_x)) continue;
        const float* const from = input.at(0, source_y, source_x);
        const float* weights =
            weights_.data() + Index{tap_y * window_.x.size + tap_x} * inputs_ * Lanes;
        for (Index channel = 0; channel < depth; ++channel, weights += Lanes) {
          const Narrow factors = *reinterpret_cast<const Narrow*>(weights);
          UNROLL for (int i = 0; i < Pixels; ++i) totals[i] += from[i * step + channel] * factors;
        }
      }
    }
    const Index outputs = outputs_;
    UNROLL for (int i = 0; i < Pixels; ++i) {
      *reinterpret_cast<Narrow*>(sums + (x + i) * outputs) = totals[i];
    }
  }

  void finish(float* sums, const Destination& to, const Patch& patch) const {
    if (kLanes % outputs_ || outputs_ == kLanes) return epilogue_.apply(sums, outputs_, to, patch);
    const Index floats = Index{patch.pixels} * outputs_;
    const Patch whole{0, int(ceil_div(floats, kLanes)), 0, kLanes};
    const auto flat = [&](float* data) { return View{data, 1, 1, whole.pixels, kLanes, kLanes}; };
    if (floats % kLanes == 0 && to.output.stride == outputs_ && !to.residual.data) {
      return repeated_.apply(sums, kLanes, {flat(to.output.at(patch.first_pixel)), {}}, whole);
    }
    repeated_.apply(sums, kLanes, {flat(sums), {}}, whole);
    const View output = to.output, residual = to.residual;
    const int lanes = outputs_;
    for (Index i = 0, pixel = patch.first_pixel; i < patch.pixels; ++i, ++pixel) {
      Vec value = load(sums + i * lanes);
      if (residual.data) value += load(residual.at(pixel), lanes);
      store(output.at(pixel), value, lanes);
    }
  }

  int inputs_, outputs_;
  Buffer weights_;
  Epilogue repeated_, epilogue_;  // the first is for a vector of several pixels
};

}  // namespace yolometer
