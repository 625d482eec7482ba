// softmax(scale Q K^T) V. A tile of queries goes through both products while its weights are in the
// first-level cache, so the whole table of weights never exists.
//
// Each row of the views is one head of one image, and its pixels are the tokens.
#pragma once

#include "softmax.hpp"
#include "tile_product.hpp"

namespace yolometer {

class Attention {
 public:
  Attention(const View& queries, const View& keys, const View& values, const View& output,
            float scale)
      : queries_(queries),
        keys_(keys),
        values_(values),
        output_(output),
        scale_(scale),
        key_floats_(round_up(keys.width, kLanes) * keys.channels),
        head_floats_(key_floats_ + round_up(values.channels, kLanes) * values.width) {
    for (const View* view : {&keys, &values, &output}) {
      require(view->batch == queries.batch && view->height == queries.height, "heads differ");
    }
    require(queries.channels == keys.channels && keys.width == values.width &&
                output.width == queries.width && output.channels == values.channels,
            "queries, keys and values do not fit together");
  }

  void add_to(Program& program) const {
    const Index heads = Index{queries_.batch} * queries_.height;
    const Index blocks = ceil_div(queries_.width, kBlockQueries);
    const Index panels = key_panels() + ceil_div(values_.channels, kPanelWidth);
    const auto pack = [self = *this, panels](Index task, Scratch scratch) {
      self.pack(task / panels, task % panels, scratch.shared);
    };
    const auto attend = [self = *this, blocks](Index task, Scratch scratch) {
      self.attend(task / blocks, Share(task % blocks, blocks, self.queries_.width), scratch);
    };
    program.phases.push_back({heads * panels, pack, 0, heads * head_floats_});
    program.phases.push_back({heads * blocks, attend, kTileRows * (weight_stride() + kPanelWidth)});
  }

 private:
  static constexpr int kBlockQueries = 2 * kTileRows;

  Index key_panels() const { return ceil_div(keys_.width, kPanelWidth); }
  Index weight_stride() const { return round_up(keys_.width, kLanes); }

  static Panel panel_of(float* packed, int first, int columns, Index depth) {
    const int count = std::min(kPanelWidth, columns - first);
    return {packed + first * depth, first, count, int(round_up(count, kLanes))};
  }
  Panel key_panel(float* shared, Index head, int first) const {
    return panel_of(shared + head * head_floats_, first, keys_.width, keys_.channels);
  }
  Panel value_panel(float* shared, Index head, int first) const {
    return panel_of(shared + head * head_floats_ + key_floats_, first, values_.channels,
                    values_.width);
  }

  void pack(Index head, Index index, float* shared) const {
    const Index first_token = head * keys_.width;
    if (index < key_panels()) {
      const Panel panel = key_panel(shared, head, index * kPanelWidth);
      std::fill_n(panel.weights, Index{panel.width} * keys_.channels, 0.f);
      for (int column = 0; column < panel.channels; ++column) {
        const float* const key = keys_.at(first_token + panel.first_channel + column);
        for (Index i = 0; i < keys_.channels; ++i) {
          panel.weights[i * panel.width + column] = key[i] * scale_;
        }
      }
      return;
    }
    const Panel panel = value_panel(shared, head, (index - key_panels()) * kPanelWidth);
    for (Index token = 0; token < values_.width; ++token) {
      const float* const value = values_.at(first_token + token) + panel.first_channel;
      for_each_vector(panel.channels, [&](int channel, auto lanes) INLINE_LAMBDA {
        store(panel.weights + token * panel.width + channel, load(value + channel, lanes));
      });
    }
  }

  void attend(Index head, Share block, Scratch scratch) const {
    const Index stride = weight_stride();
    float *const weights = scratch.own, *const sums = weights + kTileRows * stride;
    const float* rows[kTileRows];
    TileProduct product{};
    product.rows = rows, product.taps = 1;
    product.next_rows = product.next_weights = Lookahead::over(sums, 0, 1);
    for_each_tile(block.count(), [&](int first, int count) INLINE_LAMBDA {
      const Index token = head * queries_.width + block.first + first;
      for (int row = 0; row < count; ++row) rows[row] = queries_.at(token + row);
      product.depth = keys_.channels, product.sum_stride = stride;
      for (int key = 0; key < keys_.width; key += kPanelWidth) {
        const Panel panel = key_panel(scratch.shared, head, key);
        product.weights = &panel.weights, product.sums = weights + key;
        fp32_kernel().multiply(product, count, panel);
      }
      softmax(weights, stride, weights, stride, count, keys_.width);
      for (int row = 0; row < count; ++row) rows[row] = weights + row * stride;
      product.depth = values_.width, product.sums = sums, product.sum_stride = kPanelWidth;
      for (int channel = 0; channel < values_.channels; channel += kPanelWidth) {
        const Panel panel = value_panel(scratch.shared, head, channel);
        product.weights = &panel.weights;
        fp32_kernel().multiply(product, count, panel);
        for (int row = 0; row < count; ++row) {
          std::copy_n(sums + row * kPanelWidth, panel.channels, output_.at(token + row) + channel);
        }
      }
    });
  }

  View queries_, keys_, values_, output_;
  float scale_;
  Index key_floats_, head_floats_;  // of one head's packed keys, and with its values
};

}  // namespace yolometer
