// Weights in the order in which a micro-kernel reads them.
//
// The output channels are cut into panels of kPanelWidth, the last of which is only as many vectors
// wide as it needs to be, and padded with zeros. A panel is [tap][word of the input channels][its
// output channels], so the kernel reads it from start to end.
#pragma once

#include <vector>

#include "buffer.hpp"
#include "quantize.hpp"

namespace yolometer {

// AVX2 has 16 vector registers; AVX-512 and NEON have 32.
constexpr int kTileRows = 6;
constexpr int kPanelVectors = kLanes == 8 ? 2 : 4;
constexpr int kPanelWidth = kPanelVectors * kLanes;

struct Panel {
  float* weights;
  int first_channel, channels;
  int width;  // `channels`, rounded up to whole vectors
};

class PackedWeights {
 public:
  // For each sum that the kernel forms, the taps that add to it.
  using Sums = std::vector<std::vector<int>>;

  PackedWeights(int outputs, int taps, int inputs, bool is_int16)
      : outputs_(outputs),
        taps_(taps),
        inputs_(inputs),
        is_int16_(is_int16),
        depth_(is_int16 ? pair_words(inputs) : inputs),
        buffer_(round_up(outputs, kLanes) * taps * depth_),
        scales_(is_int16 ? round_up(outputs, kLanes) * taps : 0) {}

  int panels() const { return static_cast<int>(ceil_div(outputs_, kPanelWidth)); }
  int depth() const { return depth_; }  // words per tap

  Panel panel(int index) const {
    const int first = index * kPanelWidth, channels = std::min(kPanelWidth, outputs_ - first);
    float* const weights = buffer_.data() + Index{first} * taps_ * depth_;
    return {weights, first, channels, int(round_up(channels, kLanes))};
  }

  // Of int16: what the integers of each of a tap's columns must be multiplied by.
  const float* scales(const Panel& panel, int tap) const {
    return is_int16_ ? scales_of(panel, tap) : nullptr;
  }

  // Calls write(panel) for each panel, to fill in FP32 weights as [tap][input channel][width].
  template <class Write>
  void fill(const Sums& sums, Write write) {
    const Buffer plain(is_int16_ ? Index{taps_} * inputs_ * kPanelWidth : 0);
    for (int index = 0; index < panels(); ++index) {
      Panel target = panel(index);
      if (is_int16_) target.weights = plain.data();
      std::fill_n(plain.data(), plain.size(), 0.f);
      write(target);
      if (is_int16_) quantize(plain.data(), panel(index), sums);
    }
  }

 private:
  using Wide = double __attribute__((vector_size(8 * kLanes)));  // squares cannot overflow in it

  float* scales_of(const Panel& panel, int tap) const {
    return scales_.data() + Index{panel.first_channel} * taps_ + tap * panel.width;
  }

  // The taps of one sum share a scale. Where a sum has several, they also serve other sums, and
  // the largest norm of any sets the scale of all.
  void quantize(const float* plain, const Panel& panel, const Sums& sums) {
    const bool shares = std::any_of(sums.begin(), sums.end(), [](auto& s) { return s.size() > 1; });
    for (int column = 0; column < panel.width; column += kLanes) {
      const auto at = [&](int tap, int input) {
        return input < inputs_ ? load(plain + (Index{tap} * inputs_ + input) * panel.width + column)
                               : Vec{};
      };
      std::vector<double> squares(taps_ * kLanes), largest(kLanes);
      for (int tap = 0; tap < taps_; ++tap) {
        Wide total{};
        for (int input = 0; input < inputs_; ++input) {
          const Wide x = __builtin_convertvector(at(tap, input), Wide);
          total += x * x;
        }
        std::memcpy(&squares[tap * kLanes], &total, sizeof total);
      }
      for (const std::vector<int>& taps : sums) {
        for (int lane = 0; lane < kLanes; ++lane) {
          double total = 0;
          for (const int tap : taps) total += squares[tap * kLanes + lane];
          if (total > largest[lane] || std::isnan(total)) largest[lane] = total;
        }
      }
      for (int tap = 0; tap < taps_; ++tap) {
        Wide factor;
        for (int lane = 0; lane < kLanes; ++lane) {
          const double norm = std::sqrt(shares ? largest[lane] : squares[tap * kLanes + lane]);
          scales_of(panel, tap)[column + lane] = static_cast<float>(norm / kNorm);
          factor[lane] = norm > 0 ? kNorm / norm : 0;
        }
        const auto scaled = [&](int input) {
          const Wide x = __builtin_convertvector(at(tap, input), Wide) * factor;
          const Vec narrow = __builtin_convertvector(x, Vec);
          return narrow == narrow ? narrow : Vec{};  // the scale carries what is not finite
        };
        for (int word = 0; word < depth_; ++word) {
          const int input = word / kLanes * kPairedChannels + word % kLanes;
          store(panel.weights + (Index{tap} * depth_ + word) * panel.width + column,
                round_into_pairs(scaled(input), scaled(input + kLanes), splat(1)));
        }
      }
    }
  }

  int outputs_, taps_, inputs_;
  bool is_int16_;
  int depth_;
  Buffer buffer_, scales_;
};

}  // namespace yolometer
