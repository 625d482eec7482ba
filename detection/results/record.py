"""The record of a run: every figure, with how it was obtained. It is stored as result.json."""

import os
import platform
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

import cv2
import psutil

from detection._version import __version__
from detection.benchmark.conditions import Conditions
from detection.benchmark.energy import Energy
from detection.benchmark.loadgen_log import ScenarioResult
from detection.benchmark.statistics import Latency, RankFigures
from detection.config.settings import Settings
from detection.data.dataset import Dataset, Finding, Reference
from detection.evaluation.metrics import Accuracy, Agreement
from detection.models.model import CALLABLE, ModelInfo
from detection.processing.preprocessing import Preprocessing
from detection.runtimes.protocol import RuntimeInfo
from detection.structures import Size, Tiling
from detection.utils.machine import instruction_sets, processor_name, usable_cores

_OPTIONAL = (
    "onnx",
    "onnxruntime",
    "openvino",
    "nncf",
    "transformers",
    "ai_edge_litert",
)  # if loaded


def _is_there(package: str) -> bool:
    return any(metadata.distributions(name=package))


def describe_environment() -> dict[str, Any]:
    """Describes the processor, the system and the libraries."""
    libraries = ("torch", "torchvision", "numpy", "pillow", "hotcoco", "pycocotools")
    loadgen = ["mlcommons-loadgen"] * ("mlperf_loadgen" in sys.modules)
    return {
        "cpu": processor_name(),
        "logical_cores": os.cpu_count(),
        "usable_cores": usable_cores(),
        "instruction_sets": instruction_sets(),
        "memory_mb": psutil.virtual_memory().total // 2**20,
        "system": platform.platform(),
        "python": platform.python_version(),
        "versions": {
            "yolometer": __version__,
            "opencv": cv2.__version__,
            **{name: metadata.version(name) for name in libraries if _is_there(name)},
            **{name: module.__version__ for name in _OPTIONAL if (module := sys.modules.get(name))},
            **{name: metadata.version(name) for name in loadgen},
        },
    }


@dataclass(frozen=True)
class ModelRecord:
    """The model that was measured."""

    name: str
    weights: str | None  # None for random weights, and for a callable
    weights_format: str
    weights_sha256: str | None
    parameters: int | None  # before fusion. None where the model is opaque
    gflop: float | None  # per image at the input size
    classes: int
    fused: bool
    family: str | None = None  # of an ONNX file or a library's model
    file_bytes: int | None = None  # of the weights, with any external data
    reading: str | None = None  # of an exported file, and what showed it

    @classmethod
    def of(cls, model: ModelInfo, settings: Settings) -> "ModelRecord":
        layers = model.summarize(settings.model.input_size) if model.summarize else ()
        return cls(
            name=model.name,
            weights=model.weights,
            weights_format=model.weights_format,
            weights_sha256=model.weights_sha256,
            parameters=model.parameters or sum(layer.parameters for layer in layers) or None,
            gflop=sum(layer.flops for layer in layers) / 1e9 if layers else None,
            classes=model.classes,
            fused=model.fused,
            family=model.family,
            file_bytes=model.file_bytes,
            reading=model.reading,
        )


@dataclass(frozen=True)
class ResultsRecord:
    """The detections that `score` was given."""

    path: str | None  # None if they came from memory
    sha256: str
    detections: int


@dataclass(frozen=True)
class DataRecord:
    """The images that were run or scored."""

    format: str
    source: str
    split: str
    layout: str
    images: int
    total_images: int
    subset: bool
    annotations_sha256: str  # of what was read, whatever the format
    images_sha256: str | None  # of the files' own SHA-256s; None if no file was opened
    class_matching: str | None  # None if detections.json has the model's classes as category ids
    unscored_categories: list[str]  # those with objects but without a class in the model
    findings: list[Finding]
    skipped_images: dict[str, str]  # from a name to its fault; scored as no detections
    # For a dataset without class names: the annotations' digest without those of the model.
    objects_sha256: str | None = None
    training_split: bool = False  # a model that learnt these images scores better on them
    corruption: str | None = None  # that the images were measured under, such as dark:3
    reference: Reference | None = None  # the model whose detections stood for labels

    @property
    def name(self) -> str:
        """What summaries call the data."""
        name = f"the training split of {self.source}" if self.training_split else self.source
        name = f"generated scenes, {self.source}" if self.format == "generated" else name
        return name + self.under_corruption

    @property
    def under_corruption(self) -> str:
        return f" under {self.corruption}" if self.corruption else ""

    @property
    def measure(self) -> str:
        """What a heading calls the metrics."""
        return "Agreement" if self.reference else "Accuracy"

    @property
    def ap_name(self) -> str:
        """What AP is called, with whatever keeps it from being the accuracy on such images."""
        name = "Agreement AP" if self.reference else "AP"
        return name + " on the training split" * self.training_split + self.under_corruption

    @classmethod
    def of(
        cls,
        dataset: Dataset,
        images: int,
        class_matching: str | None,
        unscored: Sequence[str] = (),
        skipped: Mapping[int, str] | None = None,
    ) -> "DataRecord":
        unnamed = None if dataset.names_classes else replace(dataset, categories=())
        return cls(
            format=dataset.format,
            source=dataset.source,
            split=dataset.split,
            layout=dataset.layout,
            images=images,
            total_images=dataset.total_images,
            subset=images < dataset.total_images,
            annotations_sha256=dataset.annotations_digest(),
            images_sha256=dataset.images_digest(),
            objects_sha256=unnamed.annotations_digest() if unnamed else None,
            training_split=dataset.is_training_split,
            corruption=dataset.corruption or None,
            reference=dataset.reference,
            class_matching=class_matching,
            unscored_categories=list(unscored),
            findings=list(dataset.findings),
            skipped_images={
                dataset.samples[i].name: why for i, why in sorted((skipped or {}).items())
            },
        )


@dataclass(frozen=True)
class TilesRecord(Tiling):
    """How images were cut, and into how many tiles, of all levels."""

    per_image: float  # the mean
    most: int


@dataclass(frozen=True)
class ProtocolRecord:
    """How the detections were made and scored. What is not known is None."""

    mode: str  # "accuracy", "agreement", "benchmark" or "score"
    evaluator: str | None
    image_size: Size | None = None
    resize: str | None = None
    batch_size: int | None = None
    obj_threshold: float | None = None
    class_conf_threshold: float | None = None
    iou_threshold: float | None = None
    pre_nms_topk_k: int | None = None
    nms_max_detections: int | None = None
    warmup_batches: int | None = None
    warmup_settled: bool | None = None  # None where it was not watched for that
    nms: str | None = None  # whose NMS applied: "yolometer", "model", or "none" if none is needed
    preprocessing: Preprocessing | None = None  # None for a YOLOv4 network and for a callable
    timed_threshold: float | None = None  # the benchmark's confidence threshold, if it had its own
    tiles: TilesRecord | None = None  # the input size and the limits are then those of a tile

    @property
    def input_size(self) -> str | None:
        """The input size in words, or None where the model resizes images itself."""
        size = self.image_size and str(self.image_size)
        if self.image_size and self.resize == "short-side":
            longest = self.preprocessing and self.preprocessing.long_side
            size = f"short side {min(self.image_size)}" + (f", long {longest}" if longest else "")
        return size

    @property
    def input_and_tiles(self) -> str | None:
        """Like `input_size`, with the size of any tiles."""
        return ", ".join(str(x) for x in (self.input_size, self.tiles) if x) or None


@dataclass(frozen=True, kw_only=True)
class Record:
    """The content of result.json. Its field names are the file's keys."""

    schema: int = 1
    label: str | None = None  # the user's name for the run
    created: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    accuracy: Accuracy | None
    agreement: Agreement | None = None  # with `data.reference`, in place of accuracy
    accuracy_note: str | None = None  # why accuracy is None
    accuracy_from: str | None = None  # the case of a sweep whose detections these are
    latency_ms: dict[str, Latency] | None = None
    latency_note: str | None = None  # why it has no stages
    speed_hint: str | None = None  # a setting that would be faster on this machine
    suggested_tile: int | None = None  # a size of tiles to try, where many objects are tiny
    batch_sizes: list[int] = field(default_factory=list)  # of each latency sample
    images_per_second: float | None = None
    scenario: ScenarioResult | None = None
    ranks: list[RankFigures] = field(default_factory=list)  # empty for one process
    conditions: Conditions | None = None
    energy: list[Energy] | None = None
    startup_seconds: dict[str, float] = field(default_factory=dict)
    peak_memory_mb: float | None
    peak_device_memory_mb: float | None = None
    runtime: RuntimeInfo | None = None
    model: ModelRecord | None = None
    results: ResultsRecord | None = None
    data: DataRecord
    protocol: ProtocolRecord
    environment: dict[str, Any] = field(default_factory=describe_environment)
    fingerprint: dict[str, Any] | None = None  # of the job, without the keys at their defaults
    notices: list[str]
    progress_notices: list[str] = field(
        default_factory=list
    )  # those of them that say what was done

    def __post_init__(self) -> None:
        if isinstance(self.accuracy, Agreement):  # so that it is never stored as accuracy
            note = "it was compared with a reference model, and not with labels"
            for name, value in {
                "agreement": self.accuracy,
                "accuracy": None,
                "accuracy_note": note,
            }.items():
                object.__setattr__(self, name, value)

    @property
    def scores(self) -> Accuracy | None:
        """The accuracy, or else the agreement."""
        return self.accuracy or self.agreement

    @property
    def ap(self) -> float | None:
        """The AP of either."""
        return self.scores.ap if self.scores else None

    @property
    def is_of_callable(self) -> bool:
        return bool(self.runtime and self.runtime.name == CALLABLE)

    @property
    def latency_samples(self) -> dict[str, list[float]]:
        """Each stage's milliseconds per batch."""
        return {stage: latency.samples for stage, latency in (self.latency_ms or {}).items()}

    @property
    def title(self) -> str:
        """The subject, after the label if there is one."""
        return f"{self.label} ({self.subject})" if self.label else self.subject

    @property
    def subject(self) -> str:
        """What was measured, in a few words."""
        return (
            f"{self.model.name}; {self.runtime}"
            if self.model and self.runtime
            else "scored results"
        )
