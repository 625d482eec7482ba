"""Right answers from other programs: Darknet's outputs, and known COCO scores."""

import re
import shutil

import numpy as np
import pytest

from detection import Detector
from tests.support.checks import assert_same_candidates

FIGURES = ("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large", "ar100")
XL, SMALL = "yolo-fastest-1.1-xl", "yolo-fastest-1.1"
OTHER_RUNTIMES = ["onnxruntime", "openvino", pytest.param("compile", marks=pytest.mark.thorough)]
SCORES = {
    XL: (0.198584, 0.379495, 0.193114, 0.068411, 0.213760, 0.337370, 0.345166),
    SMALL: (0.141557, 0.281857, 0.133914, 0.033594, 0.141188, 0.248347, 0.287217),
}


def check_golden(detector, reference, name):
    golden = np.load(reference / "golden" / f"{name}.npz")
    assert_same_candidates(detector.candidates(golden["image"][None])[0], golden["decoded"])


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "unfused"])
@pytest.mark.parametrize("source", ["yaml", "cfg"])
def test_p5_gives_darknets_output(reference, golden_weights, runtime, source, fused):
    config = "yolov4_p5.yaml" if source == "yaml" else reference / "darknet" / "yolov4-p5.cfg"
    settings = {"model.fuse_batch_norm": fused}
    detector = Detector.load(config, golden_weights("yolov4-p5"), runtime, settings=settings)
    assert detector.runtime.info.name == runtime
    check_golden(detector, reference, "yolov4-p5")


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name", ["yolov3-tiny", "yolov4-tiny", "yolov4", "yolov4-csp", "yolov4-p6"]
)
def test_cfg_gives_darknets_output(reference, golden_weights, runtime, name):
    detector = Detector.load(reference / "darknet" / f"{name}.cfg", golden_weights(name), runtime)
    check_golden(detector, reference, name)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["yolov4-tiny", "yolov4", "yolov4-csp", "yolov4-p6"])
def test_bundled_config_gives_darknets_output(reference, golden_weights, name):
    check_golden(Detector.load(name.replace("-", "_"), golden_weights(name)), reference, name)


@pytest.mark.parametrize(
    "name",
    [
        "csp-narrow",
        "p5-narrow",
        "p5-narrow-legacy",
        "p5-narrow-fused-state",
        "p6-narrow",
        "p7-narrow",
    ],
)
def test_checkpoint_gives_scaled_yolov4s_output(reference, runtime, name):
    expected = np.load(reference / "scaled-yolov4" / "expected.npz")
    detector = Detector.load(weights=reference / "scaled-yolov4" / f"{name}.pt", runtime=runtime)
    actual = detector.candidates(expected["image"][None])[0]
    assert_same_candidates(actual, expected[name.partition("-")[0]])


@pytest.mark.thorough
@pytest.mark.parametrize("runtime", OTHER_RUNTIMES)
def test_p5_gives_darknets_output_on_the_other_runtimes(reference, golden_weights, runtime):
    detector = Detector.load("yolov4_p5.yaml", golden_weights("yolov4-p5"), runtime)
    check_golden(detector, reference, "yolov4-p5")
    shutil.rmtree("compiled")


@pytest.mark.parametrize("name", SCORES)
def test_trained_detector_scores_its_ap(reference, cli, runtime, name):
    check_ap(reference, cli, runtime, name)


@pytest.mark.parametrize("runtime", OTHER_RUNTIMES)
@pytest.mark.thorough
def test_trained_detector_scores_its_ap_on_the_other_runtimes(reference, cli, runtime):
    check_ap(reference, cli, runtime, XL)


def check_ap(reference, cli, runtime, name):
    model = reference / "darknet" / name
    result = cli(
        *("--config", f"{model}.cfg", "--weights", f"{model}.weights", "--runtime", runtime),
        *("--data", reference / "coco", "--micro-batch-size", 5),
        *(("--class-name-path", reference / "darknet" / "coco.names") if name == XL else ()),
    )
    accuracy = result.record["accuracy"]
    assert [accuracy[figure] for figure in FIGURES] == pytest.approx(SCORES[name], abs=0.002)
    assert (accuracy["images"], len(accuracy["per_class"])) == (156, 80)


@pytest.mark.parametrize("backend", ["hotcoco", "pycocotools"])
def test_darknets_own_detections_score_the_same(reference, cli, backend):
    results = reference / "evaluator" / f"{XL}_results.json"
    result = cli("score", results, "--data", reference / "coco", "eval.backend", backend)
    accuracy = result.record["accuracy"]
    assert [accuracy[figure] for figure in FIGURES] == pytest.approx(SCORES[XL], abs=1e-6)


@pytest.mark.parametrize("backend", ["hotcoco", "pycocotools"])
def test_cocoapis_example_scores_all_twelve_figures(reference, cli, backend):
    folder = reference / "evaluator"
    result = cli(
        *("score", folder / "instances_val2014_fakebbox100_results.json"),
        *("--data", folder / "instances_val2014_100.json", "eval.backend", backend),
    )
    accuracy = result.record["accuracy"]
    block = (folder / "val2014_fake_eval_res.txt").read_text().split("type=bbox")[1]
    published = [float(figure) for figure in re.findall(r"\] = (\S+)", block)[:12]]
    assert list(accuracy.values())[:12] == pytest.approx(published, abs=5e-4)
    assert accuracy["ap"] == pytest.approx(0.504581, abs=1e-6)
