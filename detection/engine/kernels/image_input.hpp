// Reading uint8 images: into a map, or straight into a network's first convolution.
#pragma once

#include <cmath>

#include "tile_product.hpp"

namespace yolometer {

// Dense (batch, height, width, channels).
struct Images {
  const std::uint8_t* data;
  int batch, height, width, channels;

  Index row_length() const { return Index{width} * channels; }
  const std::uint8_t* row(int image, int y) const {
    return data + (Index{image} * height + y) * row_length();
  }
};

// The network's channel c is (byte + offset[c]) x scale[c], of channel c or of its mirror image.
struct Normalisation {
  std::vector<float> offset, scale;
  bool is_reversed = false;

  int channels() const { return static_cast<int>(offset.size()); }
  int source(int channel) const { return is_reversed ? channels() - 1 - channel : channel; }
  void check(int count) const {
    require(count == channels() && scale.size() == offset.size(), "other channels are normalised");
  }
};

inline std::vector<float> repeated(const std::vector<float>& values, Index length) {
  std::vector<float> result(length);
  for (Index i = 0; i < length; ++i) result[i] = values[i % values.size()];
  return result;
}

inline void add_image_input(Program& program, const Images& images, const Normalisation& how,
                            const View& output) {
  how.check(images.channels);
  require(output.same_shape({nullptr, images.batch, images.height, images.width, images.channels}),
          "images of the wrong size");
  require(output.stride == output.channels, "the scaled images must be dense");
  const Index length = images.row_length();
  const auto run = [=, offsets = repeated(how.offset, length),
                    scales = repeated(how.scale, length)](Index row, Scratch scratch) {
    const std::uint8_t* from = images.data + row * length;
    if (how.is_reversed) {
      const auto swapped = reinterpret_cast<std::uint8_t*>(scratch.own);
      for (Index i = 0, step = images.channels, end = length; i < end; i += step) {
        for (Index channel = 0; channel < step; ++channel) {
          swapped[i + channel] = from[i + step - 1 - channel];
        }
      }
      from = swapped;
    }
    float* __restrict to = output.data + row * length;
    const float *const offset = offsets.data(), *const scale = scales.data();
    for (Index i = 0, end = length; i < end; ++i) to[i] = (from[i] + offset[i]) * scale[i];
  };
  program.phases.push_back({Index{output.batch} * output.height, run, ceil_div(length, 4)});
}

// Scale and channel order are folded into the weights. For each row of the output, the rows under
// the window are widened into scratch memory, between margins of zeros. The offset is added there,
// so the padding stays exact. Without an offset, bytes are exact in int16 too.
class ImageConvolution {
 public:
  ImageConvolution(const Filters& filters, Epilogue epilogue, const Normalisation& how,
                   const MicroKernel& kernel)
      : window_(filters.window),
        channels_(filters.inputs),
        outputs_(filters.outputs),
        kernel_(std::ranges::count(how.offset, 0.f) == how.channels() ? kernel : fp32_kernel()),
        depth_(ceil_div(Index{window_.x.size} * channels_, values_per_word())),
        weights_(outputs_, window_.y.size, depth_, /*is_int16=*/false),
        scales_(round_up(outputs_, kLanes)),
        epilogue_(std::move(epilogue)) {
    how.check(channels_);
    require(window_.x.dilation == 1, "the first convolution must have no dilation");
    require(Index{window_.taps()} * channels_ <= kMostTerms, "the window is too large");
    require(epilogue_.channels() == outputs_, "the epilogue needs a channel per filter");
    for (int channel = 0; channel < channels_; ++channel) {
      offset_.push_back(how.offset[how.source(channel)]);
    }
    weights_.fill({}, [&](const Panel& panel) {
      for (int column = 0; column < panel.channels; ++column) pack(filters, how, panel, column);
    });
  }
  ImageConvolution(const ImageConvolution&) = delete;  // programs point at it

  bool is_int16() const { return kernel_.is_int16; }
  bool gains_from_int16() const { return std::ranges::count(offset_, 0.f) == channels_; }
  Index weight_count() const { return Index{outputs_} * channels_ * window_.taps(); }

  void add_to(Program& program, const Images& images, const View& output) const {
    require(images.channels == channels_, "the images have the wrong number of channels");
    require(images.batch == output.batch, "input and output must have one batch size");
    epilogue_.check({output, {}});
    const Axis& axis = window_.x;
    const Index pixels = std::max<Index>(axis.padding + images.width,
                                         Index{output.width - 1} * axis.stride + axis.size + 1);
    Regions regions;
    regions.row = round_up(ceil_div(pixels * channels_, values_per_word()), kLineFloats);
    regions.sums = window_.y.size * regions.row;
    regions.pointers = regions.sums + kRunPixels * round_up(outputs_, kLanes);
    const Index pointers = Index{window_.y.size} * (output.width + weights_.panels());
    const Index rows = Index{output.batch} * output.height, blocks = program.blocks(rows, 20);
    const auto run = [=, this, offsets = repeated(offset_, images.row_length())](Index task,
                                                                                 Scratch scratch) {
      compute(images, offsets.data(), output, Share(task, blocks, rows), regions, scratch.own);
    };
    program.phases.push_back({blocks, run, regions.pointers + 2 * pointers});
  }

 private:
  // So that the norm of a window's bytes stays below kNorm, as quantize.hpp's proof needs.
  static constexpr Index kMostTerms = 15000;
  static constexpr int kRunPixels = 8 * kTileRows;  // that the epilogue takes at a time

  struct Regions {  // of a task's scratch memory, in floats. It begins with the rows
    Index row, sums, pointers;
  };

  int values_per_word() const { return kernel_.is_int16 ? 2 : 1; }

  // In int16, a word holds two neighbouring values, in the order of the image's bytes.
  void pack(const Filters& filters, const Normalisation& how, const Panel& panel, int column) {
    const int output = panel.first_channel + column, span = window_.x.size * channels_;
    const auto weight = [&](int y, int i) {
      const int channel = how.source(i % channels_), tap = y * window_.x.size + i / channels_;
      return i < span ? double{filters.taps(output, channel)[tap]} * how.scale[channel] : 0;
    };
    double squares = 0;
    for (int i = 0; i < window_.y.size * span; ++i)
      squares += std::pow(weight(i / span, i % span), 2);
    const double scale = std::sqrt(squares) / kNorm;
    scales_.data()[output] = static_cast<float>(scale);  // which also carries what is not finite
    for (int y = 0; y < window_.y.size; ++y) {
      for (int word = 0; word < depth_; ++word) {
        float* const to = panel.weights + (Index{y} * depth_ + word) * panel.width + column;
        if (!kernel_.is_int16) {
          *to = static_cast<float>(weight(y, word));
        } else if (scale > 0 && std::isfinite(scale)) {
          const std::int16_t pair[] = {std::int16_t(std::lround(weight(y, 2 * word) / scale)),
                                       std::int16_t(std::lround(weight(y, 2 * word + 1) / scale))};
          std::memcpy(to, pair, sizeof pair);
        }
      }
    }
  }

  void widen(const std::uint8_t* __restrict from, const float* offsets, Index length,
             float* row) const {
    const Index margin = Index{window_.x.padding} * channels_;
    if (kernel_.is_int16) {
      typedef std::int16_t Value __attribute__((may_alias));
      Value* __restrict to = reinterpret_cast<Value*>(row) + margin;
      for (Index i = 0; i < length; ++i) to[i] = from[i];
    } else {
      float* __restrict to = row + margin;
      for (Index i = 0; i < length; ++i) to[i] = from[i] + offsets[i];
    }
  }

  void compute(const Images& images, const float* offsets, const View& output, Share block,
               const Regions& regions, float* scratch) const {
    const int taps = window_.y.size, width = output.width, panels = weights_.panels();
    const auto rows = reinterpret_cast<const float**>(scratch + regions.pointers);
    const float** const weights = rows + Index{taps} * width;
    const Index step = Index{window_.x.stride} * channels_ * 4 / values_per_word();  // in bytes
    std::fill_n(scratch, regions.sums, 0.f);
    for (int tap = 0; tap < taps; ++tap) {
      const auto first = reinterpret_cast<const char*>(scratch + tap * regions.row);
      for (int x = 0; x < width; ++x) {
        rows[Index{tap} * width + x] = reinterpret_cast<const float*>(first + x * step);
      }
      for (int index = 0; index < panels; ++index) {
        const Panel panel = weights_.panel(index);
        weights[index * taps + tap] = panel.weights + Index{tap} * depth_ * panel.width;
      }
    }
    float ones[kTileRows];
    std::fill_n(ones, kTileRows, 1.f);
    float* const sums = scratch + regions.sums;
    const Index stride = round_up(outputs_, kLanes);
    TileProduct product{};
    product.tap_stride = width, product.taps = taps, product.depth = depth_;
    product.sum_stride = stride, product.row_scales = ones;
    product.next_weights = Lookahead::over(scratch, 0, 1);
    for (Index row = block.first; row < block.end; ++row) {
      const int image = row / output.height, y = row % output.height;
      for (int tap = 0; tap < taps; ++tap) {
        float* const to = scratch + tap * regions.row;
        if (const int source = window_.y.source(y, tap); source >= 0 && source < images.height) {
          widen(images.row(image, source), offsets, images.row_length(), to);
        } else {
          std::fill_n(to, regions.row, 0.f);
        }
      }
      for (int left = 0; left < width; left += kRunPixels) {
        const Patch run{row * width + left, std::min(kRunPixels, width - left), 0, outputs_};
        const Index steps = ceil_div(run.pixels, kTileRows) * panels * taps * depth_;
        product.next_rows =
            Lookahead::over(output.at(run.first_pixel), run.pixels * output.stride, steps);
        for_each_tile(run.pixels, [&](int first, int count) INLINE_LAMBDA {
          product.rows = rows + left + first;
          for (int index = 0; index < panels; ++index) {
            const Panel panel = weights_.panel(index);
            product.weights = weights + index * taps;
            product.sums = sums + first * stride + panel.first_channel;
            product.column_scales = scales_.data() + panel.first_channel;
            kernel_.multiply(product, count, panel);
          }
        });
        epilogue_.apply(sums, stride, {output, {}}, run);
      }
    }
  }

  Window window_;
  int channels_, outputs_;
  const MicroKernel& kernel_;
  int depth_;  // words per row of the window
  PackedWeights weights_;
  Buffer scales_;
  std::vector<float> offset_;  // in the order of the image's channels
  Epilogue epilogue_;
};

}  // namespace yolometer
