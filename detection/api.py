"""The Python interface: evaluate, time, score and compare. The commands run the same code.

A call prints nothing without `progress=True`, and writes nothing without `output=`. Its warnings
are in `Run.notices`, and go to the logger `yolometer`. Bad input raises `InputError`.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from detection.class_names import given_class_names
from detection.config.keywords import keyword_settings
from detection.config.merging import Settings
from detection.config.reading import with_absolute_paths
from detection.config.values import fraction
from detection.decisions.comparison import NOISE_BETWEEN_RUNS, Comparison
from detection.detector import Detector, PathLike
from detection.errors import InputError, collected_notices, printed_notices
from detection.evaluation.result_ids import IdOptions
from detection.progress import showing_progress
from detection.runner.loaded import job_settings, measure_loaded
from detection.runner.scoring_results import ResultsSource, score_results, scoring_settings
from detection.runs.run import Run


def evaluate(
    detector: Detector,
    data: PathLike | None = None,
    *,
    split: str | None = None,
    limit: int | None = None,
    batch_size: int | None = None,
    class_map: Mapping[str, str] | None = None,
    skip_bad: bool | None = None,
    eval_max_detections: int | None = None,
    min_precision: float | None = None,
    min_recall: float | None = None,
    workers: int | None = None,
    download: bool = False,
    label: str | None = None,
    output: PathLike | None = None,
    force: bool = False,
    resume: bool = False,
    progress: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> Run:
    """Runs a detector on each image of a dataset, and returns its COCO accuracy and its latency.

    Args:
        detector: From `Detector.load` or `Detector.from_callable`.
        data: A dataset as `--data` takes it: a folder, a COCO annotation file, a data.yaml, and so
            on. Default: the one that the detector's config names.
        split: The part of the dataset to use. Default: its validation split.
        limit: Use a seeded sample of this many images. 0 is all.
        batch_size: Images per batch. Default: the detector's.
        class_map: From the dataset's class names to the model's, where they differ.
        skip_bad: Score an unreadable image as no detections, instead of stopping.
        eval_max_detections: Detections that are scored per image and class. Default: 100.
        min_precision: Choose the operating point with the best recall at this precision or more.
        min_recall: Choose the one with the best precision at this recall or more. With neither,
            it has the best F1.
        workers: Threads that read and resize images. 0 does that on the calling thread.
        download: Fetch what is missing of COCO val2017.
        label: A name for the run in tables, comparisons and reports.
        output: A folder for the run, its report, and a journal until it has finished.
        force: Replace an earlier run in `output`.
        resume: Continue the stopped run in `output`.
        progress: Show progress bars and warnings on standard error.
        settings: Any other config keys of the dataset, the evaluation or the report.
    """
    keywords = {
        "data": data, "split": split, "limit": limit, "batch_size": batch_size,
        "class_map": class_map, "skip_bad": skip_bad, "eval_max_detections": eval_max_detections,
        "workers": workers, "min_precision": min_precision, "min_recall": min_recall,
        "label": label,
    }  # fmt: skip
    merged = job_settings(detector, _given("evaluate", keywords, settings), is_benchmark=False)
    with _call(progress) as notes:
        return measure_loaded(
            detector, merged, notes, _path(output), download=download, force=force, resume=resume
        )


def measure_latency(
    detector: Detector,
    data: PathLike | None = None,
    *,
    seconds: float | None = None,
    iterations: int | None = None,
    batch_size: int | None = None,
    label: str | None = None,
    output: PathLike | None = None,
    force: bool = False,
    progress: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> Run:
    """Warms a detector up and times it on a few images in memory, as `--benchmark` does.

    Args:
        detector: From `Detector.load` or `Detector.from_callable`.
        data: A dataset to take the images from. Default: the config's, or generated scenes.
        seconds: Measure for this long, and for at least 5 batches. Default: 60.
        iterations: Measure this many batches instead.
        batch_size: Images per batch. Default: the detector's.
        label: A name for the run in tables, comparisons and reports.
        output: A folder for the run and its report.
        force: Replace an earlier run in `output`.
        progress: Show progress bars and warnings on standard error.
        settings: Any other config keys of the benchmark, the dataset or the report.
    """
    if seconds is not None and iterations is not None:
        raise InputError("measure_latency takes seconds or iterations. Give one of them.")
    keywords = {
        "data": data, "seconds": seconds, "iterations": iterations if seconds is None else 0,
        "batch_size": batch_size, "workers": 0, "label": label,
    }  # fmt: skip
    if iterations == 0:
        raise InputError("measure_latency: iterations must be 1 or more.")
    given = _given("measure_latency", keywords, settings)
    merged = job_settings(detector, given, is_benchmark=True)
    with _call(progress) as notes:
        return measure_loaded(detector, merged, notes, _path(output), force=force)


def score(
    results: ResultsSource,
    data: PathLike,
    *,
    class_names: Sequence[str] | Mapping[int, str] | PathLike | None = None,
    image_ids: str = "auto",
    category_ids: str = "auto",
    split: str | None = None,
    limit: int | None = None,
    class_map: Mapping[str, str] | None = None,
    skip_bad: bool | None = None,
    eval_max_detections: int | None = None,
    min_precision: float | None = None,
    min_recall: float | None = None,
    label: str | None = None,
    output: PathLike | None = None,
    force: bool = False,
    progress: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> Run:
    """Scores detections that were made elsewhere. The run has accuracy, and no latency.

    Args:
        results: A COCO results file; the list of dicts that such a file holds; or a dict from each
            image's file name to its `Detections` or (boxes, scores, labels).
        data: A dataset as `--data` takes it.
        class_names: For such a dict, the names of its labels, unless its `Detections` carry them.
            Without any names, the labels are taken in the order of the dataset's categories.
        image_ids: What `image_id` is in COCO results: auto, ids or names.
        category_ids: What `category_id` is: auto, ids, from-0, from-1, coco, coco-80 or names.

    The other arguments are those of `evaluate`.
    """
    keywords = {
        "data": data, "split": split, "limit": limit, "class_map": class_map, "skip_bad": skip_bad,
        "eval_max_detections": eval_max_detections, "min_precision": min_precision,
        "min_recall": min_recall, "label": label,
    }  # fmt: skip
    merged = scoring_settings({}, _given("score", keywords, settings))
    names = None if class_names is None else given_class_names(class_names)
    ids = IdOptions(image_ids, category_ids)
    with _call(progress) as notes:
        return score_results(
            results, merged, notes, class_names=names, ids=ids, output=_path(output), force=force
        )


def compare(
    baseline: Run | PathLike, candidate: Run | PathLike, *, noise: float = NOISE_BETWEEN_RUNS
) -> Comparison:
    """Tells how a run differs from a baseline in AP and latency, with confidence intervals.

    Args:
        baseline: A run, or its folder.
        candidate: Likewise.
        noise: The fraction by which two timings of one thing may differ on this machine.
    """
    try:
        noise = fraction(noise)
    except ValueError as error:
        raise InputError(f"compare: noise must be {error}, not {noise!r}.") from None
    with _call(progress=False):
        return Comparison.of(_as_run(baseline), _as_run(candidate), noise)


@contextmanager
def _call(progress: bool) -> Iterator[list[str]]:
    printing = printed_notices() if progress else nullcontext()
    with printing, showing_progress(bool(progress)), collected_notices() as notes:
        yield notes


def _given(
    function: str, keywords: Mapping[str, Any], settings: Mapping[str, Any] | None
) -> Settings:
    return with_absolute_paths(keyword_settings(function, keywords, settings))


def _path(output: PathLike | None) -> Path | None:
    return None if output is None else Path(output).expanduser()


def _as_run(run: Run | PathLike) -> Run:
    if not isinstance(run, Run | str | os.PathLike):
        raise InputError(f"compare takes runs or their folders, not {type(run).__name__}.")
    return run if isinstance(run, Run) else Run.open(run)
