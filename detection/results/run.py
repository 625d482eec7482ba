"""A finished run: its record and its detections, in memory or in a folder."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from detection.benchmark.datasets import dataset_to_score
from detection.config.keywords import keyword_settings
from detection.config.merging import ConfigValues, flatten
from detection.config.reading import read_config
from detection.config.settings import Settings
from detection.data.dataset import Dataset, Id
from detection.data.image_statistics import ImageStatistics
from detection.evaluation.diagnosis import Diagnosis
from detection.evaluation.matches import Matches, match_detections, write_matches
from detection.evaluation.metrics import Accuracy, Agreement
from detection.evaluation.operating_points import (
    Goal,
    OperatingPoint,
    UnreachableError,
    operating_point,
)
from detection.evaluation.result_ids import Conventions
from detection.evaluation.results import Results
from detection.evaluation.results_file import Context, read_results, write_results
from detection.results import folder as run_folder
from detection.results import summary
from detection.results.analysis import Analysis, analyse, read_analysis
from detection.results.deployment import deployment_commands
from detection.results.folder import ANALYSIS, CONFIG, DETECTIONS, MATCHES, RECORD, REVIEW
from detection.results.gallery import Gallery
from detection.results.history import NAME as HISTORY
from detection.results.history import History
from detection.results.record import Record
from detection.results.review import Review
from detection.results.slices import Slices
from detection.results.stored_matches import read_verified_matches, require_figures
from detection.structures import Detections
from detection.utils import manifest
from detection.utils.errors import InputError, muted_notices, notify, shell_command
from detection.utils.files import read_json, read_versioned, sha256_of, user_path
from detection.utils.progress import showing_progress

_RESTORE_RECORD = "Restore the file, or repeat the run from its config.yaml."


@dataclass(frozen=True)
class Contents:
    """The data that a run from this process keeps in memory, in addition to its record."""

    settings: ConfigValues  # those that its config.yaml gets
    dataset: Dataset
    results: Results
    category_ids: Sequence[Id]  # of the categories that `results` indexes
    matches: Matches | None  # None if it was not scored
    found: Mapping[int, Detections] = field(default_factory=dict)  # by the index of the image
    write_report: Callable[["Run"], object] | None = None  # rendering lies above this package
    image_statistics: Mapping[int, ImageStatistics] = field(default_factory=dict)

    def write_detections(self, folder: Path, *, keeping: Path | None = None) -> None:
        """Writes detections.json, unless that is the file `keeping`, and matches.npz."""
        if not (keeping and keeping.resolve() == (folder / DETECTIONS).resolve()):
            image_ids = [sample.id for sample in self.dataset.samples]
            with manifest.writing(folder, DETECTIONS):
                write_results(folder / DETECTIONS, self.results, image_ids, self.category_ids)
        if self.matches:
            with manifest.writing(folder, MATCHES):
                write_matches(folder / MATCHES, self.matches)


@dataclass(eq=False, repr=False)
class Run:
    """The result of one evaluation or benchmark: its metrics, its detections and its settings.

    `evaluate`, `measure_latency` and `score` return one, and `Run.open` loads a saved one. Print
    it for a summary; a notebook shows that as a table. A run can be pickled.

    Attributes:
        folder: The folder that it is saved in, or None if it is only in memory.
        record: All metrics, and how they were measured, as in `run.record.accuracy.ap50`. It has
            the fields of result.json (see docs/formats.md). `to_dict` returns them as a dict.
    """

    folder: Path | None
    record: Record
    contents: Contents | None = None
    _was_opened: bool = field(default=False, init=False)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Run":
        """Loads a run that was saved from Python or by the command line.

        Args:
            path: The run's folder, or the result.json in it.

        Returns:
            The run. Its other files are read when they are needed, so keep the folder.

        Raises:
            InputError: If the folder holds no finished run, or its result.json is damaged.
        """
        if not isinstance(path, str | os.PathLike):
            raise InputError(
                f"Run.open needs the path of a run's folder, not {path!r}. A run has a folder "
                "only after run.save(FOLDER), or if it was made with output=."
            )
        path = user_path(path)
        folder = path.parent if path.name == RECORD else path
        if not (folder / RECORD).is_file():
            if (folder / "sweep.json").is_file():
                raise InputError(
                    f"{path} holds a sweep, not a single run. "
                    f"Give one of the runs in {path / 'cases'}."
                )
            is_stopped = (folder / "journal.jsonl").is_file()
            fix = (
                f"It was interrupted. Resume it with {shell_command(['--resume', path])}."
                if is_stopped
                else "Give the folder that a run was saved in."
            )
            raise InputError(f"{path} holds no finished run: it has no result.json. {fix}")
        run = cls(folder, read_versioned(folder / RECORD, Record, Record.schema, _RESTORE_RECORD))
        run._json = json.dumps(read_json(folder / RECORD))  # with its own release's fields
        run._was_opened = True
        return run

    def save(self, folder: str | os.PathLike[str], *, force: bool = False) -> Path:
        """Saves the run and its HTML report, in the same files that the command line writes.

        Args:
            folder: The folder to save in. It is created if it does not exist.
            force: Overwrite an earlier run in that folder.

        Returns:
            The path of the folder.

        Raises:
            InputError: If the folder already holds another run, and `force` is False.
        """
        target = user_path(folder)
        if self.folder and self.folder.resolve() == target.resolve() and self._is_stored():
            return target
        source = None if self.contents else self._own_folder()
        names = run_folder.run_files(report=bool(self.contents and self.contents.write_report))
        with run_folder.claimed_run_folder(target, names=names, replace=force):
            if source:
                run_folder.copy_run(source, target)
                return target
            assert self.contents is not None
            weights = Path(self._typed_settings.model.weights)
            stored = self.written_to(run_folder.empty_run_folder(target, weights))
            if self.contents.write_report:
                self.contents.write_report(stored)
        self.folder = self.folder or target
        return target

    def written_to(self, folder: Path, *, keeping: Path | None = None) -> "Run":
        """Writes a new run's data into a folder that the caller has locked and emptied.

        Args:
            keeping: One of the folder's files, which is left as it is.
        """
        assert self.contents is not None
        if keeping != folder / CONFIG:
            run_folder.write_settings(folder, self.contents.settings, self.contents.dataset)
        self.contents.write_detections(folder, keeping=keeping)
        stored = Run(folder, self.record, self.contents)
        if self.record.scores:
            with manifest.writing(folder, REVIEW, run_folder.IMAGES, run_folder.SUSPECTS):
                stored.review.write(folder)
            with manifest.writing(folder, run_folder.SLICES, run_folder.SLICE_TABLE):
                stored.sliced.write(folder)
        run_folder.write_record(folder, self.record)
        return stored

    def to_dict(self) -> dict[str, Any]:
        """Returns all metrics, and how they were measured, as a JSON-serialisable dict.

        Returns:
            The content of result.json. Its fields are listed in docs/formats.md.

        Example:
            result = run.to_dict()
            print(result["accuracy"]["ap50"], result["latency_ms"]["total"]["mean"])
        """
        return json.loads(self._json)

    def per_class(self) -> list[dict[str, Any]]:
        """Returns the accuracy of each class.

        Returns:
            One dict per class, or an empty list if the run has no accuracy. The keys are `name`,
            `category_id`, `objects` (the number of ground-truth boxes), `ap`, `ap50`,
            `precision`, `recall`, `f1` and `threshold`. Precision, recall and F1 are at IoU 0.5
            and at `threshold`, the confidence threshold with the best F1 for that class. Metrics
            are from 0 to 1, or None where they are undefined.

        Example:
            pandas.DataFrame(run.per_class()).sort_values("ap")
        """
        accuracy = self.record.scores
        return [asdict(entry) for entry in accuracy.per_class] if accuracy else []

    def operating_point(
        self, *, min_precision: float | None = None, min_recall: float | None = None
    ) -> OperatingPoint:
        """Returns the confidence threshold to deploy, with its precision and recall at IoU 0.5.

        Without arguments, it returns the threshold that was chosen during the run. By default,
        that is the one with the best F1. With arguments, it chooses again from the stored
        detections, without running the model. A minimum applies to the one-sided 95 % lower
        confidence bound, so that it also holds on new images. See docs/deploying.md.

        Args:
            min_precision: From 0 to 1. Choose the threshold with the best recall among those
                with at least this precision.
            min_recall: From 0 to 1. Choose the threshold with the best precision among those
                with at least this recall. With both minimums, F1 is maximised.

        Returns:
            An `OperatingPoint`: one threshold for all classes, and the metrics at that threshold.

        Raises:
            InputError: If the run has no accuracy, or no threshold reaches the minimum. The
                message then gives the best value that can be reached, and how many more images
                are needed if there are too few.

        Example:
            point = run.operating_point(min_precision=0.9)
            found = detector("photo.jpg", confidence=point.threshold)
        """
        accuracy, asked = self._accuracy, {"min_precision": min_precision, "min_recall": min_recall}
        given = keyword_settings("operating_point", asked)
        goal = Goal.of(Settings.of(given))
        if not given and (point := accuracy.operating_point):
            if point.precision_bound is not None or not point.goal.minimums:
                return point
            goal = point.goal  # an earlier release chose it without a bound
        elif not given and accuracy.operating_point_note:
            raise InputError(accuracy.operating_point_note)
        try:
            return operating_point(self.matches, goal)
        except UnreachableError as error:
            raise InputError(str(error)) from None

    def per_image(self) -> list[dict[str, Any]]:
        """Returns the true positives, false positives and false negatives of each image.

        They are counted at IoU 0.5 and at the confidence threshold of `operating_point`. These
        are the rows of images.csv. See docs/deploying.md.

        Returns:
            One dict per image, or an empty list if the run has no accuracy. The keys are
            `image_id`, `file_name`, `objects` (the number of ground-truth boxes),
            `true_positives`, `false_positives`, `false_negatives`, `precision`, `recall` and
            `threshold`.
        """
        return [asdict(row) for row in self.review.images] if self.record.scores else []

    def slices(self) -> list[dict[str, Any]]:
        """Returns the accuracy by folder, brightness, sharpness, size and any field of the images.

        These are the rows of slices.csv. See docs/failures.md.

        Returns:
            One dict per slice, or an empty list if the run was not scored. The keys are `by` (such
            as "folder"), `name`, `images`, `objects`, `ap`, `ap_low` and `ap_high` (its 95 %
            confidence interval), `precision` and `recall` (at the threshold of `per_image`), and
            `deficit`, which is above 0 only if the slice is significantly worse than the other
            images. Rows by "object_size" have only a recall.

        Raises:
            InputError: If the run is from an earlier release, and its dataset has moved or changed.

        Example:
            worse = [row for row in run.slices() if row["deficit"]]
        """
        return [asdict(row) for row in self.sliced.rows] if self.record.scores else []

    def suspected_labels(self) -> list[dict[str, Any]]:
        """Returns the ground-truth labels that may be wrong or missing, most suspect first.

        These are the rows of suspected_labels.csv. See docs/deploying.md.

        Returns:
            One dict per suspected label, or an empty list if the run has no accuracy. The keys
            are `image_id`, `file_name`, `kind` (missing_label, wrong_class, bad_box or
            duplicate), the box `x1`, `y1`, `x2`, `y2` in pixels, `score` (how suspect it is, from
            0 to 1) and `label` (the labelled class). `other_class`, `other_x1` to `other_y2` and
            `confidence` describe the detection, or the duplicate label, that is the evidence.
        """
        return [asdict(row) for row in self.review.suspects] if self.record.scores else []

    def __repr__(self) -> str:
        return summary.as_text(self.record, self.folder)

    def _repr_html_(self) -> str:
        return summary.as_html(self.record, self.folder)

    @property
    def ap(self) -> float | None:
        """COCO AP (mAP at IoU 0.50:0.95), from 0 to 1. None if the run has no accuracy."""
        return self.record.accuracy.ap if self.record.accuracy else None

    @property
    def agreement(self) -> Agreement | None:
        """The `ap`, `precision` and `recall` against a `reference` model, or None without one."""
        return self.record.agreement

    @property
    def p90_ms(self) -> float | None:
        """The 90th percentile of the total latency per batch, in milliseconds.

        With fewer than 10 batches, it is the maximum. In an MLPerf scenario other than offline,
        it is the latency per query. None if the run was not timed.
        """
        scenario, latency = self.record.scenario, self.record.latency_ms
        if scenario and scenario.name != "offline":
            return scenario.query_ms["p90"]
        return (latency["total"].p90 or latency["total"].max) if latency else None

    @property
    def label(self) -> str | None:
        """The name that the run was given with `label=` or `--label`, or None."""
        return self.record.label

    @property
    def commands(self) -> dict[str, str]:
        """The `detect` and `export` command lines that deploy this model with its threshold.

        The keys are the names of the commands that apply. Empty until the run is saved, and for a
        run from `score` or of a callable.
        """
        return deployment_commands(self.folder, self.record) if self.folder else {}

    @property
    def notices(self) -> list[str]:
        """The run's warnings. Read them: they say, for example, when AP is underestimated."""
        return list(self.record.notices)

    def ms_per_image(self, stage: str = "total") -> list[float]:
        """Returns the latency per image of each timed batch, in milliseconds.

        Args:
            stage: "preprocess", "network", "postprocess" or "total". A detector from
                `Detector.from_callable` has only "total".

        Returns:
            One value per batch: its latency divided by its number of images, and by the number
            of parallel streams in an MLPerf scenario. Empty if that stage was not timed.
        """
        record = self.record
        if not record.latency_ms or stage not in record.latency_ms:
            return []
        streams = record.scenario.streams if record.scenario else 1
        samples, sizes = record.latency_ms[stage].samples, record.batch_sizes
        if len(samples) != len(sizes) or min(sizes, default=0) < 1 or min(samples) < 0:
            raise InputError(
                f"The times in the {RECORD} of {self.folder} are damaged. {_RESTORE_RECORD}"
            )
        return (np.array(samples) / sizes / streams).tolist()

    @property
    def stored_folder(self) -> Path:
        """The run's folder. Raises `InputError` if the run has not been saved."""
        if self.folder is None:
            raise InputError("This run is only in memory. Save it first, with run.save(FOLDER).")
        return self.folder

    @property
    def command(self) -> str | None:
        """The command line that repeats the run. None if it is not saved, or ran a callable."""
        if self.folder is None or self.record.is_of_callable:
            return None
        config = ["--config", str(self.folder / CONFIG)]
        if scored := self.record.results:
            return shell_command(
                ["yolometer", "score", scored.path or str(self.folder / DETECTIONS), *config]
            )
        return shell_command(["yolometer", *(["train"] if self.history else []), *config])

    @cached_property
    def settings(self) -> dict[str, Any]:
        """A dict of every config key, with the value that it had in this run."""
        if self.contents:
            return flatten(
                [run_folder.stored_settings(self.contents.settings, self.contents.dataset)]
            )
        return flatten([read_config(self._own_folder() / CONFIG)])

    @cached_property
    def history(self) -> History | None:
        """The training history, if the run evaluated the best weights of a training."""
        has_history = self.folder and (self.folder / HISTORY).is_file()
        return History.read(self.stored_folder) if has_history else None

    @cached_property
    def matches(self) -> Matches:
        """Which detections are true positives. If missing or damaged, they need the dataset."""
        if self.contents and self.contents.matches:
            return self.contents.matches
        accuracy, path = self._accuracy, self._own_folder() / MATCHES
        if matches := read_verified_matches(path, accuracy):
            return matches
        is_there = path.exists()
        fault = f"{path} is {'damaged, or belongs to another run' if is_there else 'missing'}."
        try:
            matches = match_detections(*self._scored)
            require_figures(matches, accuracy, path.with_name(DETECTIONS))
        except InputError as error:
            raise InputError(f"{fault} {error}") from None
        if is_there:
            notify(f"{fault} Computed the matches again from {DETECTIONS}.")
        return matches

    @cached_property
    def located_matches(self) -> Matches:
        """The matches with their boxes. For an earlier release's run, they need the dataset."""
        if self.matches.box is not None:
            return self.matches
        path = self.stored_folder / DETECTIONS
        return require_figures(match_detections(*self._scored), self._accuracy, path)

    @cached_property
    def sliced(self) -> Slices:
        """The slices and their metrics. If not saved, they are computed from the dataset."""
        if not self.contents and (self.stored_folder / run_folder.SLICES).is_file():
            return Slices.read(self._own_folder())
        seen = self.contents.image_statistics if self.contents else {}
        wanted, threshold = self._typed_settings.eval.image_statistics, self.review.threshold
        return Slices.of(self._scored[0], self.located_matches, threshold, seen, wanted)

    @cached_property
    def gallery(self) -> Gallery:
        """The report's examples. If not saved, they are drawn from the dataset."""
        if not self.contents and (self.stored_folder / run_folder.GALLERY).is_file():
            return Gallery.read(self._own_folder())
        diagnosis, thresholds = self._diagnosis, (self.review.threshold, self.analysis.threshold)
        return Gallery.of(diagnosis, self.located_matches, self.sliced, *thresholds)

    @cached_property
    def analysis(self) -> Analysis:
        """The report's curves and errors. If not saved, they are computed from the dataset."""
        if not self.contents and (self.stored_folder / ANALYSIS).is_file():
            return read_analysis(self._own_folder() / ANALYSIS)
        threshold = self._typed_settings.inference.plot_threshold
        return analyse(self._diagnosis, self.matches, threshold, self.review.suspects)

    @cached_property
    def review(self) -> Review:
        """Each image's errors and the suspected labels. If not saved, they need the dataset."""
        if not self.contents and (self.stored_folder / REVIEW).is_file():
            return Review.read(self._own_folder())
        dataset, results, _, _ = self._scored
        threshold = self._typed_settings.inference.plot_threshold
        return Review.of(dataset, results, self.matches, self._accuracy, threshold)

    @cached_property
    def _diagnosis(self) -> Diagnosis:
        return Diagnosis(*self._scored)

    @cached_property
    def _typed_settings(self) -> Settings:
        return Settings.of(self.settings)

    @cached_property
    def _json(self) -> str:
        return json.dumps(asdict(self.record), allow_nan=False)

    def _own_folder(self) -> Path:
        """Returns the folder, after checking that no other run has replaced this one in it."""
        if self._was_opened and not self._is_stored():
            raise InputError(
                f"{self.folder} no longer holds this run: it was replaced or removed after it was "
                "opened. Give each run a folder of its own."
            )
        return self.stored_folder

    def _is_stored(self) -> bool:
        path = self.stored_folder / RECORD
        return path.is_file() and read_json(path) == self.to_dict()

    @property
    def _accuracy(self) -> Accuracy:
        if self.record.scores is None:
            raise InputError(
                f"{self.folder or 'The run'} has no accuracy: {self.record.accuracy_note}."
            )
        return self.record.scores

    @cached_property
    def _scored(self) -> tuple[Dataset, Results, list[int], int]:
        accuracy = self._accuracy
        dataset, results = stored_detections(self)
        ids = {entry.category_id for entry in accuracy.per_class}
        categories = [
            index for index, category in enumerate(dataset.categories) if category.id in ids
        ]
        return dataset, results, categories, accuracy.max_detections


@contextmanager
def _reading_again(run: Run) -> Iterator[None]:
    try:
        with muted_notices(), showing_progress(False):  # the run has given its notices
            yield
    except InputError as error:
        raise InputError(
            f"The run in {run.folder} needs its dataset for this, but cannot use it. {error} "
            "Set dataset.path in the run's config.yaml to the dataset that it was run on."
        ) from None


def stored_dataset(run: Run, *, with_images: bool = False) -> Dataset:
    """Returns a run's dataset. Raises InputError if that has changed."""
    if run.contents:
        return run.contents.dataset
    settings, data = run._typed_settings, run.record.data
    with _reading_again(run):
        dataset = dataset_to_score(settings, class_names_of(run), needs_images=with_images)
        if with_images and dataset.images_digest() != data.images_sha256:
            raise InputError(f"The images of {dataset.source} have changed since the run.")
        if dataset.annotations_digest() != data.annotations_sha256:
            raise InputError(f"{dataset.source} has changed since the run.")
    return dataset


def stored_detections(run: Run, *, with_images: bool = False) -> tuple[Dataset, Results]:
    """Returns a run's dataset and its detections. Raises InputError if that has changed."""
    if run.contents:
        return run.contents.dataset, run.contents.results
    scored, path = run.record.results, run._own_folder() / DETECTIONS
    dataset = stored_dataset(run, with_images=with_images)
    with _reading_again(run):
        # Scored into its own folder, the user's file is kept as it was written.
        is_kept = scored and scored.sha256 == sha256_of(path)
        return dataset, read_results(path, dataset, Context(Conventions()) if is_kept else None)


def class_names_of(run: Run) -> list[str] | None:
    """Returns the model's class names, which also name the classes of a dataset that does not."""
    model = run.record.model
    numbered = model and [f"class {label}" for label in range(model.classes)]
    settings = Settings.of(run.settings)
    learnt = settings.training.class_names if run.history else []
    return learnt or settings.model.class_names or numbered or None
