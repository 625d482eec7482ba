// What all kinds of layer have in common.
#pragma once

#include "epilogue.hpp"
#include "program.hpp"

namespace yolometer {

// A convolution's weights as torch stores them: (outputs, inputs, height, width).
struct Filters {
  const float* data;
  int outputs, inputs;
  Window window;

  const float* taps(int output, int input) const {
    return data + (Index{output} * inputs + input) * window.taps();
  }
};

// Holds packed weights, which serve inputs of every shape.
class Layer {
 public:
  Layer() = default;
  Layer(const Layer&) = delete;  // programs point at it
  virtual ~Layer() = default;
  virtual const char* algorithm() const = 0;
  virtual bool is_int16() const { return false; }
  virtual void add_to(Program& program, const View& input, const Destination& to) const = 0;
};

// A layer that can compute one row of its output at a time, and so be part of a strip.
class RowLayer : public Layer {
 public:
  explicit RowLayer(const Window& window) : window_(window) {}

  const Axis& vertical() const { return window_.y; }
  virtual Index row_scratch(int width) const = 0;  // in floats

  // `input` is one image, and `to` is row `y` of the output.
  virtual void compute_row(const View& input, int y, const Destination& to,
                           float* scratch) const = 0;

  void add_to(Program& program, const View& input, const Destination& to) const override {
    const int height = to.output.height;
    const auto run = [=, this](Index row, Scratch scratch) {
      const int image = row / height, y = row % height;
      compute_row(input.image(image), y, to.row(image, y), scratch.own);
    };
    program.phases.push_back({Index{to.output.batch} * height, run, row_scratch(to.output.width)});
  }

 protected:
  Window window_;
};

}  // namespace yolometer
