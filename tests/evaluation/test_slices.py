"""Slices: who is in them, their figures against pycocotools, and when one is named."""

import contextlib
import csv
import io
import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detection import InputError, Run, compare, score
from detection.data.image_statistics import ImageStatistics
from detection.data.scenes import scene_images
from tests.support.scored import random_case, results, write_truth


def with_fields(fields_of):
    """Adds fields to truth.json's images, by their place in it."""
    truth = json.loads(Path("truth.json").read_text())
    for place, image in enumerate(truth["images"]):
        image.update(fields_of(place, image))
    Path("truth.json").write_text(json.dumps(truth))
    return truth["images"]


def by_pycocotools(found, ids=None):
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO("truth.json")
        scorer = COCOeval(truth, truth.loadRes([dict(x) for x in found]), "bbox")
        scorer.params.imgIds = ids or scorer.params.imgIds
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()
    return scorer


def outcomes(scorer, threshold):
    """Returns the ids of the objects that are found at IoU 0.5, and the false positives' number."""
    hits, wrong = set(), 0
    for cell in scorer.evalImgs:
        if cell and cell["aRng"] == scorer.params.areaRng[0]:
            kept = (np.array(cell["dtScores"]) >= threshold) & ~cell["dtIgnore"][0].astype(bool)
            hits |= set(cell["dtMatches"][0][kept].astype(int).tolist()) - {0}
            wrong += int((cell["dtMatches"][0][kept] == 0).sum())
    return hits, wrong


def sizes(run, by):
    return {row["name"]: row["images"] for row in run.slices() if row["by"] == by}


@pytest.mark.parametrize("seed", range(3))
def test_each_slice_has_the_figures_of_pycocotools_on_its_images(seed):
    truth, found = random_case(seed, images=70)
    images = with_fields(
        lambda n, x: {
            "file_name": f"site/{'abc'[n % 3]}/images/{x['id']}.jpg",
            "camera": n % 2,
            "tags": ["x", "y"][: n % 3],
        }
    )
    run = score(found, truth, output="run")
    threshold, rows = (
        run.operating_point().threshold,
        {(x["by"], x["name"]): x for x in run.slices()},
    )
    members = {("folder", "abc"[n]): images[n::3] for n in range(3)}
    members |= {("camera", str(n)): images[n::2] for n in range(2)}
    members |= {("tags", "x"): images[1::3] + images[2::3], ("tags", "(none)"): images[::3]}
    for key, own in members.items():
        scorer, row = by_pycocotools(found, [x["id"] for x in own]), rows[key]
        hits, wrong = outcomes(scorer, threshold)
        assert (row["images"], row["ap"]) == (len(own), pytest.approx(scorer.stats[0], abs=1e-6))
        assert row["precision"] == pytest.approx(len(hits) / (len(hits) + wrong))
        assert row["recall"] == pytest.approx(len(hits) / row["objects"])
        assert row["ap_low"] < row["ap"] < row["ap_high"]
    assert Run.open("run").slices() == run.slices()
    written = list(csv.DictReader(Path("run/slices.csv").read_text().splitlines()))
    assert [(x["by"], x["name"]) for x in written] == list(rows)

    hits, _ = outcomes(by_pycocotools(found), threshold)
    objects = [x for x in json.loads(Path(truth).read_text())["annotations"] if not x["iscrowd"]]
    middling = [x["id"] in hits for x in objects if 64**2 <= x["area"] < 128**2]
    row = rows["object_size", "64 to 128 px"]
    assert (row["objects"], row["recall"]) == (len(middling), pytest.approx(np.mean(middling)))


def case_with_rates(seed, rate_of, class_of, false_alarms=lambda _: 0, images=120):
    random, objects, found = np.random.default_rng(seed), [], []
    for image in range(images):
        for place in range(4):
            box, category = [100 * place, 10, 80, 80], class_of(image, random)
            objects.append((image, category, box))
            if random.random() < rate_of(image, category):
                found.append((image, category, box, random.uniform(0.3, 1)))
        found += [(image, 1, [9, 300, 50, 50], random.random()) for _ in range(false_alarms(image))]
    write_truth(objects, range(images))
    with_fields(lambda n, _: {"file_name": f"{'night' if n % 2 else 'day'}/{n}.jpg"})
    return results(found)


def named(found):
    return [row["name"] for row in score(found, "truth.json").slices() if row["deficit"]]


def any_class(_, random):
    return int(random.integers(1, 3))


def test_a_slice_is_named_for_misses_and_for_false_positives(cli):
    assert named(case_with_rates(0, lambda *_: 0.8, any_class, lambda n: 3 * (n % 2))) == ["night"]
    found = case_with_rates(0, lambda image, _: 0.5 if image % 2 else 0.8, any_class)
    Path("found.json").write_text(json.dumps(found))
    printed = cli("score", "found.json", "--data", "truth.json").out
    assert ("  folder night: AP" in printed, "folder day" in printed) == (True, False)


def test_a_slice_is_not_named_for_having_more_of_a_hard_class():
    def mostly_hard_at_night(image, random):
        return 1 + int(random.random() < (0.9 if image % 2 else 0.1))

    def rate(_, category):
        return 0.9 if category == 1 else 0.3

    assert sum(len(named(case_with_rates(n, rate, mostly_hard_at_night))) for n in range(10)) <= 1


def test_many_slices_name_few_by_chance():
    count = 0
    for seed in range(20):
        found = case_with_rates(seed, lambda *_: 0.6, any_class, images=200)
        with_fields(lambda n, _: {"camera": n % 25, "weather": n % 7})
        count += bool(named(found))
    assert count <= 2


def test_fields_are_sliced_by_value_or_in_thirds_or_not_at_all():
    truth, found = random_case(0, images=60)
    with_fields(
        lambda n, _: {
            "altitude": 1.5 * n,
            "date": f"2020-01-01 10:{n}",
            "same": "x",
            "objects": n % 2 == 0,
            "extra": {"shift": "late" if n < 10 else None},
        }
    )
    run = score(found, truth)
    assert sizes(run, "altitude") == {
        "low (0 to 28.5)": 20,
        "middle (30 to 58.5)": 20,
        "high (60 to 88.5)": 20,
    }
    assert sizes(run, "date") == sizes(run, "same") == sizes(run, "folder") == {}
    assert sizes(run, "objects (field)") == {"false": 30, "true": 30}
    assert sizes(run, "shift") == {"late": 10, "(none)": 50}


@pytest.fixture
def two_folders():
    write_truth([(n, 1, [0, 0, 9, 9]) for n in range(4)], range(4))
    with_fields(lambda n, _: {"file_name": f"{'ab'[n % 2]}/im {n // 2}.jpg"})

    def run(table, encoding="utf-8"):
        Path("table.csv").write_bytes(table.encode(encoding))
        return score(results([(0, 1, [0, 0, 9, 9], 0.9)]), "truth.json", slices="table.csv")

    return run


@pytest.mark.parametrize(
    ("table", "encoding"),
    [
        ("file,cam\na/im 0.jpg,=é\nb/im 0.jpg,2\na/im 1.jpg,2\n", "utf-8"),
        (
            "cam;file;\r\n=é;C:\\data\\a\\im 0.jpg;\r\n;;\r\n2;B\\im 0.JPG;\r\n2;a\\im 1.jpg;\r\n",
            "cp1252",
        ),
        ('image_id\tcam\n0\t"=é"\n1\t2\n2\t2\n2\t2\n77\t5\n3\t\n', "utf-16"),
        ("sep=;\nOur cameras\n;Values\nfile;cam\na/im 0;=é\nb/im 0;2\na/im 1;2\n", "utf-8"),
        (",file,cam\n7,a/im 0,=é\n8,b/im 0,2\n9,a/im 1,2\n", "utf-8"),
        ("file, cam\na/im 0, =é\nb/im 0, 2\na/im 1, 2 \nb/im 1\n", "utf-8-sig"),
    ],
)
def test_a_table_is_read_as_people_save_it(two_folders, table, encoding):
    run = two_folders(table, encoding)
    assert sizes(run, "cam") == {"=é": 1, "2": 2, "(none)": 1}
    assert "cam,'=é," in (run.save("run") / "slices.csv").read_text()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("file,cam\nim 0.jpg,1\n", "fits 2 of the dataset's images"),
        ("file,cam\nother.jpg,1\n", "No column of"),
        ("file,cam\na/im 0.jpg,1\na/im 0.jpg,2\n", "rows for a/im 0.jpg that differ"),
        ("a/im 0.jpg,1\nb/im 0.jpg,2\n", "has no header"),
        ("file,cam\na/im 0.jpg,1,5\n", "more values than the header"),
        ("file\na/im 0.jpg\n", "needs a header such as"),
        ("", "needs a header such as"),
    ],
)
def test_a_table_that_is_in_doubt_is_refused(two_folders, table, message):
    with pytest.raises(InputError, match=message):
        two_folders(table)


def test_darkness_is_not_blur():
    (image,) = scene_images(1)
    plain, dark, blurred = map(ImageStatistics.of, (image, image // 3, cv2.blur(image, (9, 9))))
    assert plain.brightness == pytest.approx(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).mean(), abs=1)
    assert dark == pytest.approx((plain.brightness / 3, plain.sharpness), rel=0.1)
    assert blurred.sharpness < plain.sharpness / 2


@pytest.mark.parametrize("seed", range(3))
def test_lost_and_gained_objects_are_those_of_pycocotools(seed):
    truth, first = random_case(seed, images=40)
    random = np.random.default_rng(seed)
    second = [x | {"score": random.random()} for x in first if random.random() < 0.8]
    stray = dict(image_id=first[0]["image_id"], category_id=1, bbox=[470, 470, 9, 9], score=1.0)
    runs = score(first, truth), score([*second, stray], truth)
    points = [run.operating_point() for run in runs]
    (before, _), (after, _) = (
        outcomes(by_pycocotools(found), point.threshold)
        for found, point in zip((first, second), points, strict=True)
    )
    objects = {x["id"]: x for x in json.loads(Path(truth).read_text())["annotations"]}
    changes = compare(*runs).to_dict()["objects"]
    for kind, ids in (("lost", before - after), ("gained", after - before)):
        expected = [
            (x["image_id"], "abc"[x["category_id"] - 1], x["bbox"][:2])
            for x in map(objects.get, ids)
        ]
        assert (
            sorted((x["image_id"], x["class"], x["box"][:2]) for x in changes[kind])
            == sorted(expected)
            != []
        )
    assert (
        len(changes["lost"]) - len(changes["gained"])
        == points[0].true_positives - points[1].true_positives
    )
    assert changes["new_false_positives"][0]["box"] == [470, 470, 479, 479]
    assert compare(runs[0], runs[0]).to_dict()["objects"] == {kind: [] for kind in changes}


def test_a_comparison_names_the_slice_that_moved():
    before = case_with_rates(0, lambda *_: 0.9, any_class)
    after = [x for x in before if x["image_id"] % 2 == 0 or x["score"] > 0.6]
    changes = compare(score(before, "truth.json"), score(after, "truth.json")).slices
    assert {x.name: x.significant for x in changes} == {"day": False, "night": True}
    night = by_pycocotools(after, list(range(1, 120, 2))).stats[0]
    assert changes[1].candidate == pytest.approx(night, abs=1e-6)


def test_too_few_images_are_not_called_no_worse(cli):
    Path("found.json").write_text(
        json.dumps(case_with_rates(0, lambda *_: 0.7, any_class, images=6))
    )
    assert "too few images to test" in cli("score", "found.json", "--data", "truth.json").out
