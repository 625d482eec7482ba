// Compares this build's kernels with plain loops in double precision. A build is checked before
// its first use, so one that a compiler or processor gets wrong is refused and not trusted.
#pragma once

#include <cmath>
#include <deque>
#include <random>
#include <string>

#include "convolution.hpp"
#include "gather.hpp"
#include "max_pool.hpp"
#include "pointwise.hpp"
#include "softmax.hpp"
#include "strips.hpp"

namespace yolometer {

class SelfCheck {
 public:
  // Returns a description of the first disagreement, or nothing. Each round has new sizes.
  static std::string run(int rounds, int threads, const std::string& kernel = Fp32::kName) {
    SelfCheck check(threads, micro_kernel(kernel));
    for (int round = 0; round < rounds && check.failure_.empty(); ++round) {
      if (check.kernel_.is_int16) {  // which only layers this wide use
        const int wide = check.between(52, 64), many = check.between(32, kPanelWidth + 32);
        check.convolution(wide, many, 1, {1, 1, 0});
        check.convolution(wide, many, 1, {3, check.between(1, 2), 1});
        check.convolution(check.between(129, 133), 32, 1, {3, round % 2 + 1, 1});
        check.strips(wide);
        continue;
      }
      const int inputs = check.between(8, 2 * kLanes + 3);
      const int outputs = check.between(1, kPanelWidth + kLanes);
      check.convolution(inputs, outputs, 1, {3, 1, 1});
      check.convolution(check.between(129, 133), check.between(1, kLanes + 1), 1, {3, 1, 1});
      check.convolution(inputs + 8, outputs, 1, {3, 2, 1});
      check.convolution(inputs, outputs, 1, {1, 1, 0});
      check.convolution(3, outputs, 1, {3, check.between(1, 2), 1}, /*dense=*/true);
      check.convolution(check.between(1, 4), outputs, 1, {3, 2, 2, 2});
      check.convolution(2, 6, 2, {2, 1, 0});
      check.convolution(1, inputs, inputs, {5, check.between(1, 2), 2});
      check.convolution(inputs, kPanelWidth + kLanes, 1, {1, 1, 0});
      check.convolution(1, kLanes, kLanes, {3, 1, 1});
      check.strips(inputs);
      check.pool_and_upsample(inputs, {check.between(2, 5), check.between(1, 2), 1});
      check.softmax(outputs);
      check.gather(inputs);
    }
    return check.failure_;
  }

 private:
  // Exactly as long as its view needs, so that a sanitizer sees any access beyond it.
  struct Tensor {
    std::vector<float> values;
    View view;
  };

  SelfCheck(int threads, const MicroKernel& kernel) : team_(threads), kernel_(kernel) {}

  int between(int least, int most) { return least + random_() % (most - least + 1); }

  Activation next_activation() { return Activation(activations_++ % kActivations); }

  std::vector<float> noise(Index count, float reach) {
    std::vector<float> values(count);
    for (float& value : values) value = reach * between(-1000, 1000) / 1000;
    return values;
  }

  Tensor tensor(int batch, int height, int width, int channels, bool dense = false) {
    View view{nullptr, batch, height, width, channels, channels + (dense ? 0 : between(0, 3))};
    Tensor result{noise((view.pixels() - 1) * view.stride + channels, 2), view};
    result.view.data = result.values.data();
    return result;
  }

  Tensor output_for(const View& input, int channels, const Axis& axis) {
    const auto side = [&](int length) {
      return (length + 2 * axis.padding - axis.dilation * (axis.size - 1) - 1) / axis.stride + 1;
    };
    return tensor(input.batch, side(input.height), side(input.width), channels);
  }

  static double plain_activation(double x, const Stage& stage) {
    switch (stage.activation) {
      case Activation::relu: return std::max(x, 0.0);
      case Activation::relu6: return std::clamp(x, 0.0, 6.0);
      case Activation::leaky: return x < 0 ? stage.slope * x : x;
      case Activation::mish: return x * std::tanh(std::log1p(std::exp(x)));
      case Activation::swish: return x / (1 + std::exp(-x));
      case Activation::logistic: return 1 / (1 + std::exp(-x));
      case Activation::hard_swish: return x * std::clamp(x + 3, 0.0, 6.0) / 6;
      default: return x;
    }
  }

  template <class Visit>
  static void for_each_tap(const View& input, const Axis& axis, int image, int y, int x,
                           Visit visit) {
    for (int tap = 0; tap < axis.size * axis.size; ++tap) {
      const int row = y * axis.stride - axis.padding + tap / axis.size * axis.dilation;
      const int column = x * axis.stride - axis.padding + tap % axis.size * axis.dilation;
      if (input.contains(row, column)) visit(tap, input.at(image, row, column));
    }
  }

  template <class Expected>
  void compare(const char* name, const View& output, Expected expected) {
    for (Index pixel = 0; pixel < output.pixels(); ++pixel) {
      const int x = pixel % output.width, y = pixel / output.width % output.height;
      for (int channel = 0; channel < output.channels; ++channel) {
        const double right = expected(pixel / output.width / output.height, y, x, channel);
        const double actual = output.at(pixel)[channel];
        if (std::abs(actual - right) <= (kernel_.is_int16 ? 0.1 : 1e-3)) continue;
        failure_ = std::string(name) + " gives " + std::to_string(actual) + " for " +
                   std::to_string(right);
        return;
      }
    }
  }

  void convolution(int inputs, int outputs, int groups, const Axis& axis, bool dense = false) {
    const Tensor input =
        tensor(between(1, 2), between(3, 9), between(3, 19), inputs * groups, dense);
    const Tensor output = output_for(input.view, outputs, axis);
    const Tensor residual = output_for(input.view, outputs, axis);
    const int depth = inputs * axis.size * axis.size;
    const std::vector<float> weights = noise(outputs * depth, 3 / std::sqrt(depth));
    const Filters filters{weights.data(), outputs, inputs, {axis, axis}};
    const Stage stage{noise(outputs, 2), noise(outputs, 1), next_activation(), 0.1f};

    const Convolution layer(filters, groups, Epilogue({stage}, outputs), kernel_);
    Program program{team_.threads(), {}};
    layer.add_to(program, input.view, {output.view, residual.view});
    team_.run(program.phases);
    compare(layer.algorithm(), output.view, [&](int image, int y, int x, int channel) {
      double sum = 0;
      for_each_tap(input.view, axis, image, y, x, [&](int tap, const float* pixel) {
        pixel += channel / (outputs / groups) * inputs;
        for (int i = 0; i < inputs; ++i) sum += double{pixel[i]} * filters.taps(channel, i)[tap];
      });
      return plain_activation(sum * stage.scale[channel] + stage.shift[channel], stage) +
             residual.view.at(image, y, x)[channel];
    });
  }

  // Against the same layers run one by one, which `convolution` checks.
  void strips(int channels) {
    const int expanded = between(kLanes + 1, kPanelWidth + kLanes), size = between(1, 2) * 2 + 1;
    const struct {
      int outputs, groups;
      Axis axis;
    } links[] = {{channels, 1, {3, between(1, 2), 1}},
                 {expanded, 1, {1, 1, 0}},
                 {expanded, expanded, {size, between(1, 2), size / 2}},
                 {between(1, 3 * kLanes), 1, {1, 1, 0}}};
    std::deque<Tensor> values;
    values.push_back(tensor(between(1, 2), between(3, 30), between(3, 19), 3, /*dense=*/true));
    std::deque<Convolution> layers;
    std::vector<Strips::Link> chain;
    Program program{team_.threads(), {}};
    for (const auto& [outputs, groups, axis] : links) {
      const View input = values.back().view;
      const int inputs = input.channels / groups, depth = inputs * axis.size * axis.size;
      const std::vector<float> weights = noise(outputs * depth, 2 / std::sqrt(depth));
      const Stage stage{noise(outputs, 2), noise(outputs, 1), next_activation(), 0.1f};
      layers.emplace_back(Filters{weights.data(), outputs, inputs, {axis, axis}}, groups,
                          Epilogue({stage}, outputs), kernel_);
      const View output = values.emplace_back(output_for(input, outputs, axis)).view;
      layers.back().add_to(program, input, {output, {}});
      chain.push_back({&layers.back(), output.height, output.width});
    }
    const View alone = values.back().view;
    const Tensor output = output_for(alone, alone.channels, {});
    const Tensor residual = output_for(alone, alone.channels, {});
    Strips(chain, values.front().view, {output.view, residual.view}).add_to(program);
    team_.run(program.phases);
    compare("a chain in strips", output.view, [&](int image, int y, int x, int channel) {
      return alone.at(image, y, x)[channel] + residual.view.at(image, y, x)[channel];
    });
  }

  void pool_and_upsample(int channels, const Axis& axis) {
    const Tensor input = tensor(between(1, 2), between(3, 9), between(3, 9), channels);
    const Tensor pooled = output_for(input.view, channels, axis);
    const Tensor output =
        tensor(input.view.batch, 2 * pooled.view.height, 2 * pooled.view.width, channels);
    Program program{team_.threads(), {}};
    add_max_pool(program, input.view, pooled.view, {axis, axis});
    add_upsample(program, pooled.view, output.view);
    team_.run(program.phases);
    compare("pooling and upsampling", output.view, [&](int image, int y, int x, int channel) {
      float best = -INFINITY;
      for_each_tap(input.view, axis, image, y / 2, x / 2,
                   [&](int, const float* pixel) { best = std::max(best, pixel[channel]); });
      return best;
    });
  }

  void softmax(int channels) {
    const Tensor input = tensor(1, between(1, 3), between(1, 9), channels);
    const Tensor output = output_for(input.view, channels, {});
    Program program{team_.threads(), {}};
    add_softmax(program, input.view, output.view);
    team_.run(program.phases);
    compare("softmax", output.view, [&](int image, int y, int x, int channel) {
      const float* const pixel = input.view.at(image, y, x);
      double sum = 0;
      for (int i = 0; i < channels; ++i) sum += std::exp(double{pixel[i]} - pixel[channel]);
      return 1 / sum;
    });
  }

  // The first row is copied as it is, and the second is transposed.
  void gather(int side) {
    const Tensor input = tensor(1, 2, side, side, /*dense=*/true);
    const Tensor output = tensor(1, 2, side, side, /*dense=*/true);
    const Source source{input.view.data, Index(input.values.size())};
    const int row = side * side;
    std::vector<Run> runs{{0, 0, 1, 0, 1, row}};
    for (int i = 0; i < side; ++i) runs.push_back({0, row + i, side, row + i * side, 1, side});
    Program program{team_.threads(), {}};
    add_gather(program, {&source}, runs, output.view.data, source.size);
    team_.run(program.phases);
    compare("gathering", output.view, [&](int, int y, int x, int channel) {
      return y ? input.view.at(0, y, channel)[x] : input.view.at(0, y, x)[channel];
    });
  }

  Team team_;
  const MicroKernel& kernel_;
  std::minstd_rand random_;
  int activations_ = 0;
  std::string failure_;
};

}  // namespace yolometer
