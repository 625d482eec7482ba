"""Checking an export against the detections that a run stored, on that run's own images."""

from pathlib import Path

import numpy as np

from detection.config.values import pairs_as_map
from detection.detector import Detector
from detection.evaluation.class_matching import match_classes
from detection.export.agreement import EXACT, QUANTISED, ROUNDED, Agreement
from detection.models.model import Form, Model, wanted_labels
from detection.models.opening import open_model
from detection.processing.layouts import corners_of
from detection.processing.nms import Thresholds
from detection.results.run import Run, stored_detections
from detection.structures import Detections
from detection.utils.errors import InputError, counted, muted_notices

_IMAGES = 16


def check_against_run(path: Path, run: Run, model: Model, thresholds: Thresholds) -> str:
    """Runs the file as `Detector.load` will. Returns a sentence, or raises InputError.

    Args:
        model: The source of the file, which has these `thresholds` built in.
    """
    try:
        dataset, results = stored_detections(run, with_images=True)
    except InputError:
        return "It is NOT checked on the run's images, which have moved or changed."
    info, settings = model.info, model.settings
    wanted = wanted_labels(settings, info)
    with muted_notices():
        class_map = pairs_as_map(settings.dataset.class_map)
        match = match_classes(info.class_names, info.classes, dataset, class_map, wanted)
        overrides = {"model.weights": str(path), "system.threads": settings.system.threads}
        detector = Detector(open_model(None, overrides, "The export"))
    categories = np.array([match.categories.get(x, -1) for x in wanted or range(info.classes)])

    # The images with the most detections say the most, and the others show false positives.
    counts = np.bincount(
        results[:, 0].astype(int), results[:, 5] > thresholds.score, minlength=len(dataset.samples)
    )
    ranked = [x for x in np.argsort(-counts, kind="stable") if not dataset.samples[x].fault]
    chosen = dict.fromkeys([*ranked[: _IMAGES // 2], *ranked[:: -(-2 * len(ranked) // _IMAGES)]])

    assert run.record.runtime is not None
    precisions = {run.record.runtime.precision, detector.runtime.info.precision}
    is_exact = precisions == {"single"} and Form.MODULE not in model.forms
    has_8_bits = precisions & {"int8", "bfloat16"}
    tolerance = QUANTISED if has_8_bits else EXACT if is_exact else ROUNDED
    agreement = Agreement(thresholds, tolerance, run.record.protocol.class_conf_threshold)
    for index in chosen:
        rows, found = results[results[:, 0] == index], detector(dataset.samples[index].read())
        boxes, scores = corners_of(rows[:, 1:5], "xywh"), rows[:, 5].astype(np.float32)
        found = Detections(found.boxes, found.scores, categories[found.labels])
        expected = Detections(boxes, scores, rows[:, 6].astype(np.int64))
        if len(found) >= thresholds.max_detections and not detector.tiling:
            # unscored classes took some of the places
            expected = expected.above(found.scores.min())
        agreement.add(expected, found[found.labels >= 0])
    images = counted(len(chosen), "image")
    if not agreement.holds:
        raise InputError(
            f"The exported model does not agree with the run in {run.folder}: on {images}, "
            f"{agreement}. The file was not kept. Measure the model again, and export that run."
        )
    return f"Checked against the run's own detections on {images}."
