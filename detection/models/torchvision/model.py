"""A detector of torchvision, with its published weights, the user's, or random ones."""

import hashlib
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torchvision import models
from torchvision.ops import FrozenBatchNorm2d

from detection.config.options import SEEDED
from detection.config.settings import Settings
from detection.data.class_names import UNUSED, by_coco_ids
from detection.data.images import size_of, with_channels
from detection.models.construction import on_meta_device, with_own_generator
from detection.models.labels import fitted_classes
from detection.models.library_input import LibraryInput
from detection.models.model import Decoder, Form, Model, ModelInfo
from detection.models.torchvision.network import (
    UNUSED_HEADS,
    DetectionTable,
    box_selector,
    build_detector,
    classes_in,
)
from detection.models.weights.state_dict import damaged_tensor, read_state_dict
from detection.processing.layouts import Field, Layout, LayoutDecoder
from detection.processing.nms import Thresholds
from detection.processing.preprocessing import Placement, Preprocessing, with_short_side
from detection.structures import Detections, Image, Postprocessing, Size
from detection.utils.errors import InputError, counted, listing, notify, suggestion
from detection.utils.files import sha256_of, user_path
from detection.utils.locations import download_folder, usual_places
from detection.utils.transfer import Remote, download

_TABLE = Layout(
    image=Field(0, 0), boxes=Field(0, 1), scores=Field(0, 5), labels=Field(0, 6),
    has_batch_axis=False, nms="model",
)  # fmt: skip
# torchvision sets their batch norms' epsilon to 0 when it loads their published weights.
_WITHOUT_EPSILON = tuple(
    f"{kind}_resnet50_fpn" for kind in ("fasterrcnn", "keypointrcnn", "maskrcnn", "retinanet")
)


def has_digest_of(url: str, sha256: str) -> bool:
    """Tells a published file by the start of its SHA-256, with which its name ends."""
    return sha256.startswith(Path(url).stem.rpartition("-")[2])


def find_published(url: str, may_download: bool) -> Path | None:
    """Looks in weights/ and in torchvision's own cache, and only then downloads the file."""

    def check(path: Path) -> None:
        if not has_digest_of(url, sha256_of(path)):
            raise InputError(
                f"{path} is not the published {name}: its SHA-256 differs. Delete it if it is "
                "still there, and run again with --download."
            )

    name = Path(url).name
    places = [*usual_places("weights", name), Path(torch.hub.get_dir(), "checkpoints", name)]
    if found := next((path for path in places if path.is_file()), None):
        check(found)
    elif may_download:
        found = download_folder() / "weights" / name
        notify(f"Downloading {url} to {found.parent}.")
        download(Remote(url), found, check)
    return found


class TorchvisionModel(Model):
    """One of `torchvision.models.detection`. Opening it only inspects its weights."""

    forms = Form.MODULE
    # Anchors take the features' type, and in BF16 large ones would be several pixels out.
    precisions = ("single", "half")

    def __init__(self, settings: Settings, download: bool) -> None:
        name = settings.model.source.removeprefix("torchvision:")
        if name not in (known := models.list_models(models.detection)):
            raise InputError(
                f"torchvision has no detector {name}.{suggestion(name, known)} It has "
                f"{', '.join(known)}."
            )
        published = models.get_model_weights(name).DEFAULT
        path = _find_weights(name, published.url, settings.model.weights, download)
        tensors, digest = (_read_tensors(path), sha256_of(path)) if path else ({}, None)
        count = classes_in(name, tensors)
        if path and not count:
            raise InputError(
                f"{path} does not contain the classification head of {name}. Check the name after "
                "--model."
            )
        is_published = bool(digest and has_digest_of(published.url, digest))
        has_published_names = is_published or not (path or "model.n_classes" in settings.given)
        model_names = [UNUSED, *published.meta["categories"][1:]] if has_published_names else None
        classes, names = _fitted_classes(settings, model_names, count)
        # SSDlite runs its backbone while it is built, which is slower without values.
        with with_own_generator(), nullcontext() if "ssdlite" in name else on_meta_device():
            skeleton = build_detector(name, classes, tensors)
        if name.startswith(("maskrcnn", "keypointrcnn")):
            notify(
                f"Only the boxes of {name} are scored. Its {name.partition('rcnn')[0]} head is not "
                "run, so the latency and the parameter count do not include it."
            )
        chosen = _chosen_input(skeleton.transform, settings, name)
        settled = {"model.weights": str(path or SEEDED)}
        if "inference.iou_threshold" not in settings.given:
            settled["inference.iou_threshold"] = box_selector(skeleton).nms_thresh
        self.settings = settings.changed(chosen.values | settled)
        limits = Thresholds.of(self.settings)
        if settings.inference.nms_max_detections == "auto":  # the decoder cuts where the job says
            limits = replace(limits, max_detections=10_000)
        self.preprocessor = _Transform(chosen.preprocessing, chosen.size)
        self._path, self._limits, self._is_published = path, limits, is_published
        self.info = ModelInfo(
            name=name,
            classes=classes,
            class_names=names,
            weights_format="torchvision" if path else SEEDED,
            is_trained=path is not None,
            weights=str(path) if path else None,
            weights_sha256=digest,
            cfg_sha256=hashlib.sha256(name.encode()).hexdigest(),
            family="torchvision",
            parameters=sum(parameter.numel() for parameter in skeleton.parameters()),
            file_bytes=path.stat().st_size if path else None,
            preprocessing=chosen.preprocessing,
            postprocessing=Postprocessing(
                "model", False, limits.score, limits.iou, limits.max_detections
            ),
        )

    def decoder(self, thresholds: Thresholds) -> Decoder:
        return _Decoder(_TABLE, self.info.classes, thresholds, in_model=self._limits)

    def module(self) -> nn.Module:
        model = _load(self.info.name, self.info.classes, self._path, self.settings.system.seed)
        if self._is_published and self.info.name in _WITHOUT_EPSILON:
            for norm in model.modules():
                if isinstance(norm, FrozenBatchNorm2d):
                    norm.eps = 0.0
        return DetectionTable(model, self._limits)


open_model = TorchvisionModel


def _find_weights(name: str, url: str, named: str, download: bool) -> Path | None:
    if named:
        return None if named == SEEDED else user_path(named).absolute()
    if not (found := find_published(url, download)):
        notify(
            f"{name} has random weights, so only its speed can be measured. Add --download for the "
            "published weights, or pass your own as --weights."
        )
    return found and found.absolute()


def _read_tensors(path: Path) -> dict[str, Tensor]:
    """Reads what the boxes need, without a wrapper's prefix such as `module.`."""
    stored = read_state_dict(path)
    prefix = next((key.partition("backbone.")[0] for key in stored if "backbone." in key), "")
    tensors = {key.removeprefix(prefix): value for key, value in stored.items()}
    return {key: value for key, value in tensors.items() if not key.startswith(UNUSED_HEADS)}


def _fitted_classes(
    settings: Settings, model_names: list[str] | None, count: int | None
) -> tuple[int, tuple[str, ...] | None]:
    classes, names = fitted_classes(settings, model_names, count, "first")
    if names or classes == len(by_coco_ids()):
        return classes, names
    # Without names, a dataset's first class would be matched to the background.
    if count:
        notify(
            f"The weights do not name their {classes} labels, so label 0 is assumed to be the "
            "background. Give the names with --class-name-path."
        )
    return classes, (UNUSED, *(f"class {label}" for label in range(1, classes)))


def _chosen_input(transform: Any, settings: Settings, name: str) -> LibraryInput:
    fixed, short = transform.fixed_size, transform.min_size[-1]
    how = Preprocessing(
        resize="stretch" if fixed else "short-side",
        mean=tuple(transform.image_mean),
        std=tuple(transform.image_std),
        long_side=0 if fixed else transform.max_size,
        rounding="down",
    )
    defaults = LibraryInput(how, Size(*fixed or (short, short)))
    chosen = defaults.overruled_by(settings, name, ("bilinear",))
    if fixed and chosen.size != defaults.size:
        raise InputError(f"The anchors of {name} only fit {defaults.size}. Leave out --image-size.")
    return chosen


def _load(name: str, classes: int, path: Path | None, seed: int) -> nn.Module:
    tensors = _read_tensors(path) if path else {}
    with with_own_generator(seed):
        model = build_detector(name, classes, tensors)
    if not path:
        return model
    if damaged := [key for key, value in tensors.items() if not value.isfinite().all()]:
        raise damaged_tensor(path, listing(damaged, 4))
    try:
        model.load_state_dict(tensors)  # which also takes the names of older releases
    except RuntimeError as error:
        faults = [line.strip()[:160] for line in str(error).splitlines()[1:3]]
        raise InputError(
            f"{path} does not fit {name} ({' ... '.join(faults)} ...). Check the name after "
            "--model. For a changed architecture, use Detector.from_callable."
        ) from None
    return model


@dataclass(frozen=True)
class _Transform:
    """Normalises and resizes with the arithmetic of torchvision's GeneralizedRCNNTransform."""

    preprocessing: Preprocessing
    size: Size

    @property
    def mode(self) -> str:
        return self.preprocessing.resize

    def place(self, original: Size) -> Placement:
        resized = self.size
        if self.mode == "short-side":
            resized = with_short_side(original, self.size.width, self.preprocessing)
        return Placement(original, resized, resized)

    def __call__(self, image: Image) -> tuple[NDArray[np.float32], Placement]:
        how, placement = self.preprocessing, self.place(size_of(image))
        planes = with_channels(image, 3).transpose(2, 0, 1)
        pixels = (planes[::-1] if how.channel_order == "bgr" else planes).astype(np.float32, "C")
        mean, std = np.array([how.mean, how.std], np.float32)[..., None, None]
        normalised = torch.from_numpy((pixels * np.float32(how.scale) - mean) / std)
        size = placement.resized[::-1]
        resized = nn.functional.interpolate(normalised[None], size, mode="bilinear")
        return resized[0].numpy(), placement


@dataclass
class _Decoder(LayoutDecoder):
    """Applies thresholds that are stricter than those in the model, and refuses looser ones."""

    in_model: Thresholds

    def __call__(self, outputs: Sequence[Any], placements: Sequence[Placement]) -> list[Detections]:
        wanted, applied = self.thresholds, self.in_model
        is_looser = wanted.score < applied.score or wanted.iou > applied.iou
        if is_looser or wanted.max_detections > applied.max_detections:
            raise InputError(
                "This model was loaded to keep at most "
                f"{counted(applied.max_detections, 'detection')} above a confidence threshold of "
                f"{applied.score:g}, with NMS at IoU {applied.iou:g}, and cannot return more. Pass "
                "looser thresholds to Detector.load, or set inference.class_conf_threshold and "
                "inference.iou_threshold."
            )
        layout = replace(self.layout, nms="yolometer") if wanted.iou < applied.iou else self.layout
        return LayoutDecoder(layout, self.classes, wanted, labels=self.labels)(outputs, placements)
