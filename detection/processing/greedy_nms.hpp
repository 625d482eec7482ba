// NMS that compares a box only with the kept boxes of its class, and stops at a limit. Its
// arithmetic is torchvision's, step for step, so the two keep the same boxes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <unordered_map>
#include <vector>

namespace yolometer {

struct Box {
  float left, top, right, bottom;

  float area() const { return (right - left) * (bottom - top); }
};

inline bool overlaps(const Box& a, const Box& b, double limit) {
  const float width = std::min(a.right, b.right) - std::max(a.left, b.left);
  const float height = std::min(a.bottom, b.bottom) - std::max(a.top, b.top);
  if (std::min(width, height) <= 0) return false;
  const float shared = width * height;
  return shared / (a.area() + b.area() - shared) > limit;
}

// The indices of the best `limit` survivors, best first.
inline std::vector<std::int64_t> keep_best(const Box* boxes, const float* scores,
                                           const std::int64_t* labels, std::size_t count,
                                           double iou, std::size_t limit) {
  // Sorted a part at a time, since the limit is usually reached early. Ties go by index.
  std::vector<std::pair<float, std::int64_t>> order(count);
  for (std::size_t i = 0; i < count; ++i) order[i] = {-scores[i], i};

  std::vector<std::int64_t> kept;
  std::unordered_map<std::int64_t, std::vector<Box>> by_class;
  for (std::size_t next = 0, sorted = 0; next < count && kept.size() < limit; ++next) {
    if (next == sorted) {
      sorted = std::min(count, 4 * std::max(sorted, limit));
      std::nth_element(order.begin() + next, order.begin() + sorted, order.end());
      std::sort(order.begin() + next, order.begin() + sorted);
    }
    const std::int64_t index = order[next].second;
    const Box& box = boxes[index];
    std::vector<Box>& rivals = by_class[labels[index]];
    const auto beats = [&](const Box& rival) { return overlaps(rival, box, iou); };
    if (std::any_of(rivals.begin(), rivals.end(), beats)) continue;
    rivals.push_back(box);
    kept.push_back(index);
  }
  return kept;
}

}  // namespace yolometer
