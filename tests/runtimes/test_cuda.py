"""The CUDA path. Tests marked `gpu` need one; the others run its logic on a CPU."""

import contextlib
import copy
from types import SimpleNamespace

import pytest
import torch

from detection import Detector, InputError
from detection.benchmark.alignment import backward
from detection.processing.torchvision_nms import _survivors, survivors_in_one_call
from detection.runtimes import cuda
from detection.runtimes.protocol import RuntimeOptions
from detection.runtimes.torch_network import on_device
from tests.support.checks import (
    NARROW,
    NARROW_WORDS,
    assert_same_candidates,
    assert_same_maps,
    narrow_p5,
    noise,
)


@pytest.fixture
def pretend_gpu(monkeypatch):
    """Streams and events that only keep a log, and a graph that runs the network again."""
    log = []
    stream = SimpleNamespace(wait_stream=lambda _: None)
    event = SimpleNamespace(
        record=lambda: None, synchronize=lambda: log.append("wait"), elapsed_time=lambda _: 7.0
    )
    for name, value in dict(
        Stream=stream,
        current_stream=stream,
        Event=event,
        graph_pool_handle=None,
        stream=contextlib.nullcontext(),
    ).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value, **__: value)
    monkeypatch.setattr(
        torch.Tensor, "pin_memory", lambda self: log.append(f"send {len(self)}") or self.clone()
    )
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "inductor")

    def capture(self, images):
        @torch.no_grad()
        def replay():
            log.append("replay")
            maps[:] = self._run(images)

        return cuda._Graph(images, maps := [], replay)

    monkeypatch.setattr(cuda.CudaRuntime, "_capture", capture)
    return log


def with_backend(monkeypatch, backend, may_fall_back=False):
    compile_with = torch.compile
    monkeypatch.setattr(torch, "compile", lambda *a, **k: compile_with(*a, **k, backend=backend))
    network = narrow_p5(
        fuse_batch_norm=True,
        depth_multiple=0.01,
        neck_widths=[8],
        strides=[],
        stage_widths=[8] * 3,
        stage_repeats=[1] * 3,
    )
    reference = copy.deepcopy(network)
    runtime = cuda.CudaRuntime(network, RuntimeOptions("compile", device="cpu"), may_fall_back)
    return runtime, lambda batch: reference(torch.from_numpy(batch).permute(0, 3, 1, 2) / 255)


def test_the_next_batch_is_sent_while_the_network_runs(pretend_gpu, monkeypatch):
    runtime, plain = with_backend(monkeypatch, "eager")
    first, second, third = (noise(n, 32, w, 3, seed=n) for n, w in ((3, 48), (2, 48), (4, 16)))
    runtime.announce(second)
    assert_same_maps(runtime(first), plain(first))
    runtime.announce(first)
    assert_same_maps(runtime(second), plain(second))
    assert_same_maps(runtime(third), plain(third))  # not the one that was announced
    assert pretend_gpu == [
        "send 3",
        "replay",
        "send 2",
        "wait",
        "replay",
        "send 3",
        "wait",
        "send 4",
        "replay",
        "wait",
    ]
    assert (runtime.device_seconds, runtime.info.details["shapes"]) == (
        0.007,
        "fixed and dynamic shapes",
    )


@pytest.mark.parametrize("may_fall_back", [True, False])
def test_a_failure_to_compile_is_never_silent(pretend_gpu, monkeypatch, caplog, may_fall_back):
    def broken(*_):
        raise RuntimeError("no Triton")

    runtime, plain = with_backend(monkeypatch, broken, may_fall_back)
    batch = noise(1, 32, 32, 3)
    if may_fall_back:
        assert_same_maps(runtime(batch), plain(batch))
        assert runtime.info.name == "eager"
        assert "Fell back" in caplog.text
    else:
        with pytest.raises(InputError, match="no Triton"):
            runtime(batch)


@pytest.mark.parametrize(("batch", "fix"), [(8, "--batch-size 4"), (1, "smaller --image-size")])
def test_out_of_memory_names_what_to_try(batch, fix):
    with pytest.raises(InputError, match=fix), on_device(torch.device("cpu"), batch):
        raise torch.OutOfMemoryError


@pytest.mark.parametrize("count", [0, 900])
def test_nms_in_one_call_keeps_what_nms_per_class_keeps(count):
    corners = torch.rand(count, 2) * 60 - 30
    boxes = torch.cat([corners, corners + 20 + torch.rand(count, 2) * 9], dim=1)
    arguments = boxes, torch.rand(count), torch.randint(70, 80, [count]), 0.5
    assert torch.equal(survivors_in_one_call(*arguments), _survivors(*arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["eager", "compile"])
def test_single_precision_on_a_gpu_is_single(name):
    settings = NARROW | {"model.precision": "single"}
    on_gpu = Detector.load(runtime=name, settings=settings | {"system.device": "cuda"})
    on_cpu = Detector.load(runtime="eager", settings=settings | {"system.device": "cpu"})
    for shape in [(2, 128, 128), (1, 128, 128), (3, 64, 96), (2, 96, 160)]:
        batch = noise(*shape, 3)
        assert_same_candidates(on_gpu.candidates(batch), on_cpu.candidates(batch))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["auto", "mixed", "bfloat16"])
def test_the_whole_job_on_a_gpu(cli, squares, precision):
    record = cli(
        *squares.words, "--precision", precision, "--micro-batch-size", 2, "--profile-dir", "p"
    ).record
    assert (record["accuracy"]["ap"], record["runtime"]["name"]) == (pytest.approx(1), "compile")
    assert record["runtime"]["precision"] == precision.replace("auto", "half")
    assert record["peak_device_memory_mb"] > 0
    assert cli("align", *NARROW_WORDS, "--precision", precision).status == 0


@pytest.mark.gpu
def test_gradients_on_a_gpu():
    network, images = narrow_p5(), [torch.rand(2, 3, 128, 128)]
    steps = (
        backward.take_steps(network, images, setting, 2)
        for setting in (backward.TorchSetting("cuda"), backward.REFERENCE)
    )
    gradients = backward.compare(*steps)["gradients"]
    assert (
        max(difference.relative for difference in gradients.values())
        < backward.TOLERANCES["single"]
    )


@pytest.mark.gpu
def test_a_batch_too_large_for_the_gpu(cli):
    torch.cuda.set_per_process_memory_fraction(0.01)
    try:
        result = cli("--benchmark", "--runtime", "eager", "--micro-batch-size", 64)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert result.status == 2
    assert "--batch-size 32" in result.err
