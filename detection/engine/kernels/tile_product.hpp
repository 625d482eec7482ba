// The micro-kernels: a tile of up to kTileRows rows times a panel of packed weights, with all its
// sums in registers. Rows are read through pointers, so 1x1, strided and Winograd convolutions
// share them and nothing is unfolded in memory. There is one for each kind of arithmetic.
#pragma once

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "arithmetic.hpp"
#include "fused_epilogue.hpp"
#include "layer.hpp"
#include "packed_weights.hpp"

namespace yolometer {

// Writes filters as they are into a panel: [tap][input channel][its output channels].
inline void pack_taps(const Filters& filters, const Panel& panel) {
  for (int input = 0; input < filters.inputs; ++input) {
    for (int column = 0; column < panel.channels; ++column) {
      const float* taps = filters.taps(panel.first_channel + column, input);
      for (int tap = 0; tap < filters.window.taps(); ++tap) {
        panel.weights[(Index{tap} * filters.inputs + input) * panel.width + column] = taps[tap];
      }
    }
  }
}

// Memory that will be needed soon. The kernel asks for it bit by bit between its multiplications.
struct Lookahead {
  std::uintptr_t address = 0, step = 0;  // bytes per word of depth

  // Covers `floats` from `start` in `steps` words of depth, but never skips a cache line.
  static Lookahead over(const float* start, Index floats, Index steps) {
    const Index step = std::min<Index>(ceil_div(4 * floats, steps), 4 * kLineFloats);
    return {reinterpret_cast<std::uintptr_t>(start), static_cast<std::uintptr_t>(step)};
  }
};

struct TileProduct {
  const float* const* rows;     // rows[tap * tap_stride + row] holds `depth` words
  const float* const* weights;  // weights[tap] is [depth][the panel's width]
  Index tap_stride;
  int taps, depth;
  float* sums;  // rows lie `sum_stride` floats apart
  Index sum_stride;
  const FusedEpilogue* epilogue;  // if there is one, it takes the sums instead
  int missing_lanes;              // of the panel's last vector, which the epilogue must not touch
  Lookahead next_weights, next_rows;        // both are advanced by the kernel
  const float *row_scales, *column_scales;  // of int16
};

template <class Arithmetic, int Rows, int Vectors>
void multiply_tile(TileProduct& product) {
  typename Arithmetic::Sum totals[Rows][Vectors] = {};
  Lookahead next_weights = product.next_weights, next_rows = product.next_rows;
  const Index depth = product.depth;
  for (int tap = 0; tap < product.taps; ++tap) {
    const float* rows[Rows];
    UNROLL for (int row = 0; row < Rows; ++row) rows[row] =
        product.rows[tap * product.tap_stride + row];
    const float* weights = product.weights[tap];
    for (Index channel = 0; channel < depth; ++channel, weights += Vectors * kLanes) {
      prefetch(next_weights.address += next_weights.step);
      prefetch(next_rows.address += next_rows.step);
      decltype(Arithmetic::weights(weights)) factors[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) factors[v] =
          Arithmetic::weights(weights + v * kLanes);
      UNROLL for (int row = 0; row < Rows; ++row) {
        const auto input = Arithmetic::input(rows[row] + channel);
        UNROLL for (int v = 0; v < Vectors; ++v) totals[row][v] =
            Arithmetic::add(totals[row][v], input, factors[v]);
      }
    }
  }
  product.next_weights = next_weights;
  product.next_rows = next_rows;
  const float *const row_scales = product.row_scales, *const column_scales = product.column_scales;
  const auto finished = [&](int row, int v) INLINE_LAMBDA {
    if constexpr (Arithmetic::kIsInt16) {
      // In this order, nothing overflows unless the result does.
      const Vec total = __builtin_convertvector(totals[row][v], Vec);
      return total * load(column_scales + v * kLanes) * row_scales[row];
    } else {
      return totals[row][v];
    }
  };
  if (product.epilogue) {
    const FusedEpilogue fused = *product.epilogue;
    UNROLL for (int v = 0; v < Vectors; ++v) {
      const auto sum = [&](int row) INLINE_LAMBDA { return finished(row, v); };
      if (kHasMasks && v == Vectors - 1) {
        fused.finish<Rows>(v * kLanes, sum, kLanes - product.missing_lanes);
      } else {
        fused.finish<Rows>(v * kLanes, sum);
      }
    }
    return;
  }
  float* const to = product.sums;
  const Index stride = product.sum_stride;
  UNROLL for (int row = 0; row < Rows; ++row) {
    UNROLL for (int v = 0; v < Vectors; ++v)
        store(to + row * stride + v * kLanes, finished(row, v));
  }
}

// One kind of arithmetic, for tiles of every height and width.
struct MicroKernel {
  const char* name;
  bool is_int16;
  std::array<void (*)(TileProduct&), kTileRows * kPanelVectors> by_size;

  template <class Arithmetic>
  static MicroKernel of() {
    return []<int... N>(std::integer_sequence<int, N...>) {
      return MicroKernel{
          Arithmetic::kName,
          Arithmetic::kIsInt16,
          {&multiply_tile<Arithmetic, N / kPanelVectors + 1, N % kPanelVectors + 1>...}};
    }(std::make_integer_sequence<int, kTileRows * kPanelVectors>{});
  }

  void multiply(TileProduct& product, int rows, const Panel& panel) const {
    by_size[(rows - 1) * kPanelVectors + panel.width / kLanes - 1](product);
  }

  // The same for a tile of output pixels. With a `slope` from Epilogue::rectifying_slope, the sums
  // are finished in registers. Otherwise they are left for Epilogue::apply.
  ALWAYS_INLINE void multiply_into(TileProduct& product, const Patch& tile, const Panel& panel,
                                   const Epilogue& epilogue, float slope,
                                   const Destination& to) const {
    const Patch patch{tile.first_pixel, tile.pixels, panel.first_channel, panel.channels};
    FusedEpilogue fused;
    if (slope >= 0) {
      product.epilogue = &(fused = epilogue.fused(slope, to, patch));
      product.missing_lanes = panel.width - panel.channels;
    } else {
      Epilogue::prefetch_for(to, patch);
    }
    multiply(product, tile.pixels, panel);
  }
};

// Those that this build has and this processor can run: FP32, and then int16, the fastest first.
inline const std::vector<MicroKernel>& micro_kernels() {
  static const auto usable = []<class... Arithmetic>(Choice<Arithmetic...>) {
    std::vector<MicroKernel> kernels{MicroKernel::of<Fp32>()};
    ((Arithmetic::is_usable() ? kernels.push_back(MicroKernel::of<Arithmetic>()) : void()), ...);
    return kernels;
  }(Int16Choice{});
  return usable;
}

inline const MicroKernel& fp32_kernel() { return micro_kernels()[0]; }

inline const MicroKernel& micro_kernel(std::string_view name) {
  for (const MicroKernel& kernel : micro_kernels()) {
    if (kernel.name == name) return kernel;
  }
  throw std::invalid_argument("this build has no such micro-kernel for this processor");
}

// Calls body(first row, rows) for tiles of nearly equal height: 49 rows are 6, 6, 6, 6, 5, 5, 5,
// 5, 5, because a last tile of one row would leave the multipliers idle.
template <class Body>
ALWAYS_INLINE void for_each_tile(int rows, Body body) {
  const int tiles = (rows + kTileRows - 1) / kTileRows, shorter = rows / tiles;
  for (int tile = 0, first = 0; tile < tiles; ++tile) {
    const int height = shorter + (tile < rows - shorter * tiles);
    body(first, height);
    first += height;
  }
}

}  // namespace yolometer
