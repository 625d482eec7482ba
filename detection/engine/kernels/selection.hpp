// The cells of one level of a head that may hold a detection, and the cells around them.
#pragma once

#include <limits>
#include <memory>

#include "program.hpp"

namespace yolometer {

class Selection {
 public:
  // The cells of one image that lie within some reach of a passing one, in reading order.
  struct Cells {
    std::vector<std::int32_t> numbers;
    bool is_sparse = false, is_dense = true;
  };

  // A cell passes if any of its scores is above this, or is not finite: the decoder must see that.
  float floor = -std::numeric_limits<float>::infinity();

  Selection(const View& scores, int reach)
      : scores_(scores),
        reach_(checked(reach)),
        distances_(scores.pixels()),
        cells_(Index{scores.batch} * (reach + 1)) {
    for (Cells& cells : cells_) cells.numbers.reserve(Index{scores.height} * scores.width);
  }
  Selection(const Selection&) = delete;  // programs point at it

  const Cells& cells(int image, int reach) const {
    require(image >= 0 && image < scores_.batch && reach >= 0 && reach <= reach_, "no such cells");
    return cells_[Index{image} * (reach_ + 1) + reach];
  }
  bool covers(const View& view) const {
    return view.batch == scores_.batch && view.height == scores_.height &&
           view.width == scores_.width;
  }

  void add_to(Program& program) {
    const Index pixels = scores_.pixels();
    const Index blocks = program.blocks(pixels, ceil_div(kTaskFloats, scores_.channels));
    const auto test = [=, this](Index task, Scratch) {
      const Share block(task, blocks, pixels);
      for (Index pixel = block.first; pixel < block.end; ++pixel) {
        distances_[pixel] = passes(scores_.at(pixel)) ? 0 : kFar;
      }
    };
    program.phases.push_back({blocks, test});
    program.phases.push_back({scores_.batch, [this](Index image, Scratch) { list(image); }});
  }

 private:
  static constexpr std::uint8_t kFar = 255;
  static constexpr Index kTaskFloats = 32 << 10;
  // Beyond this fraction of the cells, Winograd's method on the whole map is faster.
  static constexpr float kMostSparse = 0.25f;

  static int checked(int reach) {
    require(reach >= 0 && reach < kFar, "impossible reach");
    return reach;
  }

  ALWAYS_INLINE bool passes(const float* scores) const {
    const float limit = floor;
    Ints fails = Ints{} == 0;
    int channel = 0;
    for (; channel + kLanes <= scores_.channels; channel += kLanes) {
      const Vec x = load(scores + channel);
      fails &= x + (x - x) <= limit;
    }
    int all_fail = -1;
    UNROLL for (int lane = 0; lane < kLanes; ++lane) all_fail &= fails[lane];
    for (; channel < scores_.channels; ++channel) {
      const float x = scores[channel];
      all_fail &= x + (x - x) <= limit;
    }
    return !all_fail;
  }

  // Each image is decided alone, so that its result is the same in any batch.
  void list(Index image) {
    const int height = scores_.height, width = scores_.width, count = height * width;
    std::uint8_t* const distances = distances_.data() + image * count;
    Cells* const cells = &cells_[image * (reach_ + 1)];
    for (int reach = 0; reach <= reach_; ++reach) {
      Cells& own = cells[reach];
      own.numbers.clear();
      own.is_dense = reach > 0 && cells[reach - 1].is_dense;
      if (reach > 0 && !own.is_dense) {
        for (const int cell : cells[reach - 1].numbers) {
          const int row = cell / width, column = cell % width;
          for (int y = std::max(row - 1, 0); y < std::min(row + 2, height); ++y) {
            for (int x = std::max(column - 1, 0); x < std::min(column + 2, width); ++x) {
              distances[y * width + x] = std::min<int>(distances[y * width + x], reach);
            }
          }
        }
      }
      for (int cell = 0; cell < count && !own.is_dense; ++cell) {
        if (distances[cell] != kFar) own.numbers.push_back(cell);
      }
      own.is_dense |= own.numbers.size() > kMostSparse * count;
      own.is_sparse = !own.is_dense && !own.numbers.empty();
    }
  }

  View scores_;
  int reach_;
  std::vector<std::uint8_t> distances_;  // from the nearest passing cell
  std::vector<Cells> cells_;             // [image][reach]
};

}  // namespace yolometer
