// A convolution of any kind, and the choice of its algorithm. The choice rests on the weights
// alone, so they are packed once, and an image's result is the same in any batch.
#pragma once

#include <memory>

#include "depthwise_convolution.hpp"
#include "direct_convolution.hpp"
#include "int16_pointwise_convolution.hpp"
#include "narrow_convolution.hpp"
#include "winograd_convolution.hpp"

namespace yolometer {

class Convolution final : public Layer {
 public:
  // `filters.inputs` is per group, as in torch. With a kernel of int16, a layer that would not
  // gain from it stays in FP32.
  Convolution(const Filters& filters, int groups, const Epilogue& epilogue,
              const MicroKernel& kernel = fp32_kernel())
      : inputs_(filters.inputs * groups),
        weight_count_(Index{filters.outputs} * filters.inputs * filters.window.taps()),
        epilogue_(epilogue) {
    require(groups >= 1 && filters.outputs % groups == 0, "groups must divide the filters");
    require(epilogue.channels() == filters.outputs, "the epilogue needs a channel per filter");
    if (filters.inputs == 1 && filters.outputs == groups) {
      parts_.push_back(std::make_unique<DepthwiseConvolution>(filters, epilogue));
      return;
    }
    const int outputs = filters.outputs / groups;
    for (int group = 0; group < groups; ++group) {
      const Filters own{filters.taps(group * outputs, 0), outputs, filters.inputs, filters.window};
      gains_from_int16_ = suits_int16(own);
      parts_.push_back(dense(own, epilogue.slice(group * outputs, outputs),
                             gains_from_int16_ ? kernel : fp32_kernel()));
    }
  }

  const char* algorithm() const override { return parts_[0]->algorithm(); }
  bool is_int16() const override { return parts_[0]->is_int16(); }
  bool gains_from_int16() const { return gains_from_int16_; }
  Index weight_count() const { return weight_count_; }
  int inputs() const { return inputs_; }
  const Epilogue& epilogue() const { return epilogue_; }

  // Null if this cannot be computed a row at a time.
  const RowLayer* by_rows() const {
    return parts_.size() == 1 ? dynamic_cast<const RowLayer*>(parts_[0].get()) : nullptr;
  }

  void add_to(Program& program, const View& input, const Destination& to) const override {
    require(input.channels == inputs_, "the input has the wrong number of channels");
    require(input.batch == to.output.batch, "input and output must have one batch size");
    epilogue_.check(to);
    const Layer* const first = parts_[0].get();
    require(!to.coarse.data || dynamic_cast<const DirectConvolution*>(first) ||
                dynamic_cast<const Int16PointwiseConvolution*>(first),
            "this convolution adds no coarse map");
    const int parts = static_cast<int>(parts_.size());
    const int inputs = inputs_ / parts, outputs = to.output.channels / parts;
    for (int part = 0; part < parts; ++part) {
      parts_[part]->add_to(program, input.slice(part * inputs, inputs),
                           to.slice(part * outputs, outputs));
    }
  }

 private:
  static bool has_window(const Filters& filters, int size, int stride) {
    const auto suits = [&](const Axis& axis) {
      return axis.size == size && axis.stride == stride && axis.dilation == 1 &&
             (size > 1 || axis.padding == 0);
    };
    return suits(filters.window.y) && suits(filters.window.x);
  }

  // Quantising a row costs by its length, and scaling its sums back by their number.
  static bool suits_int16(const Filters& filters) {
    const bool has_kernel =
        has_window(filters, 1, 1) || has_window(filters, 3, 1) || has_window(filters, 3, 2);
    const bool is_much_padding = 4 * filters.inputs < 3 * 2 * pair_words(filters.inputs);
    return has_kernel && filters.inputs >= 32 && filters.outputs >= 32 && !is_much_padding;
  }

  static std::unique_ptr<Layer> dense(const Filters& filters, Epilogue epilogue,
                                      const MicroKernel& kernel) {
    // With few channels the transforms cost more than the products that they save.
    if (has_window(filters, 3, 1) && filters.inputs >= 8) {
      // Layers with many channels have small maps, which large tiles fit badly, and large weights.
      if (filters.inputs <= 128) {
        return std::make_unique<WinogradConvolution<F6x3>>(filters, std::move(epilogue), kernel);
      }
      return std::make_unique<WinogradConvolution<F4x3>>(filters, std::move(epilogue), kernel);
    }
    if (has_window(filters, 3, 2) && filters.inputs >= 16) {
      return std::make_unique<WinogradConvolution<F4x3Stride2>>(filters, std::move(epilogue),
                                                                kernel);
    }
    if (kernel.is_int16) {
      return std::make_unique<Int16PointwiseConvolution>(filters, std::move(epilogue), kernel);
    }
    // Half a vector is multiplied twice as often on processors that split a whole one.
    if (kLanes > 8 && filters.outputs <= 8) {
      return std::make_unique<NarrowConvolution<std::min(kLanes, 8)>>(filters, std::move(epilogue));
    }
    if (filters.outputs <= kLanes) {
      return std::make_unique<NarrowConvolution<kLanes>>(filters, std::move(epilogue));
    }
    return std::make_unique<DirectConvolution>(filters, std::move(epilogue));
  }

  int inputs_;
  Index weight_count_;
  bool gains_from_int16_ = false;
  Epilogue epilogue_;
  std::vector<std::unique_ptr<Layer>> parts_;  // one per group
};

}  // namespace yolometer
