"""Which runtime `auto` gives a model."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from detection import Detector
from detection.config.settings import Settings
from detection.engine.extension import EngineUnavailableError
from detection.models.model import Form
from detection.models.onnx.inspection import GraphView
from detection.models.onnx.layers import convolutions_share
from detection.runtimes import choice
from detection.utils.extras import optional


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
    return GraphView(helper.make_model(helper.make_graph(nodes, "g", *ports, constants)))


def chosen(graph=None, resize="letterbox", precision="auto", **system):
    graph, given = graph or graph_with(), {f"system.{key}": value for key, value in system.items()}
    model = SimpleNamespace(
        forms=Form.GRAPH,
        precisions=None,
        tuned=None,
        info=SimpleNamespace(family="ultralytics"),
        settings=Settings.of(given, {"model.precision": precision, "inference.resize": resize}),
        stored_precision=graph.precision,
        conv_fraction=lambda: convolutions_share(graph),
    )
    return choice.choose_runtime(model).name


@pytest.fixture(autouse=True)
def engine_for_avx2(monkeypatch):
    monkeypatch.setattr(choice, "choose_instruction_set", lambda _: "avx2")
    monkeypatch.setattr(choice, "load_engine", lambda _: None)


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
    monkeypatch.setattr(choice, "_provides_cuda", lambda *_: True)
    monkeypatch.setattr(choice, "cuda_is_available", lambda: True)
    assert (chosen(), chosen(device="cpu")) == ("onnxruntime", "native")


def test_an_engine_that_was_never_timed_or_is_not_built_is_passed_over(monkeypatch):
    def not_built(_):
        raise EngineUnavailableError("it was not built")

    for name, stand_in in ("choose_instruction_set", lambda _: "neon"), ("load_engine", not_built):
        with monkeypatch.context() as patch:
            patch.setattr(choice, name, stand_in)
            assert chosen() == "onnxruntime"


@pytest.mark.parametrize("is_file", [False, True])
def test_int8_without_openvino_runs_in_onnxruntime(cli, squares, monkeypatch, is_file):
    words = squares.words
    if is_file:
        assert cli("export", *words[:-2], "--output", "model.onnx").status == 0
        words = ["--weights", "model.onnx", *words[-2:]]
    monkeypatch.setattr(choice, "is_installed", lambda name: name != "openvino")
    runtime = cli(*words, "--precision", "int8", "--calibration", squares.images).record["runtime"]
    assert (runtime["name"], runtime["precision"]) == ("onnxruntime", "int8")


def test_every_session_keeps_to_the_threads_that_were_asked_for(cli, squares, monkeypatch):
    ort, threads = optional("onnxruntime"), []

    class Session(ort.InferenceSession):
        def __init__(self, model, options=None, *arguments, **keywords):
            threads.append(options and options.intra_op_num_threads)
            super().__init__(model, options, *arguments, **keywords)

    monkeypatch.setattr(ort, "InferenceSession", Session)
    exporting = ["export", *squares.words[:-2], "--outputs", "nms", "--output", "model.onnx"]
    assert cli(*exporting, "system.threads", 1).status == 0
    for runtime in ("native", "onnxruntime"):
        Detector.load(weights="model.onnx", runtime=runtime, threads=1)(squares.images / "0.png")
    assert set(threads) == {1}
