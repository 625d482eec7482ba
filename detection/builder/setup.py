"""Resolving a config file, a weights file and the user's overrides into one config."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from yacs.config import CfgNode

from detection.builder.packaged import (
    open_packaged,
    settings_for_packaged,
    warn_of_idle_thresholds,
    with_batch_size_of,
)
from detection.checkpoints.first_bytes import is_onnx
from detection.config.merging import Settings, as_settings, as_tree, changed, checked, flatten
from detection.config.options import (
    OF_CALLABLE,
    OPTIONS,
    SEEDED,
    STAGE_TABLE_KEYS,
)
from detection.config.reading import DEFAULT_CONFIG, find_config, read_config, with_absolute_paths
from detection.config.validation import validate_scenario
from detection.errors import InputError, notify
from detection.files import user_path
from detection.locations import download_folder, usual_places
from detection.models.darknet.cfg import Section, weights_name
from detection.sources.components import PackagedModel
from detection.structures import Size, as_size

if TYPE_CHECKING:  # it needs torch
    from detection.checkpoints.checkpoint import Checkpoint


@dataclass(frozen=True)
class Setup:
    """A model's files, opened, and the config that they and the user's overrides add up to."""

    name: str  # of the config file, or of a checkpoint that needs none
    config: CfgNode
    checkpoint: "Checkpoint | None"  # None for random weights, and for a packaged model
    darknet_cfg: str  # its text; empty for a stage table
    darknet_sections: list[Section]
    packaged: PackagedModel | None = None  # in place of a YOLOv4 network

    @property
    def is_trained(self) -> bool:
        return self.packaged.info.is_trained if self.packaged else self.checkpoint is not None

    @property
    def settings(self) -> Settings:
        """The config under dotted keys, which is how it leaves the builder."""
        return as_settings(self.config)

    def with_settings(self, settings: Settings) -> "Setup":
        """A copy in which some keys have other values."""
        return replace(self, config=changed(self.config, settings))

    @property
    def stages(self) -> int:
        return len(self.config.model.pipeline_splits) + 1

    @property
    def captions(self) -> list[str]:
        return captions_of(self.config)


def input_size(config: CfgNode) -> Size:
    return as_size(config.model.image_size)


def captions_of(config: CfgNode) -> list[str]:
    return list(config.model.class_names) or [f"class {n}" for n in range(config.model.n_classes)]


def resolve_setup(
    config: str | Path | None, overrides: Mapping[str, Any], origin: str, *, download: bool = False
) -> Setup:
    """Opens a model's files, and merges their settings with the config file and the overrides.

    `overrides` has dotted keys. `origin` says in messages where they came from.
    """
    from_user = checked(overrides, origin)
    path = find_config(config or DEFAULT_CONFIG)
    from_file = read_config(path)
    has_source = bool((from_file | from_user).get("model.source"))
    weights = None if has_source else _find_weights(from_file | from_user, download)
    if has_source or (weights and is_onnx(weights)):
        given = settings_for_packaged(from_file if config else {}, from_user, path)
        return _packaged_setup(
            given | ({"model.weights": str(weights)} if weights else {}), download
        )
    from detection.builder.network_setup import resolve_network  # it imports torch

    darknet = weights if weights and weights.suffix.lower() == ".weights" else None
    if darknet and not config and (found := _files_beside(darknet, from_user)):
        config = path = Path(found["model.darknet_cfg"])
        from_file = found
    setup = Setup(
        *resolve_network(weights, path, from_file, from_user, has_config=config is not None)
    )
    if darknet and not setup.config.model.class_names and (names := names_beside(darknet, {})):
        notify(f"The model has no class names. To use {names}, give it as --class-name-path.")
    return setup


def names_beside(path: Path, given: Settings) -> Path | None:
    """Finds the names file beside a Darknet cfg or its weights, unless `given` has class names."""
    names = path.with_suffix(".names")
    is_named = given.keys() & {"model.class_name_path", "model.class_names"}
    return names if names.is_file() and not is_named else None


def _files_beside(weights: Path, from_user: Settings) -> Settings:
    """Finds the cfg and names of Darknet weights that were given without a config."""
    is_default = weights.name == OPTIONS["model.default_weights"].default
    is_described = from_user.keys() & {*STAGE_TABLE_KEYS, "model.darknet_cfg"}
    if is_default or is_described or not weights.is_file():
        return {}
    cfg = weights.with_suffix(".cfg")
    if not cfg.is_file():
        notify(
            f"Darknet weights do not describe their network, and there is no {cfg}. So they are "
            f"loaded into {DEFAULT_CONFIG}. For another network, give its cfg as --config."
        )
        return {}
    found = {"model.darknet_cfg": str(cfg)}
    if names := names_beside(weights, from_user):
        found["model.class_name_path"] = str(names)
    notify(f"Using {' and '.join(found.values())}, found beside the weights.")
    return found


def warn_of_starting_weights(config: str | Path | None, overrides: Mapping[str, Any]) -> None:
    """Warns that a training's config.yaml names the weights it started from, not its result."""
    if not config or "model.weights" in overrides:
        return
    path = find_config(config)
    best = path.with_name("best.safetensors")
    if best.is_file() and read_config(path).get("model.mode") == "train":
        notify(
            f"{path} describes the model from BEFORE that training, so that is what is loaded. "
            f"For the trained model, give --weights {best} instead of --config."
        )


def _packaged_setup(given: Settings, download: bool) -> Setup:
    model = open_packaged(given, download)
    info = model.info
    # The names are stored as they fit the labels, which a file's lines need not.
    classes = {
        "model.n_classes": info.classes,
        "model.class_names": list(info.class_names or ()),
        "model.class_name_path": "",
    }
    settings = with_absolute_paths(flatten([given]) | dict(info.settings) | classes)
    tree = as_tree(with_batch_size_of(info, settings, is_given="model.micro_batch_size" in given))
    validate_scenario(tree)
    warn_of_idle_thresholds(info, settings)
    return Setup(info.name, tree, None, "", [], model)


def _find_weights(given: Settings, download: bool) -> Path | None:
    settings = flatten([given])
    if settings["model.weights"] == OF_CALLABLE:
        raise InputError(
            "This config is from a run of a Python callable, so it can only be repeated from "
            "Python."
        )
    if named := settings["model.weights"]:
        return None if named == SEEDED else user_path(named)
    default = settings["model.default_weights"]
    if settings["model.darknet_cfg"] and "model.default_weights" not in given:
        default = weights_name(Path(settings["model.darknet_cfg"]))
    found = next((path for path in usual_places("weights", default) if path.is_file()), None)
    if found is None and download:
        from detection.downloads.weights import download_weights

        return download_weights(
            default, settings["download.weights_url"], download_folder() / "weights"
        )
    return found
