"""Finding a config file and reading it into settings."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from detection.config import graphcore
from detection.config.keys import OPTIONS
from detection.config.merging import ConfigValues, checked
from detection.config.options import GENERATED, OF_CALLABLE, SEEDED
from detection.utils.errors import InputError, notify, suggestion
from detection.utils.files import read_text, read_yaml, user_path
from detection.utils.locations import COCO_NAMES, CONFIGS

DEFAULT_CONFIG = "yolov4_p5.yaml"
WEIGHTS_SUFFIXES = (".pt", ".pth", ".weights", ".safetensors", ".onnx", ".tflite", ".xml")
_PATH_KEYS = (
    "model.weights",
    "model.darknet_cfg",
    "model.class_name_path",
    "dataset.path",
    "dataset.slices",
    "dataset.reference",
    "int8.calibration",
    "training.data",
)
_OF_ONE_DATASET = ("dataset.reference", "dataset.corruption", "dataset.slices")


def find_config(name: str | Path) -> Path:
    """A path, or the name of a bundled config, with or without its extension."""
    given = user_path(name)
    for path in (given, CONFIGS / given, CONFIGS / f"{given}.yaml"):
        if path.is_file():
            return path
    if given.parent != Path():
        raise InputError(f"There is no config file {name}. Check the path, and the working folder.")
    bundled = sorted(path.name for path in CONFIGS.glob("*.yaml") if path != COCO_NAMES)
    hint = suggestion(given.name, bundled) or f" The bundled ones are {', '.join(bundled)}."
    raise InputError(f"There is no config file {name}.{hint}")


def read_config(path: Path) -> ConfigValues:
    """The settings in a YAML file. A Darknet cfg, told by its content, is one setting."""
    if path.suffix.lower() in WEIGHTS_SUFFIXES:
        raise InputError(f"{path} holds weights, not a config. Give it as --weights.")
    if is_darknet_cfg(path):
        return {"model.darknet_cfg": str(path)}

    tree = read_yaml(path)
    if not isinstance(tree, dict):
        raise InputError(f"{path} holds no config keys. Start from what --show-config prints.")
    given: dict[str, Any] = {}
    for key, value in dotted(tree):
        if key in given:
            raise InputError(f"{path}: {key} is given twice. Remove one.")
        given[key] = value
    settings = checked(graphcore.translate_keys(given, set(OPTIONS), str(path)), str(path))
    return with_located_paths(settings, path.parent)


def is_darknet_cfg(path: Path) -> bool:
    lines = (line.strip() for line in read_text(path).split("\n"))
    first = next((line for line in lines if line and line[0] not in "#;"), "")
    return first.startswith("[") or path.suffix.lower() == ".cfg"


def with_located_paths(settings: ConfigValues, folder: Path) -> ConfigValues:
    """Resolves relative paths against the folder of the config that names them."""
    located = dict(settings)
    for key, name in paths_in(settings):
        # A bundled config and that of `tune` mean their own files, whatever the working folder has.
        is_own = folder == CONFIGS or name in ("deploy.tflite", "deploy.xml")
        is_there = is_own and (folder / name).exists()
        located[key] = str(folder / name if is_there else locate(name, folder))
    return located


def with_absolute_paths(settings: ConfigValues) -> ConfigValues:
    """Makes the paths absolute, so that the settings work from any folder."""
    absolute = {key: str(user_path(name).absolute()) for key, name in paths_in(settings)}
    return settings | absolute


def paths_in(settings: ConfigValues) -> list[tuple[str, str]]:
    """The keys that name a file or folder to read, with their values."""
    given = ((key, settings.get(key, "")) for key in _PATH_KEYS)
    return [
        (key, name)
        for key, name in given
        if name not in ("", SEEDED, GENERATED, OF_CALLABLE)
        # The reference may also be a library's model, or a bundled config.
        and (key != "dataset.reference" or not _is_named_model(name))
    ]


def _is_named_model(name: str) -> bool:
    is_bundled = any(map(os.path.isfile, (CONFIGS / name, CONFIGS / f"{name}.yaml")))
    is_name = name.startswith(("hf:", "torchvision:")) or is_bundled
    return is_name and not os.path.lexists(user_path(name))


def for_data_of(stored: ConfigValues, given: ConfigValues) -> ConfigValues:
    """Leaves out what stored settings say of their own dataset, if another is given."""
    path, other = stored.get("dataset.path"), given.get("dataset.path")
    if not (path and other) or user_path(path).resolve() == user_path(other).resolve():
        return stored
    dropped = [key for key in _OF_ONE_DATASET if stored.get(key) and key not in given]
    if dropped:
        notify(f"The config's {' and '.join(dropped)} is for its own data, and is not applied.")
    return stored | dict.fromkeys(dropped, "")


def dotted(tree: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        key = f"{prefix}{name}"
        is_section = key in graphcore.SECTIONS or any(
            known.startswith(f"{key}.") for known in OPTIONS
        )
        if is_section and isinstance(value, dict):
            yield from dotted(value, f"{key}.")
        elif not (is_section and value is None):
            yield key, value


def locate(name: str, config_folder: Path) -> Path:
    given = user_path(name)
    if given.is_absolute():
        return given
    portable = Path(name.replace("\\", "/"))
    places = (given, portable, config_folder / portable, config_folder / portable.name)
    return next((place for place in places if place.exists()), given)
