"""Every runtime and precision against plain code."""

import csv
import json
import multiprocessing
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from detection import Detector, InputError
from detection.config.options import precision_name
from detection.models.onnx.sessions import openvino_core
from detection.models.yolov4.onnx_graph import NetworkGraph
from detection.runtimes.builds import Builds
from detection.runtimes.onnx_runtime import choose_providers, ort
from detection.runtimes.protocol import RuntimeOptions
from detection.utils.machine import usable_cores
from tests.support import plain_scaled
from tests.support.checks import NARROW, assert_same_candidates, narrow_p5, noise
from tests.support.darknet_networks import NETWORKS
from tests.support.exports import write

converted = pytest.mark.parametrize("name", ["onnxruntime", "openvino"])


@converted
@pytest.mark.parametrize("network", NETWORKS)
def test_darknet_layers(darknet_files, name, network):
    cfg, weights, batch, expected = darknet_files(NETWORKS[network])
    assert_same_candidates(Detector.load(cfg, weights, name).candidates(batch), expected)


@pytest.mark.parametrize(
    ("name", "hint"),
    [("onnxruntime", "latency"), ("openvino", "latency"), ("openvino", "throughput")],
)
def test_changing_batches_and_sizes(name, hint):
    model = plain_scaled.Model()
    plain_scaled.save(dict(model=model), "best.pt")
    detector = Detector.load(
        None, "best.pt", name, settings={"system.hint": hint, "system.threads": 2}
    )
    for shape in [(3, 64, 96), (2, 64, 96), (1, 32, 32), (4, 64, 96)]:
        batch = noise(*shape, 3)
        for image, actual in zip(batch, detector.candidates(batch), strict=True):
            assert_same_candidates(actual[None], model.candidates(image[None]))
    info = detector.runtime.info
    assert (info.name, info.precision, info.device, info.threads) == (name, "single", "cpu", 2)


@pytest.mark.thorough
def test_inductor_compiles_once_for_all_shapes_and_starts(darknet_files, caplog):
    cfg, weights, batch, expected = darknet_files(NETWORKS["shortcut"])
    for _ in range(2):
        detector = Detector.load(cfg, weights, "compile", settings={"inference.resize": "rect"})
        assert_same_candidates(detector.candidates(batch), expected)
    other = noise(3, 2, 50, 3)
    assert_same_candidates(
        detector.candidates(other), Detector.load(cfg, weights, "eager").candidates(other)
    )
    assert caplog.text.count("Compiling") == 1
    assert sum(span.seconds for span in detector.runtime.profile(other, 1)[0]) > 0


@pytest.mark.parametrize(("name", "outcome"), [("native", 0), ("eager", 0), ("onnxruntime", 2)])
def test_after_a_fork_a_detector_is_right_or_refuses(built_engine, name, outcome):
    settings = NARROW | {"model.image_size": 768, "system.threads": 2}  # torch then uses threads
    detector, image = Detector.load(runtime=name, settings=settings), noise(300, 400, 3)
    expected = detector(image).scores

    def child():
        try:
            raise SystemExit(0 if np.allclose(detector(image).scores, expected, atol=1e-5) else 1)
        except InputError:
            raise SystemExit(2) from None

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(timeout=60)
    assert process.exitcode == outcome
    assert len(expected) > 0


def test_two_builds_serve_every_shape():
    built = []

    def build(shape):
        built.append(shape)
        return lambda images: [images + (100 if shape is None else len(images))]

    builds = Builds(build, shapes_vary=False)
    shapes = [(3, 8, 8, 1), (2, 8, 8, 1), (4, 8, 8, 1), (1, 4, 8, 1)]
    results = [builds(torch.zeros(shape))[0] for shape in shapes]
    assert [(result.shape, result.max()) for result in results] == list(
        zip(shapes, [3, 3, 100, 100], strict=True)
    )
    assert built == [(3, 8, 8, 1), None]


@pytest.mark.parametrize("precision", ["half", "mixed"])
def test_the_half_precision_graph_for_gpus(precision):
    network, batch = narrow_p5(fuse_batch_norm=True), noise(1, 64, 64, 3)
    model = NetworkGraph(network, precision).runnable()
    types = {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    in_single = [
        node.name
        for node in model.graph.node
        if node.op_type == "Conv" and types[node.input[1]] == 1
    ]
    assert in_single == [f"head.p{n}.predict.conv" for n in (3, 4, 5)] * (precision == "mixed")
    actual = ort.InferenceSession(model.SerializeToString()).run(None, {"bytes": batch})
    expected = network(torch.from_numpy(batch).permute(0, 3, 1, 2) / 255)
    torch.testing.assert_close(list(map(torch.from_numpy, actual)), expected, atol=0.3, rtol=0)


def test_providers_keep_single_precision_single():
    installed = ["TensorrtExecutionProvider", "CUDAExecutionProvider", "CPUExecutionProvider"]
    options = RuntimeOptions("onnxruntime", device="cuda:1", provider="TensorRT")
    (first, tensorrt), (second, cuda) = choose_providers(options, installed)
    assert [first, second] == installed[:2]
    assert tensorrt["trt_fp16_enable"] is False
    assert cuda["use_tf32"] == 0
    assert cuda["device_id"] == 1


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_does_not_start_is_an_error(squares, cli, monkeypatch):
    if "CUDAExecutionProvider" in ort.get_available_providers():
        pytest.skip("this build has CUDA")
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    result = cli(*squares.words, "--runtime", "onnxruntime", "--device", "cuda")
    assert result.status == 2
    assert "CUDA provider did not start" in result.err


@pytest.mark.parametrize(("precision", "mark"), [("bfloat16", "BF16"), ("half", "FP16")])
def test_openvino_computes_in_what_it_says_or_refuses(squares, cli, precision, mark):
    has_hardware = mark in openvino_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    result = cli(*squares.words, "--runtime", "openvino", "--precision", precision)
    if result.status == 0:
        runtime = result.record["runtime"]
        assert runtime["precision"] == precision
        assert ("emulated" in runtime["details"]) == (not has_hardware)
        assert ("no hardware" in result.err) != has_hardware
    else:
        assert f"no hardware support for {precision_name(precision)}" in result.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--runtime onnxruntime --precision half", "cannot compute in FP16"),
        ("--runtime onnxruntime --provider magic", "has no magic provider"),
        ("--runtime onnxruntime --provider cpu --device cuda", "does not run on cuda"),
        ("--runtime openvino --device magic", "has no device MAGIC"),
        ("--runtime openvino --precision mixed", "does not support mixed precision"),
        ("--hint throughput", "only applies to --runtime openvino"),
        ("--precision int8", "Give --calibration"),
        (
            "--precision int8 --runtime native --calibration squares",
            "native runtime does not support int8",
        ),
    ],
)
def test_what_cannot_really_be_done_is_refused(cli, squares, words, message):
    result = cli(*squares.words, *words.split())
    assert result.status == 2
    assert not Path("runs").exists()
    assert message in result.err


def test_a_missing_library_gives_the_install_command(squares, monkeypatch):
    name = "openvino"
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(InputError, match=f"pip install {name}"):
        Detector.load(squares.cfg, squares.weights, name)


def test_no_library_reports_its_usage(squares, tmp_path):
    program = (
        "import sys; from detection.cli.main import main; calls = []\n"
        "def refuse(event, args):\n"
        "    if event in ('socket.getaddrinfo', 'socket.connect', 'urllib.Request'):\n"
        "        calls.append(event); raise OSError\n"
        "sys.addaudithook(refuse); status = main(sys.argv[1:])\n"
        "print(status, calls, sys.modules['openvino_telemetry'])"
    )
    words = [
        *squares.words,
        "--precision",
        "int8",
        "--calibration",
        squares.images,
        "--num-workers",
        "0",
    ]
    done = subprocess.run([sys.executable, "-c", program, *words], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == "0 [] None"
    assert all(line.startswith("note: ") for line in done.stderr.splitlines())


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"a/b/cpu.max": "max 100000", "a/cpu.max": "350000 100000\n"}, 3),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_cores_follow_the_containers_limit(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    write(tmp_path / "proc/self/cgroup", "0::/a/b\n")
    for name, text in files.items():
        write(tmp_path / "sys/fs/cgroup" / name, text)
    assert usable_cores(tmp_path) == cores


def test_default_threads_follow_those_cores(cli, squares, monkeypatch):
    monkeypatch.setattr("detection.config.settings.usable_cores", lambda: 1)
    assert cli(*squares.words, "--runtime", "onnxruntime").record["runtime"]["threads"] == 1


@pytest.mark.parametrize("name", ["eager", "native", "onnxruntime", "openvino"])
def test_a_profile_has_every_convolution_under_its_layer(cli, built_engine, name):
    words = ["--config", "yolov4_tiny", "--image-size", 96, "--limit", 1, "--runtime", name]
    assert cli(*words, "--profile-dir", "profile").status == 0
    rows = list(csv.DictReader(Path("profile/layers.csv").read_text().splitlines()))
    convolutions = [row for row in rows if row["GFLOP"]]
    assert len(convolutions) == 21
    assert sum(float(row["GFLOP"]) for row in convolutions) == pytest.approx(
        6.91 * (96 / 416) ** 2, rel=0.01
    )
    assert sum(float(row["%"]) for row in rows) == pytest.approx(100, abs=2)
    events = json.loads(Path("profile/trace.json").read_text())["traceEvents"]
    assert {"run 0", "run 2"} < {event["name"] for event in events}
