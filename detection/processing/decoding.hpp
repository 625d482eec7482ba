// From one image's head maps to the boxes that pass the thresholds, as torch_decoding.py does.
// Logits are tested before any sigmoid is taken, since nearly all of them fail.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "greedy_nms.hpp"

namespace yolometer {

// One head's logits, (anchors x fields, rows, columns), with strides in floats.
struct HeadMap {
  const float* data;
  std::int64_t fields, rows, columns, field_stride, row_stride, column_stride;
  std::vector<std::array<float, 2>> anchors;
  float scale_xy, cell_width, cell_height;
  bool has_squared_sizes, has_linear_centres;
  // If it has a list of cells, by row and then column, no other holds an object, or any values.
  std::optional<std::span<const std::int32_t>> cells;
};

struct Thresholds {
  float objectness, score;
  std::size_t max_boxes;             // 0 is no cap
  std::vector<std::int64_t> labels;  // the only ones to keep, in order. None is all

  bool wants(std::int64_t label) const {
    return labels.empty() || std::binary_search(labels.begin(), labels.end(), label);
  }
};

// A row for each class that a box is kept for.
struct Candidates {
  std::vector<Box> boxes;
  std::vector<float> scores;
  std::vector<std::int64_t> labels;
  bool is_finite = true;
};

inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// No logit below this has a sigmoid above `probability`. The margin covers rounding.
inline float least_logit(float probability) {
  const float safe = std::min(probability, 0.99f);
  return std::log(safe / (1 - safe)) - 0.01f;
}

struct Cell {
  const HeadMap* head;
  const float* logits;
  std::size_t anchor;
  std::int64_t row, column;
  float objectness;

  float logit(std::int64_t field) const { return logits[field * head->field_stride]; }

  Box box() const {
    const auto centre = [&](int field, std::int64_t cell) {
      if (head->has_linear_centres) return logit(field) + cell;
      return head->scale_xy * sigmoid(logit(field)) - (head->scale_xy - 1) / 2 + cell;
    };
    const auto half_side = [&](int side) {
      const float t = logit(2 + side);
      const float factor =
          head->has_squared_sizes ? 4 * sigmoid(t) * sigmoid(t) : std::exp(std::min(t, 30.f));
      return 0.5f * (factor * head->anchors[anchor][side]);
    };
    const float x = centre(0, column) * head->cell_width, y = centre(1, row) * head->cell_height;
    const float across = half_side(0), down = half_side(1);
    return {x - across, y - down, x + across, y + down};
  }
};

// In the order of head, anchor, row and column, or best first if their number is capped.
inline std::vector<Cell> cells_with_objects(const std::vector<HeadMap>& heads,
                                            const Thresholds& thresholds, bool& is_finite) {
  const float least = std::max(thresholds.objectness, thresholds.score), floor = least_logit(least);
  std::vector<Cell> cells;
  for (const HeadMap& head : heads) {
    for (std::size_t anchor = 0; anchor < head.anchors.size(); ++anchor) {
      const float* const first = head.data + anchor * head.fields * head.field_stride;
      const auto test = [&](std::int64_t row, std::int64_t column) {
        const float* const logits = first + row * head.row_stride + column * head.column_stride;
        const float logit = logits[4 * head.field_stride];
        is_finite &= std::isfinite(logit);
        if (!(logit > floor)) return;
        if (const float objectness = sigmoid(logit); objectness > least) {
          cells.push_back({&head, logits, anchor, row, column, objectness});
        }
      };
      if (head.cells) {
        for (const std::int32_t cell : *head.cells) test(cell / head.columns, cell % head.columns);
        continue;
      }
      for (std::int64_t row = 0; row < head.rows; ++row) {
        for (std::int64_t column = 0; column < head.columns; ++column) test(row, column);
      }
    }
  }
  if (thresholds.max_boxes) {
    const auto is_better = [](const Cell& a, const Cell& b) { return a.objectness > b.objectness; };
    std::stable_sort(cells.begin(), cells.end(), is_better);
    cells.resize(std::min(cells.size(), thresholds.max_boxes));
  }
  return cells;
}

inline Candidates decode(const std::vector<HeadMap>& heads, const Thresholds& thresholds) {
  Candidates found;
  for (const Cell& cell : cells_with_objects(heads, thresholds, found.is_finite)) {
    const float floor = least_logit(thresholds.score / cell.objectness);
    const std::size_t before = found.scores.size();
    // A first pass without branches, which the compiler vectorises where channels come last.
    int passing = 0, faults = 0;
    for (int field = 0; field < 4; ++field) faults += !std::isfinite(cell.logit(field));
    for (std::int64_t field = 5; field < cell.head->fields; ++field) {
      const float logit = cell.logit(field);
      passing += logit > floor, faults += logit - logit != 0;
    }
    found.is_finite &= !faults;
    for (std::int64_t field = 5; passing; ++field) {
      const float logit = cell.logit(field);
      if (!(logit > floor)) continue;
      --passing;
      if (!thresholds.wants(field - 5)) continue;
      if (const float score = cell.objectness * sigmoid(logit); score > thresholds.score) {
        found.scores.push_back(score), found.labels.push_back(field - 5);
      }
    }
    if (found.scores.size() > before) found.boxes.resize(found.scores.size(), cell.box());
  }
  return found;
}

}  // namespace yolometer
