"""A job: everything that a run needs, made ready and checked before its first image."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from detection.benchmark.datasets import dataset_to_score
from detection.benchmark.passes import IMAGES_IN_MEMORY
from detection.config.keys import OPTIONS
from detection.config.merging import ConfigValues
from detection.config.options import GENERATED, OF_CALLABLE
from detection.config.reading import for_data_of
from detection.config.settings import Settings
from detection.data.class_names import labels_in_use
from detection.data.corruptions import uncorrupted
from detection.data.dataset import Dataset
from detection.data.deep_images import refuse_two_ranges
from detection.detector import Detector
from detection.evaluation.caps import LIMIT_KEY, STANDARD_LIMIT, detection_limit
from detection.evaluation.coco_api import evaluator_for
from detection.jobs.fingerprint import Fingerprint
from detection.jobs.readings import read_on_labels
from detection.jobs.scoring import Scoring, plan_scoring, with_suggested_tile
from detection.models.exported.model import ExportedModel
from detection.models.exported.reading import READING_KEYS
from detection.models.model import Model, ModelInfo, wanted_labels
from detection.models.opening import fitted_batch_size
from detection.results.record import ModelRecord
from detection.runtimes.choice import choose_runtime, settled
from detection.runtimes.memory import require_memory
from detection.utils.errors import InputError, notify

if TYPE_CHECKING:  # it is slow to import
    from detection.models.calibration import Calibration

# The keys that a job reads. The others were settled when its detector was loaded.
_JOB_KEYS = (
    "dataset.", "eval.", "report.", "download.", "benchmark.", "inference.plot_",
    "model.micro_batch_size", "system.num_workers", "system.seed", "inference.classes", "tiles.",
)  # fmt: skip
_OF_RACE = ("dataset.class_map", "inference.classes", "tiles.size")
_SCENARIO_KEYS = [f"benchmark.{x}" for x in ("scenario", "rate", "latency_bound_ms", "streams")]


@dataclass(frozen=True)
class Subject:
    """What a job measures: a model that is yet to be loaded, or a detector that already is."""

    settings: Settings  # the job's
    info: ModelInfo
    source: Model | Detector
    reference: Detector | None = None  # a loaded one, in place of `dataset.reference`

    @classmethod
    def of_model(cls, model: Model) -> "Subject":
        model = settled(model)
        return cls(model.settings, model.info, model)

    @classmethod
    def of_detector(
        cls, detector: Detector, given: ConfigValues, *, is_benchmark: bool
    ) -> "Subject":
        """Merges a call's settings into the detector's, and refuses those that cannot apply."""
        if not isinstance(detector, Detector):
            raise InputError(
                f"Expected a Detector, not {type(detector).__name__}. Make one with "
                "Detector.load(weights=FILE) or Detector.from_callable(function, class_names)."
            )
        if fixed := [key for key in given if not key.startswith(_JOB_KEYS)]:
            raise InputError(f"{fixed[0]} is a setting of the detector. Pass it to Detector.load.")
        if any(key in given for key in _SCENARIO_KEYS):
            raise InputError(
                "A scenario must run in a separate process. Run it with yolometer --benchmark "
                "--scenario."
            )
        plain = {key: OPTIONS[key].default for key in (*_SCENARIO_KEYS, "benchmark.accuracy")}
        mode = {"model.mode": "test_inference" if is_benchmark else "test"}
        info, own = detector.model, for_data_of(detector.settings, given)
        settings = Settings.of(own | plain | mode | given)
        if not info.is_callable:
            batch_size = fitted_batch_size(info, settings, is_given=True)
            return cls(settings.changed({"model.micro_batch_size": batch_size}), info, detector)
        if settings.model.micro_batch_size > 1:
            raise InputError("A callable takes one image at a time. Leave out batch_size.")
        return cls(settings.changed({"model.weights": OF_CALLABLE}), info, detector)

    @property
    def is_loaded(self) -> bool:
        return isinstance(self.source, Detector)

    @property
    def goes_over_dataset(self) -> bool:
        return self.settings.goes_over_dataset(self.info.is_trained)

    @property
    def max_images(self) -> int | None:
        """How many images the job reads, or None for all of the dataset's."""
        batch_size = self.settings.images_per_batch
        return None if self.goes_over_dataset else max(IMAGES_IN_MEMORY, batch_size)

    def load(self) -> Detector:
        return self.source if isinstance(self.source, Detector) else Detector(self.source)

    def read_dataset(self, download: bool = False) -> Dataset:
        """Reads and checks as much of the dataset as the job needs."""
        captions, labels = (
            self.info.captions,
            labels_in_use(self.info.class_names, self.info.classes),
        )
        names = [captions[label] for label in labels]
        return dataset_to_score(
            self.settings,
            names,
            max_images=self.max_images,
            download=download,
            reference=self.reference,
        )

    def with_dataset(self, download: bool = False) -> tuple["Subject", Dataset]:
        """Reads the dataset, and has its labels settle how an exported file is fed and decoded."""
        dataset = self.read_dataset(download)
        settled_here = self.read_on(dataset)
        is_same = settled_here.info.captions == self.info.captions
        return settled_here, dataset if is_same else settled_here.read_dataset(download)

    def read_on(self, dataset: Dataset) -> "Subject":
        """Returns the subject in the reading that the labels bear out. A detector adopts it too."""
        source = self.source
        model = source.exported if isinstance(source, Detector) else source
        if not isinstance(model, ExportedModel) or dataset.format == GENERATED:
            return self
        # A reference may itself be misread, so it only settles what nothing else does.
        if not ((self.settings.asks_for_ap and not dataset.reference) or model.open_keys):
            return self
        if model.info.class_names != self.info.class_names:  # assigned to the detector since
            return self
        of_job, of_model = (
            {key: settings.as_dict()[key] for key in _OF_RACE}
            for settings in (self.settings, model.settings)
        )
        read = read_on_labels(model.with_settings(of_job), uncorrupted(dataset)).with_settings(
            of_model
        )
        if not isinstance(source, Detector):
            return Subject.of_model(read)
        source.adopt(read)
        values = read.settings.as_dict()
        settings = self.settings.changed({key: values[key] for key in READING_KEYS})
        return replace(self, settings=settings, info=source.model)

    def fingerprint(self, dataset: Dataset, calibration: "Calibration | None") -> Fingerprint:
        return Fingerprint.of(self.settings, self.info, dataset, calibration)

    def require_memory(self, batch_size: int) -> None:
        source = self.source
        runtime = source.runtime_options if isinstance(source, Detector) else choose_runtime(source)
        require_memory(self.info, self.settings, runtime, batch_size, is_loaded=self.is_loaded)


@dataclass(frozen=True)
class Job:
    """A detector, the dataset that it runs on, and what is to be measured."""

    settings: Settings
    model: ModelRecord
    dataset: Dataset
    scoring: Scoring
    detector: Detector
    load: Callable[[], Detector] | None = None  # for each further stream of a scenario

    @classmethod
    def prepare(cls, subject: Subject, download: bool = False) -> "Job":
        """Checks the dataset against the model, and only then loads it, which may take minutes."""
        settings = subject.settings
        if settings.model.mode == "train":
            raise InputError(
                "model.mode is train, but this command does not train. To train, run `yolometer "
                "train` with the same flags. To measure this model, add `model.mode test` or "
                "--benchmark."
            )
        if not subject.is_loaded:
            subject.require_memory(1)  # before a large dataset is checked
        subject, dataset = subject.with_dataset(download)
        settings = subject.settings
        record = ModelRecord.of(subject.info, settings)
        scoring = plan_scoring(settings, subject.info, dataset)
        batch_size = settings.model.micro_batch_size
        if not (settings.is_benchmark or settings.tiling):
            batch_size = min(batch_size, len(dataset.samples))
        if batch_size > 1:
            subject.require_memory(batch_size)
        detector = _with_classes(subject.load(), settings).with_tiles_of(settings)
        for notice in detector.notices:
            notify(notice)
        if detector.calibration and scoring.skipped_because is None:
            _check_calibration(detector.calibration, dataset)
        scoring = with_suggested_tile(scoring, settings, detector.preprocessor, dataset)
        return cls(settings, record, dataset, scoring, detector, subject.load).fitted()

    def fitted(self) -> "Job":
        """Returns the job with a limit on detections that holds all of an image's objects.

        A raised limit goes into config.yaml, where `detect` and `export` find it.
        """
        limit = detection_limit(self.dataset, self.settings)
        settings = self.settings.changed({LIMIT_KEY: limit} if limit > STANDARD_LIMIT else {})
        return replace(
            self,
            settings=settings,
            detector=self.detector.with_limit(settings.inference.nms_max_detections),
        )

    def at_threshold(self, confidence: float) -> "Job":
        """Returns the job with copies of its detectors that keep only scores above this."""
        return replace(
            self,
            detector=self.detector.above(confidence),
            load=lambda: self.another_detector().above(confidence),
        )

    def another_detector(self) -> Detector:
        assert self.load is not None
        detector = _with_classes(self.load(), self.settings)
        return detector.with_limit(self.settings.inference.nms_max_detections)

    @cached_property
    def evaluator(self) -> str:
        return evaluator_for(self.settings.eval.backend, self.dataset)

    @cached_property
    def fingerprint(self) -> Fingerprint:
        detector = self.detector
        return Fingerprint.of(self.settings, detector.model, self.dataset, detector.calibration)


def _check_calibration(calibration: "Calibration", dataset: Dataset) -> None:
    refuse_two_ranges(calibration.dataset, dataset)
    seen = {sample.digest for sample in calibration.samples}
    if calibration.max_loss and (shared := sum(x.digest in seen for x in dataset.samples)):
        raise InputError(
            f"--int8-max-loss chose the layers on {shared} of the images that are to be "
            "scored, which flatters the accuracy. Give --calibration other images."
        )


def _with_classes(detector: Detector, settings: Settings) -> Detector:
    """Returns a detector for the job's classes. That may be a copy on the same runtime."""
    wanted, loaded = wanted_labels(settings, detector.model), detector.decoder.labels
    if wanted == loaded:
        return detector
    if loaded and not (wanted and set(wanted) <= set(loaded)):
        raise InputError(
            "This detector was loaded for only some of these classes. Load it with all that you "
            "want to score."
        )
    narrowed = copy.copy(detector)
    narrowed.decoder = copy.copy(detector.decoder)
    narrowed.decoder.labels = wanted
    return narrowed
