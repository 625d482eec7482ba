"""A weights file that has been recognised, whatever its format."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from detection.models.network import Network


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    format: str
    load_into: Callable[[Network], None]
