"""Where bundled files and downloads are kept, in a checkout and when installed."""

import os
from pathlib import Path

from platformdirs import user_cache_path

from detection.utils.files import user_path

_PACKAGE = Path(__file__).resolve().parents[1]
_INSTALLED = (_PACKAGE / "configs").is_dir()
_ROOT = _PACKAGE if _INSTALLED else _PACKAGE.parent

CONFIGS = _ROOT / "configs"
COCO_NAMES = CONFIGS / "coco_names.yaml"


def download_folder() -> Path:
    """Returns the folder for downloaded weights/ and data/, never inside an installed package."""
    if chosen := os.environ.get("YOLOMETER_HOME"):
        return user_path(chosen)
    return user_cache_path("yolometer") if _INSTALLED else _ROOT


def cache_folder() -> Path:
    """Returns the folder for compiled and converted models. It can be deleted at any time."""
    chosen = os.environ.get("YOLOMETER_HOME")
    return (user_path(chosen) if chosen else user_cache_path("yolometer")) / "compiled"


def usual_places(kind: str, name: str) -> list[Path]:
    """Where `weights` or `data` that the user did not name is looked for, in order."""
    return [folder / kind / name for folder in (Path(), download_folder(), _ROOT)]
