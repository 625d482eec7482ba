"""Results whose boxes or classes mean something else than they should, and poor detectors."""

from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from detection import Detector, InputError, evaluate, score
from detection.data.class_names import read_numbered_names
from detection.data.dataset import Annotation, Category, Dataset, Sample
from detection.evaluation import class_matching
from detection.structures import Size
from tests.support.exports import write
from tests.support.scored import results, write_truth

NAMES = ("a", "b", "c", "d")


@pytest.fixture
def rows():
    """Writes truth.json, and gives a mediocre detector's (image, category, box, score)."""
    random, objects, rows = np.random.default_rng(0), [], []
    for image in range(1, 31):
        for _ in range(5):
            box = np.array([*random.uniform(0, 350, 2), *random.uniform(30, 150, 2)])
            objects.append((image, int(random.integers(1, 5)), box.tolist()))
            near = box + random.normal(0, 0.08, 4) * box[[2, 3, 2, 3]]
            rows.append((*objects[-1][:2], near.tolist(), random.uniform(0, 1)))
    write_truth(objects, range(1, 31), NAMES)
    return rows


def with_boxes(rows, change):
    return results([(image, category, change(*box), s) for image, category, box, s in rows])


def with_classes(rows, change):
    return results([(image, change(category), box, s) for image, category, box, s in rows])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x, y, w, h: [x, y, x + w, y + h], "corners (x1"),
        (lambda x, y, w, h: [x + w / 2, y + h / 2, w, h], "centre and size"),
        (lambda x, y, w, h: [y, x, y + h, x + w], "y first"),
        (lambda *box: [value / 500 for value in box], "fractions"),
        (lambda x, y, w, h: [v / 500 for v in (x + w / 2, y + h / 2, w, h)], "fractions"),
    ],
)
def test_boxes_are_read_in_the_format_that_the_labels_show(rows, change, words):
    run = score(with_boxes(rows, change), "truth.json")
    assert run.ap == pytest.approx(score(results(rows), "truth.json").ap)
    assert [words in notice for notice in run.notices] == [True]


def test_detections_by_name_are_read_likewise(rows):
    found = {f"{n}.jpg": [x for x in rows if x[0] == n] for n in range(1, 31)}
    as_xywh = {
        k: ([x[2] for x in v], [x[3] for x in v], [x[1] - 1 for x in v]) for k, v in found.items()
    }
    run = score(as_xywh, "truth.json", class_names=NAMES)
    assert run.ap == pytest.approx(score(results(rows), "truth.json").ap)


def test_a_given_format_wins(cli, rows):
    file = write(Path("r.json"), with_boxes(rows, lambda x, y, w, h: [x, y, x + w, y + h]))
    as_told = cli("score", file, "--data", "truth.json", "--box-format", "xywh")
    assert as_told.record["accuracy"]["ap"] < 0.02
    assert cli("score", as_told.folder).record["accuracy"] == as_told.record["accuracy"]


@pytest.mark.parametrize("scale", [320 / 500, 640 / 500, 3])
def test_boxes_in_the_pixels_of_a_resized_image_are_refused(rows, scale):
    with pytest.raises(InputError, match=r"Scale them back.*--box-format"):
        score(with_boxes(rows, lambda *box: [scale * value for value in box]), "truth.json")


def test_boxes_that_are_partly_centres_are_refused(rows):
    mixed = with_boxes(rows[:110], lambda x, y, w, h: [x + w / 2, y + h / 2, w, h])
    with pytest.raises(InputError, match=r"may be centre and size.*--box-format"):
        score(mixed + results(rows[110:]), "truth.json")


def test_a_poor_detector_is_scored_as_it_is(rows):
    random = np.random.default_rng(1)
    for poor in (
        with_boxes(rows, lambda *_: [*random.uniform(0, 300, 2), *random.uniform(20, 200, 2)]),
        with_boxes(rows, lambda *_: [*random.uniform(0, 20, 2), *random.uniform(400, 480, 2)]),
        with_boxes(rows, lambda x, y, w, h: [x + 0.25 * w, y + 0.25 * h, w, h]),
        with_boxes(rows, lambda x, y, w, h: [x, y, 1.4 * w, 1.4 * h]),
        with_classes(rows, lambda _: int(random.integers(1, 5))),
        with_classes(rows, lambda _: 1),
        with_classes(rows, lambda _: 3),
    ):
        run = score(poor, "truth.json")
        assert run.ap < 0.1
        assert not any("read as" in notice for notice in run.notices)


def test_classes_from_0_that_fit_the_ids_because_one_is_never_detected(rows):
    rows = [row for row in rows if row[1] != 1]
    run = score(with_classes(rows, lambda category: category - 1), "truth.json")
    assert run.ap == score(results(rows), "truth.json").ap > 0.1
    assert "class indices from 0" in run.notices[0]


def test_a_shift_that_one_class_alone_shows_is_refused(rows):
    shifted = with_classes([row for row in rows if row[1] == 2], lambda _: 1)
    with pytest.raises(InputError, match="--category-ids from-0, or --category-ids ids"):
        score(shifted, "truth.json")


def test_two_swapped_classes_are_refused(rows):
    swapped = with_classes(rows, lambda category: {1: 3, 3: 1}.get(category, category))
    with pytest.raises(InputError, match="another order"):
        score(swapped, "truth.json")
    assert score(swapped, "truth.json", category_ids="ids").ap > 0


def test_objects_of_two_classes_with_one_box_are_no_permutation():
    objects = [(n, category, [9, 9, 50, 50]) for n in range(12) for category in (1, 2)]
    found = results([(*label, 0.9) for label in reversed(objects)])
    assert score(found, write_truth(objects, range(12))).ap == pytest.approx(1)


def test_a_model_whose_names_are_in_the_wrong_order_is_refused():
    detector = Detector.load("demo.yaml")
    detector.class_names = [*detector.class_names[1:], detector.class_names[0]]
    with pytest.raises(InputError, match=r"another order.*--class-name-path"):
        evaluate(detector, limit=12)
    assert evaluate(detector, limit=12, settings={"eval.check_classes": False}).ap < 0.1


def test_unnamed_labels_of_one_class_that_is_not_the_models_first_are_refused(cli, squares):
    Path("plain/labels").mkdir(parents=True)
    Path("plain/images").mkdir()
    PIL.Image.new("RGB", (128, 128), (0, 255, 0)).save("plain/images/a.png")
    cells = [f"{(n % 4 + 0.5) / 4} {(n // 4 + 0.5) / 4} 0.25 0.25\n" for n in range(16)]
    write(Path("plain/labels/a.txt"), "".join(f"0 {cell}" for cell in cells))
    refused = cli(*squares.words, "--data", "plain")
    assert refused.status == 2
    assert "(red as green). Give --data a data.yaml" in refused.err
    write(Path("plain/labels/a.txt"), "".join(f"1 {cell}" for cell in cells))
    accuracy = cli(*squares.words, "--data", "plain", "--class-map", "red=").record["accuracy"]
    assert [(row["name"], row["ap"]) for row in accuracy["per_class"]] == [
        ("green", pytest.approx(1))
    ]


def test_a_blank_line_that_may_be_a_class_is_refused():
    path = write(Path("names.txt"), "cup\n\nhat\npen\n")
    with pytest.raises(InputError, match="line 2 is blank"):
        read_numbered_names(path, used={0, 2})
    assert read_numbered_names(path, used={0})[0] == "cup"


def test_each_name_of_a_class_map_is_looked_at_a_few_times(monkeypatch):
    count, calls, name_key = 300, [], class_matching.name_key

    def counting_key(*names):
        key = name_key(*names)
        return lambda name: calls.append(name) or key(name)

    monkeypatch.setattr(class_matching, "name_key", counting_key)
    sample = Sample(1, "a.jpg", Size(9, 9), (Annotation((0, 0, 5, 5), 0, 25),), read=None)
    categories = tuple(Category(n, f"d{n}") for n in range(count))
    dataset = Dataset("coco", "test", categories, (sample,), frozenset({0}))
    names, class_map = [f"m{n}" for n in range(count)], {f"d{n}": f"m{n}" for n in range(count)}
    match = class_matching.match_classes(names, count, dataset, class_map)
    assert match.categories == {n: n for n in range(count)}
    assert len(calls) < 20 * count
