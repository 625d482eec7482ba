"""Fitting a job's limits on detections to its labels."""

import copy
from dataclasses import replace

from detection.data.dataset import Dataset
from detection.detector import Detector
from detection.evaluation.caps import LIMIT_KEY, STANDARD_LIMIT, detection_limit
from detection.evaluation.coco_api import evaluator_for
from detection.runner.options import JobOptions


def fitted_options(options: JobOptions, dataset: Dataset) -> JobOptions:
    """Returns the options with the evaluator and the NMS limit that the dataset needs.

    A raised limit goes into the settings, so that `detect` and `export` get it from config.yaml.
    """
    limit = detection_limit(dataset, options.settings[LIMIT_KEY])
    raised = {LIMIT_KEY: limit} if limit > STANDARD_LIMIT else {}
    evaluator = evaluator_for(options.evaluator, dataset)
    return replace(options, settings=options.settings | raised, evaluator=evaluator)


def with_limit_of(options: JobOptions, detector: Detector) -> Detector:
    """Returns a detector that keeps as many detections as the options say, or as it can.

    That may be a copy on the same runtime: the caller's detector is left as it is.
    """
    limit, thresholds = options.settings[LIMIT_KEY], detector.thresholds
    if thresholds is None or limit in ("auto", thresholds.max_detections):
        return detector
    limit = min(limit, detector.model.postprocessing.max_detections or limit)
    fitted = copy.copy(detector)
    fitted.decoder = copy.copy(detector.decoder)
    fitted.thresholds = replace(thresholds, max_detections=limit)
    return fitted
