// A convolution at stride 1 that is computed only at selected cells, in FP32. The rest of its
// output is left as it was. Where an image has many such cells, the dense layer runs instead.
#pragma once

#include "convolution.hpp"
#include "selection.hpp"

namespace yolometer {

class SparseConvolution {
 public:
  SparseConvolution(const Filters& filters, int groups, Epilogue epilogue)
      : window_(filters.window),
        inputs_(filters.inputs),
        groups_(groups),
        zeros_(Index{inputs_} * groups),
        epilogue_(std::move(epilogue)) {
    require(groups >= 1 && filters.outputs % groups == 0, "groups must divide the filters");
    require(epilogue_.channels() == filters.outputs, "the epilogue needs a channel per filter");
    require(window_.y.stride == 1 && window_.x.stride == 1, "a sparse convolution has no stride");
    const int outputs = filters.outputs / groups, taps = window_.taps();
    if (inputs_ == 1 && outputs == 1) {
      depthwise_ = Buffer(Index{taps} * groups);
      for (Index i = 0; i < depthwise_.size(); ++i) {
        depthwise_.data()[i] = filters.taps(i % groups, 0)[i / groups];
      }
      return;
    }
    for (int group = 0; group < groups; ++group) {
      const Filters own{filters.taps(group * outputs, 0), outputs, inputs_, window_};
      weights_.emplace_back(outputs, taps, inputs_, /*is_int16=*/false)
          .fill({}, [&](const Panel& panel) { pack_taps(own, panel); });
    }
  }
  SparseConvolution(const SparseConvolution&) = delete;  // programs point at it

  // The output is needed within `reach` of the passing cells.
  void add_to(Program& program, const View& input, const View& output, const Selection& selection,
              int reach, const Convolution& dense) const {
    require(selection.covers(input) && selection.covers(output), "the selection has other cells");
    require(input.channels == inputs_ * groups_, "the input has the wrong number of channels");
    epilogue_.check({output, {}});
    // Reading the weights costs more than a few cells do, so threads split the panels first.
    const Index panels = weights_.empty() ? 1 : groups_ * weights_[0].panels();
    const Index parts = ceil_div(program.threads, panels);
    const Index sum_floats = std::max<Index>(kTileRows * kPanelWidth, round_up(groups_, kLanes));
    const Index pointer_floats = (kTileRows + 1) * window_.taps() * sizeof(float*) / sizeof(float);
    for (int image = 0; image < input.batch; ++image) {
      const Selection::Cells& cells = selection.cells(image, reach);
      const View from = input.image(image), to = output.image(image);
      const std::size_t first = program.phases.size();
      dense.add_to(program, from, {to, {}});
      for (std::size_t i = first; i < program.phases.size(); ++i) {
        program.phases[i].is_needed = &cells.is_dense;
      }
      const auto run = [=, this, &cells](Index task, Scratch scratch) {
        const Share part(task / panels, parts, cells.numbers.size());
        const std::int32_t* const numbers = cells.numbers.data() + part.first;
        const auto pointers = reinterpret_cast<const float**>(scratch.own + sum_floats);
        if (weights_.empty()) return depthwise(from, to, numbers, part.count(), scratch.own);
        if (part.count())
          multiply(from, to, numbers, part.count(), task % panels, scratch.own, pointers);
      };
      program.phases.push_back(
          {panels * parts, run, sum_floats + pointer_floats, 0, &cells.is_sparse});
    }
  }

 private:
  template <class Visit>
  ALWAYS_INLINE void for_each_tap(const View& input, int cell, Visit visit) const {
    const int row = cell / input.width, column = cell % input.width;
    for (int tap_y = 0, tap = 0; tap_y < window_.y.size; ++tap_y) {
      for (int tap_x = 0; tap_x < window_.x.size; ++tap_x, ++tap) {
        const int y = window_.y.source(row, tap_y), x = window_.x.source(column, tap_x);
        visit(tap, input.contains(y, x) ? input.at(0, y, x) : zeros_.data());
      }
    }
  }

  void multiply(const View& input, const View& output, const std::int32_t* cells, int count,
                int index, float* sums, const float** pointers) const {
    const int group = index / weights_[0].panels(), taps = window_.taps();
    const Panel panel = weights_[group].panel(index % weights_[0].panels());
    const int first_channel = group * (output.channels / groups_) + panel.first_channel;
    const float **const weights = pointers, **const rows = pointers + taps;
    for (int tap = 0; tap < taps; ++tap) {
      weights[tap] = panel.weights + Index{tap} * inputs_ * panel.width;
    }
    TileProduct product{};
    product.rows = rows, product.weights = weights, product.tap_stride = kTileRows;
    product.taps = taps, product.depth = inputs_;
    product.sums = sums, product.sum_stride = kPanelWidth;
    product.next_rows = product.next_weights = Lookahead::over(sums, 0, 1);
    for_each_tile(count, [&](int first, int height) INLINE_LAMBDA {
      for (int row = 0; row < height; ++row) {
        for_each_tap(input, cells[first + row], [&](int tap, const float* pixel) INLINE_LAMBDA {
          rows[tap * kTileRows + row] = pixel + group * inputs_;
        });
      }
      fp32_kernel().multiply(product, height, panel);
      for (int row = 0; row < height; ++row) {
        epilogue_.apply(sums + row * kPanelWidth, 0, {output, {}},
                        {cells[first + row], 1, first_channel, panel.channels});
      }
    });
  }

  void depthwise(const View& input, const View& output, const std::int32_t* cells, int count,
                 float* sums) const {
    for (int i = 0; i < count; ++i) {
      std::fill_n(sums, round_up(groups_, kLanes), 0.f);
      for_each_tap(input, cells[i], [&](int tap, const float* pixel) INLINE_LAMBDA {
        const float* const weights = depthwise_.data() + Index{tap} * groups_;
        for_each_vector(groups_, [&](int channel, auto lanes) INLINE_LAMBDA {
          const Vec product = load(pixel + channel, lanes) * load(weights + channel, lanes);
          store(sums + channel, load(sums + channel) + product);
        });
      });
      epilogue_.apply(sums, 0, {output, {}}, {cells[i], 1, 0, groups_});
    }
  }

  Window window_;
  int inputs_, groups_;
  std::vector<PackedWeights> weights_;  // one per group, unless it is depthwise
  Buffer depthwise_, zeros_;            // the first is [tap][channel]
  Epilogue epilogue_;
};

}  // namespace yolometer
