// 3x3 convolution by Winograd's method. The output is cut into square tiles. For a block of tiles,
// each point of the transform is one matrix product over the input channels.
//
//   weights              per panel [point][input channel][the panel's channels]
//   transformed inputs   [point][tile of the block][input channel]
//   products             [point][tile of the block][channel], for a group of panels at a time
//
// In int16, a tile is transformed into a buffer of its own and quantised from there while it is in
// cache. Its scales, [point of the products][tile of the block], follow the transformed inputs.
#pragma once

#include "layer.hpp"
#include "tile_product.hpp"
#include "winograd_transforms.hpp"

namespace yolometer {

template <class F>
class WinogradConvolution final : public Layer {
 public:
  WinogradConvolution(const Filters& filters, Epilogue epilogue, const MicroKernel& kernel)
      : window_(filters.window),
        inputs_(filters.inputs),
        kernel_(kernel),
        weights_(filters.outputs, F::kWeights * F::kWeights, inputs_, kernel.is_int16),
        zeros_(inputs_),
        epilogue_(std::move(epilogue)) {
    PackedWeights::Sums sums;
    for (const Terms& terms : kTerms) sums.emplace_back(terms.weights, terms.weights + terms.count);
    weights_.fill(sums, [&](const Panel& panel) { pack(filters, panel); });
  }

  const char* algorithm() const override { return F::kName; }
  bool is_int16() const override { return kernel_.is_int16; }

  void add_to(Program& program, const View& input, const Destination& to) const override {
    const Tiling tiling(to.output);
    const Index panels = weights_.panels(), blocks = block_count(program, tiling.tiles());
    const Index most_tiles = ceil_div(tiling.tiles(), blocks);
    const Index input_floats =
        scales_offset(most_tiles) + round_up(kProducts * kProducts * most_tiles, kLineFloats);
    const Index tile_floats = is_int16() ? kInputs * kInputs * plain_stride() : 0;
    const Index product_floats =
        std::max(kProducts * kProducts * point_stride(most_tiles, kGroupWidth), tile_floats);
    Index groups = ceil_div(panels, kGroupWidth / kPanelWidth);

    if (blocks >= kBlocksPerThread * program.threads || program.threads == 1) {
      // A thread takes a block from input to output, so what lies between stays in its cache.
      const auto run = [=, this](Index task, Scratch scratch) {
        const Share block(task, blocks, tiling.tiles());
        float* transformed = scratch.own + product_floats;
        transform_inputs(input, tiling, block, block, transformed, scratch.own);
        for (Index index = 0; index < groups; ++index) {
          finish(transformed, tiling, block, Share(index, groups, panels), to, scratch.own);
        }
      };
      program.phases.push_back({blocks, run, product_floats + input_floats});
      return;
    }
    // Too few blocks to go round: the threads share the transformed inputs and split the panels.
    groups = std::clamp(ceil_div(kTasksPerThread * program.threads, blocks), groups, panels);
    const Index parts = std::min<Index>(program.threads, most_tiles);
    const auto transform = [=, this](Index task, Scratch scratch) {
      const Share block(task / parts, blocks, tiling.tiles());
      Share part(task % parts, parts, block.count());
      part.first += block.first, part.end += block.first;
      transform_inputs(input, tiling, block, part, scratch.shared + task / parts * input_floats,
                       scratch.own);
    };
    const auto multiply = [=, this](Index task, Scratch scratch) {
      const Index block = task / groups;
      finish(scratch.shared + block * input_floats, tiling, Share(block, blocks, tiling.tiles()),
             Share(task % groups, groups, panels), to, scratch.own);
    };
    program.phases.push_back({blocks * parts, transform, tile_floats, blocks * input_floats});
    program.phases.push_back({blocks * groups, multiply, product_floats});
  }

 private:
  static constexpr int kInputs = F::kInputs, kProducts = F::kProducts, kTile = F::kOutputs;
  static constexpr int kMostTiles = 9 * kTileRows;
  static constexpr int kMostTerms = F::kStride * F::kStride;
  static constexpr int kBlocksPerThread = 2, kTasksPerThread = 4;
  static constexpr int kCostOfTask = 3;  // in tiles: each task reads its panel's weights anew
  static constexpr int kGroupWidth =
      64;  // channels that meet a point's inputs while they are in cache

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

  // The points of the inputs and weights whose products add up to one point of the products.
  struct Terms {
    int count = 0, inputs[kMostTerms] = {}, weights[kMostTerms] = {};
  };
  static constexpr auto kTerms = [] {
    std::array<Terms, kProducts * kProducts> table{};
    for (int y = 0; y < kInputs; ++y) {
      for (int x = 0; x < kInputs; ++x) {
        Terms& terms = table[F::product_of(y) * kProducts + F::product_of(x)];
        terms.inputs[terms.count] = y * kInputs + x;
        terms.weights[terms.count++] = F::weight_of(y) * F::kWeights + F::weight_of(x);
      }
    }
    return table;
  }();

  Index row_floats() const { return round_up(weights_.depth(), kLanes); }
  Index plain_stride() const { return point_stride(1, round_up(inputs_, kLanes)); }
  Index scales_offset(Index tiles) const {
    return kInputs * kInputs * point_stride(tiles, row_floats());
  }

  // The extra line keeps the points, which are read and written together, in different cache sets.
  static Index point_stride(Index tiles, Index row) {
    return (ceil_div(tiles * row, kLineFloats) | 1) * kLineFloats;
  }

  // Small blocks stay in cache; large ones read large weights less often.
  int block_tiles() const {
    return inputs_ >= 256 ? kMostTiles : (inputs_ >= 128 ? 5 : 2) * kTileRows;
  }

  // A small map is cut finer than the cache calls for, until each thread has a block and a panel.
  Index block_count(const Program& program, Index tiles) const {
    const Index usual = program.blocks(tiles, block_tiles()), panels = weights_.panels();
    const auto rounds = [&](Index blocks) {  // in tiles times panels, of the busiest thread
      return ceil_div(blocks * panels, program.threads) * (ceil_div(tiles, blocks) + kCostOfTask);
    };
    Index best = usual;
    for (Index blocks = usual + 1; blocks <= std::min<Index>(tiles, 2 * program.threads);
         ++blocks) {
      if (usual < program.threads && rounds(blocks) < rounds(best)) best = blocks;
    }
    return best;
  }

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
        transform_square<3, F::kWeights, F::filter>(
            [&](int y, int x) INLINE_LAMBDA { return load(taps[3 * y + x]); },
            [&](int y, int x, Vec u)
                INLINE_LAMBDA { store(to + (y * F::kWeights + x) * stride, u); });
      }
    }
  }

  // Transforms the tiles of `part`, which lies within `block`. Only int16 uses `plain`.
  void transform_inputs(const View& input, const Tiling& tiling, Share block, Share part,
                        float* transformed, float* plain) const {
    const Index final_stride = point_stride(block.count(), row_floats());
    const Index stride = is_int16() ? plain_stride() : final_stride;
    float* const scales = transformed + scales_offset(block.count());
    for (Index tile = part.first; tile < part.end; ++tile) {
      const Corner corner = tiling.corner(tile);
      const float* pixels[kInputs][kInputs];
      for (int y = 0; y < kInputs; ++y) {
        for (int x = 0; x < kInputs; ++x) {
          const int source_y = window_.y.source(corner.y, y),
                    source_x = window_.x.source(corner.x, x);
          const bool inside = input.contains(source_y, source_x);
          pixels[y][x] = inside ? input.at(corner.image, source_y, source_x) : zeros_.data();
        }
      }
      float* const final_row = transformed + (tile - block.first) * row_floats();
      float* const row = is_int16() ? plain : final_row;
      const Index next_tile = 4 * kTile * F::kStride * input.stride;
      for_each_vector(inputs_, [&](int channel, auto lanes) INLINE_LAMBDA {
        if (channel % kLineFloats == 0) {  // the columns that the next tile adds
          for (int y = 0; y < kInputs; ++y) {
            UNROLL for (int x = kInputs - kTile * F::kStride; x < kInputs; ++x) {
              prefetch(reinterpret_cast<std::uintptr_t>(pixels[y][x] + channel) + next_tile);
            }
          }
        }
        transform_square<kInputs, kInputs, F::input>(
            [&](int y, int x) INLINE_LAMBDA { return load(pixels[y][x] + channel, lanes); },
            [&](int y, int x, Vec v)
                INLINE_LAMBDA { store(row + (y * kInputs + x) * stride + channel, v); });
      });
      if (!is_int16()) continue;
      const auto row_at = [&](int point) INLINE_LAMBDA {
        RowParts<kMostTerms> parts;
        parts.count = kMostTerms == 1 ? 1 : kTerms[point].count;
        for (int term = 0; term < parts.count; ++term) {
          const int own = kMostTerms == 1 ? point : kTerms[point].inputs[term];
          parts.from[term] = plain + own * stride, parts.to[term] = final_row + own * final_stride;
        }
        return parts;
      };
      constexpr int kPoints = kProducts * kProducts;
      quantize_rows<kPoints>(kPoints, inputs_, row_at, scales + (tile - block.first),
                             block.count());
    }
  }

  void finish(const float* transformed, const Tiling& tiling, Share block, Share panels,
              const Destination& to, float* products) const {
    const int first = int(panels.first) * kPanelWidth, width = panels.count() * kPanelWidth;
    const int channels = std::min(width, to.output.channels - first);
    multiply(transformed, block.count(), panels, products);
    const Index stride = point_stride(block.count(), width);
    const auto patch = [&](const Corner& corner, int y) {
      return Patch{to.output.pixel(corner.image, corner.y + y, corner.x),
                   std::min(kTile, to.output.width - corner.x), first, channels};
    };
    const auto rows = [&](const Corner& corner) {
      return std::min(kTile, to.output.height - corner.y);
    };
    for (Index tile = block.first; tile < block.end; ++tile) {
      const Corner corner = tiling.corner(tile);
      const Corner next = tiling.corner(std::min(tile + 1, block.end - 1));

      alignas(64) float sums[kTile][kTile * kGroupWidth];
      for (int column = 0; column < channels; column += kLanes) {
        const float* const from = products + (tile - block.first) * width + column;
        transform_square<kProducts, kTile, F::output>(
            [&](int y, int x) INLINE_LAMBDA { return load(from + (y * kProducts + x) * stride); },
            [&](int y, int x, Vec sum) INLINE_LAMBDA { store(sums[y] + x * width + column, sum); });
      }
      for (int y = 0; y < rows(corner); ++y) {
        if (y < rows(next)) Epilogue::prefetch_for(to, patch(next, y));
        epilogue_.apply(sums[y], width, to, patch(corner, y));
      }
    }
  }

  void multiply(const float* transformed, int tiles, Share panels, float* products) const {
    const Index input_stride = point_stride(tiles, row_floats());
    const int width = panels.count() * kPanelWidth;
    const Index product_stride = point_stride(tiles, width);
    const float* rows[kMostTerms * kMostTiles];
    const float* weights[kMostTerms];

    const int depth = weights_.depth();
    const float* const scales = transformed + scales_offset(tiles);
    TileProduct product{};
    product.tap_stride = tiles, product.depth = depth;
    product.weights = weights, product.sum_stride = width;
    for (int point = 0; point < kProducts * kProducts; ++point) {
      const int following = (point + 1) % (kProducts * kProducts);
      const Terms &terms = kTerms[point], &next = kTerms[following];
      product.taps = terms.count;
      for (int term = 0; term < terms.count; ++term) {
        const float* const own = transformed + terms.inputs[term] * input_stride;
        for (int tile = 0; tile < tiles; ++tile)
          rows[term * tiles + tile] = own + tile * row_floats();
      }
      const Index steps = depth * ceil_div(tiles, kTileRows) * terms.count;
      product.next_rows = Lookahead::over(transformed + next.inputs[0] * input_stride, input_stride,
                                          steps * panels.count());
      for (Index index = panels.first; index < panels.end; ++index) {
        const Panel panel = weights_.panel(int(index));
        const Index floats = Index{depth} * panel.width;
        product.column_scales = weights_.scales(panel, terms.weights[0]);
        for (int term = 0; term < terms.count; ++term) {
          weights[term] = panel.weights + terms.weights[term] * floats;
        }
        // After the group's last point comes the next group, which lies behind this one.
        const bool wraps = index + 1 == panels.end;
        const Index after = !wraps || following == 0 ? index + 1 : panels.first;
        const Panel upcoming = weights_.panel(int(after % weights_.panels()));
        const Index offset = Index{(wraps ? next : terms).weights[0]} * depth * upcoming.width;
        product.next_weights = Lookahead::over(upcoming.weights + offset, floats, steps);
        float* const sums =
            products + point * product_stride + (index - panels.first) * kPanelWidth;
        for_each_tile(tiles, [&](int first, int count) INLINE_LAMBDA {
          product.rows = rows + first, product.sums = sums + first * width;
          product.row_scales = scales + point * tiles + first;
          kernel_.multiply(product, count, panel);
        });
      }
    }
  }

  Window window_;
  int inputs_;
  const MicroKernel& kernel_;
  PackedWeights weights_;
  Buffer zeros_;
  Epilogue epilogue_;
};

}  // namespace yolometer
