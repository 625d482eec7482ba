"""Where the bundled configs and the weights are found, in a checkout and when installed."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_INSTALLED = (_PACKAGE / "configs").is_dir()
_ROOT = _PACKAGE if _INSTALLED else _PACKAGE.parent

CONFIGS = _ROOT / "configs"
COCO_NAMES = CONFIGS / "coco_names.yaml"


def weights_folders() -> list[Path]:
    """Where weights that the user did not name are looked for, in order."""
    return [Path("weights"), _ROOT / "weights"]
