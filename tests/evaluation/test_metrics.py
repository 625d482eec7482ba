import json
from dataclasses import replace

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detection import InputError
from detection.data.class_names import coco_names
from detection.data.dataset import Annotation, Category, Dataset, Sample
from detection.data.scenes import generated_scenes
from detection.evaluation.class_matching import match_classes
from detection.evaluation.metrics import evaluate
from detection.structures import Size

backends = pytest.mark.parametrize("backend", ["hotcoco", "pycocotools"])


def one_image(names, *annotations):
    categories = tuple(Category(10 * index, name) for index, name in enumerate(names))
    sample = Sample(1, "a.jpg", Size(1000, 1000), annotations, read=None)
    return Dataset(
        "coco", "test", categories, (sample,), frozenset(label.category for label in annotations)
    )


def square(x, category=0, crowd=False):
    return Annotation((x, 0, 50, 50), category, 2500, crowd)


@backends
@pytest.mark.parametrize("seed", range(8))
def test_figures_equal_pycocotools_used_directly(cli, tmp_path, backend, seed):
    """With crowds, tied scores, empty images, a class without objects, and ids out of order."""
    random = np.random.default_rng(seed)
    image_ids, category_ids = random.permutation(40)[:12].tolist(), [7, 2, 30, 11]
    truth, found = [], []
    for image in image_ids[:-1]:
        for _ in range(random.integers(0, 12)):
            box = [*random.uniform(0, 200, 2), *np.exp(random.uniform(2, 5.5, 2))]
            entry = {"image_id": image, "category_id": int(random.choice(category_ids[:3]))}
            facts = {"area": 0.8 * box[2] * box[3], "iscrowd": int(random.random() < 0.1)}
            truth.append(entry | facts | {"id": len(truth) + 1, "bbox": box})
            for _ in range(random.integers(0, 5)):
                near = (box * random.normal(1, 0.06, 4)).tolist()
                found.append(entry | {"bbox": near, "score": random.integers(1, 9) / 8})
    found.append({"image_id": image_ids[-1], "category_id": 11, "bbox": [1, 1, 9, 9], "score": 1})
    content = {
        "info": {},
        "images": [dict(id=i, file_name="x", width=500, height=500) for i in image_ids],
        "categories": [dict(id=i, name=f"c{i}") for i in category_ids],
        "annotations": truth,
    }
    (tmp_path / "truth.json").write_text(json.dumps(content))

    (tmp_path / "found.json").write_text(json.dumps(found))
    result = cli("score", "found.json", "--data", "truth.json", "eval.backend", backend)
    accuracy = result.record["accuracy"]
    assert json.loads((result.folder / "detections.json").read_text()) == found

    coco = COCO(tmp_path / "truth.json")
    oracle = COCOeval(coco, coco.loadRes(found), "bbox")
    oracle.evaluate(), oracle.accumulate(), oracle.summarize()
    actual = [-1 if value is None else value for value in list(accuracy.values())[:12]]
    assert actual == pytest.approx(oracle.stats.tolist(), abs=1e-9)
    for position, entry in enumerate(accuracy["per_class"]):
        expected = oracle.eval["precision"][:, :, position, 0, 2].mean()
        assert entry["ap"] == (
            None if entry["category_id"] == 11 else pytest.approx(expected, abs=1e-9)
        )


@backends
def test_no_detections_score_zero_and_absent_sizes_are_undefined(backend):
    accuracy = evaluate(one_image(["cat"], square(0)), np.zeros((0, 7)), [0], backend)
    assert (accuracy.ap, accuracy.ar100, accuracy.ap_medium, accuracy.ap_small) == (0, 0, 0, None)
    assert (accuracy.per_class[0].recall, accuracy.per_class[0].threshold) == (0, None)


@backends
def test_best_f1_worked_out_by_hand(backend):
    dataset = one_image(["cat"], *map(square, (0, 100, 200, 300)), square(400, crowd=True))
    # Right, in the crowd (ignored), wrong, right; then a right one tied with four wrong ones.
    places_and_scores = [(0, 0.9), (400, 0.85), (500, 0.8), (100, 0.7), (200, 0.2)]
    places_and_scores += [(x, 0.2) for x in (600, 700, 800, 900)]
    results = np.array([[0, x, 0, 50, 50, score, 0] for x, score in places_and_scores])
    (cat,) = evaluate(dataset, results, [0], backend).per_class
    assert (cat.objects, cat.threshold) == (4, 0.7)
    assert (cat.precision, cat.recall, cat.f1) == pytest.approx((2 / 3, 1 / 2, 4 / 7))


@backends
def test_the_cap_applies_to_best_f1_too(backend):
    dataset = generated_scenes(2, seed=0)
    first = dataset.samples[0].annotations[0]
    dataset = replace(
        dataset,
        samples=(
            replace(dataset.samples[0], annotations=(first,)),
            replace(dataset.samples[1], annotations=()),
        ),
    )
    rows = [[1, 0, 0, 9, 9, 0.9 - n / 100, first.category] for n in range(5)]
    results = np.array([*rows, [0, *first.box, 0.1, first.category]])
    (entry,) = evaluate(dataset, results, [first.category], backend, cap=3).per_class
    assert (entry.precision, entry.threshold) == (1 / 4, 0.1)


def test_classes_match_by_name_in_any_order_case_or_spelling():
    dataset = one_image(["Potted_Plant", "tv", "motorcycle", "unused"], square(0, 1))
    match = match_classes(["motorbike", "dog", "pottedplant", "tvmonitor"], 4, dataset)
    assert match.categories == {0: 2, 2: 0, 3: 1}


def test_categories_that_the_model_lacks_are_named(caplog):
    match = match_classes(["cat"], 1, one_image(["yak", "cat"], square(0, 0), square(0, 1)))
    assert match.categories == {0: 1}
    assert "no class for yak" in caplog.text


def test_a_model_without_names_says_what_it_assumes(caplog):
    alphabetical = sorted(coco_names())
    match = match_classes(None, 80, one_image(alphabetical, square(0)))
    assert alphabetical[match.categories[0]] == "person"
    assert "assumed to be COCO's" in caplog.text
    assert match_classes(None, 2, one_image(["b", "a"], square(0))).categories == {0: 0, 1: 1}
    assert "in the order of their ids (b, a)" in caplog.text
    with_a_parent = one_image(["all", "b", "a"], square(0, 1))
    assert match_classes(None, 2, with_a_parent).categories == {0: 1, 1: 2}


@pytest.mark.parametrize(
    ("names", "classes", "message"),
    [
        (
            ["Katze", "Hund"],
            2,
            "The model's: Katze, Hund. The dataset's: cat.*--class-map 'cat=Katze'",
        ),
        (["cat", "Cat"], 2, "several classes named cat"),
        (None, 3, "does not name its 3 classes, and the dataset has 2"),
    ],
)
def test_classes_that_cannot_be_matched_are_an_error(names, classes, message):
    with pytest.raises(InputError, match=message):
        match_classes(names, classes, one_image(["cat", "dog"], square(0)))
