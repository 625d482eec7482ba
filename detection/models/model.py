"""`Model`: what the rest of the program knows of a model, whatever its files' format."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

from detection.config.idle import Usage
from detection.config.keywords import Typed
from detection.config.settings import Settings
from detection.data.class_names import display_names, places_of
from detection.processing.nms import Thresholds
from detection.processing.preprocessing import Placement, Preprocessing, Preprocessor
from detection.structures import Detections, Image, LayerSummary, Postprocessing, Size, Tuned

if TYPE_CHECKING:  # they are slow to import
    from torch import nn

    from detection.models.calibration import Calibration
    from detection.models.onnx.graph import OnnxGraph
    from detection.models.yolov4.network import Network

CALLABLE = "callable"


class Decoder(Protocol):
    """Turns a runtime's outputs into detections."""

    labels: tuple[int, ...] | None  # the only ones that it gives, or None for all

    @property
    def thresholds(self) -> Thresholds | None:
        """The thresholds of our NMS, or None if the model applies its own thresholds and NMS."""

    def __call__(self, outputs: Sequence[Any], placements: Sequence[Placement]) -> list[Detections]:
        """Decodes a batch. The boxes are in each image's own pixels."""

    def with_thresholds(self, confidence: float | None, iou: float | None) -> "Decoder":
        """Returns a copy with a new confidence or NMS IoU threshold. None keeps the old one."""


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
    family: str | None = None  # None for a YOLOv4 network and for a callable
    parameters: int | None = None  # where `summarize` cannot tell
    file_bytes: int | None = None  # of the weights
    batch_size: int | None = None  # the only one that it takes, if so
    preprocessing: Preprocessing | None = None  # None for a YOLOv4 network and for a callable
    postprocessing: Postprocessing = field(default_factory=Postprocessing)
    reading: str | None = None  # how an exported file is fed and decoded, and what showed it

    @property
    def is_callable(self) -> bool:
        return self.weights_format == CALLABLE

    @property
    def captions(self) -> list[str]:
        """A name for each class, made up from its number if it has none."""
        return list(self.class_names or (f"class {label}" for label in range(self.classes)))


def wanted_labels(settings: Settings, model: ModelInfo) -> tuple[int, ...] | None:
    """Returns the labels that `inference.classes` names, or None for all."""
    names = display_names(model.class_names, model.classes) or model.captions
    return places_of(settings.inference.classes, names, "model")


class Form(Flag):
    """A form in which a model can hand its network to a runtime."""

    NETWORK = auto()  # a YOLOv4 network, which can be traced, fused and compiled
    MODULE = auto()  # any other torch module, which may branch on its data
    GRAPH = auto()  # an ONNX graph
    TFLITE = auto()  # a TFLite flatbuffer
    IR = auto()  # OpenVINO's intermediate representation
    FUNCTION = auto()  # a whole detector, with its own preprocessing and NMS


class Model(ABC):
    """What a model's files hold. Opening one is cheap: its network is made only on demand.

    A subclass overrides the method of each form in `forms`.

    Attributes:
        settings: Those that open it again, with what the model settles, such as the input size.
        precisions: Those that it can be computed in, where the model limits them.
        stored_precision: That of a network which is stored in one, whatever computes it.
        tuned: The runtime and the precision that its file asks for, on a CPU.
    """

    forms: ClassVar[Form]
    precisions: ClassVar[tuple[str, ...] | None] = None
    settings: Settings
    info: ModelInfo
    preprocessor: Preprocessor
    stored_precision: str | None = None
    tuned: Tuned | None = None

    @abstractmethod
    def decoder(self, thresholds: Thresholds) -> Decoder:
        """Makes the decoder of the network's outputs."""

    def network(self) -> "Network":
        """Builds the YOLOv4 network with its weights. The caller may change it."""
        raise NotImplementedError

    def module(self) -> "nn.Module":
        """Builds a module from float (batch, channels, height, width) to a list of tensors."""
        raise NotImplementedError

    def graph(self, precision: str, *, explicit_mish: bool = False) -> "OnnxGraph":
        """Returns the ONNX graph. The arguments apply only to one that is made from a network.

        Args:
            precision: The one that its weights are to be stored in.
            explicit_mish: Write Mish as simpler operators, for a runtime whose own is slow.
        """
        raise NotImplementedError

    def function(self) -> Callable[[Image], Any]:
        """Returns the function from an image to its detections."""
        raise NotImplementedError

    def require_reading(self) -> None:  # noqa: B027
        """Refuses a file of which it is not known how to feed it, or how to decode its outputs."""

    def conv_fraction(self) -> float:
        """Estimates the fraction of the network's work that is in convolutions."""
        return 1.0

    def on_runtime(self, name: str) -> Self:
        """Returns a copy whose settings name the runtime that was chosen for it."""
        return self.with_settings({"system.runtime": name})

    def with_settings(self, values: Mapping[str, Any]) -> Self:
        """Returns a copy with other values for keys that opening the model did not read."""
        changed = copy.copy(self)
        changed.settings = self.settings.changed(values)
        return changed

    def usage(self, command: str, typed: Mapping[str, Typed]) -> Usage:
        """Describes a command on this model, for `refuse_idle`."""
        return Usage(command, typed, self.settings, self.info.postprocessing)

    @cached_property
    def calibration(self) -> "Calibration | None":
        """The images that it is quantised on, or None unless int8 is asked for."""
        if self.settings.model.precision != "int8":
            return None
        from detection.models.calibration import build_calibration

        return build_calibration(self.settings, self.preprocessor)
