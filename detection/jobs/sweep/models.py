"""A sweep's models: one word each, which may be a file of any kind or a library's name."""

import re
from pathlib import Path

from detection.config.merging import ConfigValues
from detection.config.reading import find_config
from detection.utils.errors import InputError, notify
from detection.utils.files import user_path
from detection.utils.locations import CONFIGS

CONFIG, MODEL = "config", "model"  # among a case's settings, the two that are no config keys
_CONFIG_SUFFIXES = (".yaml", ".yml", ".cfg")


def is_of_library(model: str) -> bool:
    """Tells `hf:NAME` from a path. One letter before the colon is a drive."""
    return bool(re.match(r"\w{2,}:", model)) and not Path(model).exists()


def located_model(model: str, folder: Path) -> str:
    """Tries a relative path from the working folder, and then from `folder`."""
    prefix = "hf:" if model.startswith("hf:") else ""
    given = user_path(model.removeprefix(prefix))
    return (
        f"{prefix}{folder / given}" if not given.exists() and (folder / given).exists() else model
    )


def with_model_opened(settings: ConfigValues, *, has_own_config: bool) -> ConfigValues:
    """Replaces `model` with the config, the weights or the source that it stands for.

    Args:
        has_own_config: The settings' config was chosen for this model, not for all of them.
    """
    settings = dict(settings)
    if (model := settings.pop(MODEL, None)) is None:
        return settings
    path = user_path(model)
    is_bundled = not path.exists() and (CONFIGS / f"{model}.yaml").is_file()
    if is_of_library(model):
        key, value = "model.source", model
    elif is_bundled or path.suffix.lower() in _CONFIG_SUFFIXES:
        key, value = CONFIG, str(find_config(model))
    elif path.is_dir():
        raise InputError(f"{model} is a folder. Name a file, or hf:{model} for Hugging Face's.")
    else:
        key, value = "model.weights", model
    if settings.get("model.source") or (has_own_config if key == CONFIG else settings.get(key)):
        raise InputError(
            "The model is named twice. Beside --models or `model:`, leave out --weights, --model "
            "and a second config."
        )

    of_model = {key: value}
    if path.suffix.lower() == ".cfg" or (path.suffix.lower() == ".weights" and not has_own_config):
        of_model = _darknet_partners(path, settings) | of_model
    if (
        CONFIG in of_model
        and (shared := settings.get(CONFIG))
        and not Path(shared).samefile(of_model[CONFIG])
    ):
        notify(f"{model} has the config {of_model[CONFIG]}, so {shared} does not apply to it.")
    return settings | of_model


def _darknet_partners(path: Path, settings: ConfigValues) -> ConfigValues:
    """The cfg beside Darknet weights, or the weights beside a cfg, unless the settings say."""
    cfg, weights = path.with_suffix(".cfg"), path.with_suffix(".weights")
    if path.is_file() and not (cfg.is_file() or settings.keys() & {CONFIG, "model.darknet_cfg"}):
        raise InputError(
            f"Darknet weights do not describe their network, and there is no {cfg}. Name the cfg "
            f"or a bundled config, as in --models {path},config=FILE, or with `config:` in a file."
        )
    partners = {CONFIG: str(cfg)} if cfg.is_file() else {}
    if weights.is_file() and not settings.get("model.weights"):
        partners["model.weights"] = str(weights)
    return partners
