"""Deciding, before any image is run, whether and how its detections will be scored."""

from collections.abc import Sequence
from dataclasses import dataclass

from detection.config.options import GENERATED
from detection.data.dataset import Dataset, Id
from detection.errors import InputError, notify
from detection.evaluation.class_matching import match_classes
from detection.evaluation.metrics import STANDARD_CAP, warn_of_dense_scenes
from detection.evaluation.operating_points import Goal
from detection.postprocess.nms import Thresholds
from detection.runner.options import JobOptions
from detection.sources.components import ModelInfo, Postprocessing

_LEAST_USUAL_IOU = 0.45  # Darknet's own


@dataclass(frozen=True)
class Scoring:
    """Whether a job is scored, and which category each of the model's classes stands for."""

    skipped_because: str | None
    matching: str | None  # None where the classes are not the dataset's
    categories: dict[int, int]  # from a class to an index into `category_ids`
    category_ids: Sequence[Id]
    captions: Sequence[str]  # a name for each class


def plan_scoring(options: JobOptions, model: ModelInfo, dataset: Dataset) -> Scoring:
    """Matches the model's classes to the dataset's, and warns of what would understate AP."""
    skipped_because = _reason_not_to_score(options, model, dataset)
    thresholds = Thresholds.from_settings(model.settings) if model.settings else None
    if thresholds and options.goes_over_dataset and options.scores:
        _warn_of_understated_ap(thresholds, model.postprocessing)
        if model.weights_format == "onnx":  # a library's model is given ours
            _warn_of_fixed_thresholds(model)
    if skipped_because and options.goal != Goal():
        notify(f"--min-precision and --min-recall have no effect, because {skipped_because}.")
    labels, captions = range(model.classes), model.captions
    if skipped_because and not dataset.names_classes:
        return Scoring(skipped_because, None, {label: label for label in labels}, labels, captions)
    try:
        match = match_classes(model.class_names, model.classes, dataset, options.class_map)
    except InputError:
        if skipped_because is None and dataset.format != GENERATED:
            raise
        reason = (
            skipped_because or "the model's classes are not in the generated scenes; give --data"
        )
        return Scoring(reason, None, {label: label for label in labels}, labels, captions)
    if skipped_because is None:
        nms_limit = thresholds.max_detections if thresholds else None
        warn_of_dense_scenes(dataset, options.max_detections, nms_limit)
    if not model.class_names:
        for label, category in match.categories.items():
            captions[label] = dataset.categories[category].name
    category_ids = [category.id for category in dataset.categories]
    return Scoring(skipped_because, match.method, match.categories, category_ids, captions)


def _warn_of_understated_ap(thresholds: Thresholds, own: Postprocessing) -> None:
    published, is_ours = Thresholds(), own.nms == "yolometer"
    stricter = {
        "inference.obj_threshold": own.has_objectness
        and thresholds.objectness > published.objectness,
        "inference.class_conf_threshold": thresholds.score > published.score,
        "inference.iou_threshold": is_ours and thresholds.iou < _LEAST_USUAL_IOU,
        "inference.pre_nms_topk_k": is_ours and thresholds.max_boxes is not None,
        "inference.nms_max_detections": thresholds.max_detections < published.max_detections,
    }
    if keys := [f"{key} {x}" for key, x in thresholds.as_settings().items() if stricter[key]]:
        notify(
            f"AP will be understated by {', '.join(keys)}. Published figures use thresholds of "
            f"{published.score}, NMS at IoU {published.iou}, no cap before it and "
            f"{published.max_detections} detections."
        )


def _warn_of_fixed_thresholds(model: ModelInfo) -> None:
    own, usual = model.postprocessing, Thresholds()
    stricter = [
        (own.score or 0) > usual.score and f"a score threshold of {own.score:g}",
        own.iou is not None and own.iou < _LEAST_USUAL_IOU and f"NMS at IoU {own.iou:g}",
        (own.max_detections or STANDARD_CAP) < STANDARD_CAP
        and f"a limit of {own.max_detections} detections",
    ]
    if fixed := [each for each in stricter if each]:
        notify(
            f"AP will be understated: {model.name} has {' and '.join(fixed)} built in. For the "
            f"full AP, export it without NMS, or with a score threshold of {usual.score}, IoU "
            f"{usual.iou} and {usual.max_detections} detections."
        )


def _reason_not_to_score(options: JobOptions, model: ModelInfo, dataset: Dataset) -> str | None:
    if not model.is_trained:
        ways = "--weights FILE or --download" if model.family else "--weights FILE"
        return f"the weights are seeded; give trained ones with {ways}"
    if options.is_benchmark and not options.settings["benchmark.accuracy"]:
        return "this is a latency benchmark"
    if not options.scores:
        return "scoring is switched off (--no-eval)"
    if dataset.format == GENERATED and not model.class_names:
        return "nothing says that the model was trained on generated scenes; give --data"
    if not any(sample.annotations for sample in dataset.samples):
        return "the images have no annotations"
    return None
