// The Python module of the compiled decoding and NMS.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "decoding.hpp"

namespace nb = nanobind;
using namespace yolometer;

namespace {

template <class T, class Shape>
using Dense = nb::ndarray<const T, Shape, nb::c_contig, nb::device::cpu>;
using Map = nb::ndarray<const float, nb::ndim<3>, nb::device::cpu>;
using Cells = std::optional<Dense<std::int32_t, nb::ndim<1>>>;
// A map, its anchors, its scale_xy, the way of decoding its sizes, and its cells.
using HeadArguments = std::tuple<Map, std::vector<std::array<float, 2>>, float, std::string, Cells>;

std::vector<std::int64_t> keep_best_of_arrays(Dense<float, nb::shape<-1, 4>> boxes,
                                              Dense<float, nb::ndim<1>> scores,
                                              Dense<std::int64_t, nb::ndim<1>> labels, double iou,
                                              std::size_t limit) {
  const std::size_t count = boxes.shape(0);
  if (scores.size() != count || labels.size() != count)
    throw std::invalid_argument("lengths differ");
  std::vector<Box> copied(count);
  for (std::size_t i = 0; i < count; ++i) {
    copied[i] = {boxes(i, 0), boxes(i, 1), boxes(i, 2), boxes(i, 3)};
  }
  return keep_best(copied.data(), scores.data(), labels.data(), count, iou, limit);
}

HeadMap head_of(const HeadArguments& arguments, double width, double height) {
  const auto& [map, anchors, scale_xy, sizes, cells] = arguments;
  if (anchors.empty() || map.shape(0) % anchors.size() || map.shape(0) < 5 * anchors.size())
    throw std::invalid_argument("a map needs 5 fields or more for each anchor");
  const std::int64_t rows = map.shape(1), columns = map.shape(2);
  std::optional<std::span<const std::int32_t>> listed;
  if (cells) {
    listed.emplace(cells->data(), cells->size());
    for (const std::int32_t cell : *listed) {
      if (cell < 0 || cell >= rows * columns) throw std::invalid_argument("no such cell");
    }
  }
  return {map.data(),
          std::int64_t(map.shape(0) / anchors.size()),
          rows,
          columns,
          map.stride(0),
          map.stride(1),
          map.stride(2),
          anchors,
          scale_xy,
          float(width / columns),
          float(height / rows),
          sizes == "squared",
          sizes == "yolox",
          listed};
}

// Writes the detections, best first, into arrays whose length is their limit. Returns how many
// there are, or -1 if the network's output is not finite.
std::int64_t detect(const std::vector<HeadArguments>& arguments, double width, double height,
                    float objectness, float score, std::size_t max_boxes, double iou,
                    const std::vector<std::int64_t>& wanted,
                    nb::ndarray<float, nb::shape<-1, 4>, nb::device::cpu> boxes,
                    nb::ndarray<float, nb::ndim<1>, nb::device::cpu> scores,
                    nb::ndarray<std::int64_t, nb::ndim<1>, nb::device::cpu> labels) {
  const std::size_t limit = boxes.shape(0);
  if (scores.size() != limit || labels.size() != limit)
    throw std::invalid_argument("lengths differ");
  const nb::gil_scoped_release released;
  std::vector<HeadMap> heads;
  for (const HeadArguments& head : arguments) heads.push_back(head_of(head, width, height));
  const Candidates found = decode(heads, {objectness, score, max_boxes, wanted});
  if (!found.is_finite) return -1;
  std::int64_t row = 0;
  for (const std::int64_t index : keep_best(found.boxes.data(), found.scores.data(),
                                            found.labels.data(), found.scores.size(), iou, limit)) {
    const Box& box = found.boxes[index];
    boxes(row, 0) = box.left, boxes(row, 1) = box.top;
    boxes(row, 2) = box.right, boxes(row, 3) = box.bottom;
    scores(row) = found.scores[index], labels(row) = found.labels[index];
    ++row;
  }
  return row;
}

}  // namespace

NB_MODULE(_greedy_nms, m) {
  m.def("keep_best", &keep_best_of_arrays, nb::call_guard<nb::gil_scoped_release>());
  m.def("detect", &detect);
}
