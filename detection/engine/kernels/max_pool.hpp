// Max pooling, one axis after the other: a k x k window costs 2 k comparisons, not k^2.
#pragma once

#include <limits>

#include "program.hpp"

namespace yolometer {

// Writes the maximum of `count` pixels that lie `stride` floats apart. NaN wins, as in torch.
inline void maximum_of(const float* first, Index stride, int count, int channels, float* to) {
  for_each_vector(channels, [&](int channel, auto lanes) INLINE_LAMBDA {
    Vec best = splat(-std::numeric_limits<float>::infinity());
    for (int i = 0; i < count; ++i) {
      const Vec x = load(first + i * stride + channel, lanes);
      best = ((x > best) | (x != x)) ? x : best;
    }
    store(to + channel, best, lanes);
  });
}

inline void add_max_pool(Program& program, const View& input, const View& output,
                         const Window& window) {
  require(input.batch == output.batch && input.channels == output.channels,
          "pooling keeps the batch size and the channels");
  require(window.y.dilation == 1 && window.x.dilation == 1, "pooling has no dilation");
  const auto inside = [](const Axis& axis, int position, int limit) {
    const int first = std::clamp(axis.source(position, 0), 0, limit - 1);
    return std::pair{first, std::min(axis.source(position, axis.size), limit) - first};
  };
  const auto run = [=](Index row, Scratch scratch) {
    const int image = row / output.height, y = row % output.height, channels = input.channels;
    const auto [top, rows] = inside(window.y, y, input.height);
    for (int x = 0; x < input.width; ++x) {
      maximum_of(input.at(image, top, x), input.width * input.stride, rows, channels,
                 scratch.own + Index{x} * channels);
    }
    for (int x = 0; x < output.width; ++x) {
      const auto [left, columns] = inside(window.x, x, input.width);
      maximum_of(scratch.own + Index{left} * channels, channels, columns, channels,
                 output.at(image, y, x));
    }
  };
  program.phases.push_back(
      {Index{output.batch} * output.height, run, Index{input.width} * input.channels});
}

}  // namespace yolometer
