"""What a dataset's label files say, before any image has been looked at."""

from dataclasses import dataclass, field
from pathlib import Path

from detection.data.dataset import Annotation, Category, Coverage, Id
from detection.structures import Size


@dataclass
class Entry:
    id: Id
    name: str
    path: Path
    size: Size | None = None  # as annotated
    annotations: list[Annotation] = field(default_factory=list)
    unknown_classes: list[str] = field(default_factory=list)  # an example for each such object
    coverage: Coverage | None = None


@dataclass(frozen=True)
class Inventory:
    format: str
    layout: str
    entries: tuple[Entry, ...]
    categories: tuple[Category, ...] | None  # None if a category is just a class's number
    in_fractions: bool = False  # boxes are fractions of the image's sides
    objects_without_image: tuple[str, ...] = ()
    labels_without_image: tuple[str, ...] = ()
    unopened_images: tuple[str, ...] = ()
    images_sharing_labels: tuple[str, ...] = ()
    source: str = ""  # with the split, it opens the same images again
    split: str = ""
    is_training_split: bool = False
    labels_in_other_format: tuple[str, ...] = ()  # of images that have none in the dataset's own
