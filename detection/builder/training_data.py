"""From a resolved config to the images to train and to validate on, and the classes to learn."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from yacs.config import CfgNode

from detection.builder.dataset import build_dataset, label_options, open_inventory
from detection.builder.setup import captions_of
from detection.class_names import name_key
from detection.config.merging import Settings
from detection.config.options import GENERATED
from detection.config.values import pairs_as_map
from detection.data.checking import check_dataset
from detection.data.copies import without_copies
from detection.data.dataset import Dataset, seeded_sample
from detection.data.deep_images import on_one_range
from detection.data.formats.layouts import open_dataset
from detection.data.formats.splits import NoSplitError, split_to_name
from detection.data.inventory import Entry, Inventory
from detection.data.scenes import generated_scenes
from detection.errors import InputError, counted, muted_notices, notify
from detection.locations import usual_places

_HELD_OUT = 0.1
_SCENE_SEEDS = 2**31  # beyond any system.seed, so that no scored scene is ever trained on


@dataclass(frozen=True)
class TrainingData:
    training: Dataset
    validation: Dataset
    settings: Settings  # with these, the config finds the same images from anywhere


def build_training_data(config: CfgNode, download: bool, *, is_resumed: bool) -> TrainingData:
    """Reads the two sets, so that no image is in both."""
    wanted, seed = config.training, config.system.seed
    names = wanted.class_names or captions_of(config)
    if not config.dataset.path and wanted.data:
        raise InputError("--train-data needs --data too, with the images to validate on.")
    if (wanted.data or config.dataset.path) == GENERATED:
        scenes = generated_scenes(
            min(wanted.limit or wanted.scenes, wanted.scenes), _SCENE_SEEDS + seed
        )
        return TrainingData(scenes, build_dataset(config, class_names=names), {})

    def checked(inventory: Inventory, entries: Sequence[Entry]) -> Dataset:
        dataset = check_dataset(
            inventory,
            entries,
            class_names=names,
            skip_bad=config.dataset.skip_bad,
            pixel_range=config.dataset.pixel_range,
        )
        return _named(dataset, config)

    settings: Settings = {}
    entries: Sequence[Entry] = ()
    if inventory := _training_split(config):
        split = split_to_name(inventory.source, inventory.split)
        settings = {"training.data": inventory.source, "training.split": split}
        validation = _named(build_dataset(config, class_names=names, download=download), config)
        entries = without_copies(
            inventory.entries, filter(None, (x.path for x in validation.samples))
        )
    # Where the splits are mostly the same images, too few would be left to learn from.
    is_one_set = inventory is not None and 2 * len(entries) < len(inventory.entries)
    is_learnt = is_one_set and is_resumed  # it is too late to hold any out
    if inventory and is_learnt:
        entries = inventory.entries
    elif inventory is None or is_one_set:
        whole, held = _holding_out(config, download)
        settings["dataset.limit"], validation = len(held), checked(whole, held)
        inventory, held_ids = inventory or whole, set() if inventory else {x.id for x in held}
        others = [entry for entry in inventory.entries if entry.id not in held_ids]
        entries = without_copies(others, (entry.path for entry in held))
    elif shared := len(inventory.entries) - len(entries):
        notify(f"Left out {counted(shared, 'training image')} that the validation set has too.")
    if not entries:
        raise InputError(
            "Every training image is a validation image too. Give other images with --train-data."
        )
    training = checked(inventory, seeded_sample(entries, wanted.limit or len(entries), seed))
    training, validation = on_one_range(training, validation)
    if training.pixel_range:
        settings["dataset.pixel_range"] = list(training.pixel_range)
    return TrainingData(training, replace(validation, is_training_split=is_learnt), settings)


def _named(dataset: Dataset, config: CfgNode) -> Dataset:
    """The user's list of the classes to learn names the labels' numbers."""
    return replace(dataset, names_classes=True) if config.training.class_names else dataset


def _training_split(config: CfgNode) -> Inventory | None:
    """Opens the training split, or returns None if the dataset has only the validation split."""
    wanted, dataset, options = config.training, config.dataset, label_options(config)
    usual = [place for place in usual_places("data", dataset.name) if place.exists()]
    if not (dataset.path or usual):
        raise InputError(f"Give train a dataset with --data, or --data {GENERATED} to try it out.")
    path = Path(wanted.data or dataset.path or usual[0])
    try:
        inventory = open_dataset(path, wanted.split or "train", options=options)
    except NoSplitError:
        if wanted.split:
            raise
        return open_dataset(path, options=options) if wanted.data else None
    if wanted.data:
        return inventory
    with muted_notices():
        other = open_inventory(config, download=False)
    is_same = other and (other.source, other.split) == (inventory.source, inventory.split)
    return None if is_same else inventory


def _holding_out(config: CfgNode, download: bool) -> tuple[Inventory, Sequence[Entry]]:
    """The whole dataset, and those of its images that a --limit of their number takes."""
    with muted_notices():
        whole = open_inventory(config, download)
    if whole is None or len(whole.entries) < 2:
        raise InputError("Training needs at least two images, one of them to validate on.")
    count = max(round(_HELD_OUT * len(whole.entries)), 1)
    count = min(count, config.dataset.limit or count)
    notify(
        f"{whole.source} has no separate training and validation splits, so validation uses "
        f"{count} of its {len(whole.entries)} images, held out from training. To score the model "
        f"on the same images later, give --limit {count}. To train on other images, give "
        "--train-data."
    )
    return whole, seeded_sample(whole.entries, count, config.system.seed)


def classes_to_learn(config: CfgNode, dataset: Dataset) -> Sequence[str]:
    """Returns the names of the classes to train on.

    It is empty if neither the dataset nor the model has names. The model's classes are then kept.
    """
    model_names = list(config.model.class_names)
    if config.training.class_names or not dataset.names_classes:
        return list(config.training.class_names) or model_names
    categories = dataset.categories[dataset.has_spare_category :]
    named = [category.name for category in categories]
    key = name_key(named, named)
    class_map = {key(a): b for a, b in pairs_as_map(config.dataset.class_map).items()}
    known = set(map(key, model_names))
    names = [
        class_map.get(key(category.name), category.name)
        for category in categories
        if "*" not in class_map or key(category.name) in known | class_map.keys()
    ]
    distinct = {key(name): name for name in names if name}
    return model_names if distinct.keys() == known else list(distinct.values())
