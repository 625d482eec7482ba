// A convolution of any kind, and the choice of its algorithm. The choice rests on the weights
// alone, so they are packed once, and an image's result is the same in any batch.
#pragma once

#include <memory>

#include "depthwise_convolution.hpp"
#include "direct_convolution.hpp"
#include "winograd_convolution.hpp"

namespace yolometer {

class Convolution final : public Layer {
 public:
  // `filters.inputs` is per group, as in torch.
  Convolution(const Filters& filters, int groups, const Epilogue& epilogue)
      : inputs_(filters.inputs * groups), epilogue_(epilogue) {
    require(groups >= 1 && filters.outputs % groups == 0, "groups must divide the filters");
    require(epilogue.channels() == filters.outputs, "the epilogue needs a channel per filter");
    if (filters.inputs == 1 && filters.outputs == groups) {
      parts_.push_back(std::make_unique<DepthwiseConvolution>(filters, epilogue));
      return;
    }
    const int outputs = filters.outputs / groups;
    for (int group = 0; group < groups; ++group) {
      const Filters own{filters.taps(group * outputs, 0), outputs, filters.inputs, filters.window};
      parts_.push_back(dense(own, epilogue.slice(group * outputs, outputs)));
    }
  }

  const char* algorithm() const override { return parts_[0]->algorithm(); }

  void add_to(Program& program, const View& input, const Destination& to) const override {
    require(input.channels == inputs_, "the input has the wrong number of channels");
    require(input.batch == to.output.batch, "input and output must have one batch size");
    epilogue_.check(to);
    const int parts = static_cast<int>(parts_.size());
    const int inputs = inputs_ / parts, outputs = to.output.channels / parts;
    for (int part = 0; part < parts; ++part) {
      parts_[part]->add_to(program, input.slice(part * inputs, inputs),
                           to.slice(part * outputs, outputs));
    }
  }

 private:
  static std::unique_ptr<Layer> dense(const Filters& filters, Epilogue epilogue) {
    const auto has_stride = [&](int stride) {
      const auto suits = [&](const Axis& axis) {
        return axis.size == 3 && axis.stride == stride && axis.dilation == 1;
      };
      return suits(filters.window.y) && suits(filters.window.x);
    };
    // With few channels the transforms cost more than the products that they save.
    if (has_stride(1) && filters.inputs >= 8) {
      // Layers with many channels have small maps, which large tiles fit badly, and large weights.
      if (filters.inputs <= 128) {
        return std::make_unique<WinogradConvolution<F6x3>>(filters, std::move(epilogue));
      }
      return std::make_unique<WinogradConvolution<F4x3>>(filters, std::move(epilogue));
    }
    if (has_stride(2) && filters.inputs >= 16) {
      return std::make_unique<WinogradConvolution<F4x3Stride2>>(filters, std::move(epilogue));
    }
    return std::make_unique<DirectConvolution>(filters, std::move(epilogue));
  }

  int inputs_;
  Epilogue epilogue_;
  std::vector<std::unique_ptr<Layer>> parts_;  // one per group
};

}  // namespace yolometer
