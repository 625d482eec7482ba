"""A finished run: its record and its detections, in memory or in a folder."""

import json
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from detection.builder.dataset import dataset_from_settings
from detection.config.keywords import keyword_settings
from detection.config.merging import Settings, flatten
from detection.config.reading import read_config
from detection.data.dataset import Dataset, Id
from detection.errors import InputError, muted_notices
from detection.evaluation.coco_api import CocoApi
from detection.evaluation.matches import Matches, match_detections, read_matches, write_matches
from detection.evaluation.metrics import Accuracy
from detection.evaluation.operating_points import (
    Goal,
    OperatingPoint,
    UnreachableError,
    operating_point,
)
from detection.evaluation.results import Results
from detection.evaluation.results_file import read_results, write_results
from detection.files import read_json, read_versioned
from detection.progress import showing_progress
from detection.runs import folder as run_folder
from detection.runs import summary
from detection.runs.analysis import Analysis, analyse, read_analysis
from detection.runs.deployment import deployment_commands
from detection.runs.folder import ANALYSIS, CONFIG, DETECTIONS, MATCHES, RECORD, REVIEW
from detection.runs.record import Record
from detection.runs.review import Review
from detection.structures import Detections
from detection.training.history import NAME as HISTORY
from detection.training.history import History


@dataclass(frozen=True)
class Contents:
    """What a run that was made in this process holds beside its record."""

    settings: Settings  # those that its config.yaml gets
    dataset: Dataset
    results: Results
    category_ids: Sequence[Id]  # of the categories that `results` indexes
    matches: Matches | None  # None if it was not scored
    found: Mapping[int, Detections] = field(default_factory=dict)  # by the index of the image
    write_report: Callable[["Run"], object] | None = None  # rendering lies above this package

    def write_detections(self, folder: Path, *, keeping: Path | None = None) -> None:
        """Writes detections.json, unless that is the file `keeping`, and matches.npz."""
        if not (keeping and keeping.resolve() == (folder / DETECTIONS).resolve()):
            image_ids = [sample.id for sample in self.dataset.samples]
            write_results(folder / DETECTIONS, self.results, image_ids, self.category_ids)
        if self.matches:
            write_matches(folder / MATCHES, self.matches)


@dataclass(eq=False, repr=False)
class Run:
    """The result of `evaluate`, `measure_latency`, `score` or a command.

    Attributes:
        folder: Where it is stored, or None until it has been saved.
        record: Every figure, with how it was obtained. `to_dict` gives it as plain data.
    """

    folder: Path | None
    record: Record
    contents: Contents | None = None
    _was_opened: bool = field(default=False, init=False)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Run":
        """Reads a run from its folder, or from the result.json in it."""
        if not isinstance(path, str | os.PathLike):
            raise InputError(
                f"Run.open needs a folder, not {path!r}. A run has one once it is saved."
            )
        path = Path(path).expanduser()
        folder = path.parent if path.name == RECORD else path
        if not (folder / RECORD).is_file():
            if (folder / "sweep.json").is_file():
                raise InputError(f"{path} holds a sweep. Give one of the runs in {path / 'cases'}.")
            is_stopped = (folder / "journal.jsonl").is_file()
            fix = f"Finish it with --resume {path}." if is_stopped else "Give a run's folder."
            raise InputError(f"{path} holds no finished run: it has no result.json. {fix}")
        fix = "Restore it, or repeat the run from its config.yaml."
        run = cls(folder, read_versioned(folder / RECORD, Record, Record.schema, fix))
        run._json = json.dumps(read_json(folder / RECORD))  # with its own release's fields
        run._was_opened = True
        return run

    def save(self, folder: str | os.PathLike[str], *, force: bool = False) -> Path:
        """Writes the run as a command would have, with its report, and returns the folder.

        Args:
            folder: Where to write. It is made if it does not exist.
            force: Replace an earlier run in that folder.
        """
        target = Path(folder).expanduser()
        if self.folder and self.folder.resolve() == target.resolve() and self._is_stored():
            return target
        source = None if self.contents else self._own_folder()
        with run_folder.claimed_run_folder(target, replace=force):
            run_folder.empty_run_folder(target, "")
            if source:
                run_folder.copy_run(source, target)
                return target
            assert self.contents is not None
            stored = self.written_to(target)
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
        if self.record.accuracy:
            stored.review.write(folder)
        run_folder.write_record(folder, self.record)
        return stored

    def to_dict(self) -> dict[str, Any]:
        """The content of result.json. See docs/formats.md."""
        return json.loads(self._json)

    def per_class(self) -> list[dict[str, Any]]:
        """A row for each class, ready for `pandas.DataFrame`. Empty if the run was not scored.

        Returns:
            Dicts of name, category_id, objects, ap and ap50; and of precision, recall and f1 at
            IoU 0.5, at the score `threshold` that gives the class its best F1.
        """
        accuracy = self.record.accuracy
        return [asdict(entry) for entry in accuracy.per_class] if accuracy else []

    def operating_point(
        self, *, min_precision: float | None = None, min_recall: float | None = None
    ) -> OperatingPoint:
        """Returns the confidence threshold to deploy, with its precision and recall at IoU 0.5.

        Without arguments it is the run's own, which by default has the best F1.

        Args:
            min_precision: Choose the best recall among the thresholds with this precision or more.
            min_recall: Choose the best precision among those with this recall or more.

        Raises:
            InputError: If no threshold meets that. The message says what comes closest.
        """
        accuracy, asked = self._accuracy, {"min_precision": min_precision, "min_recall": min_recall}
        given = keyword_settings("operating_point", asked)
        if not given and accuracy.operating_point:
            return accuracy.operating_point
        if not given and accuracy.operating_point_note:
            raise InputError(accuracy.operating_point_note)
        try:
            return operating_point(self.matches, Goal.of(flatten([given])))
        except UnreachableError as error:
            raise InputError(str(error)) from None

    def per_image(self) -> list[dict[str, Any]]:
        """Returns the rows of images.csv: each image's errors at the run's operating point.

        Returns:
            Dicts of image_id, file_name, objects, true_positives, false_positives,
            false_negatives, precision, recall and threshold. Empty if the run was not scored.
        """
        return [asdict(row) for row in self.review.images] if self.record.accuracy else []

    def suspected_labels(self) -> list[dict[str, Any]]:
        """Returns the rows of suspected_labels.csv: labels that may be wrong, most suspect first.

        Returns:
            Dicts of image_id, file_name, kind, x1, y1, x2, y2, score, label, and the evidence.
            See docs/deploying.md. Empty if the run was not scored.
        """
        return [asdict(row) for row in self.review.suspects] if self.record.accuracy else []

    def __repr__(self) -> str:
        return summary.as_text(self.record, self.folder)

    def _repr_html_(self) -> str:
        return summary.as_html(self.record, self.folder)

    @property
    def ap(self) -> float | None:
        """COCO AP at IoU 0.5 to 0.95, or None if the run was not scored."""
        return self.record.accuracy.ap if self.record.accuracy else None

    @property
    def p90_ms(self) -> float | None:
        """How long a batch or a query waits for its answer. Of under ten batches, the longest."""
        scenario, latency = self.record.scenario, self.record.latency_ms
        if scenario and scenario.name != "offline":
            return scenario.query_ms["p90"]
        return (latency["total"].p90 or latency["total"].max) if latency else None

    @property
    def label(self) -> str | None:
        """The name that the run was given with `--label` or `label=`."""
        return self.record.label

    @property
    def commands(self) -> dict[str, str]:
        """The `detect` and `export` commands for a saved run's model, with its threshold."""
        return deployment_commands(self.folder, self.record) if self.folder else {}

    @property
    def notices(self) -> list[str]:
        """The warnings that a command would have printed."""
        return list(self.record.notices)

    def ms_per_image(self, stage: str = "total") -> list[float]:
        """The time per image of each batch, or nothing if that stage was not timed.

        Streams that work side by side share their time.
        """
        record = self.record
        if not record.latency_ms or stage not in record.latency_ms:
            return []
        streams = record.scenario.streams if record.scenario else 1
        return (np.array(record.latency_ms[stage].samples) / record.batch_sizes / streams).tolist()

    @property
    def stored_folder(self) -> Path:
        """The folder, for what only a saved run can do."""
        if self.folder is None:
            raise InputError("This run is only in memory. Save it first, with run.save(FOLDER).")
        return self.folder

    @property
    def command(self) -> str | None:
        """The command that repeats the run, or None if only Python can."""
        if self.folder is None or self.record.is_of_callable:
            return None
        config = ["--config", str(self.folder / CONFIG)]
        if scored := self.record.results:
            return shlex.join(
                ["yolometer", "score", scored.path or str(self.folder / DETECTIONS), *config]
            )
        return shlex.join(["yolometer", *(["train"] if self.history else []), *config])

    @cached_property
    def settings(self) -> Settings:
        """Every config key, with the value that the run had."""
        if self.contents:
            return flatten(
                [run_folder.stored_settings(self.contents.settings, self.contents.dataset)]
            )
        return flatten([read_config(self._own_folder() / CONFIG)])

    @cached_property
    def history(self) -> History | None:
        """The epochs of the training whose best weights the run measured."""
        has_history = self.folder and (self.folder / HISTORY).is_file()
        return History.read(self.stored_folder) if has_history else None

    @cached_property
    def matches(self) -> Matches:
        """Which detections are true positives. If not stored, it is worked out from the dataset."""
        if self.contents and self.contents.matches:
            return self.contents.matches
        if self.folder and (self.folder / MATCHES).is_file():
            return read_matches(self._own_folder() / MATCHES)
        dataset, results, categories, cap = self._scored
        return match_detections(dataset, results, CocoApi(dataset, categories, "hotcoco"), cap)

    @cached_property
    def analysis(self) -> Analysis:
        """The report's curves and errors. If not stored, it is worked out from the dataset."""
        if not self.contents and (self.stored_folder / ANALYSIS).is_file():
            return read_analysis(self._own_folder() / ANALYSIS)
        dataset, results, _, cap = self._scored
        threshold = self.settings["inference.plot_threshold"]
        return analyse(dataset, results, self.matches, cap, threshold, self.review.suspects)

    @cached_property
    def review(self) -> Review:
        """The images' errors and the suspected labels. If not stored, it needs the dataset."""
        if not self.contents and (self.stored_folder / REVIEW).is_file():
            return Review.read(self._own_folder())
        dataset, results, _, _ = self._scored
        threshold = self.settings["inference.plot_threshold"]
        return Review.of(dataset, results, self.matches, self._accuracy, threshold)

    @cached_property
    def _json(self) -> str:
        return json.dumps(asdict(self.record), allow_nan=False)

    def _own_folder(self) -> Path:
        """Files are read on use, and by then another run may have replaced them."""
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
        if self.record.accuracy is None:
            raise InputError(
                f"{self.folder or 'The run'} has no accuracy: {self.record.accuracy_note}."
            )
        return self.record.accuracy

    @cached_property
    def _scored(self) -> tuple[Dataset, Results, list[int], int]:
        accuracy, contents = self._accuracy, self.contents
        dataset, results = (contents.dataset, contents.results) if contents else self._read_again()
        ids = {entry.category_id for entry in accuracy.per_class}
        categories = [index for index, each in enumerate(dataset.categories) if each.id in ids]
        return dataset, results, categories, accuracy.max_detections

    def _read_again(self) -> tuple[Dataset, Results]:
        model, folder = self.record.model, self._own_folder()
        try:
            numbered = model and [f"class {label}" for label in range(model.classes)]
            learnt = self.history and self.settings["training.class_names"]
            names = learnt or self.settings["model.class_names"] or numbered or None
            with muted_notices(), showing_progress(False):  # the run has given its notices
                dataset = dataset_from_settings(
                    self.settings, class_names=names, needs_images=False
                )
                if dataset.annotations_digest() != self.record.data.annotations_sha256:
                    raise InputError(f"{dataset.source} has changed since the run.")
                return dataset, read_results(folder / DETECTIONS, dataset)
        except InputError as error:
            raise InputError(
                f"{self.folder} needs its dataset for this. {error} Set dataset.path in its "
                "config.yaml to the data that it ran on."
            ) from None
