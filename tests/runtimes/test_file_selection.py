"""Which runtime `auto` gives an ONNX file."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from detection.graphs.inspection import Graph
from detection.runtimes import file_selection
from detection.runtimes.native.engine import EngineUnavailableError


def graph_with(filters=90, rows=10, dtype=np.float32, last="Relu"):
    """A convolution and a matrix product, which have these numbers of weights."""
    stored = {"w": np.ones((filters, 1, 1, 1), dtype), "m": np.ones((rows, 1), dtype)}
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["c"]),
        helper.make_node("MatMul", ["c", "m"], ["p"]),
        helper.make_node(last, ["p"], ["y"]),
    ]
    ports = ([helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, None)] for x in "xy")
    constants = [numpy_helper.from_array(array, name) for name, array in stored.items()]
    return Graph(helper.make_model(helper.make_graph(nodes, "g", *ports, constants)))


def chosen(graph=None, resize="letterbox", precision="auto", **system):
    given = {f"system.{key}": value for key, value in system.items()}
    given["model.precision"] = precision
    return file_selection.choose_runtime(Path("m.onnx"), graph or graph_with(), given, resize)


@pytest.fixture(autouse=True)
def engine_for_avx2(monkeypatch):
    monkeypatch.setattr(file_selection, "choose_instruction_set", lambda _: "avx2")
    monkeypatch.setattr(file_selection, "load_engine", lambda _: None)


@pytest.mark.parametrize(
    ("case", "runtime"),
    [
        ({}, "native"),
        ({"resize": "rect"}, "native"),
        ({"graph": graph_with(dtype=np.float16)}, "native"),
        ({"graph": graph_with(10, 90)}, "onnxruntime"),
        ({"graph": graph_with(10, 90), "precision": "int16"}, "native"),
        ({"graph": graph_with(10, 90), "instruction_set": "avx2"}, "native"),
        ({"graph": graph_with(last="DynamicQuantizeLinear")}, "onnxruntime"),
        ({"resize": "short-side"}, "onnxruntime"),
        ({"provider": "cpu"}, "onnxruntime"),
        ({"device": "cuda"}, "onnxruntime"),
        ({"precision": "int8"}, "openvino"),
        ({"runtime": "openvino"}, "openvino"),
    ],
)
def test_the_choice(case, runtime):
    assert chosen(**case) == runtime


def test_a_gpu_comes_before_the_engine(monkeypatch):
    monkeypatch.setattr(file_selection, "prefers_cuda", lambda *_: True)
    monkeypatch.setattr(file_selection, "cuda_is_available", lambda: True)
    assert (chosen(), chosen(device="cpu")) == ("onnxruntime", "native")


def test_an_engine_that_was_never_timed_or_is_not_built_is_passed_over(monkeypatch):
    def not_built(_):
        raise EngineUnavailableError("it was not built")

    for name, stand_in in ("choose_instruction_set", lambda _: "neon"), ("load_engine", not_built):
        with monkeypatch.context() as patch:
            patch.setattr(file_selection, name, stand_in)
            assert chosen() == "onnxruntime"
