"""A checked dataset, in the one form that every dataset format ends in."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Protocol, TypeVar

from detection.data.depth import Levels, PixelRange
from detection.structures import Image, Size

Id = int | str
Fields = Mapping[str, object]
"""What else is known of an image, such as its camera: text, numbers, or lists of tags."""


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
    difficult: bool = False  # detecting it is neither a true nor a false positive

    @classmethod
    def of_corners(
        cls, xs: Sequence[float], ys: Sequence[float], category: int, difficult: bool = False
    ) -> "Annotation":
        """Creates the annotation whose box encloses the given points."""
        width, height = max(xs) - min(xs), max(ys) - min(ys)
        return cls((min(xs), min(ys), width, height), category, width * height, False, difficult)

    @property
    def counts(self) -> bool:
        return not (self.crowd or self.difficult)


@dataclass(frozen=True, slots=True)
class Coverage:
    """Which categories were checked in an image of a federated dataset, such as LVIS.

    Both sets hold indices into the dataset's categories. A category that has no object in the
    image and is not among the `negative` ones was not looked for.
    """

    negative: frozenset[int]  # verified to be absent: `neg_category_ids`
    not_exhaustive: frozenset[int]  # only some objects are labelled: `not_exhaustive_category_ids`


@dataclass(frozen=True)
class Sample:
    id: Id
    name: str
    size: Size
    annotations: tuple[Annotation, ...]
    read: Callable[[], Image]  # can be pickled, for the loader's workers
    digest: str = ""  # of the image's file
    fault: str | None = None  # why the image cannot be used
    path: Path | None = None  # where the image's file is, or should be
    coverage: Coverage | None = None  # None if every object of every category is labelled
    levels: Levels | None = None  # of an image with more than 8 bits per channel
    file_digest: str = ""  # of such an image, whose `digest` also covers its pixel range
    fields: Fields = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Finding:
    """One kind of problem that the dataset check found, with a count and examples."""

    kind: str
    count: int
    examples: list[str]


@dataclass(frozen=True)
class Reference:
    """A model whose detections above a confidence threshold take the place of labels."""

    name: str
    weights_sha256: str | None
    threshold: float
    block_images: int  # this many neighbouring images are so alike that they count as one

    def __str__(self) -> str:
        return f"{self.name} above a confidence of {self.threshold:g}"


@dataclass(frozen=True)
class Dataset:
    format: str
    source: str
    categories: tuple[Category, ...]
    samples: tuple[Sample, ...]
    used_categories: frozenset[int]  # indices of those with objects, beyond the subset too
    other_image_ids: tuple[Id, ...] = ()  # those that a subset leaves out
    split: str = ""
    layout: str = ""  # how the files were read, in words
    names_classes: bool = True  # if not, the categories are the model's
    findings: tuple[Finding, ...] = ()
    other_image_names: tuple[str, ...] = ()  # in the order of `other_image_ids`
    pixel_range: PixelRange | None = None  # None if no image has more than 8 bits per channel
    is_training_split: bool = False  # by its name, or by the file that describes the dataset
    reference: Reference | None = None  # whose detections the annotations are
    corruption: str = ""  # that is applied when an image is read, such as dark:3
    given_fields: tuple[str, ...] = ()  # those of the images' fields that the user asks for

    @property
    def is_federated(self) -> bool:
        """Whether only some categories were checked in each image, as in LVIS."""
        return any(sample.coverage for sample in self.samples)

    @property
    def total_images(self) -> int:
        return len(self.samples) + len(self.other_image_ids)

    @property
    def has_spare_category(self) -> bool:
        """Whether the first category is a background class, or Roboflow's parent of the rest."""
        is_zeroth = self.format == "coco" and bool(self.categories) and self.categories[0].id == 0
        return is_zeroth and 0 not in self.used_categories

    def unmatched(self, matched: Iterable[int]) -> list[str]:
        """Names of the categories that have objects and are not among these indices."""
        return [self.categories[i].name for i in sorted(self.used_categories - set(matched))]

    def sample(self, count: int, seed: int) -> "Dataset":
        samples = seeded_sample(self.samples, count, seed)
        taken = {sample.id for sample in samples}
        others = [sample for sample in self.samples if sample.id not in taken]
        return replace(
            self,
            samples=samples,
            other_image_ids=(*self.other_image_ids, *(sample.id for sample in others)),
            other_image_names=(*self.other_image_names, *(sample.name for sample in others)),
        )

    def annotations_digest(self) -> str:
        """A SHA-256 of the categories, the images' ids and names, and their objects."""
        digest = hashlib.sha256(
            ascii([(entry.id, entry.name) for entry in self.categories]).encode()
        )
        for sample in self.samples:
            objects = [
                (a.box, a.category, a.area, a.crowd, a.difficult) for a in sample.annotations
            ]
            digest.update(ascii((sample.id, sample.name, objects)).encode())
            if coverage := sample.coverage:
                checked = sorted(coverage.negative), sorted(coverage.not_exhaustive)
                digest.update(ascii(checked).encode())
        return digest.hexdigest()

    def images_digest(self) -> str | None:
        """A SHA-256 of the image files' own digests, or None if no file was opened."""
        digests = "".join(sample.digest for sample in self.samples)
        return hashlib.sha256(digests.encode()).hexdigest() if digests else None


class _Named(Protocol):
    @property
    def name(self) -> str: ...


_Item = TypeVar("_Item", bound=_Named)


def seeded_sample(images: Sequence[_Item], count: int, seed: int) -> tuple[_Item, ...]:
    """Draws a reproducible sample of `count` images, and keeps their order.

    With the same seed, a smaller sample is a subset of every larger one.
    """
    return tuple(images[index] for index in sorted(seeded_order(images, seed)[:count]))


def seeded_order(images: Sequence[_Item], seed: int) -> list[int]:
    """Shuffles the images' indices reproducibly."""

    # Hashes of names do not depend on the machine, a library's version or the file's order.
    def rank(index: int) -> bytes:
        name = PurePosixPath(images[index].name).name
        return hashlib.sha256(f"{seed}/{name}".encode(errors="replace")).digest()

    return sorted(range(len(images)), key=rank)
