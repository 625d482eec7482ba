"""From the train command's config and overrides to the model that a training starts from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from detection.builder.setup import Setup, resolve_setup
from detection.class_names import read_class_names
from detection.config.merging import Settings, checked, flatten
from detection.config.options import STAGE_TABLE_KEYS
from detection.config.reading import read_config
from detection.errors import InputError, muted_notices
from detection.files import sha256_of, user_path
from detection.training.saving import BEST, LAST

_MICRO_BATCH_SIZE = 8
_CLASS_KEYS = ("model.n_classes", "model.class_names", "model.class_name_path")


def resolve_start(
    config: str | None,
    overrides: Mapping[str, Any],
    resumed: Path | None,
    download: bool,
    origin: str = "The overrides",
) -> Setup:
    """Resolves the model to start from. On a resume that is the last checkpoint, if any."""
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
    if resumed and read_config(resumed / "config.yaml").get("model.mode") != "train":
        raise InputError(f"{resumed} is not a training run. To resume it, leave out `train`.")
    source = resumed / "config.yaml" if resumed and not config else config
    if resumed and (resumed / LAST).is_file():
        if "model.weights" in given:
            _require_same_start(given["model.weights"], resumed)
        with muted_notices():  # of course the checkpoint overrules what it started from
            setup = resolve_setup(source, given | {"model.weights": str(resumed / LAST)}, origin)
    else:
        setup = resolve_setup(source, given, origin, download=download, to_train=True)

    model = setup.config.model
    is_meant = model.mode == "train" or model.micro_batch_size > 1
    size = model.micro_batch_size if is_meant else _MICRO_BATCH_SIZE
    settled: Settings = {"model.mode": "train"}
    settled["training.micro_batch_size"] = setup.config.training.micro_batch_size or size
    if len(names) == model.n_classes and not model.class_names:  # a Darknet model's names file
        settled["model.class_names"] = names
    elif names and "training.class_names" not in given:
        settled["training.class_names"] = names
    return setup.with_settings(settled)


def _names_in(classes: Settings) -> list[str]:
    if path := classes.get("model.class_name_path"):
        return read_class_names(user_path(path))
    numbered = [f"class {label}" for label in range(classes.get("model.n_classes", 0))]
    return classes.get("model.class_names") or numbered


def as_first_stored(settings: Settings, folder: Path) -> Settings:
    """Puts back the model that the training started from, in place of its last checkpoint."""
    first = flatten([read_config(folder / "config.yaml")])
    keys = (*_CLASS_KEYS, *STAGE_TABLE_KEYS, "model.weights", "model.darknet_cfg")
    return settings | {key: first[key] for key in (*keys, "model.overruling_keys")}


def _require_same_start(weights: str, folder: Path) -> None:
    """Refuses other --weights on a resume, which loads its own checkpoint and would ignore them."""
    first = flatten([read_config(folder / "config.yaml")])["model.weights"]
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
