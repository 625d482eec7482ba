"""What `tune` has found."""

from dataclasses import dataclass, field
from pathlib import Path

from detection.results.run import Run


@dataclass(frozen=True, repr=False)
class Tuning:
    """The result of `tune`: the file to ship, and what it achieves. Print it for a summary.

    Attributes:
        path: The file to give to `Detector.load`: deploy.onnx, or for a TFLite or OpenVINO model
            deploy.yaml, which names the copy of that model beside it.
        run: The chosen case's run. Its `operating_point()` has the built-in threshold.
        as_given: The run of a model with its own settings, for comparison. None if that failed, or
            if there was no time for it.
        folder: The sweep's folder, with all cases and the report.
        notices: The warnings from the search, as a list of strings.
    """

    path: Path
    run: Run
    as_given: Run | None
    folder: Path
    notices: list[str] = field(default_factory=list)
    _summary: str = ""

    def __repr__(self) -> str:
        return self._summary
