"""Labelling images with a reference model, so that agreement with it can be measured."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from detection.benchmark.passes import accuracy_pass
from detection.config.options import OF_CALLABLE
from detection.config.settings import Settings
from detection.config.values import pairs_as_map
from detection.data.class_names import display_names
from detection.data.dataset import Annotation, Category, Dataset, Reference
from detection.data.merging import with_merged_categories
from detection.detector import Detector
from detection.evaluation.neighbours import block_length
from detection.evaluation.results import Results, tabulate_results
from detection.models.model import Model, ModelInfo
from detection.models.naming import with_model
from detection.models.opening import open_model
from detection.processing.nms import Thresholds
from detection.utils.cache import cached_arrays
from detection.utils.errors import InputError, muted_notices
from detection.utils.files import read_json

THRESHOLD = 0.25
_MOST_DETECTIONS = 10_000  # the threshold is what limits them


def labelled_by_reference(
    dataset: Dataset, settings: Settings, detector: Detector | None, download: bool
) -> Dataset:
    """Returns the dataset with the reference's confident detections as its annotations.

    Those of a model in a file are cached, so that the cases of a sweep share them.
    """
    if detector:
        info, threshold = detector.model, _own_threshold(detector.model, detector.thresholds)
        results = _detections(detector, dataset, settings, threshold)
    else:
        model, threshold = _opened(settings, download)
        info, values = model.info, model.settings.as_dict()
        fingerprint = {
            "reference": [info.name, info.weights_sha256, info.cfg_sha256, threshold],
            "settings": {k: x for k, x in values.items() if k != "system.threads"},
            "images": [dataset.images_digest(), [(x.name, x.size) for x in dataset.samples]],
            "scenes": [dataset.source, settings.dataset.skip_bad],
        }
        (results,) = cached_arrays(
            fingerprint, lambda: [_detections(Detector(model), dataset, settings, threshold)]
        )
    if not len(results):
        raise InputError(
            f"The reference {info.name} detects nothing above a confidence of {threshold:g} in "
            "these images, so there is nothing to agree with. Check --reference and --data."
        )
    labels: list[list[Annotation]] = [[] for _ in dataset.samples]
    for image, x, y, width, height, _, label in results.tolist():
        labels[int(image)].append(Annotation((x, y, width, height), int(label), width * height))
    names = display_names(info.class_names, info.classes)
    block = block_length(results, len(labels))
    labelled = replace(
        dataset,
        samples=tuple(
            replace(x, annotations=tuple(y)) for x, y in zip(dataset.samples, labels, strict=True)
        ),
        categories=tuple(Category(*pair) for pair in enumerate(names or info.captions)),
        used_categories=frozenset(results[:, 6].astype(int).tolist()),
        names_classes=names is not None,
        reference=Reference(info.name, info.weights_sha256, threshold, block),
    )
    return with_merged_categories(labelled, pairs_as_map(settings.dataset.class_map))


def _opened(settings: Settings, download: bool) -> tuple[Model, float]:
    """Opens the reference with its own settings, and returns it with its threshold."""
    if (name := settings.dataset.reference) == OF_CALLABLE:
        raise InputError("The reference was a detector in Python, so it can only be given there.")
    shared = {"system.threads": settings.system.threads, "system.device": settings.system.device}
    try:
        config, overrides = with_model(name, None, shared)
        model = open_model(config, overrides, "--reference", download=download)
        model.require_reading()
    except InputError as error:
        raise InputError(f"--reference: {error}") from None
    if not model.info.is_trained:
        raise InputError(f"--reference: {name} has no trained weights. Give a file of weights.")
    of_run = _threshold_of_run(Path(config)) if config else None
    return model, of_run or _own_threshold(model.info, Thresholds.of(model.settings))


def _threshold_of_run(config: Path) -> float | None:
    path = config.with_name("result.json")
    record: dict[str, Any] = (
        read_json(path) if config.name == "config.yaml" and path.is_file() else {}
    )
    scores = record.get("accuracy") or record.get("agreement") or {}
    return (scores.get("operating_point") or {}).get("threshold")


def _own_threshold(info: ModelInfo, thresholds: Thresholds | None) -> float:
    """A threshold that was chosen for deployment counts, and not one that a tool sets for AP."""
    built_in, asked = info.postprocessing.score or 0, thresholds.score if thresholds else 0
    chosen = max(asked, built_in if info.family == "yolometer-nms" else 0)
    return max(chosen if chosen > Thresholds.score else THRESHOLD, built_in)


def _detections(
    detector: Detector, dataset: Dataset, settings: Settings, threshold: float
) -> Results:
    detector = detector.above(threshold).with_limit(_MOST_DETECTIONS)
    with muted_notices(), detector.running(1):
        found = accuracy_pass(
            detector, dataset.samples, 1, 1, skip_bad=settings.dataset.skip_bad, title="Reference"
        ).found
    results = tabulate_results(found, {label: label for label in range(detector.classes)})
    return results[np.min(results[:, 3:5], axis=1) > 0]
