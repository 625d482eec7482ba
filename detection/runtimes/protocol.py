"""What every runtime offers."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:  # a record can then be written without waiting for torch
    from torch import Tensor


@dataclass(frozen=True)
class RuntimeInfo:
    """What really runs, not what was asked for."""

    name: str
    precision: str
    device: str
    threads: int
    details: dict[str, str] = field(default_factory=dict)


class Runtime(Protocol):
    @property
    def info(self) -> RuntimeInfo: ...

    def prepare(self, shape: tuple[int, ...]) -> None:
        """Does any one-off work for batches of this shape, so that it can be timed apart."""

    def __call__(self, images: "Tensor") -> list["Tensor"]:
        """From uint8 (batch, height, width, channels) to one raw map per head.

        A map is (batch, anchors x (5 + classes), rows, columns). The work has finished when the
        call returns, and the next call may overwrite the maps.
        """
