// Any dense convolution as a matrix product: a row per output pixel, read tap by tap through
// pointers into the input. A tap in the padding points at zeros.
//
// A tile of pixels meets a whole group of panels before the next tile does. The group's weights
// stay in the second-level cache, and input and output pass through memory in order.
#pragma once

#include "layer.hpp"
#include "tile_product.hpp"

namespace yolometer {

class DirectConvolution final : public Layer {
 public:
  DirectConvolution(const Filters& filters, Epilogue epilogue)
      : window_(filters.window),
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

    // With few channels, the taps of one row of the window are read as one, where they are dense.
    const bool joins = inputs_ < kLineFloats && input.stride == inputs_ && window_.x.dilation == 1;
    const int span = joins ? window_.x.size : 1, taps = window_.taps() / span;
    const Index sum_floats = kTileRows * group * kPanelWidth;
    const Index pointer_floats = taps * (block_pixels + group) * sizeof(float*) / sizeof(float);
    const Index edge_floats = span > 1 ? block_pixels * window_.taps() * inputs_ : 0;
    const auto run = [=, this](Index task, Scratch scratch) {
      const Share block(task / groups, blocks, pixels);
      const auto rows = reinterpret_cast<const float**>(scratch.own + sum_floats);
      point_at_inputs(input, to.output, block, span, rows,
                      scratch.own + sum_floats + pointer_floats);
      multiply_block(input, to, block, Share(task % groups, groups, panels), span, rows,
                     scratch.own);
    };
    program.phases.push_back({blocks * groups, run, sum_floats + pointer_floats + edge_floats});
  }

 private:
  static constexpr int kBlockPixels = 32 * kTileRows, kFewestPixels = 4 * kTileRows;
  static constexpr int kTasksPerThread = 8;

  // `rows` has room behind it for pointers to the weights.
  void multiply_block(const View& input, const Destination& to, Share block, Share panels, int span,
                      const float** rows, float* sums) const {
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

    const float slope = epilogue_.rectifying_slope(channels);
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
      if (slope < 0) epilogue_.apply(sums, width, to, patch);
    });
  }

  // Fills rows[tap][pixel of the block], a run of pixels in one row of the output at a time. A tap
  // is `span` pixels wide. One that reaches into the padding is copied to `edges`.
  void point_at_inputs(const View& input, const View& output, Share block, int span,
                       const float** rows, float* edges) const {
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

  Window window_;
  int inputs_;
  PackedWeights weights_;
  Buffer zeros_;
  Epilogue epilogue_;
};

}  // namespace yolometer
