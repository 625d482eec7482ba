"""The results of each training epoch, stored as history.json. See docs/formats.md."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from detection.utils import manifest
from detection.utils.files import read_versioned, write_json

NAME, VERSION = "history.json", 1


@dataclass(frozen=True)
class EpochRecord:
    epoch: int  # from 1
    steps: int  # so far
    image_size: tuple[int, int]
    losses: dict[str, float]  # means over its steps
    gradient_norm: float | None
    rate: float  # the learning rate of its last step
    seconds: float  # without validation
    data_seconds: float  # of those, spent waiting for images
    peak_memory_mb: float | None
    ap: float | None = None
    ap50: float | None = None

    def figures(self) -> dict[str, float]:
        """Returns the metrics to log to an experiment tracker."""
        named = {f"loss/{name}": value for name, value in self.losses.items()} | {
            "training/gradient_norm": self.gradient_norm,
            "training/rate": self.rate,
            "training/seconds": self.seconds,
            "validation/AP": self.ap,
            "validation/AP50": self.ap50,
        }
        return {name: value for name, value in named.items() if value is not None}


@dataclass
class History:
    schema: int = VERSION
    epochs: list[EpochRecord] = field(default_factory=list)
    starting_ap: float | None = None  # where the starting weights knew all the classes
    start_was_saved: bool = False  # as the first best.safetensors; release 0.1.0 did not do that

    @property
    def start_is_best(self) -> bool:
        """Whether best.safetensors still holds the starting weights."""
        scores = [record.ap for record in self.epochs if record.ap is not None]
        return self.start_was_saved and all(ap < (self.starting_ap or 0) for ap in scores)

    @property
    def best(self) -> EpochRecord | None:
        """The epoch with the highest AP, the latest on a tie. Without any AP, the last epoch."""
        scored = [record for record in self.epochs if record.ap is not None] or self.epochs[-1:]
        return max(reversed(scored), key=lambda record: record.ap or 0.0, default=None)

    def column(self, name: str) -> list[Any]:
        return [getattr(record, name) for record in self.epochs]

    def losses(self) -> dict[str, list[float]]:
        return {
            term: [record.losses[term] for record in self.epochs] for term in self.epochs[0].losses
        }

    def write(self, folder: Path) -> None:
        with manifest.writing(folder, NAME):
            write_json(folder / NAME, self)

    @classmethod
    def read(cls, folder: Path) -> "History":
        return read_versioned(folder / NAME, cls, VERSION, "`train --resume` writes it again.")
