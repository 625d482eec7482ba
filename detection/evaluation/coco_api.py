"""The two libraries that implement COCO's evaluation, behind one call."""

import functools
from collections.abc import Iterable
from importlib.util import find_spec, module_from_spec
from typing import Any

import numpy as np

from detection.data.dataset import Dataset
from detection.evaluation.caps import most_of_one_class
from detection.evaluation.results import Results
from detection.utils.arrays import Array
from detection.utils.forking import is_inherited
from detection.utils.process_state import without_warnings

OWN_EVALUATOR = "yolometer"
# Beyond every range of areas. Such an object is ignored, but unlike a crowd it is matched by IoU.
_IGNORED_AREA = 2e10
# Of one class in one image. The libraries keep the IoU of every detection with every such object.
_MOST_OBJECTS = 200
_MOST_CATEGORIES = 1000  # they take half a megabyte for each


def evaluator_for(backend: str, dataset: Dataset) -> str:
    """Returns `backend` if that library can score the dataset here, or else OWN_EVALUATOR.

    A forked process inherits hotcoco's thread pool without its threads, and would wait for ever.
    """
    would_hang = backend == "hotcoco" and is_inherited("hotcoco")
    is_large = (
        len(dataset.categories) > _MOST_CATEGORIES or most_of_one_class(dataset) > _MOST_OBJECTS
    )
    return OWN_EVALUATOR if would_hang or is_large or dataset.is_federated else backend


class CocoApi:
    """Holds a dataset under ids of our own: the index plus one.

    The user's ids and names never reach the library. pycocotools takes an annotation id of 0 for
    "unmatched" and lets a repeated id replace an annotation, and hotcoco takes only UTF-8.
    """

    def __init__(self, dataset: Dataset, categories: Iterable[int], backend: str) -> None:
        if backend == "hotcoco":
            from hotcoco import COCO, COCOeval
        else:
            COCO, COCOeval = _silent("coco").COCO, _silent("cocoeval").COCOeval  # type: ignore[misc]
        self._index, self._evaluator = COCO, COCOeval
        self._content = _ground_truth(dataset)
        self._truth = self._indexed(self._content)
        self.categories = list(categories)
        self._category_ids = [index + 1 for index in self.categories]

    def arrays(self, results: Results, cap: int, caps: list[int]) -> tuple[Array, Array]:
        """Computes precision and recall in the shapes that `accumulate` gives.

        The libraries' summaries are not used: at other caps they are wrong or mislabelled.
        """
        with without_warnings():
            if len(results):
                found = self._truth.loadRes(results + [1, 0, 0, 0, 0, 0, 1])  # noqa: RUF005
            else:  # which pycocotools cannot load
                found = self._indexed(self._content | {"annotations": []})
            evaluation: Any = self._evaluator(self._truth, found, "bbox")
            params = evaluation.params
            params.maxDets, params.catIds = caps, self._category_ids
            evaluation.params = params
            evaluation.evaluate()
            evaluation.accumulate()
        arrays = evaluation.eval
        return np.asarray(arrays["precision"])[..., caps.index(cap)], np.asarray(arrays["recall"])

    def _indexed(self, content: dict[str, Any]) -> Any:
        with without_warnings():
            coco: Any = self._index()
            coco.dataset = content
            coco.createIndex()
        return coco


@functools.cache
def _silent(name: str) -> Any:
    """Loads a private copy of a module of pycocotools that prints nothing.

    Redirecting standard output would also swallow what the host's other threads print.
    """
    spec = find_spec(f"pycocotools.{name}")
    assert spec
    assert spec.loader
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    vars(module)["print"] = lambda *_, **__: None
    return module


def _ground_truth(dataset: Dataset) -> dict[str, Any]:
    images = []
    annotations: list[dict[str, Any]] = []
    for image_id, sample in enumerate(dataset.samples, start=1):
        images.append({"id": image_id, "file_name": str(image_id), **sample.size._asdict()})
        for annotation in sample.annotations:
            annotations.append({
                "id": len(annotations) + 1,
                "image_id": image_id,
                "category_id": annotation.category + 1,
                "bbox": list(annotation.box),
                "area": _IGNORED_AREA if annotation.difficult else annotation.area,
                "iscrowd": int(annotation.crowd),
            })  # fmt: skip
    categories = [{"id": n + 1, "name": str(n)} for n in range(len(dataset.categories))]
    return {"info": {}, "images": images, "annotations": annotations, "categories": categories}
