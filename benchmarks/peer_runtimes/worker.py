"""One runtime in its own process. It imports only NumPy and that runtime, so its memory is its own.

Usage: worker.py NAME FOLDER. It answers in lines of JSON: once when it is ready, then once for
each line on standard input, for which it takes a turn at the network. Every runtime is set to true
single precision, and gets its input in the layout that it prefers, prepared beforehand.
"""

import json
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

TURN_SECONDS = 0.3  # a small network runs this long, so that waking its threads does not count
Loaded = tuple[str, Callable[[], Sequence[Any]]]  # the version, and a run that gives head maps


@dataclass(frozen=True)
class Job:
    folder: Path
    config: str
    weights: str
    settings: dict[str, Any]
    threads: int
    heads: list[str]

    def images(self) -> np.ndarray:
        return np.load(self.folder / "images.npy")

    def scaled_images(self) -> np.ndarray:
        return np.ascontiguousarray(self.images().transpose(0, 3, 1, 2) / np.float32(255))

    def file(self, name: str) -> str:
        return str(self.folder / name)


def yolometer(runtime: str, job: Job) -> Loaded:
    import torch

    import detection

    detector = detection.Detector.load(job.config, job.weights, runtime, settings=job.settings)
    build = detector.runtime.info.details.get("instruction_set")
    version = f"{detection.__version__} {build}" if build else torch.__version__
    return version, partial(detector.runtime, torch.from_numpy(job.images()))


def opencv4(job: Job) -> Loaded:
    import cv2

    if not cv2.__version__.startswith("4."):
        raise SystemExit(f"This is OpenCV {cv2.__version__}, not 4: give --opencv4-python.")
    cv2.setNumThreads(job.threads)
    net, images = cv2.dnn.readNetFromONNX(job.file("model.onnx")), job.scaled_images()
    net.enableWinograd(True)

    def run() -> Sequence[Any]:
        net.setInput(images)
        return net.forward(job.heads)

    return cv2.__version__, run


def mnn(file: str, job: Job) -> Loaded:
    import MNN

    options = {"backend": 0, "precision": "high", "numThread": job.threads}
    manager = MNN.nn.create_runtime_manager((options,))
    net = MNN.nn.load_module_from_file(
        job.file(file), ["images"], job.heads, runtime_manager=manager, shape_mutable=False
    )
    images = job.scaled_images()
    given = MNN.expr.const(images, list(images.shape), MNN.expr.NCHW)

    maps: list[Any] = []  # `read` gives views, so their owners are kept until the next run

    def run() -> Sequence[Any]:
        maps[:] = (MNN.expr.convert(raw, MNN.expr.NCHW) for raw in net.forward([given]))
        return [raw.read() for raw in maps]

    return MNN.version(), run


def ncnn(job: Job) -> Loaded:
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads = job.threads
    for option in dir(net.opt):
        if option.startswith(("use_fp16", "use_bf16")):
            setattr(net.opt, option, False)
    net.load_param(job.file("model.ncnn.param"))
    net.load_model(job.file("model.ncnn.bin"))
    image = job.scaled_images()[0]

    def run() -> Sequence[Any]:
        extractor = net.create_extractor()
        extractor.input("in0", ncnn.Mat(image))
        maps = [extractor.extract(f"out{index}")[1] for index in range(len(job.heads))]
        return [np.asarray(raw)[None] for raw in maps]

    return ncnn.__version__, run


def openvino(job: Job) -> Loaded:
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]  # importing it reports usage
    import openvino

    options = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",  # the default is bfloat16 on processors that have it
        "INFERENCE_NUM_THREADS": job.threads,
    }
    model = openvino.Core().compile_model(job.file("model.onnx"), "CPU", options)
    request, images = model.create_infer_request(), job.scaled_images()
    infer = partial(request.infer, [images], share_inputs=True, share_outputs=True)
    return openvino.__version__.partition("-")[0], lambda: list(infer().values())


def onnxruntime(file: str, job: Job) -> Loaded:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job.threads
    session = onnxruntime.InferenceSession(job.file(file), options, ["CPUExecutionProvider"])
    return onnxruntime.__version__, partial(session.run, job.heads, {"images": job.scaled_images()})


RUNTIMES: dict[str, Callable[[Job], Loaded]] = {
    "native": partial(yolometer, "native"),
    "eager": partial(yolometer, "eager"),
    "compile": partial(yolometer, "compile"),
    "opencv4": opencv4,
    "mnn": partial(mnn, "model.mnn"),
    "mnn-exp": partial(mnn, "model-exp.mnn"),
    "ncnn": ncnn,
    "openvino": openvino,
    "onnxruntime": partial(onnxruntime, "model.onnx"),
    "onnxruntime-exp": partial(onnxruntime, "model-exp.onnx"),
}


def peak_megabytes() -> float | None:
    status = Path("/proc/self/status")
    peak = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(peak[1]) / 1024 if peak else None


def main(name: str, folder: Path) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print to standard output
    version, run = RUNTIMES[name](Job(folder, **json.loads((folder / "job.json").read_text())))
    run()
    np.savez(folder / f"{name}.npz", *(np.asarray(raw) for raw in run()))
    print(json.dumps({"version": version}), file=answers)
    for _ in sys.stdin:
        times: list[float] = []
        while sum(times) < TURN_SECONDS:
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        print(
            json.dumps({"seconds": float(np.median(times)), "peak_mb": peak_megabytes()}),
            file=answers,
        )


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
