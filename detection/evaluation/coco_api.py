"""The two libraries that implement COCO's evaluation, behind one call."""

import contextlib
import io
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detection.data.dataset import Dataset
from detection.evaluation.results import Results

Array = NDArray[np.float64]
# Beyond every range of areas. Such an object is ignored, but unlike a crowd it is matched by IoU.
_IGNORED_AREA = 2e10


class CocoApi:
    """Holds a dataset under ids of our own: the index plus one.

    The user's ids never reach the library, since pycocotools takes an annotation id of 0 for
    "unmatched" and lets a repeated id replace an annotation.
    """

    def __init__(self, dataset: Dataset, categories: Iterable[int], backend: str) -> None:
        if backend == "hotcoco":
            from hotcoco import COCO, COCOeval
        else:
            from pycocotools.coco import COCO  # type: ignore[no-redef]
            from pycocotools.cocoeval import COCOeval  # type: ignore[no-redef]
        self._index, self._evaluator = COCO, COCOeval
        self._content = _ground_truth(dataset)
        self._truth = self._indexed(self._content)
        self.categories = list(categories)
        self._category_ids = [index + 1 for index in self.categories]

    def evaluator(self, results: Results, **params: Any) -> Any:
        """Returns a COCOeval for the results. `params` override its standard parameters."""
        with _quiet():
            if len(results):
                found = self._truth.loadRes(results + [1, 0, 0, 0, 0, 0, 1])  # noqa: RUF005
            else:  # which pycocotools cannot load
                found = self._indexed(self._content | {"annotations": []})
            evaluation = self._evaluator(self._truth, found, "bbox")
            chosen = evaluation.params
            for name, value in (params | {"catIds": self._category_ids}).items():
                setattr(chosen, name, value)
            evaluation.params = chosen
        return evaluation

    def match(self, results: Results, **params: Any) -> Any:
        """Returns a COCOeval on which `evaluate` has been called."""
        evaluation = self.evaluator(results, **params)
        with _quiet():
            evaluation.evaluate()
        return evaluation

    def arrays(self, results: Results, caps: list[int]) -> tuple[Array, Array]:
        """Precision (IoU, recall, class, area, cap) and recall (IoU, class, area, cap).

        The libraries' summaries are not used: at other caps they are wrong or mislabelled.
        """
        evaluation = self.match(results, maxDets=caps)
        with _quiet():
            evaluation.accumulate()
        arrays = evaluation.eval
        return np.asarray(arrays["precision"]), np.asarray(arrays["recall"])

    def _indexed(self, content: dict[str, Any]) -> Any:
        with _quiet():
            coco: Any = self._index()
            coco.dataset = content
            coco.createIndex()
        return coco


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        yield


def _ground_truth(dataset: Dataset) -> dict[str, Any]:
    images = []
    annotations: list[dict[str, Any]] = []
    for image_id, sample in enumerate(dataset.samples, start=1):
        images.append({"id": image_id, "file_name": sample.name, **sample.size._asdict()})
        for annotation in sample.annotations:
            annotations.append({
                "id": len(annotations) + 1,
                "image_id": image_id,
                "category_id": annotation.category + 1,
                "bbox": list(annotation.box),
                "area": _IGNORED_AREA if annotation.difficult else annotation.area,
                "iscrowd": int(annotation.crowd),
            })  # fmt: skip
    categories = [
        {"id": number, "name": category.name}
        for number, category in enumerate(dataset.categories, start=1)
    ]
    return {"info": {}, "images": images, "annotations": annotations, "categories": categories}
