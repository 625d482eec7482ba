"""From the model that the user named to the one that is trained, with its starting weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from detection.builder.network import (
    blank_network,
    build_skeleton,
    input_size,
    ways_to_real_weights,
)
from detection.builder.setup import Setup
from detection.checkpoints import darknet
from detection.checkpoints.checkpoint import Checkpoint
from detection.class_names import coco_names, name_key
from detection.config.merging import Settings
from detection.errors import counted, notify
from detection.models.darknet.cfg import parse_sections
from detection.models.darknet.rewriting import Anchors, with_heads
from detection.models.network import Network
from detection.training import starting


def with_classes(
    setup: Setup, count: int, names: Sequence[str], anchors: Anchors | None = None
) -> Setup:
    """Returns the same setup with heads for other classes or anchors."""
    heads = build_skeleton(setup).heads
    anchors = anchors or [head.anchors for head in heads]
    settings: Settings = {"model.n_classes": count, "model.class_names": list(names)}
    settings["model.class_name_path"] = ""
    if setup.darknet_cfg:
        text = with_heads(setup.darknet_cfg, count, anchors)
        sections = parse_sections(text, setup.darknet_sections[0].source)
        setup = replace(setup, darknet_cfg=text, darknet_sections=sections)
    else:
        for head, head_anchors in zip(heads, anchors, strict=True):
            level = f"model.anchors.p{head.stride.bit_length() - 1}"
            settings[f"{level}width"], settings[f"{level}height"] = map(
                list, zip(*head_anchors, strict=True)
            )
    return setup.with_settings(settings)


class Start(NamedTuple):
    network: Network
    origin: str  # in words
    knows_classes: bool = False  # so that it can be scored as it is


def starting_network(start: Setup, target: Setup, images: Tensor | Callable[[], Tensor]) -> Start:
    """Builds the network to train, with its initial weights.

    `images` is a small input batch, used to re-estimate batch norms that a checkpoint has fused.
    If it is a function, it is called only then.
    """
    network = blank_network(target)
    starting.initialize(network, input_size(target.config), target.config.system.seed)
    if (checkpoint := start.checkpoint) is None:
        if start.darknet_cfg:
            ways = ways_to_real_weights(start.config.model)
            notify(f"Training from scratch takes many images. To fine-tune, {ways}.")
        return Start(network, "from scratch")
    origin = f"from {checkpoint.path.name}"
    if checkpoint.format == "darknet":
        values = darknet.stored_values(checkpoint.path)
        totals = darknet.values_through_each_unit(build_skeleton(start), checkpoint.path)
        if values in totals[:-1]:
            blocks = totals.index(int(values)) + 1
            darknet.load_darknet_weights(network, checkpoint.path, blocks)
            return Start(network, f"{origin}, for the first {blocks} of {len(totals)} convolutions")
        start = _with_classes_of_file(start, checkpoint, values - totals[-1])

    source = blank_network(start)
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


def _with_classes_of_file(setup: Setup, checkpoint: Checkpoint, surplus: float) -> Setup:
    """Infers the class count of a weights file, which often differs from that of an edited cfg."""
    classes = setup.config.model.n_classes
    totals = [
        darknet.values_through_each_unit(build_skeleton(variant), checkpoint.path)[-1]
        for variant in (setup, with_classes(setup, classes + 1, []))
    ]
    stored = classes + surplus / (totals[1] - totals[0])
    is_other = stored != classes and stored.is_integer() and 1 <= stored <= 100_000
    return with_classes(setup, int(stored), []) if is_other else setup


def _old_classes(start: Setup, target: Setup) -> list[int | None]:
    old, new = start.config.model, target.config.model
    names = old.class_names or (coco_names() if old.n_classes == len(coco_names()) else [])
    key = name_key(names, names)
    numbers = {key(name): number for number, name in enumerate(names)}
    by_name = [numbers.get(key(name)) for name in target.captions]
    is_by_order = not old.class_names and old.n_classes == new.n_classes
    return list(range(new.n_classes)) if is_by_order and set(by_name) == {None} else by_name
