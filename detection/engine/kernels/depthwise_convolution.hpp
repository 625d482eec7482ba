// Convolution of each channel with its own filter, a vector of channels at a time.
// Weights: [tap][channel], the channels padded with zeros to whole vectors.
#pragma once

#include "layer.hpp"

namespace yolometer {

class DepthwiseConvolution final : public RowLayer {
 public:
  DepthwiseConvolution(const Filters& filters, Epilogue epilogue)
      : RowLayer(filters.window),
        padded_channels_(round_up(filters.outputs, kLanes)),
        weights_(window_.taps() * padded_channels_),
        epilogue_(std::move(epilogue)) {
    for (int channel = 0; channel < filters.outputs; ++channel) {
      for (int tap = 0; tap < window_.taps(); ++tap) {
        weights_.data()[tap * padded_channels_ + channel] = filters.taps(channel, 0)[tap];
      }
    }
  }

  const char* algorithm() const override { return "depthwise"; }

  Index row_scratch(int) const override { return kPixels * padded_channels_; }

  void compute_row(const View& input, int y, const Destination& to, float* scratch) const override {
    (this->*row_function())(input, y, to, scratch);
  }

 private:
  // At a time: independent sums hide the latency of each, and neighbours share their inputs.
  static constexpr int kPixels = kRegisters == 32 ? 10 : 5;
  using RowFunction = void (DepthwiseConvolution::*)(const View&, int, const Destination&,
                                                     float*) const;

  // The usual windows are known at compile time. A size of 0 stands for any window.
  RowFunction row_function() const {
    const Axis& axis = window_.x;
    if (axis.dilation == 1 && axis.size == 3 && axis.stride <= 2) {
      return axis.stride == 1 ? &DepthwiseConvolution::convolve_row<3, 1>
                              : &DepthwiseConvolution::convolve_row<3, 2>;
    }
    const bool is_five = axis.dilation == 1 && axis.size == 5 && axis.stride == 1;
    return is_five ? &DepthwiseConvolution::convolve_row<5, 1>
                   : &DepthwiseConvolution::convolve_row<0, 0>;
  }

  template <int Size, int Stride>
  void convolve_row(const View& input, int y, const Destination& to, float* scratch) const {
    const float slope = epilogue_.rectifying_slope(input.channels);
    for (int left = 0; left < to.output.width; left += kPixels) {
      const Patch patch{left, std::min(kPixels, to.output.width - left), 0, input.channels};
      const bool is_fused = slope >= 0 && patch.pixels == kPixels;
      const FusedEpilogue fused = epilogue_.fused(slope, to, patch);
      for_each_vector(input.channels, [&](int channel, auto lanes) INLINE_LAMBDA {
        Vec sums[kPixels] = {};
        for (int tap_y = 0; tap_y < window_.y.size; ++tap_y) {
          const int source_y = window_.y.source(y, tap_y);
          if (source_y < 0 || source_y >= input.height) continue;
          add_taps<Size, Stride>(
              input, input.at(0, source_y, 0) + channel, left, lanes,
              weights_.data() + tap_y * window_.x.size * padded_channels_ + channel, sums);
        }
        if (is_fused) {
          return fused.finish<kPixels>(
              channel, [&](int i) INLINE_LAMBDA { return sums[i]; }, lanes);
        }
        UNROLL for (int i = 0; i < kPixels; ++i) {
          store(scratch + i * padded_channels_ + channel, sums[i]);
        }
      });
      if (!is_fused) epilogue_.apply(scratch, padded_channels_, to, patch);
    }
  }

  // Adds one row of the window, for one vector of channels of the pixels from `left` on.
  template <int Size, int Stride, class Lanes>
  ALWAYS_INLINE void add_taps(const View& input, const float* row, int left, Lanes lanes,
                              const float* weights, Vec (&sums)[kPixels]) const {
    const Index stride = input.stride;
    const unsigned width = input.width;
    const auto at = [&](int x) INLINE_LAMBDA {
      return unsigned(x) < width ? load(row + x * stride, lanes) : Vec{};
    };
    if constexpr (Size == 0) {
      for (int tap = 0; tap < window_.x.size; ++tap) {
        const Vec weight = load(weights + tap * padded_channels_);
        UNROLL for (int i = 0; i < kPixels; ++i) {
          sums[i] += weight * at(window_.x.source(left + i, tap));
        }
      }
    } else {
      Vec factors[Size];
      UNROLL for (int tap = 0; tap < Size; ++tap) {
        factors[tap] = load(weights + tap * padded_channels_);
      }
      constexpr int kColumns = (kPixels - 1) * Stride + Size;
      const auto add = [&](auto read) INLINE_LAMBDA {
        _Pragma("GCC unroll 32") for (int column = 0; column < kColumns; ++column) {
          const Vec x = read(column);
          UNROLL for (int tap = 0; tap < Size; ++tap) {
            const int offset = column - tap;
            if (offset >= 0 && offset % Stride == 0 && offset / Stride < kPixels) {
              sums[offset / Stride] += factors[tap] * x;
            }
          }
        }
      };
      const int first = window_.x.source(left, 0);
      if (first < 0 || first + kColumns > input.width) {
        return add([&](int column) INLINE_LAMBDA { return at(first + column); });
      }
      const float* const from = row + first * stride;
      add([&](int column) INLINE_LAMBDA { return load(from + column * stride, lanes); });
    }
  }

  Index padded_channels_;
  Buffer weights_;
  Epilogue epilogue_;
};

}  // namespace yolometer
