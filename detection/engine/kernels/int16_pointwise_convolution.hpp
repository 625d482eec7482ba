// A 1x1 convolution at stride 1 in int16. A tile of pixels is quantised, and then meets a whole
// group of panels while it is in the first-level cache.
#pragma once

#include "layer.hpp"
#include "tile_product.hpp"

namespace yolometer {

class Int16PointwiseConvolution final : public RowLayer {
 public:
  Int16PointwiseConvolution(const Filters& filters, Epilogue epilogue, const MicroKernel& kernel)
      : RowLayer(filters.window),
        inputs_(filters.inputs),
        kernel_(kernel),
        weights_(filters.outputs, 1, inputs_, /*is_int16=*/true),
        epilogue_(std::move(epilogue)) {
    weights_.fill({{0}}, [&](const Panel& panel) { pack_taps(filters, panel); });
  }

  const char* algorithm() const override { return "direct"; }
  bool is_int16() const override { return true; }

  // A task is a block of pixels times a group of panels.
  void add_to(Program& program, const View& input, const Destination& to) const override {
    require(input.pixels() == to.output.pixels(), "input and output must have the same pixels");
    const Index pixels = input.pixels(),
                blocks = program.blocks(pixels, kBlockPixels, 4 * kTileRows);
    const Index panels = weights_.panels(), panel_bytes = Index{4} * weights_.depth() * kPanelWidth;
    const Index group = std::clamp<Index>(cache_bytes() / 2 / panel_bytes, 1, panels);
    // Each group quantises its pixels again, so groups are only added to keep the threads busy.
    const Index groups =
        std::clamp(ceil_div(program.threads, blocks), ceil_div(panels, group), panels);
    const Index sum_floats = kTileRows * group * kPanelWidth;
    const auto run = [=, this](Index task, Scratch scratch) {
      multiply_block(input, to, Share(task % blocks, blocks, pixels),
                     Share(task / blocks, groups, panels), scratch.own, scratch.own + sum_floats);
    };
    program.phases.push_back({blocks * groups, run, sum_floats + kTileRows * row_words()});
  }

  Index row_scratch(int) const override {
    return kTileRows * (weights_.panels() * kPanelWidth + row_words());
  }

  void compute_row(const View& input, int y, const Destination& to, float* scratch) const override {
    multiply_block(input.row(y), to, Share(0, 1, input.width), Share(0, 1, weights_.panels()),
                   scratch, scratch + kTileRows * weights_.panels() * kPanelWidth);
  }

 private:
  static constexpr int kBlockPixels = 16 * kTileRows;

  // The extra line keeps a tile's rows in different cache sets.
  Index row_words() const { return round_up(weights_.depth(), kLineFloats) + kLineFloats; }

  void multiply_block(const View& input, const Destination& to, Share block, Share panels,
                      float* sums, float* quantized) const {
    const int first_channel = int(panels.first) * kPanelWidth, width = panels.count() * kPanelWidth;
    const int channels = std::min(width, to.output.channels - first_channel);
    const float slope = to.coarse.data ? -1 : epilogue_.rectifying_slope(channels);
    float* rows[kTileRows];
    for (int row = 0; row < kTileRows; ++row) rows[row] = quantized + row * row_words();
    float row_scales[kTileRows];

    TileProduct product{};
    product.rows = rows, product.taps = 1, product.depth = weights_.depth();
    product.sum_stride = width, product.row_scales = row_scales;
    const Index steps = Index{weights_.depth()} * panels.count();
    for_each_tile(block.count(), [&](int first, int count) INLINE_LAMBDA {
      const Patch patch{block.first + first, count, first_channel, channels};
      const auto row_at = [&](int row) INLINE_LAMBDA {
        return RowParts<1>{1, {input.at(patch.first_pixel + row)}, {rows[row]}};
      };
      quantize_rows<kTileRows>(count, inputs_, row_at, row_scales, 1);
      const float* const next = input.at(patch.first_pixel + count - 1);
      product.next_rows = Lookahead::over(next, kTileRows * input.stride, steps);
      product.next_rows.address += 4 * input.stride;
      for (int index = 0; index < panels.count(); ++index) {
        const Panel panel = weights_.panel(int(panels.first) + index);
        product.weights = &panel.weights, product.sums = sums + index * kPanelWidth;
        product.column_scales = weights_.scales(panel, 0);
        kernel_.multiply_into(product, patch, panel, epilogue_, slope, to);
      }
      if (to.coarse.data) Epilogue::add_coarse(sums, width, to, patch);
      if (slope < 0) epilogue_.apply(sums, width, to, patch);
    });
  }

  int inputs_;
  const MicroKernel& kernel_;
  PackedWeights weights_;
  Epilogue epilogue_;
};

}  // namespace yolometer
