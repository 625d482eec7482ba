"""Loading the detector of a command."""

import time

from detection.builder.memory import require_memory
from detection.builder.parts import build_components, model_info
from detection.builder.setup import Setup
from detection.detector import Detector


def load_detector(setup: Setup) -> Detector:
    """Builds the detector that a resolved config describes, and times that."""
    require_memory(model_info(setup))
    start = time.perf_counter()
    detector = Detector(build_components(setup))
    detector.load_seconds = time.perf_counter() - start
    return detector
