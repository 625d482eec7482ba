"""A detector: resize, network, decoding and NMS."""

import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray
from torch import Tensor

from detection.builder.parts import DetectorParts, build_parts
from detection.builder.setup import resolve_setup
from detection.data.images import checked_image, read_image, with_channels
from detection.data.resizing import Placement
from detection.errors import InputError
from detection.models.network import check_input_size
from detection.postprocess.batches import postprocess
from detection.postprocess.decoding import decode
from detection.structures import Detections, Image, Size

ImageSource = str | os.PathLike[str] | Image | PIL.Image.Image


class Detector:
    """Finds objects in images. Calls from several threads take turns."""

    def __init__(self, parts: DetectorParts) -> None:
        self.resizer = parts.resizer
        self.runtime = parts.runtime
        self.heads = parts.heads
        self.thresholds = parts.thresholds
        self.classes = parts.classes
        self.class_names = parts.class_names
        self.calibration = parts.calibration
        self._lock = threading.Lock()  # a runtime reuses the memory of its outputs
        self._process = os.getpid()

    @classmethod
    def load(
        cls,
        config: str | os.PathLike[str] | None = None,
        weights: str | os.PathLike[str] | None = None,
        runtime: str | None = None,
        *,
        settings: Mapping[str, Any] | None = None,
    ) -> "Detector":
        """The arguments are those of the command line's flags.

        `settings` overrides any config keys, as in {"model.image_size": 640}.
        Raises InputError for a file or value that cannot be used.
        """
        overrides: dict[str, Any] = {}
        if weights is not None:
            overrides["model.weights"] = os.fspath(weights)
        if runtime is not None:
            overrides["system.runtime"] = runtime
        for key, value in (settings or {}).items():
            plain = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
            overrides[key] = os.fspath(value) if isinstance(value, os.PathLike) else plain
        path = None if config is None else Path(config)
        return cls(build_parts(resolve_setup(path, overrides, "Detector.load")))

    @overload
    def __call__(self, images: ImageSource) -> Detections: ...
    @overload
    def __call__(self, images: list[Any] | tuple[Any, ...]) -> list[Detections]: ...
    def __call__(
        self, images: ImageSource | list[Any] | tuple[Any, ...]
    ) -> Detections | list[Detections]:
        """Takes a path, a PIL image or a uint8 RGB array (height, width, 3), or a list of them."""
        if isinstance(images, list | tuple):
            return [self._detect(image) for image in images]
        return self._detect(images)

    def candidates(self, batch: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Every box before thresholds and NMS, for images that are fed as they are.

        `batch` is uint8 RGB (B, H, W, 3), with sides that are multiples of the coarsest stride.
        Returns (B, N, 5 + classes): centre x, centre y, width and height in pixels, objectness,
        and class probabilities not multiplied by it. Rows run by head, anchor, row, column.
        """
        batch = np.asarray(batch)
        if batch.ndim != 4 or not len(batch):
            raise InputError(f"A batch must have the shape (B, H, W, 3), not {batch.shape}.")
        size = Size(batch.shape[2], batch.shape[1])
        check_input_size(size, self.resizer.stride)
        images = [with_channels(checked_image(image), self.resizer.channels) for image in batch]
        with self._turn():
            maps = self.runtime(torch.from_numpy(np.stack(images)))
            decoded = [decode(own, self.heads, size) for own in zip(*maps, strict=True)]
        return torch.stack(decoded).numpy(force=True)

    def postprocess(
        self, maps: Sequence[Tensor], placements: Sequence[Placement]
    ) -> list[Detections]:
        """From the runtime's maps for a batch to detections in each image's own pixels."""
        if not self.runtime.has_own_threads:
            return postprocess(maps, placements, self.heads, self.thresholds)
        # Once woken, torch's threads would spin for milliseconds into the runtime's next run.
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return postprocess(maps, placements, self.heads, self.thresholds)
        finally:
            torch.set_num_threads(threads)

    def _turn(self) -> threading.Lock:
        if self._process != os.getpid():
            if not self.runtime.survives_fork:
                raise InputError(
                    f"The {self.runtime.info.name} runtime cannot be used after a fork. Load the "
                    "detector in each process, started with multiprocessing's spawn method."
                )
            # The parent's threads do not exist here: neither torch's, nor one that held the lock.
            torch.set_num_threads(1)
            self._lock, self._process = threading.Lock(), os.getpid()
        return self._lock

    def _detect(self, source: ImageSource) -> Detections:
        is_path = isinstance(source, str | os.PathLike)
        image = read_image(Path(source)) if is_path else checked_image(source)  # type: ignore[arg-type]
        resized, placement = self.resizer(image)
        with self._turn():
            return self.postprocess(self.runtime(torch.tensor(resized[None])), [placement])[0]
