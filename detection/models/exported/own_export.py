"""The metadata with which yolometer describes the ONNX graphs that it writes."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from detection.processing.nms import Thresholds
from detection.processing.preprocessing import Preprocessing
from detection.structures import DistanceHead, Head, Size, Tiling, Tuned
from detection.utils.errors import InputError

_KEY = "yolometer"
_VERSIONS = (1, 2)
_SINCE_2 = ("distance_heads", "is_one_to_one", "preprocessing", "classes", "input")


@dataclass(frozen=True)
class OwnExport:
    """How to feed and read a graph. docs/formats.md describes the fields."""

    outputs: str
    class_names: list[str]
    resize: str
    coarsest_stride: int
    heads: tuple[Head, ...]
    thresholds: Thresholds | None = None
    image_size: Size | None = None
    distance_heads: tuple[DistanceHead, ...] = ()
    is_one_to_one: bool = False
    preprocessing: Preprocessing | None = None  # None is that of a YOLOv4 network
    classes: int | None = None  # where the outputs have no axis of them
    input: str = "float32"  # with bytes, the graph applies `preprocessing`'s arithmetic itself
    tuned: Tuned | None = None
    tiles: Tiling | None = None  # the graph takes one of them

    @property
    def map_names(self) -> list[str]:
        """The graph's names for the heads' raw maps, if it has such heads."""
        levels = range(len(self.distance_heads))
        return [f"head{level}" for level in range(len(self.heads))] + [
            f"{kind}{level}" for level in levels for kind in ("boxes", "classes")
        ]

    @classmethod
    def of(cls, path: Path, metadata: Mapping[str, str]) -> "OwnExport | None":
        """Reads a file's description, if it has one."""
        if _KEY not in metadata:
            return None
        try:
            description = msgspec.json.decode(metadata[_KEY], type=dict)
            if description.get("version") in _VERSIONS:
                return msgspec.convert(description, cls)
        except msgspec.DecodeError as error:
            raise InputError(f"{path} has damaged metadata ({error}). Export it again.") from None
        raise InputError(
            f"{path} was exported by a newer version of yolometer. Upgrade to open it."
        )

    def as_metadata(self) -> dict[str, str]:
        """Writes the oldest version that holds it, so that earlier releases open what they can."""
        fields = msgspec.to_builtins(self)
        fields = {k: x for k, x in fields.items() if x or k not in ("tuned", "tiles")}
        if self.preprocessing is self.tiles is None:
            fields = {"version": 1} | {k: x for k, x in fields.items() if k not in _SINCE_2}
        return {_KEY: msgspec.json.encode({"version": 2} | fields).decode()}
