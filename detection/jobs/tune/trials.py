"""Trials: quick measurements of a candidate, in this process, which decide what becomes a case.

Each is stored in the sweep's folder as it is made, so a search that is run again replays them.
"""

import hashlib
import json
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from detection.benchmark.passes import Budget, accuracy_pass, latency_pass, spanning_shapes
from detection.config.merging import ConfigValues
from detection.data.dataset import Dataset, Sample, seeded_order
from detection.detector import Detector
from detection.evaluation.bootstrap import resampled_ap
from detection.evaluation.caps import CAP_KEY, LIMIT_KEY, fitted_caps
from detection.evaluation.matches import Matches, match_detections
from detection.evaluation.neighbours import blocks_of
from detection.evaluation.operating_points import resampled_recall
from detection.evaluation.results import Results, tabulate_results
from detection.jobs.job import Subject
from detection.jobs.scoring import Scoring
from detection.jobs.sweep.cases import LABEL, Case, Planner
from detection.results.leaderboard import Questions
from detection.results.run import Run, stored_detections
from detection.utils.arrays import Array
from detection.utils.errors import InputError, muted_notices
from detection.utils.files import atomic_path
from detection.utils.progress import showing_progress

FOLDER, _VERSION = "trials", 1
_RESAMPLES, _TIMED_BATCHES, _TIMED_SECONDS, _FEWEST_BATCHES = 200, 16, 0.25, 3
_SLOW_MS, _CASE_BATCHES = 100, 12
CASE_SECONDS = 3.0


@dataclass(frozen=True)
class Contender:
    """A model as the user gave it, with what its trials share.

    Attributes:
        varied, common, flags: Its settings, as for `Planner.plan`.
        reading: The settings that spare each variant the finding of an exported file's reading.
    """

    label: str
    varied: ConfigValues
    common: ConfigValues
    flags: ConfigValues
    reading: ConfigValues
    subject: Subject
    dataset: Dataset
    scoring: Scoring
    name: str  # of its case as given, which changes with anything that could change a figure

    def fixes(self, key: str) -> bool:
        """Tells that the user has set this key, so that it is not searched."""
        return (self.common | self.varied | self.flags).get(key, "auto") != "auto"

    @cached_property
    def order(self) -> list[int]:
        """The images' indices, in an order in which any first few are a random sample."""
        return seeded_order(self.dataset.samples, seed=1)

    @cached_property
    def shuffled(self) -> tuple[Sample, ...]:
        return tuple(self.dataset.samples[index] for index in self.order)

    def labelled(self, images: int) -> int:
        """Counts those of the first images that have an object of a scored class."""
        scored = set(self.scoring.categories.values())
        return sum(
            any(x.counts and x.category in scored for x in sample.annotations)
            for sample in self.shuffled[:images]
        )


@dataclass(eq=False)
class Trial:
    """A model with one set of settings, its times, and its detections in the first few images."""

    contender: Contender
    changes: ConfigValues
    words: list[str]  # that describe the changes
    milliseconds: list[float] = field(default_factory=list)
    results: Results = field(default_factory=lambda: np.zeros((0, 7)))
    images: int = 0
    timings: int = 0
    runtime: str = ""
    gains_from_int16: bool = False  # as the engine can tell from its layers
    has_case: bool = False  # it has been measured on all images
    fault: str = ""
    start_seconds: float = 0.0  # to load it the first time
    _figures: dict[tuple[object, ...], Array] = field(default_factory=dict)

    @property
    def label(self) -> str:
        name = self.contender.label
        return ", ".join([name, *self.words]) if self.words else f"{name} as given"

    @property
    def ms(self) -> float:
        return float(np.median(self.milliseconds))

    @property
    def p90_ms(self) -> float:
        """An estimate on the low side, since a few batches may include a disturbance."""
        return float(np.percentile(self.milliseconds, 75))

    def fits(self, questions: Questions, slack: float = 1.0) -> bool:
        """Tells that it is within the speed limit times `slack`, if there is one."""
        return "under_ms" not in questions.limits or self.p90_ms <= slack * questions.under_ms

    def take_detections(self, run: Run) -> None:
        """Takes the detections of its case, which has run on all images."""
        results, order = stored_detections(run)[1].copy(), self.contender.order
        results[:, 0] = np.argsort(order)[results[:, 0].astype(int)]
        self.results, self.images = results[np.argsort(results[:, 0], kind="stable")], len(order)

    def matches(self, images: int) -> Matches:
        contender = self.contender
        subset = replace(contender.dataset, samples=contender.shuffled[:images])
        cap = fitted_caps(contender.subject.settings, contender.dataset)[CAP_KEY]
        categories = set(contender.scoring.categories.values())
        results = self.results[self.results[:, 0] < images]
        matches = match_detections(subset, results, categories, cap)
        blocks = blocks_of(contender.dataset)  # which follow the dataset's own order
        if blocks is not None:
            blocks = np.unique(blocks[contender.order[:images]], return_inverse=True)[1]
        return replace(matches, blocks=blocks)

    def ap(self, images: int) -> Array:
        """Returns its AP on the first images, and then in resamples that all trials share."""
        return self._kept(("ap", images), lambda: resampled_ap(self.matches(images), _RESAMPLES))

    def recall(self, images: int, min_precision: float) -> Array:
        """Like `ap`, for the best recall at a precision."""
        return self._kept(
            (min_precision, images),
            lambda: resampled_recall(self.matches(images), min_precision, _RESAMPLES),
        )

    def _kept(self, key: tuple[object, ...], compute: Callable[[], Array]) -> Array:
        if key not in self._figures:
            self._figures[key] = compute()
        return self._figures[key]

    @property
    def case_seconds(self) -> float:
        """How long its case is timed, for a p90 from enough batches."""
        return max(CASE_SECONDS, math.ceil(_CASE_BATCHES * self.ms / 1000))

    def planned(self, planner: Planner) -> Case:
        case = planner.plan(self.label, *self.settings({"benchmark.seconds": self.case_seconds}))
        assert case is not None
        return case

    def settings(self, more: ConfigValues) -> tuple[ConfigValues, ConfigValues, ConfigValues]:
        contender = self.contender
        common = more | contender.common | (contender.reading if self.changes else {})
        return contender.varied | self.changes | {LABEL: self.label}, common, contender.flags


class Trials:
    """Makes trials, or reads them from a folder. It keeps one detector loaded at a time."""

    def __init__(self, folder: Path, planner: Planner) -> None:
        self._folder, self.planner = folder / FOLDER, planner
        self._loaded: tuple[Trial, Detector] | None = None

    def stored(self, contender: Contender, changes: ConfigValues, words: list[str]) -> Trial:
        """Returns a trial with whatever an earlier search has measured of it."""
        trial = Trial(contender, changes, words)
        try:
            with np.load(self._path(trial), allow_pickle=False) as file:
                values = json.loads(str(file["values"]))
                return replace(trial, results=file["results"], **values)
        except Exception:  # it is missing or damaged, and is simply measured again
            return trial

    def time(self, trial: Trial, timings: int = 1) -> None:
        """Times it at a usual threshold, unless that has been done so often.

        Other work only ever adds time, so the fastest timing counts. A failure becomes its `fault`.
        """
        if trial.timings >= timings or trial.fault:
            return
        try:
            with muted_notices(), showing_progress(False):
                start = time.perf_counter()
                detector = self._detector(trial)
                trial.start_seconds = trial.start_seconds or time.perf_counter() - start
                times = _time_briefly(detector, trial.contender)
        except InputError as error:
            trial.fault = str(error)
            return
        trial.milliseconds = min(trial.milliseconds or times, times, key=statistics.median)
        trial.runtime, trial.timings = detector.runtime.info.name, trial.timings + 1
        trial.gains_from_int16 = detector.runtime.speed_hint() is not None
        self.store(trial)

    def score(self, trial: Trial, images: int) -> None:
        """Extends its detections to this many images."""
        contender = trial.contender
        if (samples := contender.shuffled[trial.images : images]) and not trial.fault:
            try:
                with muted_notices(), showing_progress(False):
                    detector = self._detector(trial)
                    with detector.being_timed(1):
                        found = accuracy_pass(detector, samples, 1, 1, skip_bad=True).found
            except InputError as error:
                trial.fault = str(error)
                return
            results = tabulate_results(found, contender.scoring.categories)
            results[:, 0] += trial.images
            trial.results, trial.images = np.vstack([trial.results, results]), images
            self.store(trial)

    def unload(self) -> None:
        self._loaded = None

    def _detector(self, trial: Trial) -> Detector:
        if self._loaded is None or self._loaded[0] is not trial:
            self.unload()
            model, _, _ = self.planner.open(trial.label, *trial.settings({}))
            subject, dataset = self.planner.subject(model), trial.contender.dataset
            scored = {sample.digest for sample in dataset.samples}
            calibration = subject.source.calibration
            if calibration and any(sample.digest in scored for sample in calibration.samples):
                raise InputError("Its calibration images are the ones that it is scored on.")
            limit = fitted_caps(subject.settings, dataset)[LIMIT_KEY]
            detector = subject.load().with_limit(limit)
            self._loaded = trial, detector
        return self._loaded[1]

    def _path(self, trial: Trial) -> Path:
        key = json.dumps([_VERSION, trial.contender.name, trial.changes], sort_keys=True)
        return self._folder / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.npz"

    def store(self, trial: Trial) -> None:
        names = (
            "milliseconds",
            "timings",
            "images",
            "runtime",
            "gains_from_int16",
            "has_case",
            "start_seconds",
        )
        values = json.dumps({name: getattr(trial, name) for name in names})
        with atomic_path(self._path(trial)) as path:
            np.savez(path, values=values, results=trial.results)


def _time_briefly(detector: Detector, contender: Contender) -> list[float]:
    """Returns the milliseconds of a few calls, at a threshold such as people deploy."""
    detector = detector.above(contender.subject.settings.inference.plot_threshold)
    samples = spanning_shapes(contender.dataset.samples, detector.feeder)
    with detector.being_timed(1):
        middle = samples[len(samples) // 2 :][:1]
        first = latency_pass(detector, middle, 1, Budget(1, _FEWEST_BATCHES, 0)).seconds["total"]
        if min(first) * 1000 > _SLOW_MS:
            return [1000 * seconds for seconds in first]
        budget = Budget(1, None, _TIMED_SECONDS, fewest=_TIMED_BATCHES)
        return [1000 * x for x in latency_pass(detector, samples, 1, budget).seconds["total"]]
