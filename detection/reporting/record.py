"""The record of a run: every figure, with how it was obtained. It is stored as result.json."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from detection.benchmark.statistics import Latency
from detection.evaluation.metrics import Accuracy
from detection.reporting.environment import describe_environment
from detection.runtimes.protocol import RuntimeInfo
from detection.structures import Size


@dataclass(frozen=True)
class ModelRecord:
    name: str
    weights: str | None  # None for seeded weights
    weights_format: str
    weights_sha256: str | None
    parameters: int  # before fusion
    gflop: float  # per image at the input size
    classes: int
    fused: bool


@dataclass(frozen=True)
class DataRecord:
    format: str
    source: str
    images: int
    total_images: int
    subset: bool
    class_matching: str | None  # None if detections.json has the model's classes as category ids
    unscored_categories: list[str]  # those with objects but without a class in the model


@dataclass(frozen=True)
class ProtocolRecord:
    mode: str  # "accuracy" or "benchmark"
    image_size: Size
    resize: str
    batch_size: int
    obj_threshold: float
    class_conf_threshold: float
    iou_threshold: float
    pre_nms_topk_k: int | None
    nms_max_detections: int
    warmup_batches: int
    evaluator: str | None


@dataclass(frozen=True, kw_only=True)
class Record:
    schema: int = 1
    created: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    accuracy: Accuracy | None
    accuracy_note: str | None  # why accuracy is None
    latency_ms: dict[str, Latency]
    batch_sizes: list[int]  # of each latency sample
    images_per_second: float
    startup_seconds: dict[str, float]
    peak_memory_mb: float | None
    runtime: RuntimeInfo
    model: ModelRecord
    data: DataRecord
    protocol: ProtocolRecord
    environment: dict[str, Any] = field(default_factory=describe_environment)
    notices: list[str]
