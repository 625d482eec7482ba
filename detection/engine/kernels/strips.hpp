// A chain of convolutions as one phase. A task is a strip of the last one's rows. It computes each
// row of the values between when the next layer asks for it, into a ring buffer that stays in
// cache. Neighbouring strips both compute the rows that their windows share.
#pragma once

#include <bit>

#include "convolution.hpp"

namespace yolometer {

class Strips {
 public:
  struct Link {
    const Convolution* convolution;
    int height, width;  // of its output
  };
  static constexpr int kMostLinks = 8;

  Strips(const std::vector<Link>& chain, const View& input, const Destination& to)
      : input_(input), to_(to) {
    require(!chain.empty() && chain.size() <= kMostLinks, "a chain has 1 to 8 layers");
    View previous = input;
    for (const auto& [convolution, height, width] : chain) {
      require(convolution->by_rows(), "a layer of the chain cannot be computed by rows");
      require(previous.channels == convolution->inputs(), "a layer has the wrong input channels");
      require(height >= 1 && width >= 1, "a tensor must not be empty");
      require(!convolution->is_int16() || (height == previous.height && width == previous.width),
              "input and output must have the same pixels");
      const int channels = convolution->epilogue().channels();
      previous = {nullptr, input.batch, height, width, channels, channels};
      layers_.push_back(convolution->by_rows()), outputs_.push_back(previous);
      floats_ = std::max(floats_, round_up(layers_.back()->row_scratch(width), kLineFloats));
    }
    require(previous.same_shape(to.output), "the output has the wrong shape");
    chain.back().convolution->epilogue().check(to);
    for (std::size_t i = 0; i + 1 < layers_.size(); ++i) {
      const Axis& reader = layers_[i + 1]->vertical();
      const int rows = std::bit_ceil(unsigned((reader.size - 1) * reader.dilation + 1));
      outputs_[i].row_mask = rows - 1;
      offsets_.push_back(floats_);
      floats_ += round_up(Index{rows} * outputs_[i].width * outputs_[i].channels, kLineFloats);
    }
  }

  void add_to(Program& program) const {
    const Index rows = Index{to_.output.batch} * to_.output.height;
    const Index strips = program.blocks(rows, ceil_div(rows, program.threads), kRowsOfSmallStrips);
    const auto run = [self = *this, rows, strips](Index task, Scratch scratch) {
      self.compute(Share(task, strips, rows), scratch.own);
    };
    program.phases.push_back({strips, run, floats_});
  }

 private:
  // More strips than threads even out their loads, but repeat more rows.
  static constexpr int kRowsOfSmallStrips = 20;

  struct Rings {
    View views[kMostLinks];
    int next_row[kMostLinks];  // the first that has not been computed
  };

  void compute(Share strip, float* scratch) const {
    const int last = int(layers_.size()) - 1, height = to_.output.height;
    Rings rings;
    for (int i = 0; i < last; ++i) {
      rings.views[i] = outputs_[i], rings.views[i].data = scratch + offsets_[i];
    }
    for (Index row = strip.first; row < strip.end; ++row) {
      const int image = row / height, y = row % height;
      if (row == strip.first || y == 0) std::fill_n(rings.next_row, last, 0);
      compute_row(last, input_.image(image), y, to_.row(image, y), rings, scratch);
    }
  }

  void compute_row(int link, const View& image, int y, const Destination& to, Rings& rings,
                   float* scratch) const {
    if (link == 0) return layers_[0]->compute_row(image, y, to, scratch);
    const Axis& axis = layers_[link]->vertical();
    const View& ring = rings.views[link - 1];
    int& next = rings.next_row[link - 1];
    const int end = std::min(axis.source(y, axis.size - 1) + 1, ring.height);
    for (next = std::max(next, axis.source(y, 0)); next < end; ++next) {
      compute_row(link - 1, image, next, {ring.row(next), {}}, rings, scratch);
    }
    layers_[link]->compute_row(ring, y, to, scratch);
  }

  View input_;
  Destination to_;
  std::vector<const RowLayer*> layers_;
  std::vector<View> outputs_;   // shapes only
  std::vector<Index> offsets_;  // of the rings in scratch memory, behind what the layers use
  Index floats_ = 0;
};

}  // namespace yolometer
