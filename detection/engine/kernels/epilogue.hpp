// What happens to a layer's sums on their way to memory: scale, shift, activation, residual sum.
#pragma once

#include <vector>

#include "activation.hpp"
#include "fused_epilogue.hpp"
#include "view.hpp"

namespace yolometer {

// activation(x * scale + shift), per channel. A bias is a shift; an unfolded norm is both.
struct Stage {
  std::vector<float> scale, shift;
  Activation activation = Activation::linear;
  float slope = 0.f;  // of leaky
};

// Where finished values go. `residual`, if it has data, is added to them last. `coarse` has half
// the height and width, and is added to the sums first. Only a 1x1 convolution with panels takes
// one.
struct Destination {
  View output, residual, coarse = {};

  Destination slice(int first, int count) const {
    return {output.slice(first, count), residual.slice(first, count), coarse.slice(first, count)};
  }
  Destination row(int image, int y) const {
    return {output.image(image).row(y), residual.image(image).row(y)};
  }
};

// Some channels of consecutive pixels.
struct Patch {
  Index first_pixel;
  int pixels, first_channel, channels;
};

class Epilogue {
 public:
  Epilogue(std::vector<Stage> stages, int channels) : stages_(std::move(stages)) {
    require(!stages_.empty(), "an epilogue needs a stage");
    for (const Stage& stage : stages_) {
      require(Index(stage.scale.size()) == channels && Index(stage.shift.size()) == channels,
              "a stage needs a scale and a shift for each channel");
    }
  }

  int channels() const { return static_cast<int>(stages_[0].scale.size()); }

  Epilogue slice(int first, int count) const {
    std::vector<Stage> stages;
    for (const Stage& stage : stages_) {
      const float *scale = stage.scale.data() + first, *shift = stage.shift.data() + first;
      stages.push_back(
          {{scale, scale + count}, {shift, shift + count}, stage.activation, stage.slope});
    }
    return Epilogue(std::move(stages), count);
  }

  // For vectors that hold `times` pixels side by side.
  Epilogue repeated(int times) const {
    std::vector<Stage> stages = stages_;
    for (Stage& stage : stages) {
      for (int i = 0; i < (times - 1) * channels(); ++i) {
        stage.scale.push_back(stage.scale[i]), stage.shift.push_back(stage.shift[i]);
      }
    }
    return Epilogue(std::move(stages), times * channels());
  }

  void check(const Destination& to) const {
    require(to.output.channels == channels(), "the output has the wrong number of channels");
    require(!to.residual.data || to.residual.same_shape(to.output),
            "the residual must have the output's shape");
    const View& coarse = to.coarse;
    require(!coarse.data || to.output.same_shape({nullptr, coarse.batch, 2 * coarse.height,
                                                  2 * coarse.width, coarse.channels}),
            "the coarse map must have half the output's size");
  }

  static void add_coarse(float* sums, Index stride, const Destination& to, const Patch& patch) {
    const int width = to.output.width;
    Index row = patch.first_pixel / width, x = patch.first_pixel % width;
    for (int pixel = 0; pixel < patch.pixels; ++pixel, sums += stride) {
      const float* const from = to.coarse.at(row / 2 * (width / 2) + x / 2) + patch.first_channel;
      for_each_vector(patch.channels, [&](int channel, auto lanes) INLINE_LAMBDA {
        store(sums + channel, load(sums + channel) + load(from + channel, lanes));
      });
      if (++x == width) x = 0, ++row;
    }
  }

  // Finishes `patch` from `sums`, whose pixels are `stride` floats apart.
  void apply(const float* sums, Index stride, const Destination& to, const Patch& patch) const {
    const Rows output = rows_of(to.output, patch);
    Rows input = {const_cast<float*>(sums), stride};
    for (const Stage& stage : stages_) {
      const bool adds = to.residual.data && &stage == &stages_.back();
      const Pass pass = adds ? pass_for<true>(stage.activation) : pass_for<false>(stage.activation);
      pass(stage, input, adds ? rows_of(to.residual, patch) : Rows{}, output, patch);
      input = output;
    }
  }

  // The slope with which a FusedEpilogue does all of this for `channels`, or a negative number if
  // none can.
  float rectifying_slope(int channels) const {
    const Stage& stage = stages_[0];
    if (stages_.size() > 1 || (channels % kLanes && !kHasMasks)) return -1;
    switch (stage.activation) {
      case Activation::linear: return 1;
      case Activation::relu: return 0;
      case Activation::leaky: return stage.slope <= 1 ? stage.slope : -1;
      default: return -1;
    }
  }

  ALWAYS_INLINE FusedEpilogue fused(float slope, const Destination& to, const Patch& patch) const {
    const Rows output = rows_of(to.output, patch);
    const Rows residual = to.residual.data ? rows_of(to.residual, patch) : Rows{};
    const int first = patch.first_channel;
    return {stages_[0].scale.data() + first,
            stages_[0].shift.data() + first,
            slope,
            output.data,
            output.stride,
            residual.data,
            residual.stride};
  }

  // Asks for the memory that `apply` will touch, so that it arrives while the sums are computed.
  static void prefetch_for(const Destination& to, const Patch& patch) {
    for (const View* view : {&to.output, &to.residual}) {
      if (!view->data) continue;
      const Rows rows = rows_of(*view, patch);
      for (int pixel = 0; pixel < patch.pixels; ++pixel) {
        for (int channel = 0; channel < patch.channels; channel += kLineFloats) {
          prefetch(reinterpret_cast<std::uintptr_t>(rows.at(pixel, channel)));
        }
      }
    }
  }

 private:
  struct Rows {
    float* data = nullptr;
    Index stride = 0;
    float* at(int pixel, int channel) const { return data + pixel * stride + channel; }
  };
  using Pass = void (*)(const Stage&, const Rows&, const Rows&, const Rows&, const Patch&);

  static Rows rows_of(const View& view, const Patch& patch) {
    return {view.at(patch.first_pixel) + patch.first_channel, view.stride};
  }

  template <Activation Kind, bool Adds>
  static void pass(const Stage& stage, const Rows& from, const Rows& added, const Rows& to,
                   const Patch& part) {
    // Copied field by field: the caller has just stored them so, and a wider load would stall.
    const Rows input{from.data, from.stride}, output{to.data, to.stride};
    const Rows residual = Adds ? Rows{added.data, added.stride} : Rows{};
    const Patch patch{0, part.pixels, part.first_channel, part.channels};
    const float* scale = stage.scale.data() + patch.first_channel;
    const float* shift = stage.shift.data() + patch.first_channel;
    const float slope = stage.slope;
    // Finishes Pixels x Vectors vectors side by side.
    const auto finish = [&]<int Pixels, int Vectors>(int pixel, int channel,
                                                     auto lanes) INLINE_LAMBDA {
      constexpr int N = Pixels * Vectors;
      const auto at = [&](const Rows& rows, int i) INLINE_LAMBDA {
        return rows.at(pixel + i / Vectors, channel + i % Vectors * kLanes);
      };
      Vec x[N];
      EACH_VECTOR {
        const int own = channel + i % Vectors * kLanes;
        x[i] = load(at(input, i), lanes) * load(scale + own, lanes) + load(shift + own, lanes);
      }
      activate<Kind>(x, slope);
      if constexpr (Adds) EACH_VECTOR x[i] += load(at(residual, i), lanes);
      EACH_VECTOR store(at(output, i), x[i], lanes);
    };
    if constexpr (Kind == Activation::swish) {
      if (patch.channels % (2 * kLanes) == 0) {  // little to set up, and nothing to spill
        for (int pixel = 0; pixel < patch.pixels; ++pixel) {
          for (int channel = 0; channel < patch.channels; channel += 2 * kLanes) {
            finish.template operator()<1, 2>(pixel, channel, AllLanes{});
          }
        }
        return;
      }
    }
    // Pixel by pixel, which is the order of memory.
    const auto finish_pixels = [&]<int Pixels>(int pixel) INLINE_LAMBDA {
      int done = 0;
      for (; done + 2 * kLanes <= patch.channels; done += 2 * kLanes) {
        finish.template operator()<Pixels, 2>(pixel, done, AllLanes{});
      }
      for_each_vector(patch.channels - done, [&](int channel, auto lanes) INLINE_LAMBDA {
        finish.template operator()<Pixels, 1>(pixel, done + channel, lanes);
      });
    };
    int pixel = 0;
    // An exponential is a long chain, which takes four vectors at a time to hide.
    for (; patch.channels == kLanes && pixel + 4 <= patch.pixels; pixel += 4) {
      finish.template operator()<4, 1>(pixel, 0, AllLanes{});
    }
    for (; pixel + 2 <= patch.pixels; pixel += 2) finish_pixels.template operator()<2>(pixel);
    if (pixel < patch.pixels) finish_pixels.template operator()<1>(pixel);
  }

  template <bool Adds>
  static Pass pass_for(Activation activation) {
    using enum Activation;
    static constexpr Pass kPasses[] = {
        pass<linear, Adds>, pass<relu, Adds>,  pass<relu6, Adds>,    pass<leaky, Adds>,
        pass<mish, Adds>,   pass<swish, Adds>, pass<logistic, Adds>, pass<hard_swish, Adds>};
    return kPasses[static_cast<int>(activation)];
  }

  std::vector<Stage> stages_;
};

}  // namespace yolometer
