"""The model that a training starts from, and the network to train with its initial weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from detection.config.keys import STAGE_TABLE_KEYS
from detection.config.merging import ConfigValues, checked, flatten
from detection.config.reading import read_config
from detection.config.settings import Settings
from detection.data.class_names import coco_names, name_key, read_class_names
from detection.models.opening import open_model
from detection.models.yolov4.checkpoints import darknet
from detection.models.yolov4.checkpoints.checkpoint import Checkpoint
from detection.models.yolov4.darknet.cfg import parse_sections
from detection.models.yolov4.darknet.rewriting import Anchors, with_heads
from detection.models.yolov4.model import YoloV4Model, as_yolov4, ways_to_real_weights
from detection.models.yolov4.network import Network
from detection.training import starting
from detection.training.saving import BEST, LAST
from detection.utils.errors import InputError, counted, muted_notices, notify
from detection.utils.files import sha256_of, user_path

_MICRO_BATCH_SIZE = 8
_CLASS_KEYS = ("model.n_classes", "model.class_names", "model.class_name_path")


def open_start(
    config: str | None,
    overrides: Mapping[str, Any],
    resumed: Path | None,
    download: bool,
    origin: str = "The overrides",
) -> YoloV4Model:
    """Opens the model to start from. On a resume that is the last checkpoint, if any."""
    given = checked(overrides, origin)
    if "dataset.limit" in given:
        given.setdefault("training.limit", given["dataset.limit"])
    if "model.micro_batch_size" in given:
        given.setdefault("training.micro_batch_size", given.pop("model.micro_batch_size"))
    classes = {key: given.pop(key) for key in _CLASS_KEYS if key in given}
    names = _names_in(classes)

    if resumed and not (resumed / "config.yaml").is_file():
        raise InputError(
            f"{resumed} holds no training run: it lacks config.yaml. Give --resume the folder of a "
            "training run."
        )
    if resumed and Settings.of(read_config(resumed / "config.yaml")).model.mode != "train":
        raise InputError(f"{resumed} is not a training run. To resume it, leave out `train`.")
    source = resumed / "config.yaml" if resumed and not config else config
    if resumed and (resumed / LAST).is_file():
        if "model.weights" in given:
            _require_same_start(given["model.weights"], resumed)
        with muted_notices():  # of course the checkpoint overrules what it started from
            opened = open_model(source, given | {"model.weights": str(resumed / LAST)}, origin)
    else:
        opened = open_model(source, given, origin, download=download, to_train=True)

    model = as_yolov4(opened)
    wanted = model.settings.model
    is_meant = wanted.mode == "train" or wanted.micro_batch_size > 1
    size = wanted.micro_batch_size if is_meant else _MICRO_BATCH_SIZE
    settled: ConfigValues = {"model.mode": "train"}
    settled["training.micro_batch_size"] = model.settings.training.micro_batch_size or size
    if len(names) == wanted.n_classes and not wanted.class_names:  # a Darknet model's names file
        settled["model.class_names"] = names
    elif names and "training.class_names" not in given:
        settled["training.class_names"] = names
    return model.with_settings(settled)


def _names_in(classes: ConfigValues) -> list[str]:
    if path := classes.get("model.class_name_path"):
        return read_class_names(user_path(path))
    numbered = [f"class {label}" for label in range(classes.get("model.n_classes", 0))]
    return classes.get("model.class_names") or numbered


def as_first_stored(settings: ConfigValues, folder: Path) -> ConfigValues:
    """Puts back the model that the training started from, in place of its last checkpoint."""
    first = flatten([read_config(folder / "config.yaml")])
    keys = (*_CLASS_KEYS, *STAGE_TABLE_KEYS, "model.weights", "model.darknet_cfg")
    return settings | {key: first[key] for key in (*keys, "model.overruling_keys")}


def _require_same_start(weights: str, folder: Path) -> None:
    """Refuses other --weights on a resume, which loads its own checkpoint and would ignore them."""
    first = Settings.of(read_config(folder / "config.yaml")).model.weights
    if weights == first:
        return
    given, *known = (user_path(name) for name in (weights, first, folder / LAST, folder / BEST))
    if given.is_file() and sha256_of(given) in (
        sha256_of(path) for path in known if path.is_file()
    ):
        return
    raise InputError(
        f"{folder} was not started from the weights {weights}. To resume it, leave out --weights. "
        "To train from those weights, leave out --resume."
    )


def with_classes(
    model: YoloV4Model, count: int, names: Sequence[str], anchors: Anchors | None = None
) -> YoloV4Model:
    """Returns the same model with heads for other classes or anchors."""
    heads = model.skeleton.heads
    anchors = anchors or [head.anchors for head in heads]
    values: ConfigValues = {"model.n_classes": count, "model.class_names": list(names)}
    values["model.class_name_path"] = ""
    if model.darknet_cfg:
        text = with_heads(model.darknet_cfg, count, anchors)
        sections = parse_sections(text, model.darknet_sections[0].source)
        model = replace(model, darknet_cfg=text, darknet_sections=sections)
    else:
        for head, head_anchors in zip(heads, anchors, strict=True):
            level = f"model.anchors.p{head.stride.bit_length() - 1}"
            values[f"{level}width"], values[f"{level}height"] = map(
                list, zip(*head_anchors, strict=True)
            )
    return model.with_settings(values)


class Start(NamedTuple):
    network: Network
    origin: str  # in words
    knows_classes: bool = False  # so that it can be scored as it is


def starting_network(
    start: YoloV4Model, target: YoloV4Model, images: Tensor | Callable[[], Tensor]
) -> Start:
    """Builds the network to train, with its initial weights.

    `images` is a small input batch, used to re-estimate batch norms that a checkpoint has fused.
    If it is a function, it is called only then.
    """
    network = target.blank_network()
    starting.initialize(network, target.settings.model.input_size, target.settings.system.seed)
    if (checkpoint := start.checkpoint) is None:
        if start.darknet_cfg:
            ways = ways_to_real_weights(start.settings.model)
            notify(f"Training from scratch takes many images. To fine-tune, {ways}.")
        return Start(network, "from scratch")
    origin = f"from {checkpoint.path.name}"
    if checkpoint.format == "darknet":
        values = darknet.stored_values(checkpoint.path)
        totals = darknet.values_through_each_unit(start.skeleton, checkpoint.path)
        if values in totals[:-1]:
            blocks = totals.index(int(values)) + 1
            darknet.load_darknet_weights(network, checkpoint.path, blocks)
            return Start(network, f"{origin}, for the first {blocks} of {len(totals)} convolutions")
        start = _with_classes_of_file(start, checkpoint, values - totals[-1])

    source = start.blank_network()
    checkpoint.load_into(source)
    old_classes = _old_classes(start, target)
    starting.take_over(network, source, old_classes)
    if unfolded := starting.unfolded_units(network, source):
        starting.settle_norms(network, unfolded, images() if callable(images) else images)
        notify(
            f"{checkpoint.path} has its batch norms fused into the convolutions, so they are "
            "re-estimated from a few training images. An unfused checkpoint is a better starting "
            "point."
        )
    if old_classes != list(range(source.classes)):
        kept = sum(old_class is not None for old_class in old_classes)
        classes = counted(network.classes, "class", "classes")
        origin += f"; rebuilt the heads for {classes}, and kept the trained weights of "
        origin += counted(kept, "class", "classes") if kept else "none"
    return Start(network, origin, None not in old_classes)


def _with_classes_of_file(
    model: YoloV4Model, checkpoint: Checkpoint, surplus: float
) -> YoloV4Model:
    """Infers the class count of a weights file, which often differs from that of an edited cfg."""
    classes = model.settings.model.n_classes
    totals = [
        darknet.values_through_each_unit(variant.skeleton, checkpoint.path)[-1]
        for variant in (model, with_classes(model, classes + 1, []))
    ]
    stored = classes + surplus / (totals[1] - totals[0])
    is_other = stored != classes and stored.is_integer() and 1 <= stored <= 100_000
    return with_classes(model, int(stored), []) if is_other else model


def _old_classes(start: YoloV4Model, target: YoloV4Model) -> list[int | None]:
    old, new = start.settings.model, target.settings.model
    names = old.class_names or (coco_names() if old.n_classes == len(coco_names()) else [])
    key = name_key(names, names)
    numbers = {key(name): number for number, name in enumerate(names)}
    by_name = [numbers.get(key(name)) for name in target.settings.model.captions]
    is_by_order = not old.class_names and old.n_classes == new.n_classes
    return list(range(new.n_classes)) if is_by_order and set(by_name) == {None} else by_name
