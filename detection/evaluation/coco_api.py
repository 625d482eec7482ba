"""The two libraries that implement COCO's evaluation, behind one call."""

import contextlib
import io
from typing import Any

from detection.data.dataset import Dataset
from detection.evaluation.results import Results


class CocoApi:
    """Holds a dataset and its results under ids of our own: the index plus one.

    The user's ids never reach the library, since pycocotools takes an annotation id of 0 for
    "unmatched" and lets a repeated id replace an annotation.
    """

    def __init__(self, dataset: Dataset, results: Results, backend: str) -> None:
        if backend == "hotcoco":
            from hotcoco import COCO, COCOeval
        else:
            from pycocotools.coco import COCO  # type: ignore[no-redef]
            from pycocotools.cocoeval import COCOeval  # type: ignore[no-redef]
        self._evaluator = COCOeval

        def indexed(content: dict[str, Any]) -> Any:
            coco = COCO()
            coco.dataset = content
            coco.createIndex()
            return coco

        content = _ground_truth(dataset)
        with contextlib.redirect_stdout(io.StringIO()):
            self._truth = indexed(content)
            if len(results):
                self._found = self._truth.loadRes(results + [1, 0, 0, 0, 0, 0, 1])  # noqa: RUF005
            else:  # which pycocotools cannot load
                self._found = indexed(content | {"annotations": []})

    def evaluate(self, **params: Any) -> Any:
        """A COCOeval after `evaluate` and `accumulate`. `params` override its standard ones."""
        with contextlib.redirect_stdout(io.StringIO()):
            evaluation = self._evaluator(self._truth, self._found, "bbox")
            chosen = evaluation.params
            for name, value in params.items():
                setattr(chosen, name, value)
            evaluation.params = chosen
            evaluation.evaluate()
            evaluation.accumulate()
        return evaluation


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
                "area": annotation.area,
                "iscrowd": int(annotation.crowd),
            })  # fmt: skip
    categories = [
        {"id": number, "name": category.name}
        for number, category in enumerate(dataset.categories, start=1)
    ]
    return {"info": {}, "images": images, "annotations": annotations, "categories": categories}
