"""Deciding, before any image is run, whether and how its detections will be scored."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from detection.config.options import GENERATED
from detection.config.settings import Settings
from detection.config.values import pairs_as_map
from detection.data.dataset import Dataset, Id
from detection.evaluation.caps import (
    LIMIT_KEY,
    STANDARD_CAP,
    STANDARD_LIMIT,
    detection_limit,
    most_objects,
    most_of_one_class,
)
from detection.evaluation.class_matching import match_classes
from detection.models.model import ModelInfo, wanted_labels
from detection.processing.nms import Thresholds
from detection.processing.preprocessing import Preprocessor
from detection.processing.small_objects import TINY_PIXELS, tiny_fraction
from detection.structures import Postprocessing
from detection.utils.errors import InputError, notify

_LEAST_USUAL_IOU = 0.45  # Darknet's own
TRY_TILES = "Tiles may find them, at a cost in speed"


@dataclass(frozen=True)
class Scoring:
    """Whether a job is scored, and which category each of the model's classes stands for."""

    skipped_because: str | None
    matching: str | None  # None where the classes are not the dataset's
    categories: dict[int, int]  # from a class to an index into `category_ids`
    category_ids: Sequence[Id]
    captions: Sequence[str]  # a name for each class
    suggested_tile: int | None = None


def plan_scoring(settings: Settings, model: ModelInfo, dataset: Dataset) -> Scoring:
    """Matches the model's classes to the dataset's, and warns of what would understate AP."""
    skipped_because = _reason_not_to_score(settings, model, dataset)
    if (
        not model.is_callable
        and settings.goes_over_dataset(model.is_trained)
        and settings.eval.metrics
    ):
        _warn_of_understated_ap(Thresholds.of(settings), model.postprocessing)
        if model.weights_format in (
            "onnx",
            "tflite",
            "openvino",
        ):  # a library's model is given ours
            _warn_of_fixed_thresholds(model)
    labels, captions, wanted = range(model.classes), model.captions, wanted_labels(settings, model)
    if skipped_because and not dataset.names_classes:
        return Scoring(skipped_because, None, {label: label for label in labels}, labels, captions)
    try:
        match = match_classes(
            model.class_names,
            model.classes,
            dataset,
            pairs_as_map(settings.dataset.class_map),
            wanted,
        )
    except InputError as error:
        if dataset.reference:
            whose = f"The dataset's classes are those of the reference, {dataset.reference.name}."
            raise InputError(f"{error} {whose}") from None
        if skipped_because is None and dataset.format != GENERATED:
            raise
        reason = (
            skipped_because or "the model's classes are not in the generated scenes; give --data"
        )
        return Scoring(reason, None, {label: label for label in labels}, labels, captions)
    if skipped_because is None:
        if dataset.used_categories.isdisjoint(match.categories.values()):
            subject = "The reference detects" if dataset.reference else "These images have"
            raise InputError(
                f"{subject} no object of any class that is to be scored. Check --classes and "
                "--class-map, or raise --limit."
            )
        note_low_cap(dataset, settings.eval.max_detections)
        _note_low_limit(settings, model, dataset)
    if not model.class_names:
        for label, category in match.categories.items():
            captions[label] = dataset.categories[category].name
    category_ids = [category.id for category in dataset.categories]
    return Scoring(skipped_because, match.method, match.categories, category_ids, captions)


def with_suggested_tile(
    scoring: Scoring, settings: Settings, preprocessor: Preprocessor, dataset: Dataset
) -> Scoring:
    """Says so if resizing leaves many objects only a few pixels, and adds a tile size to try."""
    if scoring.skipped_because or settings.tiles.size != "auto" or not preprocessor.size:
        return scoring
    if not (tiny := tiny_fraction(dataset, preprocessor, set(scoring.categories.values()))):
        return scoring
    tile = max(preprocessor.size)
    notify(
        f"{100 * tiny:.0f} % of the objects are under {TINY_PIXELS} pixels across after resizing. "
        f"{TRY_TILES}: measure --tile {tile} (tile={tile})."
    )
    return replace(scoring, suggested_tile=tile)


def note_low_cap(dataset: Dataset, cap: int | str) -> None:
    """Says so if the user's own cap is below the number of objects."""
    if (
        isinstance(cap, int)
        and not dataset.is_federated
        and cap < (most := most_of_one_class(dataset))
    ):
        notify(
            f"eval.max_detections is set to {cap}, and an image has {most} objects of one class. "
            "--eval-max-detections auto scores enough detections to find them all."
        )


def _note_low_limit(settings: Settings, model: ModelInfo, dataset: Dataset) -> None:
    """Says so if the user's own limit, or the model's, is below the number of objects."""
    given, most = settings.inference.nms_max_detections, most_objects(dataset, settings.tiling)
    limit, built_in = detection_limit(dataset, settings), model.postprocessing.max_detections
    crowded = f"{'a tile' if settings.tiling else 'an image'} has {most} objects"
    if built_in and built_in < min(most, limit):
        notify(f"{model.name} gives at most {built_in} detections, and {crowded}.")
    elif not model.is_callable and given != "auto" and STANDARD_LIMIT <= limit < most:
        notify(
            f"{LIMIT_KEY} is set to {limit}, and {crowded}. "
            "--nms-max-detections auto keeps enough detections to find them all."
        )


def _warn_of_understated_ap(thresholds: Thresholds, built_in: Postprocessing) -> None:
    published, uses_our_nms = Thresholds(), built_in.nms == "yolometer"
    stricter = {
        "inference.obj_threshold": built_in.has_objectness
        and thresholds.objectness > published.objectness,
        "inference.class_conf_threshold": thresholds.score > published.score,
        "inference.iou_threshold": uses_our_nms and thresholds.iou < _LEAST_USUAL_IOU,
        "inference.pre_nms_topk_k": uses_our_nms and thresholds.max_boxes is not None,
        "inference.nms_max_detections": thresholds.max_detections < published.max_detections,
    }
    if keys := [f"{key} {x}" for key, x in thresholds.as_settings().items() if stricter[key]]:
        notify(
            f"AP will be understated because of {', '.join(keys)}. Published results use "
            f"confidence thresholds of {published.score}, NMS at IoU {published.iou}, no limit on "
            f"the boxes before NMS, and up to {published.max_detections} detections per image."
        )


def _warn_of_fixed_thresholds(model: ModelInfo) -> None:
    built_in, usual = model.postprocessing, Thresholds()
    stricter = [
        (built_in.score or 0) > usual.score and f"a confidence threshold of {built_in.score:g}",
        (built_in.objectness or 0) > max(usual.objectness, built_in.score or 0)
        and f"an objectness threshold of {built_in.objectness:g}",
        built_in.iou is not None
        and built_in.iou < _LEAST_USUAL_IOU
        and f"NMS at IoU {built_in.iou:g}",
        (built_in.max_detections or STANDARD_CAP) < STANDARD_CAP
        and f"a limit of {built_in.max_detections} detections",
    ]
    if fixed := [threshold for threshold in stricter if threshold]:
        notify(
            f"AP will be understated: {model.name} has {' and '.join(fixed)} built in. For the "
            f"full AP, export it without NMS, or with a confidence threshold of {usual.score}, IoU "
            f"{usual.iou} and {usual.max_detections} detections."
        )


def _reason_not_to_score(settings: Settings, model: ModelInfo, dataset: Dataset) -> str | None:
    if not model.is_trained:
        ways = "--weights FILE or --download" if model.family else "--weights FILE"
        return f"the weights are random; give trained ones with {ways}"
    if settings.is_benchmark and not settings.benchmark.accuracy:
        return "this is a latency benchmark"
    if not settings.eval.metrics:
        return "scoring is switched off (--no-eval)"
    if dataset.format == GENERATED and not (model.class_names or dataset.reference):
        return "the model is not known to be trained on generated scenes; give --data"
    if not any(sample.annotations for sample in dataset.samples):
        return "the images have no annotations; --reference MODEL measures agreement without any"
    return None
