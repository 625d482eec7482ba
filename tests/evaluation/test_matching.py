"""Our own matching, against the COCO libraries and LVIS's rules."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detection
from detection.evaluation import coco_api
from tests.support.exports import write
from tests.support.scored import random_case, results, write_truth


def evaluation_by_hotcoco(truth, found, **options):
    import hotcoco

    coco = hotcoco.COCO(truth)
    evaluation = hotcoco.COCOeval(coco, coco.loadRes(found), "bbox", **options)
    evaluation.evaluate()
    return evaluation


@pytest.mark.parametrize("seed", range(6))
def test_figures_equal_pycocotools(seed, monkeypatch):
    truth, found = random_case(seed, levels=8)
    monkeypatch.setattr(coco_api, "_MOST_OBJECTS", 0)
    run = detection.score(found, truth).to_dict()
    assert run["protocol"]["evaluator"] == "yolometer"
    coco = COCO(truth)
    oracle = COCOeval(coco, coco.loadRes(found), "bbox")
    oracle.evaluate(), oracle.accumulate(), oracle.summarize()
    actual = [-1 if value is None else value for value in run["accuracy"].values()][:12]
    assert actual == pytest.approx(oracle.stats.tolist(), abs=1e-12)


@pytest.mark.parametrize("cap", [1, 3, 100])
def test_equal_overlaps_and_low_caps_give_the_same_record_as_the_library(cap, monkeypatch):
    """On a coarse grid, a detection often overlaps several objects equally."""
    random = np.random.default_rng(cap)

    def box():
        return (8 * np.array([*random.integers(0, 3, 2), *random.integers(3, 6, 2)])).tolist()

    flags = [dict(iscrowd=int(n % 9 == 0), ignore=int(n % 7 == 0)) for n in range(60)]
    truth = write_truth([(n % 4, 1, box(), flags[n]) for n in range(60)], range(4))
    found = results([(n % 4, 1, box(), random.integers(1, 5) / 4) for n in range(90)])
    options = dict(eval_max_detections=cap, settings={"eval.backend": "pycocotools"})
    expected = detection.score(found, truth, **options)
    monkeypatch.setattr(coco_api, "_MOST_OBJECTS", 0)
    assert detection.score(found, truth, **options).record.accuracy == expected.record.accuracy


@pytest.mark.parametrize("seed", range(4))
def test_error_types_and_confusion_equal_hotcocos(seed):
    truth, found = random_case(seed, levels=10**6)
    content = json.loads(Path(truth).read_text())
    for label in content["annotations"]:
        label["iscrowd"] = 0  # hotcoco's confusion matrix counts what is in a crowd
    write(Path(truth), content)
    found = [x | {"category_id": n % 3 + 1} if n % 4 == 0 else x for n, x in enumerate(found)]
    analysis = detection.score(found, truth).analysis
    oracle = evaluation_by_hotcoco(truth, found)
    tide, keys = oracle.tide_errors(), ["Cls", "Loc", "Both", "Dupe", "Bkg", "Miss"]
    assert [loss.count for loss in analysis.losses] == [tide["counts"].get(x, 0) for x in keys]
    gains = [tide["delta_ap"][key] for key in keys]
    assert [loss.ap50 for loss in analysis.losses] == pytest.approx(gains, abs=1e-12)
    matrix = np.zeros((4, 4), int)
    for row, column, count in analysis.confusion:
        matrix[row, column] = count
    assert matrix.tolist() == oracle.confusion_matrix(min_score=0.25)["matrix"].tolist()


def federated(truth, coverage):
    content = json.loads(Path(truth).read_text())
    for image in content["images"]:
        image["neg_category_ids"], image["not_exhaustive_category_ids"] = coverage(image["id"])
    for label in content["annotations"]:
        label["iscrowd"] = 0
    for category in content["categories"]:
        category["frequency"] = "f"
    return str(write(Path(truth), content))


@pytest.mark.parametrize("seed", range(3))
def test_lvis_figures_equal_hotcocos(seed):
    truth, found = random_case(seed, levels=10**6)
    found += [x | {"category_id": x["category_id"] % 3 + 1, "score": x["score"] / 2} for x in found]
    truth = federated(truth, lambda image: ([3] * (image % 2), [1] * (image % 4 == 0)))
    oracle = evaluation_by_hotcoco(truth, found, lvis_style=True)
    oracle.accumulate()
    precision = np.asarray(oracle.eval["precision"])[..., -1]
    accuracy = detection.score(found, truth).record.accuracy
    for actual, area in ((accuracy.ap, 0), (accuracy.ap_medium, 2), (accuracy.ap_large, 3)):
        values = precision[..., area]
        assert actual == pytest.approx(values[values > -1].mean(), abs=1e-12)


def test_only_what_lvis_has_checked_is_an_error_anywhere(cli):
    on, off = [10, 10, 50, 50], [200, 200, 50, 50]
    truth = write_truth([(n, 1 + n % 2, on) for n in range(40)], range(40))
    # Image 0 is known to lack class 2, and class 1 is only partly labelled in every fourth.
    truth = federated(truth, lambda n: ([2] * (n == 0), [1] * (n % 4 == 0)))
    rows = [(n, 1 + n % 2, on, 0.8) for n in range(40)]
    rows += [(n, 2 - n % 2, off, 0.9) for n in range(1, 40)]
    rows += [(n, 1, off, 0.9) for n in range(0, 40, 4)]
    run = detection.score(results(rows), truth, limit=39)
    assert run.ap == pytest.approx(1)
    assert run.record.accuracy.ap_interval == pytest.approx((1, 1), abs=1e-6)
    assert run.operating_point().false_positives == 0
    assert not any(row["false_positives"] for row in run.per_image())
    assert not any(loss.count for loss in run.analysis.losses)
    assert {cell[:2] for cell in run.analysis.confusion} == {(0, 0), (1, 1)}
    assert run.suspected_labels() == []
    wrong = cli("score", write(Path("r.json"), results([*rows, (0, 2, off, 0.9)])), "--data", truth)
    assert wrong.record["accuracy"]["per_class"][1]["ap"] == pytest.approx(20 / 21)
    assert "LVIS's federated rules" in wrong.out


def test_lvis_scores_300_detections_of_an_image_whatever_their_classes():
    boxes = [[12 * (n % 40), 12 * (n // 40), 10, 10] for n in range(150)]
    truth = federated(write_truth([(1, 1, box) for box in boxes], [1]), lambda _: ([], []))
    found = results([(1, 1, box, 0.5) for box in boxes] + [(1, 2, boxes[0], 0.9)] * 225)
    assert detection.score(found, truth).record.accuracy.ar_max == pytest.approx(0.5)
    assert detection.score(found, truth, eval_max_detections=400).ap == pytest.approx(1)


def in_new_process(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_forked_child_scores_and_analyses_as_its_parent():
    truth, found = random_case(0)
    write(Path("found.json"), found)
    in_new_process(f"""
import os, signal, detection
def scored():
    run = detection.score("found.json", "{truth}")
    return run.record.accuracy, run.analysis.losses, run.analysis.confusion
expected = scored()
if os.fork() == 0:
    signal.alarm(60)  # ends a child that hangs
    os._exit(scored() != expected)
assert os.wait()[1] == 0
""")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_the_square_of_an_images_objects():
    """A table of all IoUs would take 800 MB for this image."""
    boxes = [[5 * (n % 100), 5 * (n // 100), 4, 4] for n in range(10_000)]
    truth = write_truth([(1, 1, box) for box in boxes], [1])
    write(Path("found.json"), results([(1, 1, box, 0.5) for box in boxes]))
    growth = in_new_process(f"""
from detection import score
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
before = peak()
run = score("found.json", "{truth}", eval_max_detections=10_000)
assert run.ap > 0.9999 and run.analysis.confusion == [(0, 0, 10_000)]
print(peak() - before)
""")
    assert int(growth) < 300_000  # kB
