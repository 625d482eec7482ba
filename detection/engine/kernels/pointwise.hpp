// Layers in which an output pixel depends on one input pixel.
#pragma once

#include "layer.hpp"

namespace yolometer {

// An epilogue with no convolution before it: a norm, an activation or a sum on its own.
class Pointwise final : public Layer {
 public:
  explicit Pointwise(Epilogue epilogue) : epilogue_(std::move(epilogue)) {}

  const char* algorithm() const override { return "pointwise"; }

  void add_to(Program& program, const View& input, const Destination& to) const override {
    require(input.same_shape(to.output), "input and output must have one shape");
    epilogue_.check(to);
    const auto run = [=, this](Index row, Scratch) {
      const Index first = row * input.width;
      epilogue_.apply(input.at(first), input.stride, to, {first, input.width, 0, input.channels});
    };
    program.phases.push_back({Index{input.batch} * input.height, run});
  }

 private:
  Epilogue epilogue_;
};

// Nearest-neighbour upsampling by whole factors. With factors of 1 it is a copy.
inline void add_upsample(Program& program, const View& input, const View& output) {
  require(input.batch == output.batch && input.channels == output.channels &&
              output.height % input.height == 0 && output.width % input.width == 0,
          "upsampling multiplies height and width by whole numbers");
  const int down = output.height / input.height, across = output.width / input.width;
  const auto run = [=](Index row, Scratch) {
    const int image = row / output.height, y = row % output.height;
    for (int x = 0; x < output.width; ++x) {
      std::memcpy(output.at(image, y, x), input.at(image, y / down, x / across),
                  sizeof(float) * input.channels);
    }
  };
  program.phases.push_back({Index{output.batch} * output.height, run});
}

}  // namespace yolometer
