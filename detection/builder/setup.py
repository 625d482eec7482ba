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
    DESCRIBING_KEYS,
    NETWORK_KEYS,
    OF_CALLABLE,
    OPTIONS,
    SEEDED,
    STAGE_TABLE_KEYS,
)
from detection.config.reading import DEFAULT_CONFIG, find_config, read_config, with_absolute_paths
from detection.config.validation import validate_scenario
from detection.errors import InputError, notify, shell_command
from detection.files import user_path
from detection.locations import download_folder, usual_places
from detection.models.darknet.cfg import Section, weights_name
from detection.sources.components import PackagedModel
from detection.structures import Size, as_size

if TYPE_CHECKING:  # it needs torch
    from detection.checkpoints.checkpoint import Checkpoint

# In a training's config, these describe the model that it started from, and how it was trained.
_OF_TRAINING = (
    *NETWORK_KEYS, *DESCRIBING_KEYS, "model.overruling_keys", "model.precision", "system.runtime"
)  # fmt: skip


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
    config: str | Path | None,
    overrides: Mapping[str, Any],
    origin: str,
    *,
    download: bool = False,
    to_train: bool = False,
) -> Setup:
    """Opens a model's files, and merges their settings with the config file and the overrides.

    Args:
        overrides: Values under dotted keys.
        origin: Says in messages where the overrides came from.
        to_train: A training's config.yaml stands for the model that it started from, and not for
            the trained one.
    """
    from_user = checked(overrides, origin)
    path = find_config(config or DEFAULT_CONFIG)
    from_file = read_config(path)
    if not (to_train or from_user.get("model.weights") or from_user.get("model.source")):
        from_file = _after_training(path, from_file)
    has_source = bool((from_file | from_user).get("model.source"))
    weights = None if has_source else _find_weights(from_file | from_user, download)
    if has_source or (weights and is_onnx(weights)):
        given = settings_for_packaged(from_file if config else {}, from_user, path)
        return _packaged_setup(
            given | ({"model.weights": str(weights)} if weights else {}), download
        )
    from detection.builder.network_setup import resolve_network  # it imports torch

    if weights and not config and (cfg := _cfg_beside(weights, from_user)):
        config, path, from_file = cfg, cfg, {"model.darknet_cfg": str(cfg)}
    return Setup(
        *resolve_network(weights, path, from_file, from_user, has_config=config is not None)
    )


def require_weights(setup: Setup, overrides: Mapping[str, Any]) -> None:
    """Refuses random weights, unless the user asked for them."""
    if setup.is_trained or overrides.get("model.weights") == SEEDED:
        return
    default = setup.settings["model.default_weights"]
    has_default = default and not setup.packaged
    missing = f", and there is no {Path('weights', default)}" if has_default else ""
    raise InputError(
        f"No weights are given for {setup.name}{missing}. Give --weights FILE, or --download for "
        f"published ones. For random weights, which detect nothing, give --weights {SEEDED}."
    )


def _cfg_beside(weights: Path, from_user: Settings) -> Path | None:
    """Finds the cfg of Darknet weights that were given without a config."""
    is_default = weights.name == OPTIONS["model.default_weights"].default
    is_described = from_user.keys() & {*STAGE_TABLE_KEYS, "model.darknet_cfg"}
    if weights.suffix.lower() != ".weights" or is_default or is_described or not weights.is_file():
        return None
    cfg = weights.with_suffix(".cfg")
    if not cfg.is_file():
        notify(
            f"Darknet weights do not describe their network, and there is no {cfg}. So they are "
            f"loaded into {DEFAULT_CONFIG}. For another network, give its cfg as --config."
        )
        return None
    notify(f"Using {cfg}, found beside the weights.")
    return cfg


def _after_training(path: Path, from_file: Settings) -> Settings:
    """Puts the trained model in place of the one that a training's config.yaml started from."""
    best, history = path.with_name("best.safetensors"), path.with_name("history.json")
    is_of_training = path.name == "config.yaml" and from_file.get("model.mode") == "train"
    if not (is_of_training and (best.is_file() or history.is_file())):
        return from_file
    if not best.is_file():
        resume = shell_command(["yolometer", "train", "--resume", path.parent])
        raise InputError(
            f"The training in {path.parent} has no {best.name}. Give --weights, or finish the "
            f"training: {resume}"
        )
    notify(f"Using {best}, the weights that this training made.")
    kept = {key: value for key, value in from_file.items() if key not in _OF_TRAINING}
    return kept | {"model.weights": str(best)}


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
