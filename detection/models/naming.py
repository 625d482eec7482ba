"""One word that names a model of any kind, as a command's first argument or in a sweep."""

import os
import re
from pathlib import Path

from detection.config.merging import ConfigValues
from detection.config.options import SEEDED
from detection.config.reading import WEIGHTS_SUFFIXES, find_config, is_darknet_cfg
from detection.models.deployed import holds_model, other_format
from detection.models.weights.first_bytes import is_binary, is_openvino, start_of
from detection.utils.errors import InputError, notify
from detection.utils.files import user_path
from detection.utils.locations import CONFIGS
from detection.utils.signatures import DEPLOYED

CONFIG = "config"  # among a model's settings, the one that is no config key
_WEIGHTS, _SOURCE = "model.weights", "model.source"
_CONFIG_SUFFIXES = ("", ".yaml", ".yml", ".cfg")


def is_of_library(model: str) -> bool:
    """Tells `hf:NAME` from a path. One letter before the colon is a drive."""
    return bool(re.match(r"\w{2,}:", model)) and not os.path.lexists(model)


def is_known_model(model: str) -> bool:
    """Tells whether a word names a file, a bundled config or a library's model."""
    places = user_path(model), CONFIGS / model, CONFIGS / f"{model}.yaml"
    return is_of_library(model) or any(map(os.path.lexists, places))


def is_named_like_a_model(word: str) -> bool:
    """Tells a model from the images and videos among which it stands."""
    path = user_path(word)
    if os.path.isdir(path):  # noqa: PTH112, as Path raises an error for a name that is too long
        is_run = all(map(os.path.isfile, (path / "config.yaml", path / "result.json")))
        return is_run or any(is_openvino(x.with_suffix(".xml")) for x in path.glob("*.bin"))
    is_file = path.suffix.lower() in (*WEIGHTS_SUFFIXES, *_CONFIG_SUFFIXES[1:], ".bin")
    is_file |= word.rstrip("/").endswith("_openvino_model")
    return is_file or word.startswith(("hf:", "torchvision:"))


def setting_for(model: str) -> tuple[str, str]:
    """Returns the key that a model belongs under, and its value. A file's content decides."""
    path = user_path(model)
    if is_of_library(model):
        return _SOURCE, model
    if os.path.isdir(path):  # noqa: PTH112, as Path raises an error for a name that is too long
        return _setting_for_folder(path)
    if os.path.lexists(path):
        # A failed download is text too, and the weights' reader can say so.
        is_model = is_binary(start_of(path)) or is_openvino(path) or other_format(path)
        is_config = not (is_model or path.suffix.lower() in WEIGHTS_SUFFIXES)
    else:
        is_config = path.suffix.lower() in _CONFIG_SUFFIXES and model != SEEDED
    return (CONFIG, str(find_config(model))) if is_config else (_WEIGHTS, model)


def _setting_for_folder(path: Path) -> tuple[str, str]:
    if (path / "config.yaml").is_file():  # a run's or a training's
        return CONFIG, str(path / "config.yaml")
    for name in (DEPLOYED, "deploy.yaml") if (path / "sweep.json").is_file() else ():  # `tune`'s
        if (path / name).is_file():
            return _WEIGHTS if name == DEPLOYED else CONFIG, str(path / name)
    if (path / "config.json").is_file():
        return _SOURCE, f"hf:{path}"
    if holds_model(path) or (path / "data.pkl").is_file():  # an unzipped checkpoint is explained
        return _WEIGHTS, str(path)
    if (path / "weights/best.pt").is_file():  # a training of Ultralytics'
        return _WEIGHTS, str(path / "weights/best.pt")
    raise InputError(
        f"{path} is a folder, and holds no model and no run. Name the model's file. "
        "Give a dataset as --data."
    )


def settings_for_model(model: str, settings: ConfigValues, *, has_own_config: bool) -> ConfigValues:
    """Adds the config, the weights or the source that a word stands for to the other settings.

    Args:
        has_own_config: The settings' config was chosen for this model, not for a whole sweep.
    """
    key, value = setting_for(model)
    if settings.get(_SOURCE) or (has_own_config if key == CONFIG else settings.get(key)):
        raise InputError(
            "The model is named twice. Give one model, and leave out --weights, --model or the "
            "second config."
        )
    of_model, path = {key: value}, user_path(model)
    is_cfg = key == CONFIG and path.is_file() and is_darknet_cfg(path)
    if (
        is_cfg
        and (weights := path.with_suffix(".weights")).is_file()
        and not settings.get(_WEIGHTS)
    ):
        of_model[_WEIGHTS] = str(weights)
    elif path.suffix.lower() == ".weights" and not has_own_config:
        of_model |= {CONFIG: str(cfg)} if (cfg := path.with_suffix(".cfg")).is_file() else {}
    shared = settings.get(CONFIG)
    if shared and CONFIG in of_model and not Path(shared).samefile(of_model[CONFIG]):
        notify(f"{model} has the config {of_model[CONFIG]}, so {shared} does not apply to it.")
    return settings | of_model


def with_model(
    model: str, config: str | None, overrides: ConfigValues
) -> tuple[str | None, ConfigValues]:
    """Returns the config file and the overrides, with the model that a word names among them."""
    given = overrides | ({CONFIG: config} if config else {})
    settings = settings_for_model(model, given, has_own_config=bool(config))
    return settings.pop(CONFIG, None), settings


def with_first_argument(model: str, overrides: ConfigValues) -> tuple[str | None, ConfigValues]:
    """Like `with_model`, for `Detector.load`, where a cfg does not bring the weights beside it."""
    key, value = setting_for(model)
    return (value, overrides) if key == CONFIG else with_model(model, None, overrides)
