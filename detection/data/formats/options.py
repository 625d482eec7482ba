"""What the settings and a dataset's description say about how to read its labels."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detection.data.formats.box_formats import BoxFormat


@dataclass(frozen=True)
class ClassCount:
    """The number of classes that a data.yaml or a .data file states."""

    value: Any
    place: str  # the file and the key, for messages


@dataclass(frozen=True)
class LabelOptions:
    names: Mapping[int, str] | None = None  # by a class's number; None looks for a file of them
    suffixes: tuple[str, str] = (".xml", ".txt")  # where an image has both, the first is read
    has_keypoints: bool | None = None  # None infers it
    voc_origin: int | None = None  # None infers it
    frames: int = 300  # the most that are taken from a video
    ignore_field: str = ""
    names_file: Path | None = None
    class_count: ClassCount | None = None
    keypoint_shape: Any = None  # a data.yaml's kpt_shape
    box_format: BoxFormat | None = None  # None infers it
