"""The detector: preprocessing, a runtime for the network, and decoding. Only these are timed."""

import copy
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from detection.config.idle import refuse_idle
from detection.config.keywords import keyword_settings, typed_keywords
from detection.config.settings import Settings
from detection.data.class_names import display_names, given_class_names
from detection.data.depth import PixelRange
from detection.data.images import checked_image, decode_image, read_image, size_of, with_channels
from detection.models.callable import CallableModel
from detection.models.exported.model import ExportedModel
from detection.models.model import Decoder, Model, wanted_labels
from detection.models.naming import with_first_argument
from detection.models.opening import open_model
from detection.processing.anchor_heads import YoloDecoder
from detection.processing.distance_heads import DistanceDecoder
from detection.processing.nms import Thresholds
from detection.processing.preprocessing import (
    Batch,
    BytePreprocessor,
    FloatPreprocessor,
    Preprocessor,
    Resizer,
    check_input_size,
    make_batch,
)
from detection.processing.tiler import Tiler
from detection.runtimes.choice import choose_runtime, settled, start_runtime
from detection.runtimes.memory import require_memory
from detection.structures import BatchShape, Detections, Image, Size, Tiling
from detection.utils.errors import InputError, collected_notices, naming_images
from detection.utils.process_state import ProcessLock
from detection.utils.progress import showing_progress
from detection.utils.threads import (
    limit_torch_after_fork,
    torch_threads,
    using_threads,
    without_opencv_threads,
)

if TYPE_CHECKING:  # an ONNX file runs without it
    import torch

PathLike = str | os.PathLike[str]
ImageSource = PathLike | bytes | Image | PIL.Image.Image

# Limits on a batch when no batch size was set. The pixels bound the memory: 4 images at 896 x 896.
_MOST_IMAGES, _MOST_PIXELS = 8, 4_000_000


@dataclass(frozen=True)
class Outcome:
    """The detections and times of one batch."""

    indices: Sequence[int] = ()  # of the images that were run
    found: Sequence[Detections] = ()  # empty where only the times are kept
    seconds: Sequence[float] = ()  # preprocess, network, postprocess; or a callable's one stage
    skipped: dict[int, str] = field(default_factory=dict)  # images that were not run, and why


class Detector:
    """An object detector: a model together with its preprocessing and postprocessing.

    Create one with `Detector.load` or `Detector.from_callable`, and call it on an image. It is
    thread-safe: calls from several threads run one at a time. It cannot be pickled.

    Attributes:
        model: Information about the model, such as `name`, `weights` (the file's path) and
            `is_trained` (False for random weights). It is not a `torch.nn.Module`.
        notices: The warnings from loading the model, as a list of strings.
    """

    def __init__(self, model: Model) -> None:
        if not isinstance(model, Model):
            raise InputError(
                "Detector cannot be constructed directly. Make a detector with "
                "Detector.load(FILE) or Detector.from_callable(function, class_names)."
            )
        model.require_reading()
        labels = wanted_labels(model.settings, model.info)
        self.runtime_options = options = choose_runtime(model)
        model = settled(model)
        require_memory(model.info, model.settings, options)
        start = time.perf_counter()
        self.runtime = start_runtime(model, options)
        self.load_seconds = time.perf_counter() - start
        self.preprocessor, self.decoder = (
            model.preprocessor,
            model.decoder(Thresholds.of(model.settings)),
        )
        self.decoder.labels = labels
        self.model, self.calibration, self._settings = model.info, model.calibration, model.settings
        # Labelled images may yet show that such a file is to be read in another way.
        self.exported = model if isinstance(model, ExportedModel) else None
        self.notices: list[str] = []
        self.runtime_as_loaded = copy.deepcopy(self.runtime.info)  # use adds details
        self._threads = self.runtime_as_loaded.threads
        self._lock = ProcessLock()  # a runtime reuses the memory of its outputs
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
        head: str | None = None,
        precision: str | None = None,
        device: "str | torch.device | None" = None,
        threads: int | None = None,
        image_size: int | tuple[int, int] | None = None,
        resize: str | None = None,
        tile: int | tuple[int, int] | None = None,
        batch_size: int | None = None,
        class_names: Sequence[str] | Mapping[int, str] | PathLike | None = None,
        classes: Sequence[str | int] | None = None,
        confidence: float | None = None,
        iou: float | None = None,
        max_detections: int | None = None,
        calibration: PathLike | None = None,
        download: bool = False,
        settings: Mapping[str, Any] | None = None,
    ) -> "Detector":
        """Loads a model: a checkpoint, an exported file, or a Hugging Face or torchvision detector.

        An argument that you leave out takes its value from the config or the checkpoint, or else
        has the default in docs/config-keys.md.

        Args:
            config: The model, of any kind in docs/models.md: a file such as "best.pt", a library's
                "hf:NAME", a run's folder, a YAML config, the name of a bundled one such as
                "demo.yaml", or a Darknet cfg.
            weights: The weights for a config or a cfg. If there is no weights file, the model may
                get random weights, and then detects nothing.
            runtime: The inference backend: "native" (yolometer's CPU engine), "eager" (PyTorch),
                "compile" (`torch.compile`), "onnxruntime", "openvino" or "litert". Default: chosen
                for the model and the device. See docs/runtimes.md.
            model: A library's model, as "hf:NAME_OR_FOLDER" or "torchvision:NAME". See
                docs/models.md.
            family: The model family of an exported file, such as "yolov5". It selects the
                preprocessing and the decoding. Default: read from the file. See docs/models.md.
            head: Which head of a YOLOv10 or YOLO26 checkpoint runs: "one-to-one", which needs no
                NMS and is the default, or "one-to-many".
            precision: The number format: "fp32", "fp16", "bf16", "mixed", "int16" or "int8".
            device: The device, such as "cpu" or "cuda:0". Default: CUDA if it is available.
            threads: The number of CPU threads for the network. It applies only while this
                detector runs, and is limited to the cores that the process may use. Default: one
                per core.
            image_size: The network's input size in pixels: one number for a square, or
                `(width, height)`.
            resize: How images are resized to the input size: "letterbox", "rect", "stretch",
                "short-side" or "none". See docs/measuring.md.
            tile: Detect in overlapping tiles of this many pixels, such as 640, so that a large
                image's small objects are not shrunk away. 0 is no tiles. See docs/large-images.md.
            batch_size: Images per batch, for a call on a list of images and for `evaluate`. With
                tiles, it is the tiles per batch.
            class_names: The name of each label, for weights that hold no names: a list, a dict
                from labels to names, or a file with one name per line.
            classes: The only classes to detect, by name or by label, such as `["person"]`. Their
                labels stay those of the whole model. Default: all.
            confidence: The confidence threshold, from 0 to 1. Default: 0.001. A higher one lowers
                the measured AP.
            iou: The IoU threshold of NMS. Of two boxes of one class that overlap by more than
                this, the one with the lower score is removed. Default: 0.65.
            max_detections: The maximum number of detections per image, or per tile. Default: 300,
                which `evaluate` raises if a labelled image has more objects.
            calibration: A folder of images, or a dataset, for INT8 calibration.
            download: Download the published weights if they are missing.
            settings: Other config keys, as in `{"system.hint": "throughput"}`.

        Returns:
            The detector. Any warnings from loading are in its `notices`.

        Raises:
            InputError: If a file is missing or unsupported, or an argument is invalid.

        Example:
            detector = Detector.load("best.pt", image_size=640, threads=2)
            detector = Detector.load("yolov4-tiny.cfg", "yolov4-tiny.weights")
            detector = Detector.load("yolov8n.onnx", runtime="onnxruntime")
        """
        keywords = {
            "weights": weights, "runtime": runtime, "precision": precision, "threads": threads,
            "device": device and str(device), "image_size": image_size, "resize": resize,
            "batch_size": batch_size, "confidence": confidence, "iou": iou,
            "max_detections": max_detections, "calibration": calibration,
            "model": model, "family": family, "head": head, "classes": classes, "tile": tile,
            "class_names": None if class_names is None else given_class_names(class_names),
        }  # fmt: skip
        overrides = keyword_settings("Detector.load", keywords, settings)
        limit_torch_after_fork()
        with collected_notices() as notices, showing_progress(False):
            path = None
            if config is not None:
                path, overrides = with_first_argument(os.fspath(config), overrides)
            opened = open_model(path, overrides, "Detector.load", download=download)
            refuse_idle(opened.usage("load", typed_keywords(keywords, settings)))
            detector = cls(opened)
        detector.notices = notices
        return detector

    @classmethod
    def from_callable(
        cls,
        function: Callable[[Image], Any],
        class_names: Sequence[str] | Mapping[int, str] | PathLike,
        *,
        name: str | None = None,
        tile: int | tuple[int, int] | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> "Detector":
        """Wraps your own detection function, so that it can be evaluated and timed.

        The function does its own preprocessing and NMS. It is called on one image at a time, and
        only its total latency is measured.

        Args:
            function: Takes one image at its original size, as a uint8 RGB array (H, W, 3).
                Returns `Detections`, a tuple `(boxes, scores, labels)`, or a dict with those
                three keys. Boxes are (N, 4) as x1, y1, x2, y2 in the pixels of that image, scores
                are (N,) from 0 to 1, and labels are (N,) indices into `class_names`. Each may be
                a NumPy array, a tensor on any device, or a list.
            class_names: The name of each label: a list, a dict from labels to names, or a file
                with one name per line. They are matched to the dataset's classes by name.
            name: The model's name in reports. Default: the function's name.
            tile: Call the function on overlapping tiles of at most this many pixels, such as 640,
                and merge its detections. See docs/large-images.md.
            settings: Other config keys of the tiles, as in `{"tiles.overlap": 0.3}`.

        Returns:
            A detector for `evaluate` and `measure_latency`.

        Raises:
            InputError: If `function` is not callable, or `class_names` is invalid.

        Example:
            def predict(image):
                return [[10, 20, 110, 220]], [0.9], [0]  # one cat


            detector = Detector.from_callable(predict, ["cat", "dog"])
        """
        if not callable(function):
            raise InputError(f"from_callable needs a function, not {type(function).__name__}.")
        name = name or getattr(function, "__name__", type(function).__name__).strip("<>")
        given = keyword_settings("from_callable", {"tile": tile}, settings)
        if others := [key for key in given if not key.startswith("tiles.")]:
            raise InputError(f"from_callable takes only the settings of tiles, not {others[0]}.")
        model = CallableModel(function, given_class_names(class_names), str(name))
        model = model.with_settings(given)
        refuse_idle(model.usage("load", typed_keywords({"tile": tile}, settings)))
        return cls(model)

    @property
    def classes(self) -> int:
        """The number of classes."""
        return self.model.classes

    @property
    def class_names(self) -> tuple[str, ...] | None:
        """The name of each label, or None if the model has no names. You can assign a list."""
        return self.model.class_names

    @class_names.setter
    def class_names(self, names: Sequence[str] | None) -> None:
        self.model = replace(self.model, class_names=tuple(names) if names else None)

    @property
    def thresholds(self) -> Thresholds | None:
        """The default thresholds, or None if the model applies its own.

        The fields are `objectness`, `score` (the confidence threshold), `iou`, `max_boxes` (before
        NMS) and `max_detections`. To change one, assign a copy from `dataclasses.replace`.
        """
        return self.decoder.thresholds

    @thresholds.setter
    def thresholds(self, thresholds: Thresholds) -> None:
        if self.decoder.thresholds is None:
            raise InputError(
                "This model applies its own thresholds, so they cannot be set on the detector. "
                "Change them in the model."
            )
        self.decoder.thresholds = thresholds  # type: ignore[misc]

    @property
    def tiling(self) -> Tiling | None:
        """The `size`, `overlap`, `levels` and `merge_iou` of its tiles, or None without tiles."""
        return self._settings.tiling

    @property
    def feeder(self) -> Preprocessor:
        """What prepares images for `run`: the model's preprocessor, unless they get tiles."""
        if (tiling := self.tiling) is None:
            return self.preprocessor
        shape, wanted = (
            self.preprocessor.place(tiling.size).canvas,
            self._settings.model.micro_batch_size,
        )
        return Tiler(tiling, self.preprocessor, self._list_batch_size(shape, wanted))

    @property
    def settings(self) -> dict[str, Any]:
        """A dict of every config key, with its current value for this detector."""
        names = {"model.n_classes": self.classes, "model.class_names": list(self.class_names or ())}
        thresholds = self.thresholds.as_settings() if self.thresholds else {}
        limit = "inference.nms_max_detections"
        is_automatic = self._settings.inference.nms_max_detections == "auto"
        if is_automatic and thresholds.get(limit) == Thresholds.max_detections:
            del thresholds[limit]  # so that `evaluate` may fit it to the labels
        return self._settings.as_dict() | names | thresholds

    def __repr__(self) -> str:
        weights = "" if self.model.is_trained else ", random weights"
        runtime = self.runtime.info.name
        return f"Detector({self.model.name}{weights}, {self.classes} classes, {runtime})"

    @overload
    def __call__(
        self,
        images: ImageSource,
        *,
        confidence: float | None = None,
        iou: float | None = None,
        tile: int | tuple[int, int] | None = None,
    ) -> Detections: ...
    @overload
    def __call__(
        self,
        images: list[Any] | tuple[Any, ...],
        *,
        confidence: float | None = None,
        iou: float | None = None,
        tile: int | tuple[int, int] | None = None,
    ) -> list[Detections]: ...
    def __call__(
        self,
        images: ImageSource | list[Any] | tuple[Any, ...],
        *,
        confidence: float | None = None,
        iou: float | None = None,
        tile: int | tuple[int, int] | None = None,
    ) -> Detections | list[Detections]:
        """Detects objects in one image, or in a list of images.

        A list runs in batches of the detector's `batch_size`. If that was not set, a batch has up
        to 8 images or 4 megapixels of network input.

        Args:
            images: A path, an encoded image (such as a JPEG) in bytes, a PIL image, or a uint8
                RGB array (H, W, 3); or a list of these. Images may have any size.
            confidence: The confidence threshold for this call, from 0 to 1. Default: the
                detector's, normally 0.001. The `detect` command uses 0.25.
            iou: The IoU threshold of NMS for this call. Default: the detector's, normally 0.65.
                The `detect` command uses 0.45.
            tile: The size of the tiles for this call, or 0 for none. Default: the detector's.

        Returns:
            `Detections`, sorted by descending score. Boxes are (N, 4) as x1, y1, x2, y2 in the
            pixels of the original image. For a list of images, a list in the same order.

        Raises:
            InputError: If an image cannot be read or has the wrong shape or dtype, or a threshold
                is invalid.

        Example:
            found = detector("photo.jpg", confidence=0.25, iou=0.45)
            print(found.names, found.boxes, found.scores)
        """
        if tile is not None:
            given = keyword_settings("detector(...)", {"tile": tile})
            tiled = self.with_tiles_of(self._settings.changed(given))
            return tiled(images, confidence=confidence, iou=iou)
        decoder = self.decoder
        if confidence is not None or iou is not None:
            given = keyword_settings("detector(...)", {"confidence": confidence, "iou": iou})
            keys = "inference.class_conf_threshold", "inference.iou_threshold"
            decoder = decoder.with_thresholds(*map(given.get, keys))
        if isinstance(images, list | tuple):
            return self._detect(images, decoder)
        return self._detect([images], decoder)[0]

    def candidates(self, batch: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Returns all the decoded boxes of a YOLOv4 or Ultralytics checkpoint, before NMS.

        Args:
            batch: uint8 RGB images (B, H, W, 3). They are not resized, so H and W must be
                multiples of the network's largest stride, such as 32.

        Returns:
            An FP32 array (B, N, 5 + classes). Each row is centre x, centre y, width and height in
            input pixels, then objectness, then the class probabilities, which are not multiplied
            by objectness. Rows are ordered by head, then anchor, then grid row, then grid column.
            A model without anchors has one row per cell, and an objectness of 1.

        Raises:
            InputError: If the model is of another kind, or the batch has the wrong shape.
        """
        decoder, resizer = self.decoder, self.preprocessor
        if not (
            isinstance(decoder, YoloDecoder | DistanceDecoder)
            and isinstance(resizer, Resizer | FloatPreprocessor)
        ):
            raise InputError(
                "candidates() needs a YOLOv4 network or an Ultralytics checkpoint, and this model "
                "is of another kind. Call detector(image) to get its final detections."
            )
        batch = np.asarray(batch)
        if batch.ndim != 4 or not len(batch):
            raise InputError(f"A batch must have the shape (B, H, W, 3), not {batch.shape}.")
        size = Size(batch.shape[2], batch.shape[1])
        check_input_size(size, resizer.stride)
        pixels = (with_channels(checked_image(image), resizer.channels) for image in batch)
        images = list(map(resizer.converted, pixels))
        with self.running():
            return decoder.candidates(self.runtime(np.stack(images)), size)

    def adopt(self, model: ExportedModel) -> None:
        """Takes on another reading of its own file, and keeps its thresholds."""
        with self._lock:
            # The runtime may be quantised for the old input, normalise it, or lack the file's head.
            old, new = self.preprocessor, model.preprocessor
            is_built_in = self.calibration or BytePreprocessor in (type(old), type(new))
            labels, was = wanted_labels(model.settings, model.info), self.exported or model
            is_other = model.source != was.source or labels != self.decoder.labels
            if is_other or (is_built_in and old != new):
                self.runtime = start_runtime(model, self.runtime_options)
                self.calibration = model.calibration
            self.decoder = model.decoder(self.thresholds or Thresholds.of(model.settings))
            self.decoder.labels = labels
            self.preprocessor, self.exported = model.preprocessor, model
            self.model, self._settings = model.info, model.settings

    def above(self, confidence: float) -> "Detector":
        """Returns a copy on the same runtime that keeps only scores above `confidence`."""
        stricter = copy.copy(self)
        stricter.decoder = self.decoder.with_thresholds(confidence, None)
        return stricter

    def with_limit(self, limit: int | str) -> "Detector":
        """Returns a detector that keeps this many detections, or all it can. It may be a copy."""
        thresholds = self.thresholds
        if thresholds is None or isinstance(limit, str) or limit == thresholds.max_detections:
            return self
        limit = min(limit, self.model.postprocessing.max_detections or limit)
        fitted = copy.copy(self)
        fitted.decoder = copy.copy(self.decoder)
        fitted.thresholds = replace(thresholds, max_detections=limit)
        return fitted

    def with_tiles_of(self, settings: Settings) -> "Detector":
        """Returns a detector with those tiles and batches of them. It may share this runtime."""
        if settings.tiling is self.tiling is None:
            return self
        tiled, values = copy.copy(self), settings.as_dict()
        keys = [key for key in values if key.startswith(("tiles.", "model.micro_batch_size"))]
        tiled._settings = self._settings.changed({key: values[key] for key in keys})
        return tiled

    def input_shapes(self, batch: Batch) -> list[BatchShape]:
        """Returns the shapes that the runtime will get for a batch, so that it can prepare them."""
        if isinstance(tiler := self.feeder, Tiler):
            return tiler.input_shapes(batch.placements[0].original)
        return [batch.images.shape]

    def run(self, batch: Batch, decoder: Decoder | None = None) -> Outcome:
        """Detects objects in a batch from `feeder`, and times each stage. Call it within `running`.

        A call, an evaluation and a benchmark all go through this method.
        """
        decoder = decoder or self.decoder
        if not isinstance(tiler := self.feeder, Tiler):
            return Outcome(batch.indices, *self._run(batch, decoder))
        (image,), thresholds = batch.images, decoder.thresholds
        asked = thresholds.score if thresholds else getattr(decoder, "confidence", None)
        least = max(asked or 0, self.model.postprocessing.score or 0)
        limit = thresholds.max_detections if thresholds else None
        found, seconds = tiler.detect(image, partial(self._run, decoder=decoder), least, limit)
        return Outcome(batch.indices, [found], seconds)

    def _run(self, batch: Batch, decoder: Decoder) -> tuple[list[Detections], Sequence[float]]:
        start = time.perf_counter()
        if isinstance(decoder, YoloDecoder | DistanceDecoder):
            outputs = self.runtime.above(batch.images, decoder.least_score)
        else:
            outputs = self.runtime(batch.images)
        middle = time.perf_counter()
        # Once woken, torch's threads would spin for milliseconds into the runtime's next run.
        with torch_threads(1) if self.runtime.has_own_threads else nullcontext():
            found = decoder(outputs, batch.placements)
        network = self.runtime.device_seconds or middle - start
        stages = batch.preprocess_seconds, network, time.perf_counter() - middle
        return found, (network,) if self.runtime.is_whole_detector else stages

    @contextmanager
    def running(self, batch_size: int | None = None) -> Iterator[None]:
        """Locks the detector, and sets torch's thread count to the detector's, within the block.

        Args:
            batch_size: The size of a full batch, for a runtime that compiles for a fixed shape.
        """
        if self._process != os.getpid() and not self.runtime.survives_fork:
            raise InputError(
                f"The {self.runtime.info.name} runtime cannot be used after a fork. Load the "
                "detector in each process, started with multiprocessing's spawn method."
            )
        limit_torch_after_fork()
        # A callable runs on the threads that its author has set.
        with self._lock, using_threads(self._threads) if self._threads else nullcontext():
            if isinstance(tiler := self.feeder, Tiler):
                batch_size = tiler.batch_size
            if batch_size:
                self.runtime.expect_batch_size(batch_size)
            yield

    @contextmanager
    def being_timed(self, batch_size: int | None = None) -> Iterator[None]:
        """Like `running`, and also turns off OpenCV's threads, which would disturb the timing."""
        with self.running(batch_size), without_opencv_threads() if self._threads else nullcontext():
            yield

    def _detect(self, sources: Sequence[ImageSource], decoder: Decoder) -> list[Detections]:
        """Runs images of one input shape together, as soon as they fill a batch."""
        batch_size, feeder = self._settings.model.micro_batch_size, self.feeder
        names = display_names(self.class_names, self.classes)
        pixel_range = PixelRange.of_setting(self._settings.dataset.pixel_range)
        found: dict[int, Detections] = {}
        waiting: dict[Size, dict[int, Image]] = defaultdict(dict)

        def run(images: dict[int, Image]) -> None:
            with naming_images([_name_of(sources, index) for index in images]):
                batch = make_batch(list(images.values()), list(images), feeder)
                found.update(zip(images, self.run(batch, decoder).found, strict=True))

        with self.running(batch_size):
            for index, source in enumerate(sources):
                image = _pixels_of(source, _name_of(sources, index), pixel_range)
                if self.tiling:
                    run({index: image})
                    del image  # before the next is read
                    continue
                shape = feeder.place(size_of(image)).canvas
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
        return configured if configured > 1 else max(fitting, 1)


def _name_of(sources: Sequence[ImageSource], index: int) -> str:
    if isinstance(source := sources[index], str | os.PathLike):
        return os.fspath(source)
    return f"the list's item {index}" if len(sources) > 1 else ""


def _pixels_of(source: ImageSource, name: str, pixel_range: PixelRange | None) -> Image:
    if isinstance(source, str | os.PathLike):
        return read_image(Path(source), pixel_range=pixel_range)
    if isinstance(source, bytes | bytearray | memoryview):
        return decode_image(source, name.capitalize() or "The image in bytes", pixel_range)
    with naming_images([name]):
        return checked_image(source, pixel_range)
