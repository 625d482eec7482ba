"""What a detector gets wrong: kinds of error, confused classes, and each image's mistakes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from detection.data.dataset import Annotation, Dataset
from detection.evaluation.coco_api import CocoApi
from detection.evaluation.image_errors import count_by_image
from detection.evaluation.matches import Matches
from detection.evaluation.results import Results

_AT_IOU_50 = {"iouThrs": [0.5], "areaRng": [[0, 1e10]], "areaRngLbl": ["all"]}
_TIDE_NAMES = {
    "Cls": "class", "Loc": "place", "Both": "class and place",
    "Dupe": "duplicate", "Bkg": "background", "Miss": "missed",
}  # fmt: skip
NOTHING = -1  # in place of a category


@dataclass(frozen=True)
class Loss:
    """One of TIDE's kinds of error (Bolya et al., 2020)."""

    kind: str
    count: int
    ap50: float  # the AP50 that fixing only these would gain


@dataclass
class Verdicts:
    """One image's matched and unmatched objects and detections, at IoU 0.5.

    `right` holds the true positives and `wrong` the false positives, as rows of `Results`. `missed`
    holds the false negatives.
    """

    found: list[Annotation] = field(default_factory=list)
    missed: list[Annotation] = field(default_factory=list)
    right: list[list[float]] = field(default_factory=list)
    wrong: list[list[float]] = field(default_factory=list)


class Diagnosis:
    """Analyses a detector's errors with hotcoco: pycocotools has no TIDE or confusion matrix."""

    def __init__(
        self, dataset: Dataset, results: Results, categories: Collection[int], cap: int
    ) -> None:
        self._api = CocoApi(dataset, sorted(categories), "hotcoco")
        self._dataset, self._results, self._cap = dataset, results, cap

    def losses(self) -> list[Loss]:
        tide = self._api.match(self._results, maxDets=[self._cap], **_AT_IOU_50).tide_errors()
        return [
            Loss(name, int(tide["counts"].get(key, 0)), float(tide["delta_ap"].get(key, 0.0)))
            for key, name in _TIDE_NAMES.items()
        ]

    def confusion(self, threshold: float) -> list[tuple[int, int, int]]:
        """Returns the confusion matrix's non-zero cells: true category, detected one, count."""
        api, shown = self._api, self._shown(threshold)
        # hotcoco's matrix would count what COCO ignores as mistakes, so it is not shown any.
        samples = list(self._dataset.samples)
        mixed = [
            n for n, image in enumerate(samples) if not all(x.counts for x in image.annotations)
        ]
        if mixed:
            counted = []
            for index, verdict in self.verdicts(threshold, mixed).items():
                samples[index] = replace(
                    samples[index], annotations=(*verdict.found, *verdict.missed)
                )
                counted += [*verdict.right, *verdict.wrong]
            shown = np.vstack([shown[~np.isin(shown[:, 0], mixed)], np.reshape(counted, (-1, 7))])
            api = CocoApi(replace(self._dataset, samples=tuple(samples)), api.categories, "hotcoco")
        table = api.evaluator(shown).confusion_matrix(iou_thr=0.5, max_det=max(len(shown), 1))
        categories, counts = (
            [*(number - 1 for number in table["cat_ids"]), NOTHING],
            table["matrix"],
        )
        return [(categories[a], categories[b], int(counts[a, b])) for a, b in np.argwhere(counts)]

    def verdicts(self, threshold: float, images: Sequence[int]) -> dict[int, Verdicts]:
        """Matches detections to objects in these images, without crowds or difficult objects."""
        shown = self._shown(threshold)
        shown = shown[np.isin(shown[:, 0], images)]
        ids = [index + 1 for index in images]
        evaluation = self._api.match(shown, imgIds=ids, maxDets=[self._cap], **_AT_IOU_50)
        objects = [label for sample in self._dataset.samples for label in sample.annotations]
        verdicts, rows = {index: Verdicts() for index in images}, shown.tolist()
        for cell in filter(None, evaluation.evalImgs):
            verdict = verdicts[cell["image_id"] - 1]
            for number, match in zip(cell["gtIds"], cell["gtMatches"][0], strict=True):
                if objects[number - 1].counts:
                    (verdict.found if match else verdict.missed).append(objects[number - 1])
            detections = cell["dtIds"], cell["dtMatches"][0], cell["dtIgnore"][0]
            for number, match, is_ignored in zip(*detections, strict=True):
                if not is_ignored:
                    (verdict.right if match else verdict.wrong).append(rows[number - 1])
        return verdicts

    def _shown(self, threshold: float) -> Results:
        return self._results[self._results[:, 5] >= threshold]


def most_mistaken(matches: Matches, threshold: float) -> list[int]:
    """Returns the images with false negatives or false positives at IoU 0.5, the worst first."""
    mistakes = count_by_image(matches, threshold)[1:].sum(axis=0)
    return [index for index in np.argsort(-mistakes, kind="stable").tolist() if mistakes[index]]
