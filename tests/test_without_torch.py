"""An ONNX file is loaded and run without importing torch, and finds what it finds with torch."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

from detection import Detector, Run
from detection.processing.preprocessing import make_batch
from detection.utils.machine import distinct_cores
from tests.models.test_onnx_families import CASES, PHOTO
from tests.support.onnx_graphs import Planted

pytestmark = pytest.mark.usefixtures("built_engine")  # without a compiler, torchvision does NMS

RUNTIMES = ["native", "onnxruntime", "openvino"]
# The first case of each family, and FP16.
FAMILIES = [*{case[2]: name for name, case in reversed(CASES.items())}.values(), "v8 in FP16"]
# It cannot compile all of the stand-in graphs.
FOR_OPENVINO = ["v8", "nms", "v5", "v7", "v7 --end2end", "YOLOX", "RT-DETR", "Faster R-CNN"]
DETECT = """
import pickle
from detection import Detector

with open("cases.pickle", "rb") as file:
    cases, images = pickle.load(file)
found = []
for options in cases:
    detector = Detector.load(**options)
    found.append([detector(images[0]), *detector(images)])
with open("found.pickle", "wb") as file:
    pickle.dump(found, file)
"""


def run_without_torch(script, *arguments, **variables):
    """Returns what the script prints. Importing torch fails it, with the import's traceback."""
    guard = (
        "import sys\n"
        "class Refusal:\n"
        "    def find_spec(self, name, *_):\n"
        "        assert name not in ('torch', 'torchvision'), f'{name} is imported'\n"
        "sys.meta_path.insert(0, Refusal())\n"
    )
    command = [sys.executable, "-c", guard + script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_same_without_torch(cases, images):
    """The reference is this process, which has imported torch."""
    Path("cases.pickle").write_bytes(pickle.dumps((cases, images)))
    run_without_torch(DETECT)
    results = pickle.loads(Path("found.pickle").read_bytes())
    for options, (alone, *listed) in zip(cases, results, strict=True):
        detector = Detector.load(**options)
        assert len(alone), options
        for found, image in zip([alone, *listed], [images[0], *images], strict=True):
            batch = make_batch([image], [0], detector.preprocessor)
            (expected,) = detector.run(batch).found
            np.testing.assert_array_equal(found.labels, expected.labels, str(options))
            np.testing.assert_allclose(found.scores, expected.scores, atol=1e-6)
            np.testing.assert_allclose(found.boxes, expected.boxes, atol=1e-3)


def export(cli, squares, outputs):
    path = f"{outputs}.onnx"
    assert cli("export", *squares.words[:-2], "--outputs", outputs, "--output", path).status == 0
    return path


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_every_family(runtime):
    cases = []
    for number, name in enumerate(FOR_OPENVINO if runtime == "openvino" else FAMILIES):
        write, feed, _, _, classes, options = CASES[name]
        Path(folder := str(number)).mkdir()  # some have files beside them
        path = write(f"{folder}/model.onnx", Planted(feed(PHOTO), classes))
        cases.append(dict(weights=path, runtime=runtime, threads=1, **options))
    assert_same_without_torch(cases, [PHOTO, PHOTO[::-1]])


def test_our_own_exports(cli, squares):
    paths = [export(cli, squares, outputs) for outputs in ("raw", "decoded", "nms")]
    cases = [dict(weights=path, runtime=name, threads=1) for path in paths for name in RUNTIMES]
    images = [cv2.imread(squares.images / f"{number}.png")[..., ::-1] for number in (2, 0)]
    assert_same_without_torch(cases, images)


@pytest.mark.thorough
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_published_files(reference, runtime):
    names = "deimv2_atto", "yolo26n", "yolov5n_fp16", "yolov8n", "yolov8n_int8", "yolox_nano"
    paths = [reference / "detectors" / f"{name}.onnx" for name in names]
    photo = min((reference / "coco/images/val2017").iterdir())
    cases = [dict(weights=path, runtime=runtime, threads=1) for path in paths]
    assert_same_without_torch(cases, [cv2.imread(photo)[..., ::-1]])


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_the_detect_command_on_pictures_and_a_video(cli, squares, runtime):
    writer = cv2.VideoWriter("clip.avi", cv2.VideoWriter.fourcc(*"MJPG"), 12, (128, 128))
    writer.write(cv2.resize(cv2.imread(squares.images / "2.png"), (128, 128)))
    writer.release()
    words = ["detect", squares.images, "clip.avi", "--runtime", runtime]
    words += ["--weights", export(cli, squares, "raw")]
    script = "from detection.cli.main import main; sys.exit(main())"
    run_without_torch(script, *words, "--output", "without")
    assert cli(*words, "--output", "with").status == 0
    found, expected = (Path(x, "detections.json").read_text() for x in ("without", "with"))
    assert found == expected
    assert json.loads(found)["files"][-1]["frames"][0]


def test_a_callable():
    script = """
import numpy as np
from detection import Detector
detector = Detector.from_callable(lambda _: ([[0, 0, 4, 4]] * 2, [0.5, 0.9], [0, 0]), ["a"])
print(len(detector(np.zeros((8, 8, 3), np.uint8), iou=0.5)))
"""
    assert run_without_torch(script) == "1\n"


def test_every_job_on_an_onnx_file(cli, squares):
    """A package named torch that cannot be imported stands in the way, in child processes too."""
    Path("blocked/torch").mkdir(parents=True)
    Path("blocked/torch/__init__.py").write_text("raise SystemExit('torch is imported')")
    model = ["--weights", export(cli, squares, "decoded")]
    data, brief = squares.words[-2:], ["benchmark.settle_seconds", 0, "--no-report"]
    jobs = [
        [*model, *data, "--output", "a", "--plot-output", "--profile-dir", "profile"],
        ["--resume", "a"],
        [
            *model,
            *data,
            "--benchmark",
            "--with-accuracy",
            "--iterations",
            5,
            "--output",
            "b",
            *brief,
        ],
        [*model, "--benchmark", "--scenario", "offline", "--seconds", 0.1, "--output", "c", *brief],
        ["score", "a", "--output", "d", "--no-report"],
        ["sweep", "--models", model[1], *data, "--iterations", 5, "--output", "e", *brief],
        ["compare", "a", "d"],
        ["report", "a", "b", "--output", "both.html"],
    ]
    script = (
        "import json, detection; from detection.cli.main import main\n"
        "assert [main(words) for words in json.loads(sys.argv[1])] == [0] * 8\n"
        "print(detection.evaluate(detection.Detector.load(weights=sys.argv[2]), sys.argv[3]).ap)"
    )
    words = json.dumps([list(map(str, job)) for job in jobs])
    printed = run_without_torch(
        script, words, model[1], data[1], PYTHONPATH=str(Path("blocked").absolute())
    )
    assert float(printed.split()[-1]) == pytest.approx(1)
    assert Run.open("b").ap == Run.open(next(Path("e/cases").iterdir())).ap == pytest.approx(1)
    assert Run.open("c").record.scenario.name == "offline"


@pytest.mark.parametrize(("omp", "mkl"), [("", ""), ("1", ""), ("1,4", ""), ("2", "1"), ("x", "0")])
def test_the_default_threads_follow_the_environment(omp, mkl):
    script = "from detection.utils.threads import default_threads; print(default_threads())"
    printed = run_without_torch(script, OMP_NUM_THREADS=omp, MKL_NUM_THREADS=mkl)
    assert int(printed) == (1 if "1" in omp + mkl else distinct_cores())


def test_threads_of_one_core_count_once(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 4}, raising=False)
    for number in range(8):
        (folder := tmp_path / f"sys/devices/system/cpu/cpu{number}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{number % 4},{number % 4 + 4}\n")
    assert distinct_cores(tmp_path) == 2
