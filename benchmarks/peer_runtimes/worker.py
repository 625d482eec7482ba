"""One runtime in its own process. It imports only NumPy and that runtime, so its memory is its own.

Usage: worker.py NAME FOLDER. It answers in lines of JSON: once when it is ready, and once for each
line on standard input. After `time` it takes a turn at the network. After `run` it writes its head
maps for images.npy. Every runtime is held to the precision that its name gives, FP32 if it gives
none, and gets its input in the layout that it prefers, prepared beforehand.
"""

import json
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

TURN_SECONDS = 0.3  # a small network runs this long, so that waking its threads does not count
Run = Callable[[], Sequence[Any]]  # gives the head maps
Loaded = tuple[str, Callable[[np.ndarray], Run]]  # the version, and what prepares a batch


@dataclass(frozen=True)
class Job:
    folder: Path
    config: str | None
    weights: str
    settings: dict[str, Any]
    threads: int
    heads: list[str]
    instruction_set: str
    input: str = "images"
    other_inputs: dict[str, list[list[int]]] = field(default_factory=dict)

    def feed(self, images: np.ndarray) -> dict[str, np.ndarray]:
        others = {name: np.array(value) for name, value in self.other_inputs.items()}
        return {self.input: scaled(images)} | others

    def images(self) -> np.ndarray:
        return np.load(self.folder / "images.npy")

    def file(self, name: str) -> str:
        return str(self.folder / name)


def scaled(images: np.ndarray) -> np.ndarray:
    if images.dtype != np.uint8:  # an ONNX file's preprocessor has done it
        return images
    return np.ascontiguousarray(images.transpose(0, 3, 1, 2) / np.float32(255))


def yolometer(runtime: str, precision: str, job: Job) -> Loaded:
    import detection

    limit = {"system.instruction_set": job.instruction_set} if runtime == "native" else {}
    detector = detection.Detector.load(
        job.config, job.weights, runtime, precision=precision, settings=job.settings | limit
    )
    if detector.exported:  # with the input and the outputs that the peers have
        detector = detection.Detector(detector.exported.as_stored())
    build = detector.runtime.info.details.get("instruction_set")
    if build:
        return f"{detection.__version__} {build}", lambda images: partial(detector.runtime, images)
    import torch

    torch.set_num_threads(job.threads)
    return torch.__version__, lambda images: lambda: [x.float() for x in detector.runtime(images)]


def opencv4(job: Job) -> Loaded:
    import cv2

    if not cv2.__version__.startswith("4."):
        raise SystemExit(f"This is OpenCV {cv2.__version__}, not 4: give --opencv4-python.")
    cv2.setNumThreads(job.threads)
    net = cv2.dnn.readNetFromONNX(job.file("model.onnx"))
    net.enableWinograd(True)

    def run(images: np.ndarray) -> Sequence[Any]:
        net.setInput(images)
        return net.forward(job.heads)

    return cv2.__version__, lambda images: partial(run, scaled(images))


def mnn(file: str, precision: str, job: Job) -> Loaded:
    import MNN

    options = {"backend": 0, "precision": precision, "numThread": job.threads}
    manager = MNN.nn.create_runtime_manager((options,))
    net = MNN.nn.load_module_from_file(
        job.file(file), ["images"], job.heads, runtime_manager=manager, shape_mutable=False
    )
    maps: list[Any] = []  # `read` gives views, so their owners are kept until the next run

    def run(given: Any, _owner: np.ndarray) -> Sequence[Any]:
        maps[:] = (MNN.expr.convert(raw, MNN.expr.NCHW) for raw in net.forward([given]))
        return [raw.read() for raw in maps]

    def prepare(images: np.ndarray) -> Run:
        floats = scaled(images)
        return partial(run, MNN.expr.const(floats, list(floats.shape), MNN.expr.NCHW), floats)

    return MNN.version(), prepare


def ncnn(precision: str, job: Job) -> Loaded:
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads = job.threads
    for option in dir(net.opt):
        if option.startswith(("use_fp16", "use_bf16")):
            setattr(net.opt, option, option.startswith(f"use_{precision}"))
    net.load_param(job.file("model.ncnn.param"))
    net.load_model(job.file("model.ncnn.bin"))

    def run(image: np.ndarray) -> Sequence[Any]:
        extractor = net.create_extractor()
        extractor.input("in0", ncnn.Mat(image))
        maps = [extractor.extract(f"out{index}")[1] for index in range(len(job.heads))]
        return [np.asarray(raw)[None] for raw in maps]

    return ncnn.__version__, lambda images: partial(run, scaled(images)[0])


def openvino(file: str, precision: str, job: Job) -> Loaded:
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]  # importing it reports usage
    import openvino

    options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": job.threads}
    options["INFERENCE_PRECISION_HINT"] = precision  # in int8, of what is not quantised
    core = openvino.Core()
    model = core.read_model(job.file(file))
    model.reshape({name: list(x.shape) for name, x in job.feed(job.images()).items()})
    request = core.compile_model(model, "CPU", options).create_infer_request()

    def run(inputs: dict[str, np.ndarray]) -> Sequence[Any]:
        outputs = request.infer(inputs, share_inputs=True, share_outputs=True)
        return [outputs[name] for name in job.heads]

    return openvino.__version__.partition("-")[0], lambda images: partial(run, job.feed(images))


def onnxruntime(file: str, job: Job) -> Loaded:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job.threads
    session = onnxruntime.InferenceSession(job.file(file), options, ["CPUExecutionProvider"])
    return onnxruntime.__version__, lambda x: partial(session.run, job.heads, job.feed(x))


RUNTIMES: dict[str, Callable[[Job], Loaded]] = {
    "native": partial(yolometer, "native", "single"),
    "native-int16": partial(yolometer, "native", "int16"),
    "eager": partial(yolometer, "eager", "single"),
    "eager-bf16": partial(yolometer, "eager", "bfloat16"),
    "compile": partial(yolometer, "compile", "single"),
    "compile-bf16": partial(yolometer, "compile", "bfloat16"),
    "compile-fp16": partial(yolometer, "compile", "half"),
    "opencv4": opencv4,
    "mnn": partial(mnn, "model.mnn", "high"),
    "mnn-exp": partial(mnn, "model-exp.mnn", "high"),
    "mnn-fp16": partial(mnn, "model.mnn", "low"),
    "ncnn": partial(ncnn, "fp32"),
    "ncnn-bf16": partial(ncnn, "bf16"),
    "ncnn-fp16": partial(ncnn, "fp16"),
    "openvino": partial(openvino, "model.onnx", "f32"),
    "openvino-bf16": partial(openvino, "model.onnx", "bf16"),
    "openvino-fp16": partial(openvino, "model.onnx", "f16"),
    "openvino-int8": partial(openvino, "model-int8.onnx", "f32"),
    "openvino-bf16-int8": partial(openvino, "model-int8.onnx", "bf16"),
    "onnxruntime": partial(onnxruntime, "model.onnx"),
    "onnxruntime-exp": partial(onnxruntime, "model-exp.onnx"),
    "onnxruntime-int8": partial(onnxruntime, "model-int8.onnx"),
}


def peak_megabytes() -> float | None:
    status = Path("/proc/self/status")
    peak = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(peak[1]) / 1024 if peak else None


def take_turn(run: Run) -> dict[str, Any]:
    times: list[float] = []
    while sum(times) < TURN_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return {"seconds": float(np.median(times)), "peak_mb": peak_megabytes()}


def main(name: str, folder: Path) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print to standard output
    job = Job(folder, **json.loads((folder / "job.json").read_text()))
    version, prepare = RUNTIMES[name](job)
    (timed := prepare(job.images()))()
    print(json.dumps({"version": version}), file=answers)
    for line in sys.stdin:
        if line.strip() == "time":
            print(json.dumps(take_turn(timed)), file=answers)
            continue
        run = prepare(job.images())
        np.savez(folder / "maps.npz", *(np.asarray(raw) for raw in run()))
        print("{}", file=answers)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
