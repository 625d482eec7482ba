"""The threshold to deploy and images.csv, against a plain count from pycocotools' matches."""

import csv
import json
import shlex
import shutil
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detection import Detector, InputError, Run, score
from tests.support.scored import random_case, results, write_truth


def brute_force(truth, found, cap=100):
    """Returns the objects by image, and (score, image, is it matched) of the counted detections."""
    coco = COCO(truth)
    evaluation = COCOeval(coco, coco.loadRes(json.loads(json.dumps(found))), "bbox")
    evaluation.params.iouThrs, evaluation.params.maxDets = np.array([0.5]), [cap]
    evaluation.params.areaRng = [[0, 1e10]]
    evaluation.evaluate()
    objects, detections = Counter(), []
    for cell in filter(None, evaluation.evalImgs):
        objects[cell["image_id"]] += int(np.sum(cell["gtIgnore"] == 0))
        rows = zip(cell["dtScores"], cell["dtMatches"][0], cell["dtIgnore"][0], strict=True)
        detections += [(s, cell["image_id"], match > 0) for s, match, skip in rows if not skip]
    return objects, detections


def figures_at(threshold, objects, detections):
    kept = [is_hit for s, _, is_hit in detections if s >= threshold]
    hits, total = sum(kept), objects.total()
    return dict(precision=hits / len(kept), recall=hits / total, f1=2 * hits / (len(kept) + total))


def plain_bound(counts, labelled):
    """The lower bound from each image's (successes, trials), as docs/deploying.md describes it."""
    hits, trials = np.array([pair for pair in counts if pair[1]]).T
    images, p = len(trials), hits.sum() / trials.sum()
    freedom, z = max(images - 1, 1), 1.645
    t = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
    variance = ((hits - p * trials) ** 2).sum() * images / freedom * (t / z) ** 2
    effect = variance / (trials.sum() * p * (1 - p)) if p < 1 else 1
    n = trials.sum() / np.clip(effect, 1, (trials**2).sum() / trials.sum())
    wilson = np.roots([n + z**2, -2 * n * p - z**2, n * p**2]).min()  # n (p - x)^2 = z^2 x (1 - x)
    return min(wilson, 0.05 ** (1 / max(images, min(labelled, 2 * images))))


def bounds_at(threshold, objects, detections):
    kept = Counter(image for s, image, _ in detections if s >= threshold)
    hits = Counter(image for s, image, hit in detections if s >= threshold and hit)
    return {
        name: plain_bound([(hits[image], count) for image, count in trials.items()], len(+objects))
        for name, trials in (("precision", kept), ("recall", objects))
    }


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("goal", "maximised"),
    [
        ({}, "f1"),
        (dict(min_precision=0.55), "recall"),
        (dict(min_recall=0.35), "precision"),
        (dict(min_precision=0.5, min_recall=0.1), "f1"),
    ],
)
def test_it_is_the_best_of_all_thresholds(seed, goal, maximised):
    cap = 100 if seed else 2
    truth, found = random_case(seed)
    run = score(found, truth, eval_max_detections=cap, **goal)
    point = run.to_dict()["accuracy"]["operating_point"]
    objects, detections = brute_force(truth, found, cap)
    allowed = [
        figures_at(s, objects, detections)
        for s in {s for s, _, is_hit in detections if is_hit}
        if all(bounds_at(s, objects, detections)[name[4:]] >= x for name, x in goal.items())
    ]
    if not allowed:
        assert point is None
        return
    assert point[maximised] == pytest.approx(max(x[maximised] for x in allowed))
    expected = figures_at(point["threshold"], objects, detections)
    assert expected in allowed
    assert {name: point[name] for name in expected} == pytest.approx(expected)
    for name, bound in bounds_at(point["threshold"], objects, detections).items():
        assert point[f"{name}_bound"] == (pytest.approx(bound) if goal else None)
    assert point["threshold"] not in [s for s, _, _ in detections]  # so > and >= agree

    kept = Counter((image, bool(hit)) for s, image, hit in detections if s >= point["threshold"])
    rows = run.per_image()
    assert len(rows) == 25
    for row in rows:
        image = row["image_id"]
        assert row["objects"] == objects[image]
        assert row["true_positives"] == kept[image, True]
        assert row["false_positives"] == kept[image, False]
        assert row["false_negatives"] == objects[image] - kept[image, True]
    assert point["false_positives_per_image"] == sum(x["false_positives"] for x in rows) / 25
    assert (
        score(found, truth, eval_max_detections=cap).operating_point(**goal)
        == run.operating_point()
    )


def test_a_real_detectors_point_and_its_csv(cli, reference):
    truth = reference / "coco/annotations/instances_val2017.json"
    file = reference / "evaluator/yolo-fastest-1.1-xl_results.json"
    result = cli("score", file, "--data", truth)
    point = result.record["accuracy"]["operating_point"]
    objects, detections = brute_force(truth, json.loads(file.read_text()))
    confident = [row for row in detections if row[0] > 0.1]
    best = max(figures_at(s, objects, confident)["f1"] for s, _, hit in confident if hit)
    assert point["f1"] == pytest.approx(best)
    assert f"confidence threshold {point['threshold']} (the best F1" in result.out
    rows = list(csv.DictReader((result.folder / "images.csv").read_text().splitlines()))
    for column in ("true_positives", "false_positives", "false_negatives"):
        assert sum(int(row[column]) for row in rows) == point[column]


BOX, ELSEWHERE = [10, 10, 50, 50], [300, 300, 50, 50]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            ["--min-precision", "90%"],
            "No confidence threshold reaches a precision of 0.9. The highest precision is 0.666.",
        ),
        (["--min-recall", 0.8], "a recall of 0.8. With every detection kept, the recall is 0.666."),
        (
            ["--min-recall", 0.5, "--min-precision", 0.7],
            "with a recall of 0.5. The highest precision at that recall is 0.666.",
        ),
    ],
)
def test_a_goal_that_no_threshold_meets_gives_none(cli, words, message):
    truth = write_truth([(n, 1, BOX) for n in (1, 2, 3)], [1, 2, 3])
    found = results([(1, 1, ELSEWHERE, 0.9), (1, 1, BOX, 0.8), (2, 1, BOX, 0.7)])
    Path("found.json").write_text(json.dumps(found))
    result = cli("score", "found.json", "--data", truth, *words)
    assert result.status == 1
    assert message in result.out
    assert result.record["accuracy"]["operating_point"] is None
    run = Run.open(result.folder)
    assert {row["threshold"] for row in run.per_image()} == {0.6999}  # that of the best F1
    with pytest.raises(InputError, match="No confidence threshold reaches"):
        run.operating_point()


def correlated_case(seed, images):
    """Each image has six objects, and in one of five all detections are false positives.

    Scores are uniform from 0 to 1. In the other images, a detection is right with a probability of
    its score. So a threshold t has a precision of 0.4 (1 + t) and a recall of 0.4 (1 - t^2).
    """
    random, boxes = np.random.default_rng(seed), [[60 * n, 0, 50, 50] for n in range(6)]
    truth = write_truth([(i, 1, box) for i in range(images) for box in boxes], range(images))
    found = [
        (i, 1, box if is_usual and random.random() < confidence else ELSEWHERE, confidence)
        for i, is_usual in enumerate(random.random(images) < 0.8)
        for box, confidence in zip(boxes, random.random(6).tolist(), strict=True)
    ]
    return results(found), truth


def test_a_minimum_holds_on_new_images():
    precisions, recalls = [], []
    for seed in range(20):
        run = score(*correlated_case(seed, 120))
        precisions.append(0.4 * (1 + run.operating_point(min_precision=0.55).threshold))
        recalls.append(0.4 * (1 - run.operating_point(min_recall=0.25).threshold ** 2))
    assert sum(precision >= 0.55 for precision in precisions) >= 18
    assert sum(recall >= 0.25 for recall in recalls) >= 18
    assert np.mean(precisions) < 0.64  # and the margin is no more than about two standard errors
    assert np.mean(recalls) < 0.30


@pytest.mark.thorough
def test_a_minimum_holds_on_the_other_half_of_real_images(reference):
    truth = json.loads((reference / "coco/annotations/instances_val2017.json").read_text())
    found = json.loads((reference / "evaluator/yolo-fastest-1.1-xl_results.json").read_text())
    found = [x for x in found if x["score"] > 0.3]
    Path("whole.json").write_text(json.dumps(truth))
    objects, detections = brute_force("whole.json", found)
    held = 0
    for seed in range(20):
        half = set(np.random.default_rng(seed).permutation(sorted(objects))[::2].tolist())
        images = [x for x in truth["images"] if x["id"] in half]
        labels = [x for x in truth["annotations"] if x["image_id"] in half]
        Path("half.json").write_text(json.dumps(truth | dict(images=images, annotations=labels)))
        run = score([x for x in found if x["image_id"] in half], "half.json", min_precision=0.8)
        others = [row for row in detections if row[1] not in half]
        held += figures_at(run.operating_point().threshold, objects, others)["precision"] >= 0.8
    assert held >= 15


@pytest.mark.parametrize("name", ["precision", "recall"])
def test_too_few_images_show_no_minimum_and_the_missing_ones_are_counted(cli, name):
    def scored(images, minimum=0.9):
        objects = [(i, 1, [60 * n, 0, 50, 50]) for i in range(images) for n in range(8)]
        Path("found.json").write_text(json.dumps(results([(*x, 0.9) for x in objects])))
        truth = write_truth(objects, range(images))
        return cli("score", "found.json", "--data", truth, f"--min-{name}", minimum)

    # If one image in ten failed wholly, 28 would all be right 5.2 % of the time, and 29 4.7 %.
    few = scored(10)
    assert (few.status, few.record["accuracy"]["operating_point"]) == (1, None)
    assert f"10 images can show at most a {name} of 0.741. Label about 19 more images" in few.out
    assert [scored(images).status for images in (28, 29)] == [1, 0]
    assert "lower the minimum" in scored(29, 1).out


def test_a_threshold_that_an_earlier_release_chose_without_a_bound_is_chosen_again():
    run = score(*correlated_case(0, 120), min_precision=0.55, output="run")
    record = run.to_dict()
    record["accuracy"]["operating_point"] = asdict(run.operating_point(min_precision=0.5))
    point = record["accuracy"]["operating_point"]
    del point["precision_bound"], point["recall_bound"]
    point["min_precision"] = 0.55
    Path("run/result.json").write_text(json.dumps(record))
    assert Run.open("run").operating_point() == run.operating_point()


def test_few_objects_are_called_uncertain_even_if_all_are_found(cli, squares):
    result = cli(*squares.words)
    # Wilson's lower limit for 7 of 7 is 7 / (7 + 1.96^2).
    assert "Recall    1.000 (95 % confidence interval 0.646 to 1.000)" in result.out
    assert "With only 7 objects, this is uncertain" in result.out


def test_objects_that_fail_together_widen_the_interval():
    boxes = [[50 * n, 0, 40, 40] for n in range(10)]
    truth = write_truth([(i, 1, box) for i in range(30) for box in boxes], range(30))
    run = score(results([(i, 1, box, 0.9) for i in range(15) for box in boxes]), truth)
    low, high = run.operating_point().recall_interval
    assert high - low == pytest.approx(2 * 1.96 * (0.25 / 30) ** 0.5, rel=0.2)  # 30, not 300


def test_without_a_true_positive_there_is_no_threshold():
    run = score(results([(1, 1, ELSEWHERE, 0.9)]), write_truth([(1, 1, BOX)], [1]))
    assert "no detection is a true positive" in repr(run)
    assert run.per_image()[0]["false_positives"] == 1
    assert run.suspected_labels() == []


def test_false_positives_of_a_class_that_is_never_labelled_are_pointed_out():
    truth = write_truth([(n, 1, BOX) for n in range(12)], range(12))
    found = [(n, category, BOX, 0.9) for n in range(12) for category in (1, 3)]
    assert "12 of the 12 false positives are of classes that" in repr(score(results(found), truth))


def test_the_printed_commands_give_the_counted_detections(cli, reference):
    pytest.importorskip("onnxruntime")
    net = reference / "darknet" / "yolo-fastest-1.1"
    model = ["--config", f"{net}.cfg", "--weights", f"{net}.weights", "--image-size", 256]
    result = cli(*model, "--data", reference / "coco", "--limit", 12, "--output", "it's here")
    point = result.record["accuracy"]["operating_point"]
    detect, export = (shlex.split(x)[1:] for x in result.out.splitlines() if "  yolometer " in x)
    Path("IMAGES").mkdir()
    names = {row["image_id"]: row["file_name"] for row in Run.open(result.folder).per_image()}
    for name in names.values():
        shutil.copy(reference / "coco/images/val2017" / name, "IMAGES")
    scored = json.loads((result.folder / "detections.json").read_text())
    expected = Counter(names[x["image_id"]] for x in scored if x["score"] >= point["threshold"])
    files = json.loads((cli(*detect).folder / "detections.json").read_text())["files"]
    assert +Counter({Path(x["source"]).name: len(x["detections"]) for x in files}) == expected
    assert cli(*export).status == 0
    deployed = Detector.load(weights=export[-1])
    assert +Counter({name: len(deployed(f"IMAGES/{name}")) for name in names.values()}) == expected


def test_a_users_own_images_csv_is_not_replaced(cli, squares):
    cli(*squares.words, "--benchmark", "--iterations", 2, "--output", "run")
    Path("run/images.csv").write_text("mine")
    assert "did not write" in cli(*squares.words, "--output", "run", "--force").err
    assert Path("run/images.csv").read_text() == "mine"


def test_a_run_in_a_precision_that_no_file_holds_is_exported_in_fp32(cli, squares):
    run = Run.open(cli(*squares.words, "--precision", "bf16").folder)
    result = cli("export", "--config", run.folder / "config.yaml", "--output", "out.weights")
    assert "cannot hold the config's BF16, so it is FP32" in result.err
    assert Path("out.weights").read_bytes() == squares.weights.read_bytes()


def test_a_score_cut_above_the_best_threshold_is_pointed_out():
    truth, found = random_case(1, images=200)
    found += results([(found[0]["image_id"], 1, ELSEWHERE, 0.001)])
    whole = score(found, truth)
    assert "could not be tried" not in repr(whole)
    best = whole.operating_point()
    assert 0.2 < best.threshold_interval[0] < best.threshold < 0.8

    harmless = score([x for x in found if x["score"] >= 0.1], truth)
    assert harmless.operating_point().threshold == best.threshold
    assert "could not be tried" not in repr(harmless)

    cut = score([x for x in found if x["score"] >= 0.8], truth)
    low, high = cut.operating_point().threshold_interval
    assert low <= best.threshold <= high
    assert "No detection scores below 0.800, so lower thresholds could not be tried" in repr(cut)
    with pytest.raises(InputError, match="lower thresholds could not be tried"):
        cut.operating_point(min_recall=best.recall)


def test_few_kept_detections_are_not_blamed_on_few_objects(cli):
    truth = write_truth([(n, 1, BOX) for n in range(300)], range(300))
    Path("found.json").write_text(json.dumps(results([(n, 1, BOX, 0.002) for n in range(4)])))
    out = cli("score", "found.json", "--data", truth).out
    assert "With only 4 detections above the threshold" in out
    assert "300 objects" not in out
    assert "to 0.002." in out


def test_weights_that_were_replaced_after_the_run_are_pointed_out(cli, squares):
    config = ["--config", cli(*squares.words).folder / "config.yaml"]
    commands = ["detect", squares.images], ["export", "--output", "out.safetensors", "--force"]
    for command in commands:
        assert "has changed" not in cli(*command, *config).err
    squares.weights.write_bytes(squares.weights.read_bytes()[:-4] + bytes([0, 0, 128, 63]))
    for command in commands:
        assert "squares.weights has changed since the run" in cli(*command, *config).err
    other = shutil.copy(squares.weights, "other.weights")
    assert "has changed" not in cli(*commands[0], *config, "--weights", other).err


def test_an_exported_objectness_threshold_is_not_taken_for_the_scores(cli, squares):
    pytest.importorskip("onnxruntime")
    thresholds = ["--obj-threshold", 0.4, "--conf", 0.125]
    model = [*squares.model, "--class-name-path", squares.names]
    cli("export", *model, *thresholds, "--outputs", "nms", "--output", "out.onnx")
    result = cli("--weights", "out.onnx", "--data", squares.data)
    assert "objectness > 0.4, score > 0.125" in result.out
    assert "threshold of 0.125 and an objectness threshold of 0.4 built in" in result.err
    assert "--obj-threshold" not in result.out  # the file applies it
