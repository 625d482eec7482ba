"""What the four numbers of a detection's box mean."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from detection.data.dataset import Dataset
from detection.data.formats.box_formats import IN_WORDS, to_xywh
from detection.evaluation.readings import WELL_PLACED, Probe, Verdict
from detection.evaluation.results import Results
from detection.utils.arrays import Array
from detection.utils.errors import InputError, notify

FORMATS: dict[Any, str] = {**IN_WORDS, "yxyx": "corners with y first (y1, x1, y2, x2)"}
_CORNERS = ("xyxy", "yxyx")
_INPUT_SIZES = (320, 416, 512, 640, 800, 896, 1024, 1280)
_TELLING_COUNT = 50  # of boxes, from which a pattern in all of them is no chance


def read_boxes(origin: str, written: Results, dataset: Dataset, how: str, stated: str) -> Array:
    """Returns the boxes as x, y, width and height in the images' pixels.

    Args:
        written: The detections, with each box's numbers as they were given.
        how: The user's format, or `auto`.
        stated: The format that this kind of results should have.
    """
    boxes = _Boxes(written, dataset)
    if how != "auto":
        return boxes.as_xywh(written, how)
    chosen, verdict = boxes.likeliest(stated)
    flag = "--box-format (box_format=)"
    if boxes.are_fractions and not boxes.is_borne_out(chosen, verdict):
        raise InputError(
            f"{_fractions(origin)}, but the labels do not show in which format. Set {flag} to "
            f"one of {', '.join(FORMATS)}."
        )
    if verdict == Verdict.PERHAPS:
        raise InputError(
            f"{origin}: the boxes may be {FORMATS[chosen]}, since more of them then lie on "
            f"objects. Set {flag} to {chosen}, or to {stated} if they are {FORMATS[stated]}."
        )
    if boxes.are_fractions:
        notify(f"{origin}: its boxes are read as {FORMATS[chosen]}, in fractions of the image.")
    elif chosen != stated:
        notify(f"{origin}: its boxes are read as {FORMATS[chosen]}, since only then do they fit.")
    elif frame := boxes.other_frame(stated):
        raise InputError(
            f"{_rescaled(origin, frame)}, or set {flag} to {stated} to score them as they are."
        )
    return boxes.as_xywh(written, chosen)


def require_corners_in_pixels(origin: str, results: Results, dataset: Dataset) -> None:
    """Raises InputError if the labels show that a callable's boxes mean something else."""
    written = results.copy()
    written[:, 3:5] += written[:, 1:3]
    boxes = _Boxes(written, dataset)
    if boxes.are_fractions:
        raise InputError(f"{_fractions(origin)}. Multiply them by each image's width and height.")
    chosen, verdict = boxes.likeliest("xyxy")
    if verdict == Verdict.YES:
        raise InputError(
            f"{origin}: its boxes are {FORMATS[chosen]}, since only then do they lie on the "
            "objects. Return them as x1, y1, x2, y2."
        )
    if frame := boxes.other_frame("xyxy"):
        raise InputError(f"{_rescaled(origin, frame)}.")


def best_fit(written: Results, dataset: Dataset) -> tuple[int, int]:
    """Counts the objects that the boxes lie on in the best format, and the most that they could."""
    boxes = _Boxes(written, dataset)
    return max(map(boxes.hits, FORMATS)), boxes.probe.trials


def _fractions(origin: str) -> str:
    return f"{origin}: no box is larger than a pixel, so the coordinates seem to be normalised"


def _rescaled(origin: str, frame: str) -> str:
    return (
        f"{origin}: the boxes lie on the objects only if they are in the pixels of {frame}. Scale "
        "them back to each image's own pixels"
    )


class _Boxes:
    """Detections whose format is in question, and how each format fits the labels."""

    def __init__(self, written: Results, dataset: Dataset) -> None:
        self._written, self.probe = written, Probe(dataset, written)
        self._sizes = np.array([sample.size for sample in dataset.samples], float).clip(min=1)
        numbers = written[:, 1:5]
        self._numbers = numbers[np.ptp(numbers, axis=1) > 0]  # the others only pad a fixed length
        is_tiny = np.abs(self._numbers).max(axis=1) < 1.5
        self.are_fractions = bool(is_tiny.sum() > 0.95 * len(is_tiny))

    def as_xywh(self, written: Results, name: Any) -> Array:
        numbers = written[:, [2, 1, 4, 3]] if name == "yxyx" else written[:, 1:5]
        boxes = np.column_stack(to_xywh(list(numbers.T), "xyxy" if name in _CORNERS else name))
        return boxes * np.tile(self._sizes_of(written), 2) if self.are_fractions else boxes

    def hits(self, name: str) -> int:
        return int((self._fit(name) >= WELL_PLACED).sum())

    def likeliest(self, stated: str) -> tuple[str, Verdict]:
        """Returns the format that is likeliest, with the verdict on it if it is not `stated`."""
        is_ordered = (self._numbers[:, 2:] >= self._numbers[:, :2]).all(axis=1)
        may_be_corners = is_ordered.sum() >= 0.98 * len(is_ordered)
        others = [x for x in FORMATS if x != stated and (may_be_corners or x not in _CORNERS)]
        fits = {name: self._fit(name) for name in (stated, *others)}
        best = max(others, key=lambda name: fits[name].sum())
        if (verdict := self.probe.weigh(fits[best], fits[stated])) != Verdict.NO:
            return best, verdict
        # A detector may be too poor for the labels to tell, but it keeps its boxes in the image.
        has_pattern = (
            "xyxy" in others and len(np.unique(self._numbers[:1000], axis=0)) >= _TELLING_COUNT
        )
        if has_pattern and fits["xyxy"].sum() >= fits[stated].sum():
            outside = self._fraction_outside(stated)
            if outside > max(0.2, 10 * self._fraction_outside("xyxy")):
                return "xyxy", Verdict.YES
        return stated, Verdict.NO

    def is_borne_out(self, name: str, verdict: Verdict) -> bool:
        """Tells whether the format that `likeliest` gave finds objects, and clearly the most."""
        if verdict != Verdict.NO:
            return verdict == Verdict.YES
        fit, rivals = self._fit(name), (self._fit(other) for other in FORMATS if other != name)
        return all(self.probe.weigh(fit, rival) != Verdict.NO for rival in rivals)

    def other_frame(self, name: str) -> str | None:
        """Describes a resized image in whose pixels the boxes seem to be, if there is one."""
        boxes, stated = self.as_xywh(self.probe.results, name), self._fit(name)
        if 4 * (stated >= WELL_PLACED).sum() >= self.probe.trials:
            return None
        for frame, scale, padding in self._frames(boxes):
            fit = self.probe.fit(
                np.hstack([boxes[:, :2] - padding, boxes[:, 2:]]) / np.tile(scale, 2)
            )
            # What is found in any case does not count: a slightly better scale is no other frame.
            if self.probe.weigh(fit * (stated == 0), stated) == Verdict.YES:
                return frame
        return None

    def _frames(self, boxes: Array) -> Iterator[tuple[str, Array, Array]]:
        """Yields the usual resized images, each with its scale and padding along x and y."""
        sizes = self._sizes_of(self.probe.results)
        for side in _INPUT_SIZES:
            fitted = (side / sizes).min(axis=1, keepdims=True).repeat(2, axis=1)
            yield f"an input stretched to {side} x {side}", side / sizes, 0 * sizes
            yield f"a letterboxed input of {side} x {side}", fitted, (side - fitted * sizes) / 2
            yield f"an image whose long side is {side}", fitted, 0 * sizes
        ours, theirs = np.median(boxes[:, 2] * boxes[:, 3]), np.median(self.probe.objects.area)
        if min(ours, theirs) > 0:
            scale = np.sqrt(ours / theirs)
            yield f"an image scaled by {scale:.2g}", np.full(2, scale), 0 * sizes

    def _fit(self, name: str) -> Array:
        return self.probe.fit(self.as_xywh(self.probe.results, name))

    def _fraction_outside(self, name: str) -> float:
        boxes, sizes = self.as_xywh(self._written, name), self._sizes_of(self._written)
        return float((boxes[:, :2] + boxes[:, 2:] > 1.05 * sizes).any(axis=1).mean())

    def _sizes_of(self, written: Results) -> Array:
        return self._sizes[written[:, 0].astype(int)]
