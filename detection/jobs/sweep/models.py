"""A sweep's models: one word each, which may be a file of any kind or a library's name."""

from pathlib import Path

from detection.config.merging import ConfigValues
from detection.models.naming import CONFIG, settings_for_model
from detection.utils.errors import InputError
from detection.utils.files import user_path

MODEL = "model"  # among a case's settings, this and `config` are no config keys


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
    settings, path = (
        settings_for_model(model, settings, has_own_config=has_own_config),
        user_path(model),
    )
    is_described = settings.keys() & {CONFIG, "model.darknet_cfg"}
    if path.suffix.lower() == ".weights" and path.is_file() and not is_described:
        raise InputError(
            "Darknet weights do not describe their network, and there is no "
            f"{path.with_suffix('.cfg')}. Name the cfg or a bundled config, as in --models "
            f"{path},config=FILE, or with `config:` in a file."
        )
    return settings
