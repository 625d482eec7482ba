"""The bootstrap and the diagnosis, against an evaluator that is given the images again."""

from dataclasses import replace

import numpy as np
import pytest

from detection.data.dataset import Annotation, Category, Dataset, Sample
from detection.evaluation import bootstrap, weighted_ap
from detection.evaluation.diagnosis import NOTHING, Diagnosis, most_mistaken
from detection.evaluation.matches import Matches
from detection.evaluation.metrics import evaluate, evaluate_with_matches
from detection.structures import Size

CLASSES = range(3)


def dataset_of(objects):
    samples = [
        Sample(n, f"{n}", Size(500, 500), tuple(labels), None) for n, labels in enumerate(objects)
    ]
    categories = tuple(Category(n, f"c{n}") for n in CLASSES)
    return Dataset("coco", "made up", categories, tuple(samples), frozenset(CLASSES))


def made_up(images, *blurs):
    """Some images are hard for every detector, so detections are not independent."""
    random = np.random.default_rng(0)
    objects, found = [], [[] for _ in blurs]
    for image in range(images):
        hardness, labels = random.uniform(0.3, 2), []
        for _ in range(random.integers(5)):
            box, category = random.uniform([0, 0, 40, 40], [400, 400, 90, 90]), random.integers(3)
            labels.append(Annotation(tuple(box), category, box[2] * box[3], random.random() < 0.1))
            for rows, blur in zip(found, blurs, strict=True):
                for _ in range(random.integers(1, 3)):
                    near = box + random.normal(0, blur * hardness, 4)
                    label = category if random.random() < 0.85 else random.integers(3)
                    rows.append([image, *np.abs(near), random.random(), label])
        objects.append(labels)
    return dataset_of(objects), [np.array(rows) for rows in found]


@pytest.mark.parametrize("cap", [100, 1])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float64", 1e-9)])
def test_weights_give_the_ap_of_repeating_the_images(cap, dtype, tolerance, monkeypatch):
    if dtype == "float64":
        monkeypatch.setattr(weighted_ap, "_FLOAT32_DETECTIONS", 0)
        monkeypatch.setattr(weighted_ap, "_FLOAT32_OBJECTS", 0)
    dataset, (results,) = made_up(25, 3)
    matches = evaluate_with_matches(dataset, results, CLASSES, "hotcoco", cap)[1]
    weights = bootstrap.draw_weights(25, 3)
    assert (weights.sum(axis=0) == 25).all()
    for column, ap in zip(
        weights.T, bootstrap.mean_ap(bootstrap.class_ap(matches, weights)), strict=True
    ):
        drawn = np.arange(25).repeat(column)
        again = dataset_of([dataset.samples[index].annotations for index in drawn])
        rows = [
            [new, *row[1:]]
            for new, old in enumerate(drawn)
            for row in results[results[:, 0] == old]
        ]
        assert ap == pytest.approx(
            evaluate(again, np.array(rows), CLASSES, "pycocotools", cap).ap, abs=tolerance
        )


def test_the_first_column_is_cocos_ap_with_tied_scores():
    dataset, (results,) = made_up(60, 3)
    results[:, 5] = results[:, 5].round(1)
    results = results[results[:, 6] != 2]  # a class without detections
    matches = evaluate_with_matches(dataset, results, CLASSES, "hotcoco", 100)[1]
    expected = evaluate(dataset, results, CLASSES, "pycocotools", 100).ap
    assert bootstrap.resampled_ap(matches, 10)[0] == pytest.approx(expected, abs=1e-14)


def random_matches(images, objects, detections):
    """Class 0 is common and 1 is rare. Class 2 has no detections, and 3 has no objects."""
    random = np.random.default_rng(objects)
    truth = np.column_stack(
        [random.integers(images, size=objects + 4), [0] * objects + [1, 1, 1, 2]]
    )
    rows = []
    for image, category in truth[:-1]:
        # Two detections share the IoU thresholds at which the object is found.
        first, second = (1 << np.sort(random.integers(11, size=2))) - 1
        rows += [(image, category, random.normal(2), first, 0)]
        rows += [
            (image, category, random.normal(1), second - first, (1023 - second) * (image % 3 == 0))
        ]
    for _ in range(detections):
        ignored = (1 << random.integers(11)) - 1 if random.random() < 0.05 else 0
        rows.append(
            (random.integers(images), random.choice([0, 0, 1, 3]), random.normal(-1), 0, ignored)
        )
    image, category, score, right, ignored = np.array(
        sorted(rows, key=lambda row: (row[1], -row[2]))
    ).T
    indices, flags = np.array([image, category], np.int32), np.array([right, ignored], np.uint16)
    return Matches(
        *indices, score, *flags, truth.astype(np.int32), np.arange(4, dtype=np.int32), images
    )


def ap_by_repeating(matches, category, column):
    """COCO's definition, on a list that holds each detection as often as its image is drawn."""
    objects = sum(int(column[image]) for image, label in matches.objects if label == category)
    if not objects:
        return np.nan
    rows = np.flatnonzero(matches.category == category)
    rows, precisions = rows.repeat(column[matches.image[rows]]), []
    for bit in 1 << np.arange(10):
        found = np.cumsum(matches.right[rows[matches.ignored[rows] & bit == 0]] & bit > 0)
        precision, recall = found / np.arange(1, len(found) + 1), found / objects
        precisions += [
            precision[recall >= level].max(initial=0) for level in np.linspace(0, 1, 101)
        ]
    return np.mean(precisions)


@pytest.mark.parametrize(
    ("objects", "scale", "limits"),
    [
        (10, 1, {}),  # recall 0.7 falls short of COCO's level 0.7
        (100, 1, {}),
        (37, 1, {"_BLOCK_MATCHES": 1}),
        (100, 1, {"_BLOCK_MATCHES": 16}),
        (20, 50, {"_BLOCK_MATCHES": 16}),  # sums of weights overflow uint8
        (50, 1, {"_FLOAT32_OBJECTS": 0}),
        (50, 1, {"_FLOAT32_DETECTIONS": 0, "_BLOCK_MATCHES": 16}),
    ],
)
def test_every_class_and_column_has_the_ap_of_repeating_detections(
    objects, scale, limits, monkeypatch
):
    for name, value in limits.items():
        monkeypatch.setattr(weighted_ap, name, value)
    matches = random_matches(30, objects, 600)
    ones = np.ones((30, 1), np.uint8)
    weights = np.hstack([bootstrap.resampling_weights(30, 6), ones, 0 * ones]) * np.uint8(scale)
    aps = bootstrap.class_ap(matches, weights)
    assert list(aps) == [0, 1, 2]
    for category, values in aps.items():
        expected = [ap_by_repeating(matches, category, column) for column in weights.T]
        np.testing.assert_allclose(values, expected, rtol=0, atol=1e-6)
        assert values[0] == pytest.approx(expected[0], abs=1e-14)
    expected = ap_by_repeating(matches, 0, ones[:, 0])
    assert bootstrap.precision_curve(matches, 0).mean() == pytest.approx(expected, abs=1e-14)


@pytest.mark.parametrize("objects", [2**14 - 1, 2**14 + 1, 70_001])
def test_finding_all_of_many_objects_reaches_the_last_recall_level(objects):
    """With one object more, recall falls just short of 1, and that level has precision 0."""
    found = objects - 1
    truth = np.zeros((objects, 2), np.int32)
    truth[-1, 0] = 1
    zeros, right = np.zeros(found, np.int32), np.full(found, 1023, np.uint16)
    matches = Matches(zeros, zeros, np.ones(found), right, 0 * right, truth, zeros[:1], 2)
    aps = bootstrap.class_ap(matches, np.array([[1, 1, 1], [1, 1, 0]], np.uint8))[0]
    assert aps == pytest.approx([100 / 101, 100 / 101, 1])


def test_no_detections_give_ap_zero_and_no_objects_give_no_ap():
    dataset, (results,) = made_up(40, 3)
    matches = evaluate_with_matches(dataset, results[:0], CLASSES, "hotcoco", 100)[1]
    assert bootstrap.ap_interval(matches, 10) == (0.0, 0.0)
    assert not bootstrap.precision_curve(matches, 0).any()
    unlabelled = replace(matches, objects=matches.objects[:0])
    assert bootstrap.class_ap(unlabelled, bootstrap.resampling_weights(40, 10)) == {}
    assert bootstrap.ap_interval(unlabelled) is None


def test_resampled_ap_gives_the_confidence_interval_of_a_paired_change():
    dataset, found = made_up(40, 2, 3)
    a, b = (evaluate_with_matches(dataset, rows, CLASSES, "hotcoco", 100)[1] for rows in found)
    differences = bootstrap.resampled_ap(b, 50) - bootstrap.resampled_ap(a, 50)
    assert bootstrap.interval_of(differences) == bootstrap.paired_change(a, b, 50)[0].interval


def test_the_intervals_cover_the_truth_and_are_not_wide():
    dataset, found = made_up(300, 3, 3.5)
    both = [evaluate_with_matches(dataset, rows, CLASSES, "hotcoco", 100) for rows in found]
    (first, second), within = (
        (accuracy.ap for accuracy, _ in both),
        bootstrap.resampling_weights(50, 80),
    )
    random, covered, changes, widths = np.random.default_rng(1), [], [], []
    for _ in range(120):
        weights = np.zeros((300, within.shape[1]), np.uint8)
        np.add.at(weights, random.integers(300, size=50), within)
        a, b = (bootstrap.mean_ap(bootstrap.class_ap(matches, weights)) for _, matches in both)
        ap, change = bootstrap.interval_of(a, runs_high=True), bootstrap.interval_of(b - a)
        covered.append([ap[0] <= first <= ap[1], change[0] <= second - first <= change[1]])
        changes.append(b[0] - a[0])
        widths.append(change[1] - change[0])
    assert np.mean(covered, axis=0).min() >= 0.92
    assert np.mean(widths) == pytest.approx(2 * 1.96 * np.std(changes), rel=0.25)


def test_pairing_and_subsets():
    dataset, found = made_up(60, 2, 5)
    subset = replace(dataset, other_image_ids=(99,))
    (accuracy, good), (_, bad) = (
        evaluate_with_matches(subset, x, CLASSES, "hotcoco", 100) for x in found
    )
    assert accuracy.ap_interval[0] < accuracy.ap < accuracy.ap_interval[1]
    assert evaluate(dataset, found[0], CLASSES).ap_interval is None
    assert bootstrap.paired_change(good, good)[0] == bootstrap.Change(0.0, (0.0, 0.0))
    assert bootstrap.paired_change(good, bad)[0].interval[1] < 0


def test_the_worst_images_are_those_with_most_mistakes():
    dataset, (results,) = made_up(30, 6)
    matches = evaluate_with_matches(dataset, results, CLASSES, "hotcoco", 100)[1]
    verdicts = Diagnosis(dataset, results, CLASSES, 100).verdicts(0.3, range(30))
    counts = {index: len(verdict.missed + verdict.wrong) for index, verdict in verdicts.items()}
    assert most_mistaken(matches, 0.3) == sorted(
        filter(counts.get, counts), key=lambda n: -counts[n]
    )


def test_each_kind_of_mistake_is_counted():
    def at(x, category, **more):
        return Annotation((x, 0, 40, 40), category, 1600, **more)

    dataset = dataset_of(
        [
            [
                at(0, 0),
                at(100, 0),
                at(200, 1),
                at(300, 2),
                at(400, 1, crowd=True),
                at(450, 2, difficult=True),
            ]
        ]
    )
    rows = [
        (0, 0.9, 0),
        (2, 0.8, 0),
        (100, 0.7, 1),
        (220, 0.6, 1),
        (50, 0.5, 2),
        (400, 0.4, 1),
        (300, 0.1, 2),
    ]
    results = np.array([[0, x, 0, 40, 40, score, label] for x, score, label in rows], float)
    diagnosis = Diagnosis(dataset, results, CLASSES, 100)
    counts = {loss.kind: loss.count for loss in diagnosis.losses() if loss.count}
    assert counts == {"duplicate": 1, "class": 1, "place": 1, "background": 1}
    cells = [(0, 0), (0, 1), (1, NOTHING), (2, NOTHING), (NOTHING, 0), (NOTHING, 1), (NOTHING, 2)]
    assert diagnosis.confusion(0.25) == [(*cell, 1) for cell in cells]
    verdicts = diagnosis.verdicts(0.25, [0])[0]
    assert [len(group) for group in vars(verdicts).values()] == [1, 3, 1, 4]
