"""Scoring a job's detections, and building the run's record."""

import copy
import statistics
from dataclasses import dataclass, replace

from detection.benchmark.measurement import Measurement, Timing
from detection.data.dataset import Dataset
from detection.evaluation.confusion import note_few_true_positives, refuse_permuted_classes
from detection.evaluation.metrics import Accuracy, evaluate_with_matches
from detection.evaluation.operating_points import Goal
from detection.evaluation.result_boxes import require_corners_in_pixels
from detection.evaluation.results import tabulate_results
from detection.evaluation.results_file import warn_of_score_cut
from detection.jobs.artifacts import write_report
from detection.jobs.fingerprint import FIGURES
from detection.jobs.job import Job
from detection.jobs.scoring import Scoring
from detection.processing.tiles import tiles_of
from detection.results.record import DataRecord, ProtocolRecord, Record, TilesRecord
from detection.results.run import Contents
from detection.utils.errors import ProgressNotice, counted, listing, notify
from detection.utils.machine import peak_memory_mb

_ORDER_ADVICE = (
    "Give the model's names in its own order with --class-name-path (class_names=), or map them "
    "with --class-map. Check also that the labels count their classes from 0."
)
_ONE_STAGE = "The callable is timed as one stage, with its own preprocessing and NMS."


@dataclass(frozen=True)
class Evaluation:
    """A job's detections and their scores: its own, or those of a cached run."""

    data: DataRecord
    accuracy: Accuracy | None
    contents: Contents | None = None
    cached_run: str | None = None  # the name of its folder


def evaluate_detections(job: Job, measurement: Measurement) -> Evaluation:
    """Scores the detections, unless the job's plan skips scoring."""
    settings, dataset, scoring = job.settings, job.dataset, job.scoring
    samples = dataset.samples
    if late := [samples[i].name for i in measurement.skipped if not samples[i].fault]:
        notify(
            f"Could not read {counted(len(late), 'image')}, scored as having no detections: "
            f"{listing(late)}."
        )
    results = tabulate_results(measurement.found, scoring.categories)
    accuracy = matches = None
    if scoring.skipped_because is None:
        if job.detector.thresholds is None:  # nothing but its output tells how it is set
            require_corners_in_pixels(job.model.name, results, dataset)
        if (
            built_in := job.detector.model.postprocessing
        ).nms == "model" and built_in.score is None:
            warn_of_score_cut(job.model.name, results)
        if settings.eval.check_classes:
            is_assumed = scoring.matching == "by order"
            refuse_permuted_classes(dataset, results, _ORDER_ADVICE, is_assumed=is_assumed)
        accuracy, matches = evaluate_with_matches(
            dataset,
            results,
            scoring.categories.values(),
            job.evaluator,
            settings.eval.max_detections,
            Goal.of(settings),
        )
        if job.detector.thresholds is None:
            note_few_true_positives(job.model.name, matches)
    contents = Contents(
        settings=settings.as_dict(),
        dataset=dataset,
        results=results,
        category_ids=scoring.category_ids,
        matches=matches,
        found=measurement.found,
        image_statistics=measurement.image_statistics,
        write_report=write_report if settings.report.html else None,
    )
    return Evaluation(describe_data(dataset, scoring, measurement), accuracy, contents)


def make_record(job: Job, evaluation: Evaluation, timing: Timing, notes: list[str]) -> Record:
    """Puts the record together. `notes` is the list that collects the job's notices."""
    measurement, scenario, runtime = timing.measurement, timing.scenario, job.detector.runtime
    for warning in measurement.conditions.warnings() if measurement.conditions else ():
        notify(warning)
    if measurement.warmup_settled is False:
        notify("The latency was still falling after the warm-up. Raise benchmark.settle_seconds.")
    startup = {
        "load": job.detector.load_seconds,
        "compile": measurement.compile_seconds,
        "warmup": measurement.warmup_seconds,
    }
    return Record(
        label=job.settings.report.label or None,
        accuracy=evaluation.accuracy,
        accuracy_note=job.scoring.skipped_because,
        accuracy_from=evaluation.cached_run,
        latency_ms=measurement.latency,
        latency_note=_ONE_STAGE if runtime.is_whole_detector else None,
        suggested_tile=job.scoring.suggested_tile,
        speed_hint=runtime.speed_hint(),
        batch_sizes=measurement.batch_sizes,
        images_per_second=(scenario or measurement).images_per_second,
        scenario=scenario,
        ranks=measurement.ranks,
        conditions=measurement.conditions,
        energy=measurement.energy,
        startup_seconds={"warmup": startup["warmup"]} if runtime.is_whole_detector else startup,
        peak_memory_mb=peak_memory_mb(),
        peak_device_memory_mb=runtime.peak_device_memory_mb(),
        runtime=copy.deepcopy(runtime.info),  # later calls may add to it
        model=job.model,
        data=evaluation.data,
        protocol=describe_protocol(job, measurement, scored=bool(evaluation.accuracy)),
        fingerprint=None if runtime.is_whole_detector else job.fingerprint.only(FIGURES).compact(),
        notices=list(map(str, notes)),
        progress_notices=[str(note) for note in notes if isinstance(note, ProgressNotice)],
    )


def describe_data(dataset: Dataset, scoring: Scoring, measurement: Measurement) -> DataRecord:
    """Describes the images that were run, and how their classes were matched."""
    return DataRecord.of(
        dataset,
        len(measurement.found) + len(measurement.skipped),
        scoring.matching,
        [] if scoring.skipped_because else dataset.unmatched(scoring.categories.values()),
        measurement.skipped,
    )


def describe_protocol(job: Job, measurement: Measurement, *, scored: bool) -> ProtocolRecord:
    """Describes the resizing and the thresholds that the detector really applied."""
    detector, timed = job.detector, measurement.detector.thresholds
    preprocessor, thresholds, model = detector.preprocessor, detector.thresholds, detector.model
    measure = "agreement" if job.dataset.reference else "accuracy"
    protocol = ProtocolRecord(
        mode="benchmark" if job.settings.is_benchmark else measure,
        evaluator=job.evaluator if scored else None,
        image_size=preprocessor.size,
        resize=preprocessor.mode,
        batch_size=job.settings.images_per_batch,
        warmup_batches=measurement.warmup_batches,
        warmup_settled=measurement.warmup_settled,
        nms=model.postprocessing.nms,
        preprocessing=model.preprocessing,
        timed_threshold=timed.score if timed and timed != thresholds else None,
        tiles=_describe_tiles(job),
    )
    if thresholds is None:
        return protocol
    built_in, limit = model.postprocessing, thresholds.max_detections
    uses_our_nms = built_in.nms == "yolometer"
    uses_our_objectness = uses_our_nms and built_in.has_objectness
    return replace(
        protocol,
        obj_threshold=thresholds.objectness if uses_our_objectness else built_in.objectness,
        class_conf_threshold=max(thresholds.score, built_in.score or 0),
        iou_threshold=thresholds.iou if uses_our_nms else built_in.iou,
        pre_nms_topk_k=thresholds.max_boxes if uses_our_nms else None,
        nms_max_detections=min(limit, built_in.max_detections or limit),
    )


def _describe_tiles(job: Job) -> TilesRecord | None:
    if (tiling := job.detector.tiling) is None:
        return None
    sizes = [sample.size for sample in job.dataset.samples if not sample.fault]
    counts = [len(tiles_of(size, tiling)) for size in sizes]
    return TilesRecord(**vars(tiling), per_image=statistics.fmean(counts), most=max(counts))
