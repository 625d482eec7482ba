"""The images to train and to validate on, and the classes to learn."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from detection.config.merging import ConfigValues
from detection.config.options import GENERATED
from detection.config.settings import Settings
from detection.config.values import pairs_as_map
from detection.data.checking import check_dataset
from detection.data.class_names import name_key
from detection.data.dataset import Dataset, seeded_sample
from detection.data.deep_images import on_one_range
from detection.data.factory import build_dataset, label_options, open_inventory
from detection.data.formats.layouts import open_dataset
from detection.data.formats.splits import NoSplitError, split_to_name
from detection.data.inventory import Entry, Inventory, without_copies
from detection.data.scenes import generated_scenes
from detection.utils.errors import InputError, counted, muted_notices, notify
from detection.utils.locations import usual_places

_HELD_OUT = 0.1
_SCENE_SEEDS = 2**31  # beyond any system.seed, so that no scored scene is ever trained on


@dataclass(frozen=True)
class TrainingData:
    training: Dataset
    validation: Dataset
    settings: ConfigValues  # with these, the config finds the same images from anywhere


def build_training_data(settings: Settings, download: bool, *, is_resumed: bool) -> TrainingData:
    """Reads the two sets, so that no image is in both."""
    wanted, seed = settings.training, settings.system.seed
    names = wanted.class_names or settings.model.captions
    if not settings.dataset.path and wanted.data:
        raise InputError("--train-data needs --data too, with the images to validate on.")
    if (wanted.data or settings.dataset.path) == GENERATED:
        scenes = generated_scenes(
            min(wanted.limit or wanted.scenes, wanted.scenes), _SCENE_SEEDS + seed
        )
        return TrainingData(scenes, build_dataset(settings, class_names=names), {})

    def checked(inventory: Inventory, entries: Sequence[Entry]) -> Dataset:
        dataset = check_dataset(
            inventory,
            entries,
            class_names=names,
            skip_bad=settings.dataset.skip_bad,
            pixel_range=settings.dataset.pixel_range,
        )
        return _named(dataset, settings)

    found: ConfigValues = {}
    entries: Sequence[Entry] = ()
    if inventory := _training_split(settings):
        split = split_to_name(inventory.source, inventory.split)
        found = {"training.data": inventory.source, "training.split": split}
        validation = _named(build_dataset(settings, class_names=names, download=download), settings)
        entries = without_copies(
            inventory.entries, filter(None, (x.path for x in validation.samples))
        )
    # Where the splits are mostly the same images, too few would be left to learn from.
    is_one_set = inventory is not None and 2 * len(entries) < len(inventory.entries)
    is_learnt = is_one_set and is_resumed  # it is too late to hold any out
    if inventory and is_learnt:
        entries = inventory.entries
    elif inventory is None or is_one_set:
        whole, held = _holding_out(settings, download)
        found["dataset.limit"], validation = len(held), checked(whole, held)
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
        found["dataset.pixel_range"] = list(training.pixel_range)
    return TrainingData(training, replace(validation, is_training_split=is_learnt), found)


def _named(dataset: Dataset, settings: Settings) -> Dataset:
    """The user's list of the classes to learn names the labels' numbers."""
    return replace(dataset, names_classes=True) if settings.training.class_names else dataset


def _training_split(settings: Settings) -> Inventory | None:
    """Opens the training split, or returns None if the dataset has only the validation split."""
    wanted, dataset, options = settings.training, settings.dataset, label_options(settings)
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
        other = open_inventory(settings, download=False)
    is_same = other and (other.source, other.split) == (inventory.source, inventory.split)
    return None if is_same else inventory


def _holding_out(settings: Settings, download: bool) -> tuple[Inventory, Sequence[Entry]]:
    """The whole dataset, and those of its images that a --limit of their number takes."""
    with muted_notices():
        whole = open_inventory(settings, download)
    if whole is None or len(whole.entries) < 2:
        raise InputError("Training needs at least two images, one of them to validate on.")
    count = max(round(_HELD_OUT * len(whole.entries)), 1)
    count = min(count, settings.dataset.limit or count)
    notify(
        f"{whole.source} has no separate training and validation splits, so validation uses "
        f"{count} of its {len(whole.entries)} images, held out from training. To score the model "
        f"on the same images later, give --limit {count}. To train on other images, give "
        "--train-data."
    )
    return whole, seeded_sample(whole.entries, count, settings.system.seed)


def classes_to_learn(settings: Settings, dataset: Dataset) -> Sequence[str]:
    """Returns the names of the classes to train on.

    It is empty if neither the dataset nor the model has names. The model's classes are then kept.
    """
    model_names = list(settings.model.class_names)
    if settings.training.class_names or not dataset.names_classes:
        return list(settings.training.class_names) or model_names
    categories = dataset.categories[dataset.has_spare_category :]
    named = [category.name for category in categories]
    key = name_key(named, named)
    class_map = {key(a): b for a, b in pairs_as_map(settings.dataset.class_map).items()}
    known = set(map(key, model_names))
    names = [
        class_map.get(key(category.name), category.name)
        for category in categories
        if "*" not in class_map or key(category.name) in known | class_map.keys()
    ]
    distinct = {key(name): name for name in names if name}
    return model_names if distinct.keys() == known else list(distinct.values())
