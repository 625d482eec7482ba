// The softmax over each pixel's channels.
#pragma once

#include <limits>

#include "activation.hpp"
#include "program.hpp"

namespace yolometer {

// Combines all lanes, and leaves the result in each of them.
template <int Distance = kLanes / 2, class Combine>
ALWAYS_INLINE Vec across_lanes(Vec x, Combine combine) {
  const Vec other = [&]<int... Lane>(std::integer_sequence<int, Lane...>) INLINE_LAMBDA {
    return SHUFFLE(x, x, Lane ^ Distance...);
  }(std::make_integer_sequence<int, kLanes>{});
  if constexpr (Distance == 1) {
    return combine(x, other);
  } else {
    return across_lanes<Distance / 2>(combine(x, other), combine);
  }
}

// Of N rows side by side, since each is one long chain of dependent steps. It may work in place.
template <int N>
ALWAYS_INLINE void softmax_rows(const float* from, Index from_stride, float* to, Index to_stride,
                                int length) {
  const auto only = [](auto lanes, Vec x, float otherwise) INLINE_LAMBDA {
    if constexpr (std::is_same_v<decltype(lanes), AllLanes>) return x;
    Ints lane;
    UNROLL for (int i = 0; i < kLanes; ++i) lane[i] = i;
    return lane < int(lanes) ? x : splat(otherwise);
  };
  constexpr float kLowest = -std::numeric_limits<float>::infinity();
  Vec most[N], sum[N] = {};
  EACH_VECTOR most[i] = splat(kLowest);
  for_each_vector(length, [&](int first, auto lanes) INLINE_LAMBDA {
    EACH_VECTOR {
      most[i] =
          at_least(most[i], only(lanes, load(from + i * from_stride + first, lanes), kLowest));
    }
  });
  EACH_VECTOR most[i] = across_lanes(most[i], at_least);
  for_each_vector(length, [&](int first, auto lanes) INLINE_LAMBDA {
    Vec x[N], power[N];
    EACH_VECTOR power[i] = x[i] = load(from + i * from_stride + first, lanes) - most[i];
    clamped_exp(power, -80.f, 0.f);  // still a normal float when divided by a sum below 1,000
    EACH_VECTOR power[i] += x[i] == x[i] ? Vec{} : x[i];  // keeps NaN
    EACH_VECTOR sum[i] += only(lanes, power[i], 0.f);
    EACH_VECTOR store(to + i * to_stride + first, power[i], lanes);
  });
  EACH_VECTOR sum[i] = 1.f / across_lanes(sum[i], [](Vec a, Vec b) { return a + b; });
  for_each_vector(length, [&](int first, auto lanes) INLINE_LAMBDA {
    EACH_VECTOR {
      float* const at = to + i * to_stride + first;
      store(at, load(at, lanes) * sum[i], lanes);
    }
  });
}

inline void softmax(const float* from, Index from_stride, float* to, Index to_stride, int rows,
                    int length) {
  int row = 0;
  for (; row + 3 <= rows; row += 3) {
    softmax_rows<3>(from + row * from_stride, from_stride, to + row * to_stride, to_stride, length);
  }
  for (; row < rows; ++row) {
    softmax_rows<1>(from + row * from_stride, from_stride, to + row * to_stride, to_stride, length);
  }
}

inline void add_softmax(Program& program, const View& input, const View& output) {
  require(input.same_shape(output), "input and output must have one shape");
  const Index blocks = program.blocks(input.pixels(), ceil_div(16 << 10, input.channels));
  const auto run = [=](Index task, Scratch) {
    const Share block(task, blocks, input.pixels());
    softmax(input.at(block.first), input.stride, output.at(block.first), output.stride,
            block.count(), input.channels);
  };
  program.phases.push_back({blocks, run});
}

}  // namespace yolometer
