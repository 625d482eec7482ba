"""Compares our outputs with the makers' own, for the files that `ultralytics_oracle.py` saved."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from tabulate import tabulate

from detection import Detector, InputError
from detection.processing.preprocessing import Batch, Placement
from detection.structures import Size

BOX_TOLERANCE, PROBABILITY_TOLERANCE = (0.05, 1e-3), (1e-5, 5e-3)  # absolute, and relative


def excess(actual: np.ndarray, expected: np.ndarray, tolerance: tuple[float, float]) -> float:
    """The largest error, as a fraction of what is allowed."""
    return float((abs(actual - expected) / (tolerance[0] + tolerance[1] * abs(expected))).max())


def errors(path: Path, head: str, runtime: str) -> list[float]:
    saved = np.load(path.with_suffix(".npz"))
    images, expected = saved["images"], saved[head][0]
    size = Size(*images.shape[:1:-1])
    detector = Detector.load(path, head=head, runtime=runtime)
    assert detector.exported is not None
    detector = Detector(detector.exported.as_stored())  # which takes floats on every runtime
    actual = detector.decoder.candidates(detector.runtime(images), size)[0]
    if not detector.model.postprocessing.has_objectness:
        actual, expected = np.delete(actual, 4, axis=1), expected.T
    expected = expected[:, : actual.shape[1]]  # without masks or keypoints
    found = [
        excess(actual[:, :4], expected[:, :4], BOX_TOLERANCE),
        excess(actual[:, 4:], expected[:, 4:], PROBABILITY_TOLERANCE),
    ]
    if head == "auto" and "detections" in saved:
        batch = Batch(images, (Placement(size, size, size),), (0,), 0)
        (ours,) = detector.run(batch, detector.decoder.with_thresholds(0, None)).found
        scores = saved["detections"][0, :, 4]
        found[1] = max(found[1], excess(ours.scores, scores, PROBABILITY_TOLERANCE))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--runtime", nargs="+", default=["native", "onnxruntime"])
    args = parser.parse_args()
    rows = []
    for path in sorted(path for folder in args.folders for path in folder.glob("*.pt")):
        heads = [x for x in ("auto", "one-to-many") if x in np.load(path.with_suffix(".npz"))]
        with tempfile.TemporaryDirectory() as os.environ["YOLOMETER_HOME"]:
            try:
                worst = np.max([errors(path, x, y) for x in heads for y in args.runtime], axis=0)
                rows.append([path, *worst, "matches" if worst.max() <= 1 else "DIFFERS"])
            except InputError as error:
                rows.append([path, None, None, f"REFUSED: {error}"])
    print(tabulate(rows, ("File", "Boxes", "Probabilities", ""), floatfmt=".3f"))
    print("Errors are fractions of the tolerance.")
    sys.exit(any(row[-1] != "matches" for row in rows))


if __name__ == "__main__":
    main()
