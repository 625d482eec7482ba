// Compares this build's kernels with plain loops in double precision. A build is checked before
// its first use, so one that a compiler or processor gets wrong is refused and not trusted.
#pragma once

#include <cmath>
#include <deque>
#include <numeric>
#include <random>
#include <string>

#include "attention.hpp"
#include "gather.hpp"
#include "image_input.hpp"
#include "max_pool.hpp"
#include "pointwise.hpp"
#include "softmax.hpp"
#include "sparse_convolution.hpp"
#include "strips.hpp"

namespace yolometer {

class SelfCheck {
 public:
  // Returns a description of the first disagreement, or nothing. Each round has new sizes.
  static std::string run(int rounds, int threads, const std::string& kernel = Fp32::kName) {
    SelfCheck check(threads, micro_kernel(kernel));
    for (int round = 0; round < rounds && check.failure_.empty(); ++round) {
      check.image_input(check.between(1, kPanelWidth + kLanes), round % 2);
      if (check.kernel_.is_int16) {  // which only layers this wide use
        const int wide = check.between(52, 64), many = check.between(32, kPanelWidth + 32);
        check.convolution(wide, many, 1, {1, 1, 0});
        check.convolution(wide, many, 1, {3, check.between(1, 2), 1});
        check.convolution(check.between(129, 133), 32, 1, {3, round % 2 + 1, 1});
        check.strips(wide);
        check.coarse(wide, many);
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
      check.coarse(inputs, outputs + kLanes);
      check.pool_and_upsample(inputs, {check.between(2, 5), check.between(1, 2), 1});
      check.softmax(outputs);
      check.gather(inputs);
      check.sparse(inputs, outputs, round % 3 + 1);
      check.attention(inputs, outputs);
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

  void coarse(int inputs, int outputs) {
    const Tensor small = tensor(between(1, 2), between(1, 4), between(1, 5), outputs);
    const Tensor input =
        tensor(small.view.batch, 2 * small.view.height, 2 * small.view.width, inputs);
    const Tensor output = output_for(input.view, outputs, {});
    const std::vector<float> weights = noise(outputs * inputs, 3 / std::sqrt(inputs));
    const Stage stage{noise(outputs, 2), noise(outputs, 1), next_activation(), 0.1f};
    const Convolution layer({weights.data(), outputs, inputs, {}}, 1, Epilogue({stage}, outputs),
                            kernel_);
    Program program{team_.threads(), {}};
    layer.add_to(program, input.view, {output.view, {}, small.view});
    team_.run(program.phases);
    compare("adding a coarse map", output.view, [&](int image, int y, int x, int channel) {
      const float* const pixel = input.view.at(image, y, x);
      const double first = small.view.at(image, y / 2, x / 2)[channel];
      const double sum =
          std::inner_product(pixel, pixel + inputs, &weights[channel * inputs], first);
      return plain_activation(sum * stage.scale[channel] + stage.shift[channel], stage);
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

  // Against the same layers on all cells: a depthwise one, and a grouped one after it.
  void sparse(int inputs, int outputs, int groups) {
    const int channels = inputs * groups;
    const Axis axis{3, 1, 1};
    const Tensor input = tensor(between(1, 2), between(1, 14), between(5, 19), channels);
    const Tensor scores = output_for(input.view, between(1, kLanes + 2), axis);
    Selection selection(scores.view, 1);
    selection.floor = 2 - 0.04f * between(0, 6) / scores.view.channels;
    Program program{team_.threads(), {}};
    selection.add_to(program);
    std::deque<Tensor> values;
    std::deque<Convolution> dense;
    std::deque<SparseConvolution> layers;
    View whole = input.view, part = input.view;
    for (const int reach : {1, 0}) {
      const int count = reach ? channels : outputs * groups, own = reach ? channels : groups;
      const std::vector<float> weights = noise(count * channels / own * 9, 0.2f);
      const Filters filters{weights.data(), count, channels / own, {axis, axis}};
      const Epilogue epilogue({{noise(count, 2), noise(count, 1), next_activation(), 0.1f}}, count);
      const View all = values.emplace_back(output_for(whole, count, axis)).view;
      const View some = values.emplace_back(output_for(whole, count, axis)).view;
      dense.emplace_back(filters, own, epilogue).add_to(program, whole, {all, {}});
      layers.emplace_back(filters, own, epilogue)
          .add_to(program, part, some, selection, reach, dense.back());
      whole = all, part = some;
    }
    team_.run(program.phases);
    compare("a sparse convolution", part, [&](int image, int y, int x, int channel) {
      const float* const own = scores.view.at(image, y, x);
      const bool passes = *std::max_element(own, own + scores.view.channels) > selection.floor;
      const auto& listed = selection.cells(image, 0).numbers;
      if (passes != std::ranges::binary_search(listed, y * part.width + x)) return NAN;
      return (passes ? whole : part).at(image, y, x)[channel];
    });
  }

  // The convolution of bytes, against that of the map which they give.
  void image_input(int outputs, bool has_offset) {
    const int channels = between(0, 3) ? 3 : 1, size = between(1, 6);
    const Axis axis{size, between(1, 3), between(0, size - 1)};
    const Tensor map = tensor(between(1, 2), between(6, 9), between(6, 60), channels, true);
    std::vector<std::uint8_t> bytes(map.values.size());
    for (std::uint8_t& byte : bytes) byte = between(0, 255);
    const Images images{bytes.data(), map.view.batch, map.view.height, map.view.width, channels};
    const Normalisation how{noise(channels, 100 * has_offset), noise(channels, 0.01f),
                            between(0, 1) == 1};
    const std::vector<float> weights = noise(outputs * channels * size * size, 1.f / size);
    const Filters filters{weights.data(), outputs, channels, {axis, axis}};
    const Epilogue epilogue({{noise(outputs, 2), noise(outputs, 1), next_activation(), 0.1f}},
                            outputs);
    const Tensor expected = output_for(map.view, outputs, axis);
    const Tensor output = output_for(map.view, outputs, axis);
    const Convolution of_map(filters, 1, epilogue);
    const ImageConvolution of_bytes(filters, epilogue, how, kernel_);
    Program program{team_.threads(), {}};
    add_image_input(program, images, how, map.view);
    of_map.add_to(program, map.view, {expected.view, {}});
    of_bytes.add_to(program, images, output.view);
    team_.run(program.phases);
    compare("scaling images", map.view, [&](int image, int y, int x, int channel) {
      const int byte = images.row(image, y)[x * channels + how.source(channel)];
      return (byte + how.offset[channel]) * how.scale[channel];
    });
    compare("a convolution of bytes", output.view, [&](int image, int y, int x, int channel) {
      return expected.view.at(image, y, x)[channel];
    });
  }

  void attention(int depth, int channels) {
    const int batch = between(1, 2), heads = between(1, 2), tokens = between(1, kPanelWidth + 9);
    const Tensor queries = tensor(batch, heads, between(1, 27), depth);
    const Tensor keys = tensor(batch, heads, tokens, depth);
    const Tensor values = tensor(batch, heads, tokens, channels);
    const Tensor output = tensor(batch, heads, queries.view.width, channels);
    Program program{team_.threads(), {}};
    Attention(queries.view, keys.view, values.view, output.view, 0.25f).add_to(program);
    team_.run(program.phases);
    std::vector<double> weights(tokens);
    compare("attention", output.view, [&](int image, int head, int query, int channel) {
      double total = 0, sum = 0;
      for (int key = 0; key < tokens; ++key) {
        const float *const a = queries.view.at(image, head, query), *const b = keys.view.at(
                                                                        image, head, key);
        if (channel == 0) weights[key] = std::exp(0.25 * std::inner_product(a, a + depth, b, 0.0));
        total += weights[key], sum += weights[key] * values.view.at(image, head, key)[channel];
      }
      return sum / total;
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
