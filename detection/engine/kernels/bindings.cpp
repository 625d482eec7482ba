// The Python module. Each instruction set gets a module of its own, so the linker can never hand
// one of them a function that was compiled for another.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "self_check.hpp"

namespace nb = nanobind;
using namespace nb::literals;
using namespace yolometer;

namespace {

using Array = nb::ndarray<float, nb::ndim<4>, nb::device::cpu>;
using Bytes = nb::ndarray<const std::uint8_t, nb::ndim<4>, nb::c_contig, nb::device::cpu>;
template <int Rank>
using Dense = nb::ndarray<const float, nb::ndim<Rank>, nb::c_contig, nb::device::cpu>;
using Floats = nb::ndarray<float, nb::c_contig, nb::device::cpu>;
using ConstFloats = nb::ndarray<const float, nb::c_contig, nb::device::cpu>;
using Runs = nb::ndarray<const std::int32_t, nb::shape<-1, 6>, nb::c_contig, nb::device::cpu>;
using Pair = std::array<int, 2>;  // y, x

View view_of(const Array& array) {
  require(array.size() > 0, "a tensor must not be empty");
  View view{array.data(),        int(array.shape(0)), int(array.shape(1)),
            int(array.shape(2)), int(array.shape(3)), Index(array.shape(3))};
  require(view.channels == 1 || array.stride(3) == 1, "channels must be contiguous");
  Index pixels = 1;  // an axis of length 1 may report any stride
  for (int axis = 2; axis >= 0; pixels *= array.shape(axis--)) {
    if (array.shape(axis) == 1) continue;
    if (pixels == 1) view.stride = array.stride(axis);
    require(array.stride(axis) == pixels * view.stride && view.stride >= view.channels,
            "pixels must be evenly spaced");
  }
  return view;
}

Window window_of(Pair size, Pair stride, Pair padding, Pair dilation) {
  const auto axis = [&](int i) {
    require(std::min({size[i], stride[i], padding[i] + 1, dilation[i]}) >= 1, "impossible window");
    return Axis{size[i], stride[i], padding[i], dilation[i]};
  };
  return {axis(0), axis(1)};
}

Filters filters_of(const Dense<4>& weights, Pair stride, Pair padding, Pair dilation) {
  require(weights.size() > 0, "a convolution needs weights");
  const Pair size{int(weights.shape(2)), int(weights.shape(3))};
  return {weights.data(), int(weights.shape(0)), int(weights.shape(1)),
          window_of(size, stride, padding, dilation)};
}

// Keeps alive the array that it points at.
struct OwningSource {
  Source source;
  ConstFloats array;
};

// Those that have a build of their own, best first.
std::vector<std::string> x86_instruction_sets() {
  std::vector<std::string> names;
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return names;
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")) {
    names.push_back("avx512");
  }
  names.push_back("avx2");
#endif
  return names;
}

// Keeps alive the layers and arrays that its phases point into.
struct OwningProgram {
  Program program;
  std::vector<nb::object> owned;
  std::vector<const Source*> sources;

  View hold(nb::handle array) {
    owned.push_back(nb::borrow(array));
    return view_of(nb::cast<Array>(array, /*convert=*/false));
  }
  Images hold_images(nb::handle array) {
    owned.push_back(nb::borrow(array));
    const Bytes bytes = nb::cast<Bytes>(array, /*convert=*/false);
    require(bytes.size() > 0, "images must not be empty");
    return {bytes.data(), int(bytes.shape(0)), int(bytes.shape(1)), int(bytes.shape(2)),
            int(bytes.shape(3))};
  }
  template <class Kind>
  Kind& hold_object(nb::handle object) {
    owned.push_back(nb::borrow(object));
    return nb::cast<Kind&>(object);
  }
  void require_sources() const {
    for (const Source* source : sources) require(source->data, "a source is unset");
  }
  Destination hold(nb::handle output, nb::handle residual) {
    return {hold(output), residual.is_none() ? View{} : hold(residual)};
  }
};

}  // namespace

#define DEFINE_MODULE(name) NB_MODULE(name, m)

DEFINE_MODULE(YOLOMETER_MODULE) {
  nb::set_leak_warnings(false);  // a detector that lives until exit is no fault
  m.attr("lanes") = kLanes;
  m.def("self_check", &SelfCheck::run, "rounds"_a, "threads"_a, "kernel"_a = Fp32::kName);
  m.def("x86_instruction_sets", &x86_instruction_sets);
  m.def("int16_kernels", [] {
    std::vector<std::string> names;
    for (const MicroKernel& kernel : micro_kernels()) {
      if (kernel.is_int16) names.push_back(kernel.name);
    }
    return names;
  });

  nb::enum_<Activation>(m, "Activation")
      .value("linear", Activation::linear)
      .value("relu", Activation::relu)
      .value("relu6", Activation::relu6)
      .value("leaky", Activation::leaky)
      .value("mish", Activation::mish)
      .value("swish", Activation::swish)
      .value("logistic", Activation::logistic)
      .value("hard_swish", Activation::hard_swish);

  nb::class_<Stage>(m, "Stage")
      .def(
          "__init__",
          [](Stage* self, Dense<1> scale, Dense<1> shift, Activation activation, float slope) {
            new (self) Stage{{scale.data(), scale.data() + scale.size()},
                             {shift.data(), shift.data() + shift.size()},
                             activation,
                             slope};
          },
          "scale"_a, "shift"_a, "activation"_a, "slope"_a);

  nb::class_<Layer>(m, "Layer")
      .def_prop_ro("algorithm", &Layer::algorithm)
      .def_prop_ro("is_int16", &Layer::is_int16);

  nb::class_<Convolution, Layer>(m, "Convolution")
      .def(
          "__init__",
          [](Convolution* self, Dense<4> weights, Pair stride, Pair padding, Pair dilation,
             int groups, std::vector<Stage> stages, const std::string& kernel) {
            const Filters filters = filters_of(weights, stride, padding, dilation);
            new (self) Convolution(filters, groups, Epilogue(std::move(stages), filters.outputs),
                                   micro_kernel(kernel));
          },
          "weights"_a, "stride"_a, "padding"_a, "dilation"_a, "groups"_a, "stages"_a,
          "kernel"_a = Fp32::kName)
      .def_prop_ro("gains_from_int16", &Convolution::gains_from_int16)
      .def_prop_ro("works_by_rows", [](const Convolution& self) { return !!self.by_rows(); })
      .def_prop_ro("weight_count", &Convolution::weight_count);

  nb::class_<SparseConvolution>(m, "SparseConvolution")
      .def(
          "__init__",
          [](SparseConvolution* self, Dense<4> weights, Pair stride, Pair padding, Pair dilation,
             int groups, std::vector<Stage> stages) {
            const Filters filters = filters_of(weights, stride, padding, dilation);
            new (self)
                SparseConvolution(filters, groups, Epilogue(std::move(stages), filters.outputs));
          },
          "weights"_a, "stride"_a, "padding"_a, "dilation"_a, "groups"_a, "stages"_a);

  nb::class_<Selection>(m, "Selection")
      .def(
          "__init__",
          [](Selection* self, Array scores, int reach) {
            new (self) Selection(view_of(scores), reach);
          },
          "scores"_a.noconvert(), "reach"_a, nb::keep_alive<1, 2>())
      .def_rw("floor", &Selection::floor)
      .def(
          "cells",
          [](const Selection& self, int image) {
            const std::vector<std::int32_t>& numbers = self.cells(image, 0).numbers;
            return nb::ndarray<nb::numpy, const std::int32_t, nb::ndim<1>>(numbers.data(),
                                                                           {numbers.size()});
          },
          "image"_a, nb::rv_policy::reference_internal)
      .def(
          "is_dense",
          [](const Selection& self, int image, int reach) {
            return self.cells(image, reach).is_dense;
          },
          "image"_a, "reach"_a = 0);

  nb::class_<Normalisation>(m, "Normalisation")
      .def(nb::init<std::vector<float>, std::vector<float>, bool>(), "offset"_a, "scale"_a,
           "is_reversed"_a);

  nb::class_<ImageConvolution>(m, "ImageConvolution")
      .def(
          "__init__",
          [](ImageConvolution* self, Dense<4> weights, Pair stride, Pair padding, Pair dilation,
             std::vector<Stage> stages, const Normalisation& how, const std::string& kernel) {
            const Filters filters = filters_of(weights, stride, padding, dilation);
            new (self) ImageConvolution(filters, Epilogue(std::move(stages), filters.outputs), how,
                                        micro_kernel(kernel));
          },
          "weights"_a, "stride"_a, "padding"_a, "dilation"_a, "stages"_a, "normalisation"_a,
          "kernel"_a = Fp32::kName)
      .def_prop_ro("is_int16", &ImageConvolution::is_int16)
      .def_prop_ro("gains_from_int16", &ImageConvolution::gains_from_int16)
      .def_prop_ro("weight_count", &ImageConvolution::weight_count);

  nb::class_<Pointwise, Layer>(m, "Pointwise")
      .def(
          "__init__",
          [](Pointwise* self, std::vector<Stage> stages, int channels) {
            new (self) Pointwise(Epilogue(std::move(stages), channels));
          },
          "stages"_a, "channels"_a);

  nb::class_<OwningSource>(m, "Source")
      .def(
          "__init__",
          [](OwningSource* self, Index size) { new (self) OwningSource{{nullptr, size}, {}}; },
          "size"_a)
      .def(
          "point_at",
          [](OwningSource& self, ConstFloats array) {
            require(Index(array.size()) == self.source.size, "an array has the wrong size");
            self.source.data = array.data(), self.array = array;
          },
          "array"_a.noconvert());

  nb::class_<OwningProgram>(m, "Program")
      .def(
          "__init__",
          [](OwningProgram* self, int threads) {
            require(threads >= 1, "a program needs a thread");
            new (self) OwningProgram{{threads, {}}, {}, {}};
          },
          "threads"_a)
      .def(
          "add_layer",
          [](OwningProgram& self, nb::handle layer, nb::handle input, nb::handle output,
             nb::handle residual, nb::handle coarse) {
            Destination to = self.hold(output, residual);
            if (!coarse.is_none()) to.coarse = self.hold(coarse);
            self.hold_object<Layer>(layer).add_to(self.program, self.hold(input), to);
          },
          "layer"_a, "input"_a, "output"_a, "residual"_a = nb::none(), "coarse"_a = nb::none())
      .def(
          "add_strips",
          [](OwningProgram& self, const std::vector<nb::object>& layers,
             const std::vector<Pair>& sizes, nb::handle input, nb::handle output,
             nb::handle residual) {
            require(layers.size() == sizes.size(), "each layer needs the size of its output");
            std::vector<Strips::Link> chain;
            for (const nb::object& layer : layers) {
              const auto [height, width] = sizes[chain.size()];
              chain.push_back({&self.hold_object<Convolution>(layer), height, width});
            }
            Strips(chain, self.hold(input), self.hold(output, residual)).add_to(self.program);
          },
          "layers"_a, "sizes"_a, "input"_a, "output"_a, "residual"_a = nb::none())
      .def(
          "add_max_pool",
          [](OwningProgram& self, nb::handle input, nb::handle output, Pair size, Pair stride,
             Pair padding) {
            add_max_pool(self.program, self.hold(input), self.hold(output),
                         window_of(size, stride, padding, {1, 1}));
          },
          "input"_a, "output"_a, "size"_a, "stride"_a, "padding"_a)
      .def(
          "add_upsample",
          [](OwningProgram& self, nb::handle input, nb::handle output) {
            add_upsample(self.program, self.hold(input), self.hold(output));
          },
          "input"_a, "output"_a)
      .def(
          "add_softmax",
          [](OwningProgram& self, nb::handle input, nb::handle output) {
            add_softmax(self.program, self.hold(input), self.hold(output));
          },
          "input"_a, "output"_a)
      .def(
          "add_gather",
          [](OwningProgram& self, const std::vector<nb::object>& sources, Runs table,
             nb::handle output) {
            std::vector<const Source*> own;
            for (const nb::object& source : sources) {
              own.push_back(&nb::cast<const OwningSource&>(source).source);
              self.owned.push_back(source), self.sources.push_back(own.back());
            }
            std::vector<Run> runs(table.shape(0));
            if (!runs.empty()) std::memcpy(runs.data(), table.data(), table.nbytes());
            self.owned.push_back(nb::borrow(output));
            const Floats to = nb::cast<Floats>(output, /*convert=*/false);
            add_gather(self.program, std::move(own), std::move(runs), to.data(), to.size());
          },
          "sources"_a, "runs"_a, "output"_a)
      .def(
          "add_attention",
          [](OwningProgram& self, nb::handle queries, nb::handle keys, nb::handle values,
             nb::handle output, float scale) {
            Attention(self.hold(queries), self.hold(keys), self.hold(values), self.hold(output),
                      scale)
                .add_to(self.program);
          },
          "queries"_a, "keys"_a, "values"_a, "output"_a, "scale"_a)
      .def(
          "add_selection",
          [](OwningProgram& self, nb::handle selection) {
            self.hold_object<Selection>(selection).add_to(self.program);
          },
          "selection"_a)
      .def(
          "add_sparse",
          [](OwningProgram& self, nb::handle layer, nb::handle dense, nb::handle input,
             nb::handle output, nb::handle selection, int reach) {
            self.hold_object<SparseConvolution>(layer).add_to(
                self.program, self.hold(input), self.hold(output),
                self.hold_object<Selection>(selection), reach,
                self.hold_object<Convolution>(dense));
          },
          "layer"_a, "dense"_a, "input"_a, "output"_a, "selection"_a, "reach"_a)
      .def(
          "add_image_convolution",
          [](OwningProgram& self, nb::handle layer, nb::handle images, nb::handle output) {
            self.hold_object<ImageConvolution>(layer).add_to(self.program, self.hold_images(images),
                                                             self.hold(output));
          },
          "layer"_a, "images"_a, "output"_a)
      .def(
          "add_image_input",
          [](OwningProgram& self, nb::handle images, const Normalisation& how, nb::handle output) {
            add_image_input(self.program, self.hold_images(images), how, self.hold(output));
          },
          "images"_a, "normalisation"_a, "output"_a);

  nb::class_<Team>(m, "Team")
      .def(nb::init<int>(), "threads"_a)
      .def_prop_ro("threads", &Team::threads)
      .def(
          "run",
          [](Team& self, const OwningProgram& program) {
            program.require_sources();
            self.run(program.program.phases);
          },
          "program"_a, nb::call_guard<nb::gil_scoped_release>())
      .def(
          "time_tasks",
          [](Team& self, const OwningProgram& program) {
            program.require_sources();
            return self.time_tasks(program.program.phases);
          },
          "program"_a);
}
