"""A run's slices. They are stored as slices.json, and their metrics as slices.csv."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from operator import attrgetter
from pathlib import Path

import msgspec

from detection.data.dataset import Dataset
from detection.data.image_statistics import ImageStatistics
from detection.evaluation.matches import Matches
from detection.evaluation.slice_metrics import SliceMetrics, slice_metrics
from detection.evaluation.slicing import MEASURED, Slice, slices_of
from detection.results.folder import DERIVED_FILE_FIX, SLICE_TABLE, SLICES
from detection.utils.errors import InputError
from detection.utils.files import read_versioned, write_csv, write_text

VERSION = 1
_MOST_READ = 1000


@dataclass(frozen=True)
class Slices:
    """The rows of slices.csv. The first ones are those of `members`, and the rest of objects."""

    schema: int
    threshold: float
    rows: list[SliceMetrics]
    members: list[Slice]

    @classmethod
    def of(
        cls,
        dataset: Dataset,
        matches: Matches,
        threshold: float,
        seen: Mapping[int, ImageStatistics],
        with_statistics: bool | str,
    ) -> "Slices":
        """`seen` has the images that were measured during the run. Others are read now."""
        unseen = [i for i, x in enumerate(dataset.samples) if not x.fault and i not in seen]
        if with_statistics == "auto":
            with_statistics = bool(seen) or len(unseen) <= _MOST_READ
        statistics = dict(seen) if with_statistics else {}
        for index in unseen if with_statistics else ():
            with suppress(InputError):  # a results file can be scored without the images
                statistics[index] = ImageStatistics.of(dataset.samples[index].read())
        members = slices_of(dataset, matches, statistics)
        return cls(VERSION, threshold, slice_metrics(matches, members, threshold), members)

    @classmethod
    def read(cls, folder: Path) -> "Slices":
        return read_versioned(folder / SLICES, cls, VERSION, DERIVED_FILE_FIX)

    def write(self, folder: Path) -> None:
        write_text(folder / SLICES, json.dumps(msgspec.to_builtins(self)))
        header = [column.name for column in fields(SliceMetrics)]
        write_csv(folder / SLICE_TABLE, header, map(attrgetter(*header), self.rows))

    def worst(self) -> list[SliceMetrics]:
        """Returns those that are significantly worse: first the user's own, the worst first."""
        worse = (row for row in self.rows if row.deficit)
        return sorted(worse, key=lambda row: (row.by in MEASURED, -(row.deficit or 0)))
