"""What a detector is made of: a preprocessor, a runtime, a decoder and a model's description."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from detection.data.preprocessing import Preprocessing
from detection.data.resizing import Placement, Preprocessor
from detection.postprocess.nms import Thresholds
from detection.runtimes.protocol import Runtime, RuntimeOptions
from detection.structures import Detections, LayerSummary, Size

if TYPE_CHECKING:  # it needs the optional onnx
    from detection.export.quantization import Calibration


class Decoder(Protocol):
    """Turns a runtime's outputs into detections."""

    @property
    def thresholds(self) -> Thresholds | None:
        """The thresholds of our NMS, or None if the model applies its own thresholds and NMS."""

    def __call__(self, outputs: Sequence[Any], placements: Sequence[Placement]) -> list[Detections]:
        """Decodes a batch. The boxes are in each image's own pixels."""

    def with_thresholds(self, confidence: float | None, iou: float | None) -> "Decoder":
        """Returns a copy with a new confidence or NMS IoU threshold. None keeps the old one."""


@dataclass(frozen=True)
class Postprocessing:
    """What a model does to its boxes itself, and the thresholds that are fixed in it, if known."""

    nms: str = "yolometer"  # whose NMS applies: "yolometer", "model", or "none" if it needs none
    has_objectness: bool = True
    score: float | None = None
    iou: float | None = None
    max_detections: int | None = None
    objectness: float | None = None


@dataclass(frozen=True)
class ModelInfo:
    """What is known of a model without running it."""

    name: str
    classes: int
    class_names: tuple[str, ...] | None  # None where the model does not name its classes
    weights_format: str
    is_trained: bool = True  # False for random weights
    weights: str | None = None  # the file's path
    weights_sha256: str | None = None
    cfg_sha256: str | None = None  # of what else decides the detections, such as a Darknet cfg
    fused: bool = False
    summarize: Callable[[Size], Sequence[LayerSummary]] | None = None  # None if it is opaque
    settings: Mapping[str, Any] = field(default_factory=dict)  # the config keys that load it again
    family: str | None = None  # None for a YOLOv4 network and for a callable
    parameters: int | None = None  # where `summarize` cannot tell
    file_bytes: int | None = None  # of the weights
    batch_size: int | None = None  # the only one that it takes, if so
    preprocessing: Preprocessing | None = None  # None for a YOLOv4 network and for a callable
    postprocessing: Postprocessing = field(default_factory=Postprocessing)

    @property
    def captions(self) -> list[str]:
        """A name for each class, made up from its number if it has none."""
        return list(self.class_names or (f"class {label}" for label in range(self.classes)))


@dataclass(frozen=True)
class Components:
    """All that `Detector` needs. Each kind of model has a function that makes them."""

    preprocessor: Preprocessor
    runtime: Runtime
    decoder: Decoder
    model: ModelInfo
    calibration: "Calibration | None" = None  # the images that int8 was calibrated on


@dataclass(frozen=True)
class PackagedModel:
    """A model that brings its own network: an ONNX file, or a library's detector.

    Opening one is cheap. Only `runtime` loads or compiles the network.
    """

    info: ModelInfo  # its `settings` are the keys that the model settles, such as the input size
    preprocessor: Preprocessor
    decoder: Callable[[Thresholds], Decoder]
    runtime: Callable[[RuntimeOptions], Runtime]
