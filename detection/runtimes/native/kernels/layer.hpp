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

}  // namespace yolometer
