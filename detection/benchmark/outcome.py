"""What running one batch gives."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from detection.structures import Detections


@dataclass(frozen=True)
class Outcome:
    """The detections and times of one batch."""

    indices: Sequence[int] = ()  # of the images that were run
    found: Sequence[Detections] = ()  # empty where only the times are kept
    seconds: Sequence[float] = ()  # preprocess, network, postprocess; or a callable's one stage
    skipped: dict[int, str] = field(default_factory=dict)  # images that were not run, and why
