// Any dense convolution as a matrix product: a row per output pixel, read tap by tap through
// pointers into the input. A tap in the padding points at zeros.
#pragma once

#include "layer.hpp"
#include "tile_product.hpp"

namespace yolometer {

class DirectConvolution final : public Layer {
 public:
  DirectConvolution(const Filters& filters, Epilogue epilogue)
      : window_(filters.window),
        inputs_(filters.inputs),
        weights_(filters.outputs, Index{window_.taps()} * inputs_),
        zeros_(inputs_),
        epilogue_(std::move(epilogue)) {
    for (int index = 0; index < weights_.panels(); ++index) {
      const Panel panel = weights_.panel(index);
      for (int input = 0; input < inputs_; ++input) {
        for (int column = 0; column < panel.channels; ++column) {
          const float* taps = filters.taps(panel.first_channel + column, input);
          for (int tap = 0; tap < window_.taps(); ++tap) {
            panel.weights[(Index{tap} * inputs_ + input) * panel.width + column] = taps[tap];
          }
        }
      }
    }
  }

  const char* algorithm() const override { return "direct"; }

  // A task is a block of pixels times some of the panels: all of them, unless the map is so
  // small that threads would go without a block.
  void add_to(Program& program, const View& input, const Destination& to) const override {
    const Index pixels = to.output.pixels(), blocks = program.blocks(pixels, kBlockPixels);
    const Index wanted = program.threads > 1 ? kTasksPerThread * program.threads : 1;
    const Index groups = std::min<Index>(ceil_div(wanted, blocks), weights_.panels());
    const auto run = [=, this](Index task, Scratch scratch) {
      const Share panels(task / blocks, groups, weights_.panels());
      multiply_block(input, to, Share(task % blocks, blocks, pixels), panels, scratch.own);
    };
    const Index pointer_floats = window_.taps() * kBlockPixels * sizeof(float*) / sizeof(float);
    program.phases.push_back({blocks * groups, run, kSumFloats + pointer_floats});
  }

 private:
  static constexpr int kBlockPixels = 16 * kTileRows;
  static constexpr int kTasksPerThread = 16;
  static constexpr Index kSumFloats = kBlockPixels * kPanelWidth;
  // Taps are taken in chunks whose weights stay in the second-level cache while a block passes by.
  static constexpr int kChunkDepth = 512;

  void multiply_block(const View& input, const Destination& to, Share block, Share panels,
                      float* scratch) const {
    const int pixels = block.count(), taps = window_.taps();
    const float** rows = reinterpret_cast<const float**>(scratch + kSumFloats);
    point_at_inputs(input, to.output, block, rows);
    const int chunk_taps = std::max(kChunkDepth / inputs_, 1);

    TileProduct product{};
    product.tap_stride = pixels;
    product.depth = inputs_;
    for (Index index = panels.first; index < panels.end; ++index) {
      const Panel panel = weights_.panel(static_cast<int>(index));
      for (int tap = 0; tap < taps; tap += chunk_taps) {
        product.taps = std::min(chunk_taps, taps - tap);
        product.accumulate = tap > 0;
        product.weights = panel.weights + Index{tap} * inputs_ * panel.width;
        const Index depth = Index{product.taps} * inputs_, floats = depth * panel.width;
        const Index steps = depth * ceil_div(pixels, kTileRows);
        product.next_weights = Lookahead::over(product.weights + floats, floats, steps);
        const Index row_floats = kTileRows * window_.x.stride * input.stride;
        const Lookahead next_rows = Lookahead::over(nullptr, row_floats, depth);
        const bool finishes = tap + product.taps == taps;

        for_each_tile(pixels, [&](int first, int count) INLINE_LAMBDA {
          const Patch patch{block.first + first, count, panel.first_channel, panel.channels};
          if (finishes) Epilogue::prefetch_for(to, patch);
          product.rows = rows + tap * pixels + first;
          product.sums = scratch + (chunk_taps < taps ? first * panel.width : 0);
          // The last tap's row is the one that the pixels above have not already read.
          const float* last = product.rows[(product.taps - 1) * pixels + count - 1];
          product.next_rows = {reinterpret_cast<std::uintptr_t>(last) + 4 * input.stride,
                               next_rows.step};
          multiply_tile(product, count, panel);
          if (finishes) epilogue_.apply(product.sums, panel.width, to, patch);
        });
      }
    }
  }

  // Fills rows[tap][pixel of the block], a run of pixels in one row of the output at a time.
  void point_at_inputs(const View& input, const View& output, Share block,
                       const float** rows) const {
    for (Index pixel = block.first; pixel < block.end;) {
      const int left = pixel % output.width, y = pixel / output.width % output.height;
      const int image = pixel / output.width / output.height;
      const int count = std::min<Index>(output.width - left, block.end - pixel);
      const float** run = rows + (pixel - block.first);
      for (int tap_y = 0; tap_y < window_.y.size; ++tap_y) {
        const int source_y = window_.y.source(y, tap_y);
        for (int tap_x = 0; tap_x < window_.x.size; ++tap_x, run += block.count()) {
          for (int i = 0; i < count; ++i) {
            const int source_x = window_.x.source(left + i, tap_x);
            run[i] = input.contains(source_y, source_x) ? input.at(image, source_y, source_x)
                                                        : zeros_.data();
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
