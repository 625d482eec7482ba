"""A job: everything that a run needs, made ready and checked before its first image."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from detection.builder.dataset import dataset_from_settings
from detection.builder.memory import require_memory
from detection.builder.parts import model_info
from detection.builder.setup import Setup
from detection.class_names import labels_in_use
from detection.data.dataset import Dataset
from detection.data.deep_images import refuse_two_ranges
from detection.detector import Detector
from detection.errors import InputError, notify
from detection.runner.dense_scenes import fitted_options, with_limit_of
from detection.runner.fingerprint import Fingerprint
from detection.runner.loading import load_detector
from detection.runner.options import JobOptions
from detection.runner.scoring import Scoring, plan_scoring
from detection.runs.record import ModelRecord
from detection.sources.components import ModelInfo


@dataclass(frozen=True)
class Job:
    """A detector, the dataset that it runs on, and what is to be measured."""

    options: JobOptions
    model: ModelRecord
    dataset: Dataset
    scoring: Scoring
    detector: Detector
    load_another: Callable[[], Detector] | None = None  # for each further stream of a scenario

    @cached_property
    def fingerprint(self) -> Fingerprint:
        detector = self.detector
        return Fingerprint.of(
            self.options.settings, detector.model, self.dataset, detector.calibration
        )


def options_of(setup: Setup) -> JobOptions:
    """Reads the job's options from a resolved config."""
    return JobOptions.of(setup.settings, is_trained=setup.is_trained)


def load_dataset(options: JobOptions, model: ModelInfo, download: bool = False) -> Dataset:
    """Reads and checks as much of the dataset as the job needs."""
    captions = model.captions
    return dataset_from_settings(
        options.settings,
        class_names=[captions[label] for label in labels_in_use(model.class_names, model.classes)],
        any_few=options.images_needed,
        download=download,
    )


def job_from_setup(setup: Setup, download: bool) -> Job:
    """Prepares the job that a command line describes."""
    if setup.settings["model.mode"] == "train":
        raise InputError(
            "model.mode is train, but this command does not train. To train, run `yolometer "
            "train` with the same flags. To measure this model, add `model.mode test` or "
            "--benchmark."
        )
    model = model_info(setup)
    require_memory(model)  # before a large dataset is checked
    return prepare_job(options_of(setup), model, lambda: load_detector(setup), download)


def prepare_job(
    options: JobOptions,
    model: ModelInfo,
    load: Callable[[], Detector],
    download: bool,
    *,
    is_loaded: bool = False,
) -> Job:
    """Checks the dataset against the model, and only then calls `load`, which may take minutes."""
    record = ModelRecord.of(model)
    dataset = load_dataset(options, model, download)
    scoring = plan_scoring(options, model, dataset)
    images = options.batch_size if options.is_benchmark else len(dataset.samples)
    if (batch_size := min(options.batch_size, images)) > 1:
        require_memory(model, batch_size, is_loaded=is_loaded)
    detector = load()
    for notice in detector.notices:
        notify(notice)
    if detector.calibration and scoring.skipped_because is None:
        refuse_two_ranges(detector.calibration.dataset, dataset)
        seen = {sample.digest for sample in detector.calibration.samples}
        shared = sum(sample.digest in seen for sample in dataset.samples)
        if shared and options.settings["int8.max_loss"]:
            raise InputError(
                f"--int8-max-loss chose the layers on {shared} of the images that are to be "
                "scored, which flatters the accuracy. Give --calibration other images."
            )
    options = fitted_options(options, dataset)
    detector = with_limit_of(options, detector)
    return Job(options, record, dataset, scoring, detector, lambda: with_limit_of(options, load()))
