"""A labelled dataset, in the one form that every dataset format is read into."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from detection.structures import Image, Size

Id = int | str


@dataclass(frozen=True)
class Category:
    id: Id
    name: str


@dataclass(frozen=True, slots=True)
class Annotation:
    box: tuple[float, float, float, float]  # x, y, width, height in the image's pixels
    category: int  # index into the dataset's categories
    area: float  # decides between small, medium and large
    crowd: bool = False


@dataclass(frozen=True)
class Sample:
    id: Id
    name: str
    size: Size
    annotations: tuple[Annotation, ...]
    read: Callable[[], Image]  # can be pickled, for the loader's workers
    path: Path | None = None

    @property
    def is_missing(self) -> bool:
        return self.path is not None and not self.path.is_file()


@dataclass(frozen=True)
class Dataset:
    format: str
    source: str
    categories: tuple[Category, ...]
    samples: tuple[Sample, ...]
    total_images: int  # more than there are samples in a subset

    def used_categories(self) -> set[int]:
        """Indices of the categories that have objects."""
        return {annotation.category for sample in self.samples for annotation in sample.annotations}

    def unmatched(self, matched: Iterable[int]) -> list[str]:
        """Names of the categories that have objects and are not among these indices."""
        return [self.categories[i].name for i in sorted(self.used_categories() - set(matched))]

    def sample(self, count: int, seed: int) -> "Dataset":
        """`count` images, in their order. A smaller sample is part of every larger one."""

        # Hashes of names do not depend on the machine, a library's version or the file's order.
        def rank(index: int) -> bytes:
            name = PurePosixPath(self.samples[index].name).name
            return hashlib.sha256(f"{seed}/{name}".encode(errors="replace")).digest()

        chosen = sorted(sorted(range(len(self.samples)), key=rank)[:count])
        return replace(self, samples=tuple(self.samples[index] for index in chosen))
