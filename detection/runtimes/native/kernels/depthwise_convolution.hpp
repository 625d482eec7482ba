// Convolution of each channel with its own filter, a vector of channels at a time.
// Weights: [tap][channel], the channels padded with zeros to whole vectors.
#pragma once

#include "layer.hpp"

namespace yolometer {

class DepthwiseConvolution final : public Layer {
 public:
  DepthwiseConvolution(const Filters& filters, Epilogue epilogue)
      : window_(filters.window),
        padded_channels_(round_up(filters.outputs, kLanes)),
        weights_(window_.taps() * padded_channels_),
        zeros_(padded_channels_),
        epilogue_(std::move(epilogue)) {
    for (int channel = 0; channel < filters.outputs; ++channel) {
      for (int tap = 0; tap < window_.taps(); ++tap) {
        weights_.data()[tap * padded_channels_ + channel] = filters.taps(channel, 0)[tap];
      }
    }
  }

  const char* algorithm() const override { return "depthwise"; }

  void add_to(Program& program, const View& input, const Destination& to) const override {
    const int height = to.output.height;
    const auto run = [=, this](Index row, Scratch scratch) {
      convolve_row(input, to, row / height, row % height, scratch.own);
    };
    const Index pointer_floats = window_.taps() * kPixels * sizeof(float*) / sizeof(float);
    program.phases.push_back({Index{to.output.batch} * height, run, sum_floats() + pointer_floats});
  }

 private:
  static constexpr int kPixels = 5;  // at a time: independent sums hide the latency of each

  Index sum_floats() const { return kPixels * padded_channels_; }

  void convolve_row(const View& input, const Destination& to, int image, int y,
                    float* scratch) const {
    const float** const rows = reinterpret_cast<const float**>(scratch + sum_floats());
    const int taps = window_.taps();
    const Index step = window_.x.stride * input.stride;
    const auto is_inside = [&](int x, int tap_y, int tap_x) {
      return input.contains(window_.y.source(y, tap_y), window_.x.source(x, tap_x));
    };
    const float slope = input.channels % kLanes ? -1 : epilogue_.rectifying_slope();
    // Away from the edges, the pointers of the row's first such pixel serve all that follow it.
    int pointed_at = -1;
    for (int left = 0; left < to.output.width; left += kPixels) {
      const bool inner = is_inside(left, 0, 0) &&
                         is_inside(left + kPixels - 1, window_.y.size - 1, window_.x.size - 1);
      if (!inner || pointed_at < 0) point_at_inputs(input, image, y, left, rows);
      pointed_at = !inner ? -1 : pointed_at < 0 ? left : pointed_at;
      const Patch patch{to.output.pixel(image, y, left), std::min(kPixels, to.output.width - left),
                        0, input.channels};
      const bool rectifies = slope >= 0 && patch.pixels == kPixels;
      const FusedEpilogue fused = epilogue_.fused(slope, to, patch);
      const auto finish = [&](int channel, const Vec(&sums)[kPixels]) INLINE_LAMBDA {
        if (rectifies)
          return fused.finish<kPixels>(channel, [&](int i) INLINE_LAMBDA { return sums[i]; });
        UNROLL for (int i = 0; i < kPixels; ++i)
            store(scratch + i * padded_channels_ + channel, sums[i]);
      };
      if (inner) {
        const Index offset = (left - pointed_at) * step;
        sum(input.channels, taps, finish,
            [=](int tap, int i) INLINE_LAMBDA { return rows[tap * kPixels] + offset + i * step; });
      } else {
        sum(input.channels, taps, finish,
            [=](int tap, int i) INLINE_LAMBDA { return rows[tap * kPixels + i]; });
      }
      if (!rectifies) epilogue_.apply(scratch, padded_channels_, to, patch);
    }
  }

  // Fills rows[tap][pixel].
  void point_at_inputs(const View& input, int image, int y, int left, const float** rows) const {
    for (int tap_y = 0; tap_y < window_.y.size; ++tap_y) {
      const int source_y = window_.y.source(y, tap_y);
      for (int tap_x = 0; tap_x < window_.x.size; ++tap_x) {
        for (int x = left; x < left + kPixels; ++x) {
          const int source_x = window_.x.source(x, tap_x);
          const bool inside = input.contains(source_y, source_x);
          *rows++ = inside ? input.at(image, source_y, source_x) : zeros_.data();
        }
      }
    }
  }

  template <class Finish, class Source>
  ALWAYS_INLINE void sum(int channels, int taps, Finish finish, Source source) const {
    const Index stride = padded_channels_;
    const float* const weights = weights_.data();
    for_each_vector(channels, [&](int channel, auto lanes) INLINE_LAMBDA {
      Vec sums[kPixels] = {};
      for (int tap = 0; tap < taps; ++tap) {
        const Vec weight = load(weights + tap * stride + channel);
        UNROLL for (int i = 0; i < kPixels; ++i) sums[i] +=
            weight * load(source(tap, i) + channel, lanes);
      }
      finish(channel, sums);
    });
  }

  Window window_;
  Index padded_channels_;
  Buffer weights_, zeros_;
  Epilogue epilogue_;
};

}  // namespace yolometer
