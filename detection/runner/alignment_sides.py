"""The settings of the two sides that `align` compares."""

from typing import Any

from detection.builder.setup import Setup, resolve_setup
from detection.checkpoints.first_bytes import is_onnx
from detection.config.options import OPTIONS, PREPROCESS_KEYS
from detection.config.values import name_pairs, pairs_as_map
from detection.errors import InputError, suggestion
from detection.files import user_path

_SHORT_KEYS = {
    "runtime": "system.runtime", "precision": "model.precision", "device": "system.device",
    "fused": "model.fuse_batch_norm", "weights": "model.weights", "provider": "system.provider",
    "recomputation": "model.recomputation_ckpts", "config": "config", "model": "model.source",
    "family": "model.family",
}  # fmt: skip
_PLAIN = {
    "system.runtime": "eager", "model.precision": "single", "system.device": "cpu",
    "system.provider": "auto", "system.hint": "latency", "system.instruction_set": "auto",
    "model.recomputation_ckpts": [],
}  # fmt: skip
_PLAIN_ONNX = {"system.runtime": "onnxruntime", "model.precision": "auto", "model.source": ""}


def resolve_sides(
    config: str | None,
    overrides: dict[str, Any],
    changes: str,
    origin: str,
    *,
    download: bool,
    backward: bool,
) -> tuple[Setup, Setup]:
    """Returns the model under test, and the reference: its plainest form, with `changes` applied.

    Args:
        changes: What --against takes.
        origin: Where the overrides came from, for messages.
        backward: Gradients will be compared, so batch norms are not folded.
    """
    subject = resolve_setup(config, overrides, origin, download=download)
    against = _against(changes, subject)
    other_config = against.pop("config", config)
    if "model.source" in against:
        against.setdefault("model.weights", "")
    weights = user_path((subject.settings | against)["model.weights"])
    if weights.is_file() and is_onnx(weights):
        plain = _PLAIN | _PLAIN_ONNX
    elif (subject.settings | against)["model.source"]:
        plain = _PLAIN | {"model.family": "auto"}
    else:
        plain = _PLAIN | dict.fromkeys(("model.family", *PREPROCESS_KEYS), "auto")
    other = overrides | plain | against
    reference = resolve_setup(other_config, other, "--against", download=download)
    if not backward:
        return subject, reference
    if packaged := subject.packaged or reference.packaged:
        raise InputError(
            f"--backward only applies to a YOLOv4 network, which yolometer can train, and "
            f"{packaged.info.name} brings its own. Leave out --backward."
        )
    unfused = overrides | {"model.fuse_batch_norm": False}
    return resolve_sides(config, unfused, changes, origin, download=download, backward=False)


def _against(text: str, subject: Setup) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    words = [word if "=" in word else f"runtime={word}" for word in text.split(",") if word]
    for key, value in pairs_as_map(name_pairs(words)).items():
        if key not in _SHORT_KEYS and key not in OPTIONS:
            hint = suggestion(key, [*_SHORT_KEYS, *OPTIONS]) or f" Use {', '.join(_SHORT_KEYS)}."
            raise InputError(f"--against has no setting {key}.{hint}")
        is_switch = key == "recomputation" and value.lower() in ("true", "false")
        listed = subject.settings["model.recomputation_ckpts"] if value.lower() == "true" else []
        settings[_SHORT_KEYS.get(key, key)] = listed if is_switch else value
    return settings
