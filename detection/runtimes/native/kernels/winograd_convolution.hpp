// 3x3 convolution at stride 1 by Winograd's method. The output is cut into square tiles. For a
// block of tiles, each point of the transform is one matrix product over the input channels.
//
//   weights              per panel [point][input channel][the panel's channels]
//   transformed inputs   [point][tile of the block][input channel]
//   products             [point][tile of the block][the panel's channels], a panel at a time
#pragma once

#include "layer.hpp"
#include "tile_product.hpp"
#include "winograd_transforms.hpp"

namespace yolometer {

template <class F>
class WinogradConvolution final : public Layer {
 public:
  WinogradConvolution(const Filters& filters, Epilogue epilogue)
      : window_(filters.window),
        inputs_(filters.inputs),
        weights_(filters.outputs, Index{kPoints} * inputs_),
        zeros_(inputs_),
        epilogue_(std::move(epilogue)) {
    for (int index = 0; index < weights_.panels(); ++index) pack(filters, weights_.panel(index));
  }

  const char* algorithm() const override { return "winograd"; }

  void add_to(Program& program, const View& input, const Destination& to) const override {
    const Tiling tiling(to.output);
    const Index blocks = program.blocks(tiling.tiles(), block_tiles());
    const Index most_tiles = ceil_div(tiling.tiles(), blocks);
    const Index input_floats = kPoints * point_stride(most_tiles, row_floats());
    const Index product_floats = kPoints * point_stride(most_tiles, kPanelWidth);
    const Index panels = weights_.panels();

    if (blocks >= kBlocksPerThread * program.threads || program.threads == 1) {
      // A thread takes a block from input to output, so what lies between stays in its cache.
      const auto run = [=, this](Index task, Scratch scratch) {
        const Share block(task, blocks, tiling.tiles());
        float* transformed = scratch.own + product_floats;
        transform_inputs(input, tiling, block, block, transformed);
        for (int panel = 0; panel < panels; ++panel) {
          finish_panel(transformed, tiling, block, weights_.panel(panel), to, scratch.own);
        }
      };
      program.phases.push_back({blocks, run, product_floats + input_floats});
      return;
    }
    // Too few blocks to go round: the threads share the transformed inputs and split the panels.
    const Index parts = std::min<Index>(program.threads, most_tiles);
    const auto transform = [=, this](Index task, Scratch scratch) {
      const Share block(task / parts, blocks, tiling.tiles());
      Share part(task % parts, parts, block.count());
      part.first += block.first, part.end += block.first;
      transform_inputs(input, tiling, block, part, scratch.shared + task / parts * input_floats);
    };
    const auto finish = [=, this](Index task, Scratch scratch) {
      const Index block = task % blocks;
      finish_panel(scratch.shared + block * input_floats, tiling,
                   Share(block, blocks, tiling.tiles()),
                   weights_.panel(static_cast<int>(task / blocks)), to, scratch.own);
    };
    program.phases.push_back({blocks * parts, transform, 0, blocks * input_floats});
    program.phases.push_back({blocks * panels, finish, product_floats});
  }

 private:
  static constexpr int kSide = F::kPoints, kPoints = kSide * kSide, kTile = F::kOutputs;
  static constexpr int kMostTiles = 9 * kTileRows;
  static constexpr int kBlocksPerThread = 4;

  struct Corner {
    int image, y, x;
  };
  struct Tiling {
    int batch, down, across;

    explicit Tiling(const View& output)
        : batch(output.batch),
          down(ceil_div(output.height, kTile)),
          across(ceil_div(output.width, kTile)) {}
    Index tiles() const { return Index{batch} * down * across; }
    Corner corner(Index tile) const {
      return {int(tile / across / down), int(tile / across % down) * kTile,
              int(tile % across) * kTile};
    }
  };

  Index row_floats() const { return round_up(inputs_, kLanes); }

  // The extra line keeps the points, which are read and written together, in different cache sets.
  static Index point_stride(Index tiles, Index row) {
    return (ceil_div(tiles * row, kLineFloats) | 1) * kLineFloats;
  }

  // Small blocks stay in cache; large ones read large weights less often.
  int block_tiles() const { return inputs_ >= 256 ? kMostTiles : 3 * kTileRows; }

  void pack(const Filters& filters, const Panel& panel) {
    for (int input = 0; input < inputs_; ++input) {
      for (int column = 0; column < panel.width; column += kLanes) {
        float taps[9][kLanes] = {};
        for (int lane = 0; lane < std::min(kLanes, panel.channels - column); ++lane) {
          const float* own = filters.taps(panel.first_channel + column + lane, input);
          for (int tap = 0; tap < 9; ++tap) taps[tap][lane] = own[tap];
        }
        float* const to = panel.weights + input * panel.width + column;
        const Index stride = Index{inputs_} * panel.width;
        transform_square<3, kSide, F::filter>(
            [&](int y, int x) INLINE_LAMBDA { return load(taps[3 * y + x]); },
            [&](int y, int x, Vec u) INLINE_LAMBDA { store(to + (y * kSide + x) * stride, u); });
      }
    }
  }

  // Transforms the tiles of `part`, which lies within `block`.
  void transform_inputs(const View& input, const Tiling& tiling, Share block, Share part,
                        float* transformed) const {
    const Index stride = point_stride(block.count(), row_floats());
    for (Index tile = part.first; tile < part.end; ++tile) {
      const Corner corner = tiling.corner(tile);
      const float* pixels[kSide][kSide];
      for (int y = 0; y < kSide; ++y) {
        for (int x = 0; x < kSide; ++x) {
          const int source_y = window_.y.source(corner.y, y),
                    source_x = window_.x.source(corner.x, x);
          const bool inside = input.contains(source_y, source_x);
          pixels[y][x] = inside ? input.at(corner.image, source_y, source_x) : zeros_.data();
        }
      }
      float* const row = transformed + (tile - block.first) * row_floats();
      for_each_vector(inputs_, [&](int channel, auto lanes) INLINE_LAMBDA {
        transform_square<kSide, kSide, F::input>(
            [&](int y, int x) INLINE_LAMBDA { return load(pixels[y][x] + channel, lanes); },
            [&](int y, int x, Vec v)
                INLINE_LAMBDA { store(row + (y * kSide + x) * stride + channel, v); });
      });
    }
  }

  void finish_panel(const float* transformed, const Tiling& tiling, Share block, const Panel& panel,
                    const Destination& to, float* products) const {
    multiply(transformed, block.count(), panel, products);
    const Index stride = point_stride(block.count(), panel.width);
    for (Index tile = block.first; tile < block.end; ++tile) {
      const Corner corner = tiling.corner(tile);
      const int rows = std::min(kTile, to.output.height - corner.y);
      const auto patch = [&](int y) {
        return Patch{to.output.pixel(corner.image, corner.y + y, corner.x),
                     std::min(kTile, to.output.width - corner.x), panel.first_channel,
                     panel.channels};
      };
      for (int y = 0; y < rows; ++y) Epilogue::prefetch_for(to, patch(y));

      alignas(64) float sums[kTile][kTile][kPanelWidth];
      for (int column = 0; column < panel.width; column += kLanes) {
        const float* const from = products + (tile - block.first) * panel.width + column;
        transform_square<kSide, kTile, F::output>(
            [&](int y, int x) INLINE_LAMBDA { return load(from + (y * kSide + x) * stride); },
            [&](int y, int x, Vec sum) INLINE_LAMBDA { store(sums[y][x] + column, sum); });
      }
      for (int y = 0; y < rows; ++y) epilogue_.apply(sums[y][0], kPanelWidth, to, patch(y));
    }
  }

  void multiply(const float* transformed, int tiles, const Panel& panel, float* products) const {
    const float* rows[kMostTiles];
    for (int tile = 0; tile < tiles; ++tile) rows[tile] = transformed + tile * row_floats();
    const Index input_stride = point_stride(tiles, row_floats());
    const Index product_stride = point_stride(tiles, panel.width);
    const Index weight_floats = Index{inputs_} * panel.width;
    const Index steps = inputs_ * ceil_div(tiles, kTileRows);

    TileProduct product{};
    product.taps = 1;
    product.depth = inputs_;
    for (int point = 0; point < kPoints; ++point) {
      product.offset = point * input_stride;
      product.weights = panel.weights + point * weight_floats;
      product.next_weights = Lookahead::over(product.weights + weight_floats, weight_floats, steps);
      const float* next_rows = transformed + (point + 1) % kPoints * input_stride;
      product.next_rows = Lookahead::over(next_rows, input_stride, steps);
      for_each_tile(tiles, [&](int first, int count) INLINE_LAMBDA {
        product.rows = rows + first;
        product.sums = products + point * product_stride + first * panel.width;
        multiply_tile(product, count, panel);
      });
    }
  }

  Window window_;
  int inputs_;
  PackedWeights weights_;
  Buffer zeros_;
  Epilogue epilogue_;
};

}  // namespace yolometer
