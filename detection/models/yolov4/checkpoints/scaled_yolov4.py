"""Making a checkpoint of a model that was read from a file, if it is a Scaled-YOLOv4."""

from functools import partial
from pathlib import Path
from typing import Any

from detection.data.class_names import names_in_order
from detection.models.weights.torch_file import StoredModel
from detection.models.yolov4.checkpoints import scaled_yolov4_architecture as architecture
from detection.models.yolov4.checkpoints.checkpoint import Checkpoint
from detection.models.yolov4.checkpoints.darknet_port import (
    darknet_port_checkpoint,
    is_darknet_port,
)
from detection.models.yolov4.checkpoints.scaled_yolov4_weights import Numbering, load_tensors
from detection.utils.errors import InputError, notify

_FAMILY_CONFIGS = {6: "yolov4_p6.yaml", 7: "yolov4_p7.yaml"}  # by the number of stages
_OTHER_FAMILIES = {
    "YOLOv8 or a later Ultralytics model": {"C2f", "C3k2", "DFL"},
    "YOLOv7 or YOLOR": {"SPPCSPC", "IDetect", "ImplicitA", "RepConv"},
    "YOLOv5": {"Focus", "C3", "SPPF"},
}


def scaled_yolov4_checkpoint(path: Path, model: StoredModel) -> Checkpoint:
    tensors = {_unwrapped(name): tensor for name, tensor in model.tensors.items()}
    modules = {_unwrapped(name): module for name, module in model.modules.items()}
    if is_darknet_port(tensors):
        return darknet_port_checkpoint(path, tensors)
    layers = Numbering.of(tensors)
    if layers is None:
        raise InputError(
            f"{path} is a checkpoint of another family ({_family(model)}), not of Scaled-YOLOv4 "
            "(CSP, P5, P6, P7). Give such a checkpoint, or Darknet weights with their cfg. Any "
            "other detector can be measured from Python, with Detector.from_callable."
        )
    settings = architecture.settings_from_tensors(path, tensors, layers)
    if modules:
        settings |= architecture.settings_from_modules(path, modules, layers)
    settings |= _class_names(path, model.class_names, settings["model.n_classes"])
    family = "yolov4_csp.yaml" if settings["model.plain_first_stage"] else "yolov4_p5.yaml"
    return Checkpoint(
        path,
        "scaled-yolov4",
        partial(load_tensors, path=path, tensors=tensors, layers=layers),
        settings,
        family_config=_FAMILY_CONFIGS.get(layers.stages, family),
    )


def _unwrapped(name: str) -> str:
    """Without what DataParallel and torch.compile put in front."""
    return name.removeprefix("_orig_mod.").removeprefix("module.").removeprefix("_orig_mod.")


def _class_names(path: Path, stored: Any, classes: int) -> dict[str, Any]:
    names = names_in_order(stored)
    if names and len(names) == classes and all(type(name) in (str, int) for name in names):
        return {"model.class_names": names}
    if stored is not None:
        notify(f"The class names in {path} do not fit its {classes} classes, and are not used.")
    return {}


def _family(model: StoredModel) -> str:
    classes = {module.name for module in model.modules.values()}
    for family, marks in _OTHER_FAMILIES.items():
        if classes & marks:
            return family
    by_tensor = {
        ".dfl.": "YOLOv8 or a later Ultralytics model",
        "head.classification_head.": "torchvision's SSD, SSDlite, RetinaNet or FCOS",
        "roi_heads.": "an R-CNN of torchvision or Detectron2",
        ".implicit": "YOLOv7 or YOLOR",
        ".anchor": "YOLOv5, or another YOLO of its kind",
    }
    found = (
        family for mark, family in by_tensor.items() if any(mark in name for name in model.tensors)
    )
    return next(found, "unknown")
