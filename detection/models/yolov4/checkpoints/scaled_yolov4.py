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
from detection.utils.arrays import as_tensor
from detection.utils.errors import InputError, notify

_FAMILY_CONFIGS = {6: "yolov4_p6.yaml", 7: "yolov4_p7.yaml"}  # by the number of stages


def scaled_yolov4_checkpoint(path: Path, model: StoredModel) -> Checkpoint:
    tensors = {_unwrapped(name): as_tensor(tensor) for name, tensor in model.tensors.items()}
    modules = {_unwrapped(name): module for name, module in model.modules.items()}
    if is_darknet_port(tensors):
        return darknet_port_checkpoint(path, tensors)
    layers = Numbering.of(tensors)
    if layers is None:
        raise InputError(f"{path} {_what_it_is(model)}")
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


def _what_it_is(model: StoredModel) -> str:
    """Names the family of a file that is no Scaled-YOLOv4, and what to give in its place."""
    export = "Export it to ONNX with the code that trained it."
    only_weights = "holds only the weights of {}, without the network. {}"
    whole = "Give the checkpoint that its training wrote, such as best.pt."
    by_tensor = {
        ".dfl.": only_weights.format("YOLOv8 or a later Ultralytics model", whole),
        ".one2one_": only_weights.format("YOLO26", whole),
        "head.classification_head.": only_weights.format(
            "torchvision's SSD, SSDlite, RetinaNet or FCOS", "Add --model torchvision:NAME."
        ),
        "roi_heads.": only_weights.format(
            "an R-CNN", f"For torchvision's, add --model torchvision:NAME. Otherwise: {export}"
        ),
        ".implicit": f"is a checkpoint of YOLOv7 or YOLOR. {export}",
        ".anchor": only_weights.format("YOLOv5, or another YOLO of its kind", whole),
    }
    found = (what for mark, what in by_tensor.items() if any(mark in x for x in model.tensors))
    return next(found, f"is a checkpoint of an unknown family. {export}")
