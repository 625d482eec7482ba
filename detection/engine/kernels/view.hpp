// The layout of activations, and the geometry of a sliding window over them.
#pragma once

#include <stdexcept>

#include "simd.hpp"

namespace yolometer {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// A channels-last tensor (batch, height, width, channels). Pixels follow each other `stride`
// floats apart, so a view can be some of the channels of a wider tensor.
struct View {
  float* data = nullptr;
  int batch = 0, height = 0, width = 0, channels = 0;
  Index stride = 0;
  int row_mask = -1;  // a ring buffer holds only its latest rows, a power of two of them

  Index pixels() const { return Index{batch} * height * width; }
  Index pixel(int image, int y, int x) const { return (Index{image} * height + y) * width + x; }
  float* at(Index pixel) const { return data + pixel * stride; }
  float* at(int image, int y, int x) const { return at(pixel(image, y & row_mask, x)); }
  bool contains(int y, int x) const { return y >= 0 && y < height && x >= 0 && x < width; }

  bool same_shape(const View& other) const {
    return batch == other.batch && height == other.height && width == other.width &&
           channels == other.channels;
  }
  View slice(int first, int count) const {
    return {data ? data + first : nullptr, batch, height, width, count, stride, row_mask};
  }
  View image(int index) const {
    return {data ? at(index, 0, 0) : nullptr, 1, height, width, channels, stride, row_mask};
  }
  View row(int y) const { return {data ? at(0, y, 0) : nullptr, 1, 1, width, channels, stride}; }
};

// A window along one axis. The output's size decides the padding after the input.
struct Axis {
  int size = 1, stride = 1, padding = 0, dilation = 1;

  // The input position that tap `tap` of output `position` reads. It may lie in the padding.
  int source(int position, int tap) const { return position * stride - padding + tap * dilation; }
};

struct Window {
  Axis y, x;

  int taps() const { return y.size * x.size; }
};

}  // namespace yolometer
