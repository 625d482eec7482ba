"""What is asked of the libraries for a GPU or an NPU, with stand-ins for the devices."""

import contextlib
import functools
import gc
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from detection import InputError
from detection.jobs import ranks
from detection.models.onnx.sessions import openvino_core
from detection.models.opening import open_model
from detection.runtimes import choice, cuda, onnx_runtime, open_vino, torch_network
from detection.runtimes.eager import EagerRuntime
from detection.runtimes.protocol import RuntimeOptions
from detection.utils import distributed
from detection.utils.locations import cache_folder
from tests.runtimes.test_cuda import pretend_gpu  # noqa: F401
from tests.support.checks import NARROW, narrow_p5, noise

CUDA_PROVIDERS = ["TensorrtExecutionProvider", "CUDAExecutionProvider", "CPUExecutionProvider"]
REAL_CAPTURE = cuda.CudaRuntime._capture
cudnn = torch.backends.cudnn
on_pretend_gpu = pytest.mark.usefixtures("pretend_gpu")


def small_network():
    return narrow_p5(fuse_batch_norm=True, depth_multiple=0.01)


def cuda_runtime(monkeypatch, backend="eager", shapes_vary=False):
    """Wraps one convolution, which is quick to trace. Returns the runtime and that layer."""
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    layer = torch.nn.Conv2d(3, 4, 1)
    options = RuntimeOptions("compile", device="cpu", shapes_vary=shapes_vary)
    return cuda.CudaRuntime(torch.nn.Sequential(layer), options, may_fall_back=False), layer


@pytest.fixture
def tensorrt_sessions(monkeypatch):
    """Runs TensorRT's sessions on the CPU, and logs their settings and the TF32 switch."""
    ort, log = onnx_runtime.ort, []

    class Session(ort.InferenceSession):
        def __init__(self, model, options, providers, **_):
            self.entry = SimpleNamespace(settings=providers[0][1], switches=[])
            self.entry.switches.append(os.environ.get("NVIDIA_TF32_OVERRIDE"))
            log.append(self.entry)
            super().__init__(model, providers=["CPUExecutionProvider"])

        def get_providers(self):
            return CUDA_PROVIDERS

        def run_with_iobinding(self, binding):
            self.entry.switches.append(os.environ.get("NVIDIA_TF32_OVERRIDE"))

    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    monkeypatch.setattr(ort, "get_available_providers", lambda: CUDA_PROVIDERS)
    monkeypatch.setattr(ort, "InferenceSession", Session)
    return log


def started(network=None, **settings):
    model = open_model(
        None, NARROW | {k.replace("__", "."): x for k, x in settings.items()}, "test"
    )
    model.network, model.calibration = lambda: network or small_network(), None
    return choice.start_runtime(model, choice.choose_runtime(model))


def start_tensorrt(network, precision="single"):
    keys = dict(system__runtime="onnxruntime", system__provider="tensorrt")
    started(network, model__precision=precision, **keys).prepare((1, 32, 32, 3))


def on_npu(precision):
    return started(system__runtime="openvino", system__device="npu", model__precision=precision)


def test_each_checkpoint_has_its_own_tensorrt_engines(tensorrt_sessions):
    network = small_network()
    start_tensorrt(network)
    start_tensorrt(network)
    start_tensorrt(network, "half")
    with torch.no_grad():
        next(network.parameters()).add_(1)
    start_tensorrt(network)
    first, again, half, other = (x.settings["trt_engine_cache_path"] for x in tensorrt_sessions)
    assert first == again
    assert len({first, half, other}) == 3
    assert Path(first).is_dir()


def test_tf32_is_off_only_while_tensorrt_builds(tensorrt_sessions):
    start_tensorrt(small_network())
    assert tensorrt_sessions[0].switches == ["0", "0"]
    assert "NVIDIA_TF32_OVERRIDE" not in os.environ


@on_pretend_gpu
@pytest.mark.parametrize("set_by", ["nobody", "torch", "the user"])
def test_inductor_uses_our_cache_unless_the_user_chose_one(monkeypatch, tmp_path, set_by):
    value = {"torch": default_cache_dir(), "the user": str(tmp_path / "chosen")}.get(set_by)
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR")
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    if value:
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", value)
    folders = []

    def backend(graph, _):
        folders.append(os.environ["TORCHINDUCTOR_CACHE_DIR"])
        os.environ["TRITON_CACHE_DIR"] = "as Inductor sets it"
        return graph

    cuda_runtime(monkeypatch, backend)[0].prepare((1, 32, 32, 3))
    assert folders == [value if set_by == "the user" else str(cache_folder() / "inductor")]
    assert os.environ.get("TORCHINDUCTOR_CACHE_DIR") == value
    assert "TRITON_CACHE_DIR" not in os.environ


@on_pretend_gpu
def test_graphs_are_captured_on_one_stream_without_garbage_collection(monkeypatch):
    captures = []

    @contextlib.contextmanager
    def graph(_, pool, stream):
        captures.append(SimpleNamespace(pool=pool, stream=stream, collects=gc.isenabled()))
        yield

    monkeypatch.setattr(cuda.CudaRuntime, "_capture", REAL_CAPTURE)
    monkeypatch.setattr(cuda.CudaRuntime, "_compile", lambda self, _: self._network)
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: SimpleNamespace(wait_stream=id))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: SimpleNamespace(replay=None))
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr(torch.cuda, "graph", graph)
    runtime, _ = cuda_runtime(monkeypatch)
    runtime.prepare((1, 32, 32, 3))
    runtime.prepare((1, 32, 64, 3))
    runtime.expect_batch_size(2)  # drops both graphs, and with them their pool
    runtime.prepare((2, 32, 32, 3))
    first, second, third = captures
    assert first.stream is second.stream
    assert first.pool is second.pool
    assert third.pool is not first.pool
    assert not any(capture.collects for capture in captures)
    assert gc.isenabled()


@on_pretend_gpu
def test_reaching_the_recompile_limit_still_compiles(monkeypatch):
    runtime, layer = cuda_runtime(monkeypatch, shapes_vary=True)
    with torch._dynamo.config.patch(cache_size_limit=1):
        for count in (1, 2):  # Dynamo takes a size of 1 for a constant, so 2 needs a new build
            batch = torch.from_numpy(noise(count, 32, 48, 3))
            expected = layer(batch.permute(0, 3, 1, 2) / 255)
            torch.testing.assert_close(torch.stack(runtime(batch)), expected)
    assert runtime.info.name == "compile"


@pytest.fixture
def pretend_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    return torch.device("cuda")


def cudnn_flags():
    flags = {name: getattr(cudnn, name) for name in ("enabled", "benchmark", "deterministic")}
    with contextlib.suppress(RuntimeError):
        flags["allow_tf32"] = cudnn.allow_tf32
    if hasattr(cudnn, "conv"):
        flags |= {"conv": cudnn.conv.fp32_precision, "rnn": cudnn.rnn.fp32_precision}
    return flags


@pytest.mark.parametrize("autotune", [False, True])
def test_only_tf32_and_autotuning_are_changed_in_cudnn(pretend_cuda, autotune):
    with cudnn.flags(enabled=False, deterministic=True):
        before = cudnn_flags()
        with torch_network.on_device(pretend_cuda, 1, autotune):
            inside = cudnn_flags()
        assert cudnn_flags() == before
    expected = dict(enabled=False, benchmark=autotune, deterministic=True, allow_tf32=False)
    assert {name: inside[name] for name in expected} == expected


@pytest.mark.skipif(not hasattr(cudnn, "conv"), reason="needs torch 2.9")
def test_a_program_may_use_the_newer_tf32_flags(pretend_cuda, monkeypatch):
    monkeypatch.setattr(cudnn.rnn, "fp32_precision", "ieee")
    before = cudnn_flags()
    with torch_network.on_device(pretend_cuda, 1):
        assert cudnn.conv.fp32_precision == "ieee"
    assert cudnn_flags() == before


def test_eager_autotunes_before_the_timed_call(pretend_cuda, monkeypatch):
    runtime, autotuned = EagerRuntime(small_network(), "single", torch.device("cpu")), []
    runtime._device, runtime._network = pretend_cuda, lambda _: autotuned.append(cudnn.benchmark)
    monkeypatch.setattr(torch, "zeros", lambda *_, **__: None)
    monkeypatch.setattr(torch.Tensor, "to", lambda self, _: self)
    monkeypatch.setattr(torch_network, "wait_for", lambda _: None)
    runtime.prepare((1, 32, 32, 3))
    assert autotuned == [True]
    runtime(noise(1, 32, 32, 3))
    assert autotuned == [True, False]


@pytest.mark.parametrize(
    ("settings", "providers", "device"),
    [
        ({}, [], "cuda:1"),
        ({"system.runtime": "eager"}, [], "cuda:1"),
        ({"system.runtime": "native"}, [], "auto"),
        ({"system.runtime": "openvino"}, [], "auto"),
        ({"model.precision": "int16"}, [], "auto"),
        ({"model.precision": "int8"}, [], "auto"),
        ({"system.runtime": "onnxruntime"}, ["CPUExecutionProvider"], "auto"),
        ({"system.runtime": "onnxruntime"}, CUDA_PROVIDERS, "cuda:1"),
        ({"system.runtime": "onnxruntime", "system.provider": "cpu"}, CUDA_PROVIDERS, "auto"),
        ({"system.device": "cpu"}, [], "cpu"),
    ],
)
def test_a_rank_takes_a_gpu_only_if_its_runtime_uses_one(monkeypatch, settings, providers, device):
    model, seen = open_model(None, NARROW | settings, "The test"), {}
    world = distributed.World(distributed.Group((0, 1), 1), local_rank=1, local_size=2)
    monkeypatch.setattr(distributed, "_world", world)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(onnx_runtime.ort, "get_available_providers", lambda: providers)
    monkeypatch.setattr(torch_network, "torch_device", torch.device)
    monkeypatch.setattr(ranks, "launched_ranks", lambda: 2)
    monkeypatch.setattr(ranks, "joined", lambda *arguments: seen.update(meet=arguments[-1]))
    ranks.joined_for(model.settings)
    seen["run"] = choice.choose_runtime(model).device
    assert seen == {"run": device, "meet": "cuda" if device == "cuda:1" else "cpu"}


@pytest.fixture
def npu_hints(monkeypatch):
    """An NPU that shows no graph. Gives the precision hints that it was compiled with."""
    core, hints = openvino_core(), []

    def no_graph():
        raise RuntimeError("Not implemented")

    def compile_model(model, device, settings):
        hints.append(settings["INFERENCE_PRECISION_HINT"])
        properties = {
            "INFERENCE_PRECISION_HINT": open_vino.ov.Type.f16,
            "EXECUTION_DEVICES": device,
        }
        return SimpleNamespace(
            get_property=properties.get,
            get_runtime_model=no_graph,
            export_model=lambda stream: None,
            create_infer_request=lambda: None,
            output=lambda name: name,
        )

    monkeypatch.setattr(core, "get_property", lambda *_: "A stand-in")
    monkeypatch.setattr(core, "compile_model", compile_model)
    monkeypatch.setattr(open_vino.OpenVinoRuntime, "_check_int8", lambda *_: None)
    return hints


@pytest.mark.parametrize(("asked", "recorded"), [("auto", "half"), ("int8", "int8")])
def test_an_npu_is_given_fp16_as_its_hint(npu_hints, asked, recorded):
    runtime = on_npu(asked)
    runtime.prepare((1, 32, 32, 3))
    assert npu_hints == ["f16"]
    assert runtime.info.precision == recorded
    assert "not confirmed" in str(runtime.info)


def test_an_npu_refuses_fp32(npu_hints):
    with pytest.raises(InputError, match="only in FP16 and int8"):
        on_npu("single")


def test_the_tests_subprocesses_see_no_gpu():
    program = "import os; print(os.environ['CUDA_VISIBLE_DEVICES'])"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "-1"


def test_an_instruction_set_is_refused_where_auto_would_not_use_the_engine():
    with pytest.raises(InputError, match="native runtime does not support FP16"):
        started(model__precision="half", system__instruction_set="portable")
