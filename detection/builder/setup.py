"""Resolving a config file, a weights file and the user's overrides into one config."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from detection.checkpoints.checkpoint import Checkpoint
from detection.checkpoints.opening import open_checkpoint
from detection.class_names import read_class_names
from detection.config.merging import Settings, as_tree, checked, flatten
from detection.config.options import SEEDED
from detection.config.reading import DEFAULT_CONFIG, find_config, paths_in, read_config
from detection.config.validation import validate
from detection.errors import InputError
from detection.files import read_text
from detection.locations import weights_folders
from detection.models.darknet import network as darknet
from detection.models.darknet.cfg import Section, parse_sections


@dataclass(frozen=True)
class Setup:
    name: str  # of the config file
    config: CfgNode
    checkpoint: Checkpoint | None  # None for seeded weights
    darknet_sections: list[Section] | None


def resolve_setup(config: str | Path | None, overrides: Mapping[str, Any], origin: str) -> Setup:
    """`overrides` has dotted keys; `origin` says in messages where they came from."""
    from_user = checked(overrides, origin)
    path = find_config(config or DEFAULT_CONFIG)
    layers = [read_config(path), from_user]

    sections = None
    if cfg := flatten(layers)["model.darknet_cfg"]:
        sections = parse_sections(read_text(Path(cfg).expanduser()), cfg)
        layers.insert(0, _darknet_settings(sections, Path(cfg)))
    settings = flatten(layers)
    if sections:
        _check_against_cfg(settings, layers[0], cfg)

    weights = _find_weights(settings)
    settings["model.weights"] = str(weights or SEEDED)
    checkpoint = open_checkpoint(weights) if weights else None
    _make_portable(settings)
    tree = as_tree(settings)
    validate(tree)
    return Setup(path.stem, tree, checkpoint, sections)


def _darknet_settings(sections: list[Section], path: Path) -> Settings:
    net = sections[0]
    declared = {
        "model.image_size": darknet.declared_size(net),
        "model.input_channels": darknet.declared_channels(net),
        "model.n_classes": darknet.declared_classes(sections),
        "model.default_weights": f"{path.stem}.weights",
        "inference.resize": "letterbox" if net.number("letter_box", 0) else "stretch",
    }
    return checked(declared, str(path))


def _check_against_cfg(settings: Settings, declared: Settings, cfg: str) -> None:
    for key in ("model.n_classes", "model.input_channels"):
        if settings[key] != declared[key]:
            raise InputError(
                f"{key} is {settings[key]}, but {cfg} has {declared[key]}. Change the cfg instead."
            )


def _find_weights(settings: Settings) -> Path | None:
    named, default = settings["model.weights"], settings["model.default_weights"]
    if named:
        return None if named == SEEDED else Path(named).expanduser()
    candidates = (folder / default for folder in weights_folders())
    return next((path for path in candidates if path.is_file()), None)


def _make_portable(settings: Settings) -> None:
    """Reads the class names and makes paths absolute, so that the config works from anywhere."""
    if names := settings["model.class_name_path"]:
        settings["model.class_names"] = read_class_names(Path(names).expanduser())
        if not settings["model.class_names"]:
            raise InputError(f"{names} holds no class names. Write one name a line.")
    for key, path in paths_in(settings):
        settings[key] = str(Path(path).expanduser().absolute())
