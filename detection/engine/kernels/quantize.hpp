// Rounding the rows of a matrix product to int16, with no calibration.
//
// A row is scaled so that its Euclidean norm is kNorm, and so is each column of weights. By the
// Cauchy-Schwarz inequality no sum, whole or partial, can then leave int32, whatever the input.
// A row's scale depends on that row alone, so a result does not depend on batch or threads.
//
// Channels are stored in pairs. Of each kPairedChannels channels, word i holds i and i + kLanes,
// since that joins two vectors without a shuffle.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "simd.hpp"

namespace yolometer {

constexpr float kNorm = 32000;
constexpr int kPairedChannels = 2 * kLanes;

// The words that hold `channels` in pairs. The last ones may be padded with zeros.
constexpr Index pair_words(Index channels) { return round_up(channels, kPairedChannels) / 2; }

// Rounds two vectors, each within int16, into one of pairs.
ALWAYS_INLINE Vec round_into_pairs(Vec first, Vec second, Vec factor) {
  constexpr float kRounder = 12582912.f;  // 1.5 x 2^23: adding it leaves an integer in the low bits
  const Bits low = (Bits)(first * factor + kRounder), high = (Bits)(second * factor + kRounder);
  return (Vec)((low & 0xFFFF) | high << 16);
}

// A row that is made of a few parts, all of which add to one sum and so share one scale.
template <int MostParts>
struct RowParts {
  int count;
  const float* from[MostParts];
  float* to[MostParts];
};

// Quantises a row whose squares FP32 cannot hold, and returns its scale. A NaN, or several
// infinities, make every product NaN. A lone infinity keeps its sign.
template <int MostParts>
__attribute__((noinline)) float quantize_extreme_row(const RowParts<MostParts>& row, int channels) {
  Bits any{};
  for (int part = 0; part < row.count; ++part) {
    std::memset(row.to[part], 0, sizeof(float) * pair_words(channels));
    for_each_vector(channels, [&](int channel, auto lanes) INLINE_LAMBDA {
      any |= (Bits)load(row.from[part] + channel, lanes) << 1;
    });
  }
  std::uint32_t nonzero = 0;
  for (int lane = 0; lane < kLanes; ++lane) nonzero |= any[lane];
  if (!nonzero) return 0;  // common, in a flat part of the image

  double squares = 0;
  int infinities = 0;
  for (int part = 0; part < row.count; ++part) {
    for (int channel = 0; channel < channels; ++channel) {
      const double x = row.from[part][channel];
      squares += x * x, infinities += std::isinf(x);
    }
  }
  if (std::isnan(squares) || infinities > 1) return std::numeric_limits<float>::quiet_NaN();
  const double scale = std::sqrt(squares) / kNorm;
  for (int part = 0; part < row.count; ++part) {
    for (int first = 0; first < channels; first += kPairedChannels) {
      Vec halves[2] = {};
      for (int i = 0; i < std::min(kPairedChannels, channels - first); ++i) {
        const double x = row.from[part][first + i];
        halves[i / kLanes][i % kLanes] = std::isinf(x) ? std::copysign(kNorm, x) : x / scale;
      }
      store(row.to[part] + first / 2, round_into_pairs(halves[0], halves[1], splat(1)));
    }
  }
  return static_cast<float>(scale);
}

// Quantises `count` rows of `channels`. row_at(i) gives a row's RowParts, and scales[i * stride]
// receives what its integers must be multiplied by. Norms are taken for all rows before any is
// scaled, so that the square roots and divisions do not wait for each other.
template <int MostRows, class RowAt>
ALWAYS_INLINE void quantize_rows(int count, int channels, RowAt row_at, float* scales,
                                 Index stride) {
  const int whole = channels / kPairedChannels * kPairedChannels;
  const auto for_each_pair = [&](const float* from, auto body) INLINE_LAMBDA {
    for (int first = 0; first < whole; first += kPairedChannels) {
      body(first, load(from + first), load(from + first + kLanes));
    }
    if (const int rest = channels - whole) {
      body(whole, load(from + whole, std::min(rest, kLanes)),
           rest > kLanes ? load(from + whole + kLanes, rest - kLanes) : Vec{});
    }
  };

  constexpr int kVectors = ceil_div(MostRows, kLanes);
  alignas(64) float norms[kVectors * kLanes], factors[kVectors * kLanes];
  for (int first = 0; first < count; first += kLanes) {
    Vec squares[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      Vec even{}, odd{};
      if (first + i < count) {
        const auto row = row_at(first + i);
        for (int part = 0; part < row.count; ++part) {
          for_each_pair(row.from[part],
                        [&](int, Vec a, Vec b) INLINE_LAMBDA { even += a * a, odd += b * b; });
        }
      }
      squares[i] = even + odd;
    }
    const Vec norm = square_root(sum_of_each(squares));
    store(norms + first, norm), store(factors + first, kNorm / norm);
  }

  for (int i = 0; i < count; ++i) {
    const auto row = row_at(i);
    // Below this, squares that FP32 flushes to zero could be much of the norm.
    if (!(norms[i] > 1e-14f && norms[i] < 1e18f)) [[unlikely]] {
      scales[i * stride] = quantize_extreme_row(row, channels);
      continue;
    }
    scales[i * stride] = norms[i] * (1 / kNorm);
    const Vec factor = splat(factors[i]);
    for (int part = 0; part < row.count; ++part) {
      float* const to = row.to[part];
      for_each_pair(row.from[part], [&](int first, Vec a, Vec b) INLINE_LAMBDA {
        store(to + first / 2, round_into_pairs(a, b, factor));
      });
    }
  }
}

}  // namespace yolometer
