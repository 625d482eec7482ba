"""The Python interface: evaluate, time, score, compare and tune. Commands run the same code.

A call prints nothing without `progress=True`, and only `tune` saves without `output=`. Its
warnings are in `Run.notices`, and also go to the logger `yolometer`. Bad input raises
`InputError`.
"""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from detection.config.idle import Usage, refuse_idle
from detection.config.keywords import keyword_settings, typed_keywords
from detection.config.merging import ConfigValues
from detection.config.options import OF_CALLABLE
from detection.config.reading import with_absolute_paths
from detection.config.values import Parser, fraction, positive, share
from detection.data.class_names import given_class_names
from detection.detector import Detector, PathLike
from detection.evaluation.result_ids import Conventions
from detection.jobs import resuming
from detection.jobs.job import Subject
from detection.jobs.measure import measure
from detection.jobs.processes import Request
from detection.jobs.score import ResultsSource, inherited_settings, score_results, scoring_settings
from detection.results.comparison import Comparison
from detection.results.run import Run
from detection.results.timing_noise import NOISE_BETWEEN_RUNS
from detection.results.tuning import Tuning
from detection.utils.errors import InputError, collected_notices, printed_notices
from detection.utils.files import user_path
from detection.utils.progress import showing_progress


def evaluate(
    detector: Detector,
    data: PathLike | None = None,
    *,
    split: str | None = None,
    limit: int | None = None,
    batch_size: int | None = None,
    tile: int | tuple[int, int] | None = None,
    classes: Sequence[str | int] | None = None,
    class_map: Mapping[str, str] | None = None,
    skip_bad: bool | None = None,
    eval_max_detections: int | None = None,
    min_precision: float | None = None,
    min_recall: float | None = None,
    slices: PathLike | None = None,
    corrupt: str | None = None,
    reference: Detector | PathLike | None = None,
    workers: int | None = None,
    download: bool = False,
    label: str | None = None,
    output: PathLike | None = None,
    force: bool = False,
    resume: bool = False,
    progress: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> Run:
    """Runs a detector on a dataset, and measures its COCO accuracy and its latency.

    Args:
        detector: A detector from `Detector.load` or `Detector.from_callable`.
        data: The dataset: a folder, a COCO annotation file, a YOLO data.yaml, or any other
            format in docs/datasets.md. Default: the dataset in the detector's config.
        split: The split of the dataset, such as "test". Default: its validation split.
        limit: Use a random sample of this many images. The seed is fixed, so the sample is
            reproducible. Default: all images, as with 0.
        batch_size: Images per batch. Default: the detector's batch size. A detector from
            `Detector.from_callable` takes only one image at a time.
        tile: Detect in tiles of this many pixels, or with 0 in none. Default: as the detector does.
        classes: The only classes to detect and score, by the model's names or labels. Default: the
            detector's.
        class_map: Maps the dataset's class names to the model's, where they differ, as in
            `{"pedestrian": "person"}`.
        skip_bad: Continue after bad data instead of raising an error. A missing or unreadable
            image counts as having no detections, and objects of unknown classes are left out.
        eval_max_detections: The maximum number of detections that are scored per image and class
            (COCO's maxDets). Default: 100, or more if an image has more objects of one class.
        min_precision: From 0 to 1. Choose the confidence threshold with the best recall among
            those with at least this precision. See `Run.operating_point`.
        min_recall: From 0 to 1. Choose the confidence threshold with the best precision among
            those with at least this recall. With both minimums or neither, F1 is maximised.
        slices: A CSV file with a row for each image, by whose columns `Run.slices` also goes.
        corrupt: Measure under a bad condition: "dark", "blur", "noise" or "jpeg". "dark:1" to
            "dark:5" sets the severity, which is 3 by default. See docs/failures.md.
        reference: A detector, or a model as for `Detector.load`, whose confident detections take
            the place of labels. `data` may then be any images or a video, and the run has
            `agreement` instead of `ap`.
        workers: The number of threads that read and resize images. With 0, the calling thread
            does it.
        download: Download any missing files of COCO val2017.
        label: A name for the run in tables, comparisons and reports.
        output: A folder to save the run and its HTML report in. Progress is saved there too, so
            that an interrupted run can be resumed. Default: nothing is saved.
        force: Overwrite an earlier run in `output`.
        resume: Resume the interrupted run in `output`.
        progress: Print progress bars and warnings to standard error.
        settings: Other config keys of the dataset, the evaluation or the report, as in
            `{"eval.backend": "pycocotools"}`. See docs/config-keys.md.

    Returns:
        A `Run` with the accuracy (AP, from 0 to 1), the latency (in milliseconds), and any
        warnings.

    Raises:
        InputError: If an argument, the dataset or the detector's output is invalid.

    Example:
        run = evaluate(Detector.load("demo.yaml"), limit=50)
        print(run.ap, run.p90_ms, run.notices)
    """
    keywords = {
        "data": data, "split": split, "limit": limit, "batch_size": batch_size,
        "class_map": class_map, "skip_bad": skip_bad, "eval_max_detections": eval_max_detections,
        "workers": workers, "min_precision": min_precision, "min_recall": min_recall,
        "label": label, "classes": classes, "tile": tile, "slices": slices, "corrupt": corrupt,
        "reference": OF_CALLABLE if isinstance(reference, Detector) else reference,
    }  # fmt: skip
    given = _given("evaluate", keywords, settings)
    subject = Subject.of_detector(detector, given, is_benchmark=False)
    if isinstance(reference, Detector):
        subject = replace(subject, reference=reference)
    refuse_idle(Usage("evaluate", typed_keywords(keywords, settings), subject.settings))
    if resume and (output is None or force):
        raise InputError(
            "resume=True needs output= set to the folder of the stopped run, and cannot be "
            "combined with force=True."
        )
    if resume and subject.info.is_callable:
        raise InputError(
            "A callable's run cannot be resumed, because there is no way to check that the "
            "callable is unchanged. Start a new run."
        )
    with _call(progress) as notes:
        if resume and (folder := _path(output)) and resuming.is_finished(folder):
            return resuming.open_finished(folder, lambda: subject, given)
        return _measured(subject, notes, output, download=download, force=force, resume=resume)


def measure_latency(
    detector: Detector,
    data: PathLike | None = None,
    *,
    seconds: float | None = None,
    iterations: int | None = None,
    batch_size: int | None = None,
    tile: int | tuple[int, int] | None = None,
    label: str | None = None,
    output: PathLike | None = None,
    force: bool = False,
    progress: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> Run:
    """Benchmarks the latency of a detector, as `--benchmark` does on the command line.

    It warms the detector up, and then times it repeatedly on a few images that are held in
    memory. Reading image files is not timed.

    Args:
        detector: A detector from `Detector.load` or `Detector.from_callable`.
        data: A dataset to take the images from. Default: the dataset in the detector's config,
            or else synthetic images.
        seconds: How long to measure, after the warm-up. At least 5 batches are always measured.
            Default: 60.
        iterations: The number of batches to measure. Pass this or `seconds`, not both.
        batch_size: Images per batch. Default: the detector's batch size.
        tile: Detect in tiles of this many pixels, or with 0 in none. Default: as the detector does.
        label: A name for the run in tables, comparisons and reports.
        output: A folder to save the run and its HTML report in. Default: nothing is saved.
        force: Overwrite an earlier run in `output`.
        progress: Print progress bars and warnings to standard error.
        settings: Other config keys of the benchmark, the dataset or the report, as in
            `{"benchmark.warmup": 10}`. See docs/config-keys.md.

    Returns:
        A `Run` with the latency (in milliseconds) and the throughput. Its `ap` is None.

    Raises:
        InputError: If an argument, the dataset or the detector's output is invalid.

    Example:
        run = measure_latency(Detector.load("demo.yaml"), iterations=20)
        print(run.p90_ms, run.to_dict()["images_per_second"])
    """
    if seconds is not None and iterations is not None:
        raise InputError("measure_latency got both seconds and iterations. Give one of them.")
    keywords = {
        "data": data, "seconds": seconds, "iterations": iterations if seconds is None else 0,
        "batch_size": batch_size, "workers": 0, "label": label, "tile": tile,
    }  # fmt: skip
    if iterations == 0:
        raise InputError("measure_latency: iterations must be 1 or more.")
    given = _given("measure_latency", keywords, settings)
    subject = Subject.of_detector(detector, given, is_benchmark=True)
    refuse_idle(Usage("measure_latency", typed_keywords(keywords, settings), subject.settings))
    with _call(progress) as notes:
        return _measured(subject, notes, output, force=force)


def score(
    results: ResultsSource,
    data: PathLike,
    *,
    class_names: Sequence[str] | Mapping[int, str] | PathLike | None = None,
    image_ids: str = "auto",
    category_ids: str = "auto",
    box_format: str = "auto",
    split: str | None = None,
    limit: int | None = None,
    classes: Sequence[str | int] | None = None,
    class_map: Mapping[str, str] | None = None,
    skip_bad: bool | None = None,
    eval_max_detections: int | None = None,
    min_precision: float | None = None,
    min_recall: float | None = None,
    slices: PathLike | None = None,
    reference: PathLike | None = None,
    label: str | None = None,
    output: PathLike | None = None,
    force: bool = False,
    progress: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> Run:
    """Computes the COCO accuracy of detections that you already have, without running a model.

    Args:
        results: The detections, in one of three forms. (1) The path of a COCO results file, or
            of a run's folder, whose images, classes and settings are kept. (2) The list of dicts
            that a results file holds, where each `bbox` is x, y, width, height in pixels. (3) A
            dict from each image's file name to its `Detections` or to a tuple `(boxes, scores,
            labels)`, where boxes are (N, 4) as x1, y1, x2, y2 in pixels.
        data: The dataset with the ground truth, in any format in docs/datasets.md.
        class_names: For form (3) only: the name of each label, as a list, a dict from labels to
            names, or a file. Not needed if the `Detections` have class names. Without any names,
            label 0 is the dataset's first category, and so on.
        image_ids: How to read `image_id` in COCO results: "ids" for the dataset's image ids,
            "names" for file names, or "auto" to detect which.
        category_ids: How to read `category_id` in COCO results: "ids" for the dataset's category
            ids, "from-0" or "from-1" for class indices, "coco" for COCO's category ids, "coco-80"
            for indices into COCO's 80 classes, "names" for class names, or "auto" to detect which.
        box_format: How to read the boxes: "xywh" for top left and size, "xyxy" for corners,
            "cxcywh" for centre and size, "yxyx" for corners with y first, or "auto" for the
            form's own format, unless the labels show that it is another.
        split: The split of the dataset, such as "test". Default: its validation split.
        limit: Use a random sample of this many images. The seed is fixed, so the sample is
            reproducible. Default: all images, as with 0.
        classes: The only classes to score, by the dataset's names. Default: all.
        class_map: Maps the dataset's class names to the model's, where they differ, as in
            `{"pedestrian": "person"}`. `{"person": ""}` leaves a class out. For forms (1) and
            (2), classes can be mapped only if the results name them.
        skip_bad: Continue after bad data instead of raising an error, as in `evaluate`.
        eval_max_detections: The maximum number of detections that are scored per image and class
            (COCO's maxDets). Default: 100, or more if an image has more objects of one class.
        min_precision: From 0 to 1. Choose the confidence threshold with the best recall among
            those with at least this precision. See `Run.operating_point`.
        min_recall: From 0 to 1. Choose the confidence threshold with the best precision among
            those with at least this recall. With both minimums or neither, F1 is maximised.
        slices: A CSV file with a row for each image, by whose columns `Run.slices` also goes.
        reference: A model whose confident detections take the place of labels, as in `evaluate`.
        label: A name for the run in tables, comparisons and reports.
        output: A folder to save the run and its HTML report in. Default: nothing is saved.
        force: Overwrite an earlier run in `output`.
        progress: Print progress bars and warnings to standard error.
        settings: Other config keys of the dataset, the evaluation or the report. See
            docs/config-keys.md.

    Returns:
        A `Run` with the accuracy and no latency.

    Raises:
        InputError: If an argument is invalid, or the detections do not match the dataset.

    Example:
        run = score("results.json", "annotations.json")
        run = score({"photo.jpg": ([[10, 20, 110, 220]], [0.9], [0])}, "data.yaml")
    """
    keywords = {
        "data": data, "split": split, "limit": limit, "class_map": class_map, "skip_bad": skip_bad,
        "eval_max_detections": eval_max_detections, "min_precision": min_precision,
        "min_recall": min_recall, "label": label, "classes": classes, "slices": slices,
        "reference": reference,
    }  # fmt: skip
    given = _given("score", keywords, settings)
    merged = scoring_settings(inherited_settings(results, given), given)
    names = None if class_names is None else given_class_names(class_names)
    ids = Conventions(image_ids, category_ids, box_format)
    with _call(progress) as notes:
        return score_results(
            results, merged, notes, class_names=names, ids=ids, output=_path(output), force=force
        )


def compare(
    baseline: Run | PathLike, candidate: Run | PathLike, *, noise: float = NOISE_BETWEEN_RUNS
) -> Comparison:
    """Compares the AP and the latency of two runs, and tests whether they differ significantly.

    The method is in docs/comparing.md.

    Args:
        baseline: The run to compare against, or its folder. The output calls it A.
        candidate: The new run, or its folder. The output calls it B.
        noise: How much the latency varies between identical runs on your machine, as a fraction:
            0.1 is 10 %. A change in latency is significant only if its whole confidence interval
            lies beyond this margin.

    Returns:
        A `Comparison` with the change in AP and the latency ratio, each with a 95 % confidence
        interval. If the runs used different data or machines, it says what is not comparable.

    Raises:
        InputError: If a folder holds no finished run, or `noise` is not from 0 to 1.

    Example:
        comparison = compare("runs/main", "runs/branch")
        print(comparison.accuracy_verdict, comparison.latency_verdict)
    """
    noise = _parsed("compare", "noise", "None" if noise is None else noise, fraction)
    with _call(progress=False):
        return Comparison.of(_as_run(baseline), _as_run(candidate), noise)


def tune(
    models: PathLike | Sequence[PathLike],
    data: PathLike | None = None,
    *,
    classes: Sequence[str | int] | None = None,
    fps: float | None = None,
    under_ms: float | None = None,
    min_precision: float | None = None,
    min_recall: float | None = None,
    min_ap: float | None = None,
    keep_ap: float | None = None,
    minutes: float = 10,
    output: PathLike | None = None,
    split: str | None = None,
    limit: int | None = None,
    class_map: Mapping[str, str] | None = None,
    reference: PathLike | None = None,
    corrupt: str | None = None,
    tile: int | tuple[int, int] | None = None,
    threads: int | None = None,
    calibration: PathLike | None = None,
    download: bool = False,
    progress: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> Tuning:
    """Searches models, sizes, precisions and runtimes for a goal, and writes the file to ship.

    With a speed limit it maximises accuracy: recall if a precision is asked, otherwise AP. With
    only an accuracy limit it maximises speed. The method is in docs/deploying.md.

    Args:
        models: One model or several, each as the first argument of `Detector.load`.
        data: Labelled images like those that the model will meet, in any format in
            docs/datasets.md.
        classes: The only classes to detect, such as `["person"]`. Default: all.
        fps: The fewest frames per second, at the 90th percentile (p90) of the latency.
        under_ms: The same limit, as the p90 latency in milliseconds.
        min_precision: From 0 to 1. The least precision on new images.
        min_recall: From 0 to 1. The least recall on new images.
        min_ap: From 0 to 1. The least AP.
        keep_ap: From 0 to 1. The least fraction of the best case's AP.
        minutes: The time for the whole job.
        output: The folder for the results. Give it again to resume. Default: a new folder under
            runs/.
        split: The split of the dataset, such as "test". Default: its validation split.
        limit: Use a random sample of this many images. Default: as many as the time allows.
        class_map: Maps the dataset's class names to the model's, where they differ.
        reference: A model whose confident detections take the place of labels, as in `evaluate`.
        corrupt: Tune for a bad condition, as in `evaluate`.
        tile: The size of the tiles, or 0 for none. Default: searched, if many objects are tiny.
        threads: The CPU threads that the model may use. Default: one per core.
        calibration: Other images, on which int8 is calibrated. Default: the train split.
        download: Download a library's model if it is missing.
        progress: Print progress and warnings to standard error.
        settings: Other config keys. One that you set, such as `model.image_size`, is not searched.

    Returns:
        A `Tuning` with the path of the file, and the run that measured it.

    Raises:
        InputError: If an argument or a file is invalid, or nothing meets the goal. The message
            then names the nearest case.

    Example:
        tuning = tune("best.pt", "data.yaml", classes=["person"], fps=15, min_precision=0.9)
        found = Detector.load(tuning.path)("photo.jpg")
    """
    from detection.jobs.tune.job import TuneRequest, questions_for, run_tune  # it imports onnx

    keywords = {
        "data": data, "classes": classes, "min_precision": min_precision, "min_recall": min_recall,
        "split": split, "limit": limit, "class_map": class_map, "threads": threads,
        "calibration": calibration, "tile": tile, "reference": reference, "corrupt": corrupt,
    }  # fmt: skip
    given = _given("tune", keywords, settings)
    listed = list(models) if isinstance(models, list | tuple) else [models]
    if not listed or not all(isinstance(model, str | os.PathLike) for model in listed):
        raise InputError(
            "tune takes the files or names of models. A loaded detector or a callable cannot be "
            "exported: for its threshold, use evaluate(detector, data, min_precision=0.9)."
        )
    names = [os.fspath(model) for model in listed]  # type: ignore[arg-type]
    speeds = {"fps": fps, "under_ms": under_ms, "minutes": minutes}
    goal = {name: _parsed("tune", name, x, positive) for name, x in speeds.items()}
    shares = {"min_ap": min_ap, "keep_ap": keep_ap}
    goal |= {name: _parsed("tune", name, x, share) for name, x in shares.items()}
    words = [f"--{name.replace('_', '-')}={x:g}" for name, x in goal.items() if x is not None]
    words += ["--download"] * download + [f"--output={output}"] * bool(output)
    words += [f"{k}={','.join(map(str, x)) if type(x) is list else x}" for k, x in given.items()]
    budget = goal.pop("minutes") or minutes
    request = TuneRequest(
        models=[{"model": name} for name in names],
        flags=given,
        typed=typed_keywords(keywords, settings),
        questions=questions_for(given, **goal),
        argv=["tune", *names, *words],
        minutes=budget,
        output=_path(output),
        download=download,
    )
    with _call(progress) as notes:
        show = partial(print, file=sys.stderr) if progress else lambda _: None
        return replace(run_tune(request, show), notices=notes)


def _parsed(function: str, name: str, value: Any, parse: Parser) -> Any:
    try:
        return None if value is None else parse(value)
    except ValueError as error:
        raise InputError(f"{function}: {name} must be {error}, not {value!r}.") from None


@contextmanager
def _call(progress: bool) -> Iterator[list[str]]:
    printing = printed_notices() if progress else nullcontext()
    with printing, showing_progress(bool(progress)), collected_notices() as notes:
        yield notes


def _measured(subject: Subject, notes: list[str], output: PathLike | None, **flags: Any) -> Run:
    run = measure(subject, Request(output=str(_path(output) or ""), **flags), notes)
    assert run is not None  # a loaded detector has no other ranks
    return run


def _given(
    function: str, keywords: Mapping[str, Any], settings: Mapping[str, Any] | None
) -> ConfigValues:
    return with_absolute_paths(keyword_settings(function, keywords, settings))


def _path(output: PathLike | None) -> Path | None:
    return None if output is None else user_path(output)


def _as_run(run: Run | PathLike) -> Run:
    if not isinstance(run, Run | str | os.PathLike):
        raise InputError(
            f"compare takes runs or their folders, not {type(run).__name__}. Pass the Run that "
            "evaluate, measure_latency or score returns."
        )
    return run if isinstance(run, Run) else Run.open(run)
