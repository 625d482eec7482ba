"""What a report shows of a run's accuracy beyond its record. It is stored as analysis.json."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np

from detection.data.dataset import Dataset
from detection.data.images import size_of
from detection.evaluation.diagnosis import Diagnosis, Verdicts, most_mistaken
from detection.evaluation.error_types import ErrorCost
from detection.evaluation.label_suspects import Suspect
from detection.evaluation.matches import Matches
from detection.evaluation.matching import IOU_THRESHOLDS
from detection.evaluation.weighted_ap import precision_curve
from detection.results.drawing import as_jpeg, draw_suspect, draw_verdicts, visible_part
from detection.results.folder import DERIVED_FILE_FIX
from detection.utils.errors import InputError
from detection.utils.files import read_versioned, write_text

VERSION = 1
_WORST_IMAGES, _CLASS_CURVES, _SUSPECT_PICTURES = 6, 6, 12
_CURVE_THRESHOLDS = (0, 5, 8)  # IoU 0.5, 0.75 and 0.9


@dataclass(frozen=True)
class Curve:
    label: str
    precision: list[float]  # at recalls of 0, 0.01, ..., 1


@dataclass(frozen=True)
class WorstImage:
    name: str
    found: int
    missed: int
    wrong: int
    jpeg: bytes
    crop: tuple[int, int, int, int] | None = None  # its corners, if it is not the whole image


@dataclass(frozen=True)
class SuspectPicture:
    suspect: Suspect
    jpeg: bytes


@dataclass(frozen=True)
class Analysis:
    schema: int
    threshold: float  # the lowest score in `confusion` and `worst`
    names: list[str]  # of the dataset's categories
    curves: list[Curve]  # of all classes, by IoU
    class_curves: list[Curve]  # of the commonest classes, at IoU 0.5
    losses: list[ErrorCost]
    confusion: list[tuple[int, int, int]]  # category of the object and of the detection, a count
    worst: list[WorstImage]
    suspects: list[SuspectPicture] = field(default_factory=list)


def analyse(
    diagnosis: Diagnosis,
    matches: Matches,
    threshold: float,
    suspects: Sequence[Suspect] = (),
) -> Analysis:
    """Works out the curves, errors and worst images at `threshold`, and draws the suspects."""
    dataset = diagnosis.dataset
    names = [category.name for category in dataset.categories]
    objects = np.bincount(matches.objects[:, 1])
    commonest = [index for index in np.argsort(-objects, kind="stable").tolist() if objects[index]]
    curves = {index: precision_curve(matches, index) for index in commonest}
    means = np.mean(list(curves.values()), axis=0).round(4) if curves else None
    mistaken = most_mistaken(matches, threshold)
    worst = [index for index in mistaken if not dataset.samples[index].fault][:_WORST_IMAGES]
    return Analysis(
        schema=VERSION,
        threshold=threshold,
        names=names,
        curves=[
            Curve(f"IoU {IOU_THRESHOLDS[index]:.2f}", means[index].tolist())
            for index in _CURVE_THRESHOLDS
            if means is not None
        ],
        class_curves=[
            Curve(names[index], curves[index][0].round(4).tolist())
            for index in commonest[:_CLASS_CURVES]
        ],
        losses=diagnosis.losses(),
        confusion=diagnosis.confusion(threshold),
        worst=_worst_images(dataset, diagnosis.verdicts(threshold, worst) if worst else {}, names),
        suspects=_suspect_pictures(dataset, suspects[:_SUSPECT_PICTURES]),
    )


def _suspect_pictures(dataset: Dataset, suspects: Sequence[Suspect]) -> list[SuspectPicture]:
    samples, pictures = {sample.id: sample for sample in dataset.samples}, {}
    for image_id in dict.fromkeys(suspect.image_id for suspect in suspects):
        with suppress(InputError):  # a results file can be scored without the images
            image = samples[image_id].read()
            for place, suspect in enumerate(suspects):
                if suspect.image_id == image_id:
                    pictures[place] = SuspectPicture(suspect, as_jpeg(draw_suspect(image, suspect)))
            del image  # before the next is read
    return [pictures[place] for place in sorted(pictures)]


def _worst_images(
    dataset: Dataset, verdicts: Mapping[int, Verdicts], names: Sequence[str]
) -> list[WorstImage]:
    worst = []
    for index, verdict in verdicts.items():
        sample = dataset.samples[index]
        mistakes = [label.box for label in verdict.missed] + [row[1:5] for row in verdict.wrong]
        try:
            size = size_of(image := sample.read())
        except InputError:  # a results file can be scored without the images
            continue
        part = visible_part(size, mistakes)
        picture = draw_verdicts(image, part, verdict, names)
        del image  # before the next is read
        counts = len(verdict.found), len(verdict.missed), len(verdict.wrong)
        crop = None if part.size == size else part[:4]
        worst.append(WorstImage(sample.name, *counts, as_jpeg(picture), crop))
    return worst


def write_analysis(path: Path, analysis: Analysis) -> None:
    write_text(path, json.dumps(msgspec.to_builtins(analysis)))


def read_analysis(path: Path) -> Analysis:
    return read_versioned(path, Analysis, VERSION, DERIVED_FILE_FIX)
