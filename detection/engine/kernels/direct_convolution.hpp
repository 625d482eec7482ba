// Any dense convolution as a matrix product: a row per output pixel, read tap by tap through
// pointers into the input. A tap in the padding points at zeros.
//
// A tile of pixels meets a whole group of panels before the next tile does. The group's weights
// stay in the second-level cache, and input and output pass through memory in order.
#pragma once

#include "layer.hpp"
#include "tile_product.hpp"

namespace yolometer {

class DirectConvolution final : public RowLayer {
 public:
  DirectConvolution(const Filters& filters, Epilogue epilogue)
      : RowLayer(filters.window),
        inputs_(filters.inputs),
        weights_(filters.outputs, window_.taps(), inputs_, /*is_int16=*/false),
        zeros_(Index{inputs_} * window_.x.size),
        epilogue_(std::move(epilogue)) {
    weights_.fill({}, [&](const Panel& panel) { pack_taps(filters, panel); });
  }

  const char* algorithm() const override { return "direct"; }

  // A task is a block of pixels times a group of panels.
  void add_to(Program& program, const View& input, const Destination& to) const override {
    const Index pixels = to.output.pixels(), panels = weights_.panels();
    const Index panel_bytes = Index{4} * window_.taps() * inputs_ * kPanelWidth;
    const Index group = std::clamp<Index>(cache_bytes() / 2 / panel_bytes, 1, panels);
    // Small weights are not split. Pixels divide more evenly than panels, and each thread then
    // reads what it wrote itself in the layer before.
    const bool by_pixels = group == panels && pixels >= kFewestPixels * program.threads;
    const Index blocks = program.blocks(pixels, kBlockPixels, by_pixels ? kFewestPixels : pixels);
    const Index block_pixels = ceil_div(pixels, blocks);
    const Index wanted = program.threads > 1 && !by_pixels ? kTasksPerThread * program.threads : 1;
    const Index groups = std::clamp(ceil_div(wanted, blocks), ceil_div(panels, group), panels);

    const Regions regions(*this, block_pixels, group);
    const auto run = [=, this](Index task, Scratch scratch) {
      const Share block(task / groups, blocks, pixels);
      const auto rows = regions.pointers(scratch.own);
      point_at_inputs(input, to.output, block, rows, scratch.own + regions.edges);
      multiply_block(input, to, block, Share(task % groups, groups, panels), rows, scratch.own);
    };
    program.phases.push_back({blocks * groups, run, regions.end});
  }

  Index row_scratch(int width) const override {
    return Regions(*this, width, weights_.panels()).end;
  }

  void compute_row(const View& input, int y, const Destination& to, float* scratch) const override {
    const int width = to.output.width;
    const Regions regions(*this, width, weights_.panels());
    const View down_to_row{nullptr, 1, y + 1, width};
    const auto rows = regions.pointers(scratch);
    point_at_inputs(input, down_to_row, Share(y, y + 1, down_to_row.pixels()), rows,
                    scratch + regions.edges);
    multiply_block(input, to, Share(0, 1, width), Share(0, 1, weights_.panels()), rows, scratch);
  }

 private:
  static constexpr int kBlockPixels = 32 * kTileRows, kFewestPixels = 4 * kTileRows;
  static constexpr int kTasksPerThread = 8;

  // Of a task's scratch memory: sums, pointers, and copies of taps that reach into the padding.
  struct Regions {
    Index sums, edges, end;

    Regions(const DirectConvolution& layer, Index pixels, Index panels) {
      const Index taps = layer.window_.taps();
      sums = kTileRows * panels * kPanelWidth;
      edges = sums + taps * (pixels + panels) * sizeof(float*) / sizeof(float);
      end = edges + (layer.inputs_ < kLineFloats ? pixels * taps * layer.inputs_ : 0);
    }
    const float** pointers(float* scratch) const {
      return reinterpret_cast<const float**>(scratch + sums);
    }
  };

  // With few channels, the taps of one row of the window are read as one, where they are dense.
  int span_in(const View& input) const {
    const bool joins = inputs_ < kLineFloats && input.stride == inputs_ && window_.x.dilation == 1;
    return joins ? window_.x.size : 1;
  }

  // `rows` has room behind it for pointers to the weights.
  void multiply_block(const View& input, const Destination& to, Share block, Share panels,
                      const float** rows, float* sums) const {
    const int span = span_in(input);
    const int pixels = block.count(), taps = window_.taps() / span, depth = inputs_ * span;
    const int first_channel = int(panels.first) * kPanelWidth, width = panels.count() * kPanelWidth;
    const int channels = std::min(width, to.output.channels - first_channel);
    const float** const weights = rows + Index{taps} * pixels;
    for (int index = 0; index < panels.count(); ++index) {
      const Panel panel = weights_.panel(int(panels.first) + index);
      for (int tap = 0; tap < taps; ++tap) {
        weights[index * taps + tap] = panel.weights + Index{tap} * depth * panel.width;
      }
    }

    const float slope = to.coarse.data ? -1 : epilogue_.rectifying_slope(channels);
    const MicroKernel& kernel = fp32_kernel();
    TileProduct product{};
    product.tap_stride = pixels, product.taps = taps, product.depth = depth;
    product.sum_stride = width;
    const Index steps = Index{taps} * depth * panels.count(), floats = steps * kPanelWidth;
    const float* const next_group = weights_.panel(int(panels.end % weights_.panels())).weights;
    product.next_weights = Lookahead::over(next_group, floats, steps * ceil_div(pixels, kTileRows));
    const Index row_floats = kTileRows * window_.x.stride * input.stride;
    const Lookahead next_rows = Lookahead::over(nullptr, row_floats, steps);
    for_each_tile(pixels, [&](int first, int count) INLINE_LAMBDA {
      const Patch patch{block.first + first, count, first_channel, channels};
      product.rows = rows + first;
      // The last tap's row is the one that the pixels above have not already read.
      const float* last = product.rows[(taps - 1) * pixels + count - 1];
      product.next_rows = {reinterpret_cast<std::uintptr_t>(last) + 4 * input.stride,
                           next_rows.step};
      for (int index = 0; index < panels.count(); ++index) {
        const Panel panel = weights_.panel(int(panels.first) + index);
        product.weights = weights + index * taps, product.sums = sums + index * kPanelWidth;
        kernel.multiply_into(product, patch, panel, epilogue_, slope, to);
      }
      if (to.coarse.data) Epilogue::add_coarse(sums, width, to, patch);
      if (slope < 0) epilogue_.apply(sums, width, to, patch);
    });
  }

  // Fills rows[tap][pixel of the block], a run of pixels in one row of the output at a time. A tap
  // is `span` pixels wide. One that reaches into the padding is copied to `edges`.
  void point_at_inputs(const View& input, const View& output, Share block, const float** rows,
                       float* edges) const {
    const int span = span_in(input);
    for (Index pixel = block.first; pixel < block.end;) {
      const int left = pixel % output.width, y = pixel / output.width % output.height;
      const int image = pixel / output.width / output.height;
      const int count = std::min<Index>(output.width - left, block.end - pixel);
      const float** run = rows + (pixel - block.first);
      for (int tap_y = 0; tap_y < window_.y.size; ++tap_y) {
        const int source_y = window_.y.source(y, tap_y);
        for (int tap_x = 0; tap_x < window_.x.size; tap_x += span, run += block.count()) {
          const auto is_inside = [&](int i) {
            const int source_x = window_.x.source(left + i, tap_x);
            return input.contains(source_y, source_x) && source_x + span <= input.width;
          };
          int end = count;  // of the one stretch that lies inside
          while (end > 0 && !is_inside(end - 1)) --end;
          for (int i = 0; i < count; ++i) {
            const int source_x = window_.x.source(left + i, tap_x);
            if (i < end && is_inside(i)) {
              const float* const from = input.at(image, source_y, source_x);
              const Index step = window_.x.stride * input.stride;
              for (int next = 0; next < end - i; ++next) run[i + next] = from + next * step;
              i = end - 1;
              continue;
            }
            run[i] = span > 1 ? edges : zeros_.data();
            for (int x = source_x; span > 1 && x < source_x + span; ++x, edges += inputs_) {
              const bool inside = input.contains(source_y, x);
              std::copy_n(inside ? input.at(image, source_y, x) : zeros_.data(), inputs_, edges);
            }
          }
        }
      }
      pixel += count;
    }
  }

  int inputs_;
  PackedWeights weights_;
  Buffer zeros_;
  Epilogue epilogue_;
};

}  // namespace yolometer
