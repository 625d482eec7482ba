"""A detector: a preprocessor, a runtime and a decoder. It is the only thing that is timed."""

import copy
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from detection.arrays import ArrayOrTensor, as_tensor
from detection.builder.memory import require_memory
from detection.builder.parts import build_components, model_info
from detection.builder.setup import resolve_setup
from detection.class_names import display_names, given_class_names
from detection.config.keywords import keyword_settings
from detection.config.merging import Settings, flatten
from detection.data.images import checked_image, decode_image, read_image, size_of, with_channels
from detection.data.resizing import Placement, Resizer, check_input_size, preprocess_batch
from detection.errors import InputError, collected_notices, naming_images
from detection.postprocess.nms import Thresholds
from detection.progress import showing_progress
from detection.sources.components import Components, Decoder
from detection.sources.function import callable_components
from detection.sources.yolov4 import YoloDecoder
from detection.structures import Detections, Image, Size
from detection.threads import torch_threads, without_opencv_threads

if TYPE_CHECKING:  # an ONNX file runs without it
    import torch

PathLike = str | os.PathLike[str]
ImageSource = PathLike | bytes | Image | PIL.Image.Image

# A list's batches, unless a size was set. The pixels bound the memory: 4 images at 896 x 896.
_MOST_IMAGES, _MOST_PIXELS = 8, 4_000_000


class Detector:
    """Finds objects in images. Make one with `load` or `from_callable`.

    Calls from several threads take turns.

    Attributes:
        model: What is known of the model: its name, classes and weights.
        notices: The warnings that were given while it was loaded.
    """

    def __init__(self, parts: Components) -> None:
        if not hasattr(parts, "runtime"):
            raise InputError("Make a detector with Detector.load(weights=FILE) or from_callable.")
        self.preprocessor, self.runtime = parts.preprocessor, parts.runtime
        self.decoder, self.model, self.calibration = parts.decoder, parts.model, parts.calibration
        self.notices: list[str] = []
        self.load_seconds = 0.0
        self.runtime_as_loaded = copy.deepcopy(self.runtime.info)  # use adds details
        self._threads = self.runtime_as_loaded.threads
        self._lock = threading.RLock()  # a runtime reuses the memory of its outputs
        self._process = os.getpid()

    @classmethod
    def load(
        cls,
        config: PathLike | None = None,
        weights: PathLike | None = None,
        runtime: str | None = None,
        *,
        model: str | None = None,
        family: str | None = None,
        precision: str | None = None,
        device: "str | torch.device | None" = None,
        threads: int | None = None,
        image_size: int | tuple[int, int] | None = None,
        resize: str | None = None,
        batch_size: int | None = None,
        class_names: Sequence[str] | Mapping[int, str] | PathLike | None = None,
        confidence: float | None = None,
        iou: float | None = None,
        max_detections: int | None = None,
        calibration: PathLike | None = None,
        download: bool = False,
        settings: Mapping[str, Any] | None = None,
    ) -> "Detector":
        """Loads a YOLOv4 network, an ONNX file or a library's detector, as the flags would.

        Args:
            config: A YACS file, the name of a bundled one, or a Darknet cfg.
            weights: Any supported checkpoint, or an ONNX file. Without one, the weights are random.
            runtime: native, eager, compile, onnxruntime or openvino.
            model: "hf:NAME_OR_FOLDER" or "torchvision:NAME".
            family: How to feed and read an ONNX file, where that cannot be recognised.
            precision: The number format, as for `--precision`.
            device: Such as "cpu" or "cuda:0".
            threads: CPU threads for the network. They apply only during its calls.
            image_size: One side, or (width, height).
            resize: letterbox, rect, stretch, short-side or none.
            batch_size: Images per batch, in a list and in `evaluate`.
            class_names: The names, or a file of them, for weights that hold none.
            confidence: The lowest score that is kept. The default, 0.001, is what AP needs.
            iou: The IoU above which NMS drops the weaker box. Default: 0.65.
            max_detections: Detections kept per image. Default: 300.
            calibration: Images to calibrate int8 on.
            download: Fetch the published weights if they are missing.
            settings: Any other config keys, as in {"system.hint": "throughput"}.

        Raises:
            InputError: A file or value cannot be used.
        """
        keywords = {
            "weights": weights, "runtime": runtime, "precision": precision, "threads": threads,
            "device": device and str(device), "image_size": image_size, "resize": resize,
            "batch_size": batch_size, "confidence": confidence, "iou": iou,
            "max_detections": max_detections, "calibration": calibration,
            "model": model, "family": family,
            "class_names": None if class_names is None else given_class_names(class_names),
        }  # fmt: skip
        overrides = keyword_settings("Detector.load", keywords, settings)
        start, path = time.perf_counter(), None if config is None else Path(config)
        with collected_notices() as given, showing_progress(False):
            setup = resolve_setup(path, overrides, "Detector.load", download=download)
            require_memory(model_info(setup))
            detector = cls(build_components(setup))
        detector.notices, detector.load_seconds = given, time.perf_counter() - start
        return detector

    @classmethod
    def from_callable(
        cls,
        function: Callable[[Image], Any],
        class_names: Sequence[str] | Mapping[int, str] | PathLike,
        *,
        name: str | None = None,
    ) -> "Detector":
        """Wraps any detector, so that it can be evaluated and timed. It is timed as one stage.

        Args:
            function: Takes one uint8 RGB array (height, width, 3). Returns `Detections`,
                (boxes, scores, labels), or a dict with those keys, as arrays, tensors or lists.
                Boxes are x1, y1, x2, y2 in the image's pixels.
            class_names: A name for each label: a list, a dict from labels to names, or a file.
            name: What reports call the model. Default: the function's name.
        """
        if not callable(function):
            raise InputError(f"from_callable needs a function, not {type(function).__name__}.")
        name = name or getattr(function, "__name__", type(function).__name__).strip("<>")
        return cls(callable_components(function, given_class_names(class_names), str(name)))

    @property
    def classes(self) -> int:
        """The number of classes."""
        return self.model.classes

    @property
    def class_names(self) -> tuple[str, ...] | None:
        """A name for each label, or None if the model has none."""
        return self.model.class_names

    @class_names.setter
    def class_names(self, names: Sequence[str] | None) -> None:
        self.model = replace(self.model, class_names=tuple(names) if names else None)

    @property
    def thresholds(self) -> Thresholds | None:
        """Those that apply by default, or None where the model applies its own."""
        return self.decoder.thresholds

    @thresholds.setter
    def thresholds(self, thresholds: Thresholds) -> None:
        if self.decoder.thresholds is None:
            raise InputError("This model applies its own thresholds. Set them there.")
        self.decoder.thresholds = thresholds  # type: ignore[misc]

    @property
    def settings(self) -> Settings:
        """Every config key, with the value that holds for this detector now."""
        names = {"model.n_classes": self.classes, "model.class_names": list(self.class_names or ())}
        thresholds = self.thresholds.as_settings() if self.thresholds else {}
        return flatten([dict(self.model.settings)]) | names | thresholds

    def __repr__(self) -> str:
        weights = "" if self.model.is_trained else ", random weights"
        runtime = self.runtime.info.name
        return f"Detector({self.model.name}{weights}, {self.classes} classes, {runtime})"

    @overload
    def __call__(
        self, images: ImageSource, *, confidence: float | None = None, iou: float | None = None
    ) -> Detections: ...
    @overload
    def __call__(
        self,
        images: list[Any] | tuple[Any, ...],
        *,
        confidence: float | None = None,
        iou: float | None = None,
    ) -> list[Detections]: ...
    def __call__(
        self,
        images: ImageSource | list[Any] | tuple[Any, ...],
        *,
        confidence: float | None = None,
        iou: float | None = None,
    ) -> Detections | list[Detections]:
        """Detects objects in an image, or in a list of images, which runs as batches.

        Args:
            images: A path, an encoded image in bytes, a PIL image, or a uint8 RGB array
                (height, width, 3); or a list of them.
            confidence: The lowest score that is kept. `detect` uses 0.25.
            iou: The IoU above which NMS drops the weaker box. `detect` uses 0.45.

        Returns:
            `Detections` in the image's own pixels, or a list of them in the images' order.
            Without `confidence` and `iou`, the detector's own thresholds apply.
        """
        decoder = self.decoder
        if confidence is not None or iou is not None:
            given = keyword_settings("A detector's call", {"confidence": confidence, "iou": iou})
            keys = "inference.class_conf_threshold", "inference.iou_threshold"
            decoder = decoder.with_thresholds(*map(given.get, keys))
        if isinstance(images, list | tuple):
            return self._detect(images, decoder)
        return self._detect([images], decoder)[0]

    def candidates(self, batch: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Decodes every box of a YOLOv4 model, before thresholds and NMS.

        Args:
            batch: uint8 RGB (B, H, W, 3), which is fed as it is. Its sides must be multiples of
                the coarsest stride.

        Returns:
            (B, N, 5 + classes): centre x, centre y, width and height in pixels, objectness, and
            class probabilities not multiplied by it. Rows run by head, anchor, row, column.
        """
        decoder, resizer = self.decoder, self.preprocessor
        if not (isinstance(decoder, YoloDecoder) and isinstance(resizer, Resizer)):
            raise InputError("This model gives only its final detections. Call it on an image.")
        batch = np.asarray(batch)
        if batch.ndim != 4 or not len(batch):
            raise InputError(f"A batch must have the shape (B, H, W, 3), not {batch.shape}.")
        size = Size(batch.shape[2], batch.shape[1])
        check_input_size(size, resizer.stride)
        images = [with_channels(checked_image(image), resizer.channels) for image in batch]
        with self.running():
            return decoder.candidates(self._run(np.stack(images)), size)

    def postprocess(self, maps: Sequence[Any], placements: Sequence[Placement]) -> list[Detections]:
        """Decodes the runtime's outputs for a batch into each image's detections."""
        return self._decode(self.decoder, maps, placements)

    @contextmanager
    def running(self, batch_size: int | None = None) -> Iterator[None]:
        """Keeps other callers out, and gives torch the detector's threads, within the block.

        Args:
            batch_size: The size of a full batch, for a runtime that compiles for one.
        """
        if self._process != os.getpid():
            self._adapt_to_fork()
        # A callable runs on the threads that its author has set.
        with self._lock, torch_threads(self._threads) if self._threads else nullcontext():
            if batch_size:
                self.runtime.expect_batch_size(batch_size)
            yield

    @contextmanager
    def being_timed(self, batch_size: int | None = None) -> Iterator[None]:
        """Does what `running` does, and keeps OpenCV's threads out of the network's time."""
        with self.running(batch_size), without_opencv_threads() if self._threads else nullcontext():
            yield

    def _adapt_to_fork(self) -> None:
        if not self.runtime.survives_fork:
            raise InputError(
                f"The {self.runtime.info.name} runtime cannot be used after a fork. Load the "
                "detector in each process, started with multiprocessing's spawn method."
            )
        # The parent's threads do not exist here: neither torch's, nor one that held the lock.
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)
        self._lock, self._process = threading.RLock(), os.getpid()
        self._threads = self._threads and 1

    def _run(self, batch: NDArray[Any]) -> list[ArrayOrTensor]:
        return self.runtime(as_tensor(batch) if self.runtime.prefers_tensors else batch)

    def _decode(
        self, decoder: Decoder, outputs: Sequence[Any], placements: Sequence[Placement]
    ) -> list[Detections]:
        if not self.runtime.has_own_threads:
            return decoder(outputs, placements)
        # Once woken, torch's threads would spin for milliseconds into the runtime's next run.
        with torch_threads(1):
            return decoder(outputs, placements)

    def _detect(self, sources: Sequence[ImageSource], decoder: Decoder) -> list[Detections]:
        """Runs images of one input shape together, as soon as they fill a batch."""
        batch_size = self.model.settings.get("model.micro_batch_size", 1)
        names = display_names(self.class_names, self.classes)
        found: dict[int, Detections] = {}
        waiting: dict[Size, dict[int, Image]] = defaultdict(dict)

        def run(images: dict[int, Image]) -> None:
            with naming_images([_name_of(sources, index) for index in images]):
                batch, placements = preprocess_batch(list(images.values()), self.preprocessor)
                decoded = self._decode(decoder, self._run(batch), placements)
            found.update(zip(images, decoded, strict=True))

        with self.running(batch_size):
            for index, source in enumerate(sources):
                image = _pixels_of(source, _name_of(sources, index))
                shape = self.preprocessor.place(size_of(image)).canvas
                waiting[shape][index] = image
                if len(waiting[shape]) >= self._list_batch_size(shape, batch_size):
                    run(waiting.pop(shape))
            for images in waiting.values():
                run(images)
        return [replace(found[index], class_names=names) for index in range(len(sources))]

    def _list_batch_size(self, shape: Size, configured: int) -> int:
        if self.model.batch_size:
            return max(self.model.batch_size, configured)
        fitting = min(_MOST_PIXELS // (shape.width * shape.height), _MOST_IMAGES)
        return configured if configured > 1 else fitting


def _name_of(sources: Sequence[ImageSource], index: int) -> str:
    if isinstance(source := sources[index], str | os.PathLike):
        return os.fspath(source)
    return f"the list's item {index}" if len(sources) > 1 else ""


def _pixels_of(source: ImageSource, name: str) -> Image:
    if isinstance(source, str | os.PathLike):
        return read_image(Path(source))
    if isinstance(source, bytes | bytearray | memoryview):
        return decode_image(source, name.capitalize() or "The image in bytes")
    with naming_images([name]):
        return checked_image(source)
