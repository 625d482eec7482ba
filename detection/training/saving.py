"""A training's checkpoints. Both open as any weights do. See docs/formats.md."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from detection.models.yolov4.checkpoints.safetensors_file import (
    TRAINING_PREFIX,
    Description,
    write_tensors,
)
from detection.results.history import History
from detection.training.learner import NotFiniteError
from detection.training.progress import Tally
from detection.utils import manifest
from detection.utils.errors import InputError
from detection.utils.files import atomic_path
from detection.utils.signatures import DEPLOYED

LAST, BEST = "last.safetensors", "best.safetensors"
KEPT, KEPT_PATTERN = "epoch{:04}.safetensors", "epoch[0-9][0-9][0-9][0-9].safetensors"
VERSION = 1
_KEY = "yolometer_training"


@dataclass
class TrainState:
    """The progress of a training run. With the seed, it also determines the random state."""

    facts: dict[str, Any]  # the fingerprint of its settings and data, compared on a resume
    name: str  # of the model
    steps: int = 0
    history: History = field(default_factory=History)
    tally: Tally = field(default_factory=Tally)  # of the epoch that has not ended
    version: int = VERSION


def weights_in(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in state.items() if not name.startswith(TRAINING_PREFIX)}


@dataclass(frozen=True)
class Saver:
    folder: Path
    description: Description

    def save_weights(self, name: str, state: Mapping[str, Tensor]) -> None:
        if name == BEST:
            manifest.remove(self.folder, [DEPLOYED])  # it was exported from the earlier ones
        self._save(name, weights_in(state), {})

    def save_last(self, state: Mapping[str, Tensor], position: TrainState) -> None:
        self._save(LAST, state, {_KEY: msgspec.json.encode(position).decode()})
        position.history.write(self.folder)

    def _save(self, name: str, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
        with manifest.writing(self.folder, name), atomic_path(self.folder / name) as partial:
            write_tensors(partial, tensors, self.description, metadata)


def require_finite(state: Mapping[str, Tensor]) -> None:
    for name, tensor in state.items():
        if not tensor.isfinite().all():
            raise NotFiniteError(f"{name} is no longer finite.")


def read_last(path: Path) -> tuple[dict[str, Tensor], TrainState]:
    try:
        with safe_open(path, "pt") as file:
            content = json.loads(file.metadata()[_KEY])
        if content["version"] > VERSION:
            raise InputError(
                f"{path} was written by a newer version of yolometer. Upgrade yolometer."
            )
        return load_file(path), msgspec.convert(content, TrainState)
    except (SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is damaged, or contains no training state ({str(error)[:100]}). Start a "
            f"new training from --weights {path.with_name(BEST)}."
        ) from None
