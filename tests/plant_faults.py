"""Plants one fault at a time in a copy of the code. Tests without reference data must catch each."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LIBRARIES = Path(sysconfig.get_path("platlib"))
KERNELS = "engine/kernels"

# What goes wrong, in which file of detection/, the text before and after, and the tests to run.
# The kernels come last, since their faults stay in the modules that are built.
# fmt: off
FAULTS = [
    ("fusion takes another epsilon", "models/yolov4/fusion.py",
     "variance, norm.eps,", "variance, 1e-3,", "models/test_models.py"),
    ("decoding swaps rows and columns", "processing/torch_decoding.py",
     "[column, row]", "[row, column]", "processing/test_postprocess.py"),
    ("decoding ignores the offset of scale_xy", "processing/torch_decoding.py",
     "(head.scale_xy - 1) / 2", "0.5", "processing/test_postprocess.py"),
    ("boxes come back with one scale for both axes", "processing/preprocessing.py",
     "else limits / resized", "else max(self.original) / max(self.resized)", "data/test_data.py"),
    ("images shrink bilinearly", "processing/preprocessing.py",
     "cv2.INTER_AREA if is_area", "cv2.INTER_LINEAR if is_area", "data/test_data.py"),
    ("NMS works across classes", "processing/torch_decoding.py",
     "per_class_nms(boxes, scores, labels, thresholds", "per_class_nms(boxes, scores, 0 * labels, thresholds",
     "processing/test_postprocess.py"),
    ("classes that match by name are mapped by order", "evaluation/class_matching.py",
     "{label: index[name] for", "{label: label for", "evaluation/test_metrics.py"),
    ("the clock stops before the device has finished", "runtimes/eager.py",
     "        torch_network.wait_for(self._device)\n        return maps", "        return maps", "benchmark/test_latency.py"),
    ("p90 is really p80", "benchmark/statistics.py",
     "_percentile(samples, 90)", "_percentile(samples, 80)", "benchmark/test_latency.py"),
    ("replicas' gradients are averaged, not added", "training/learner.py",
     "images * len(replicas))", "images)", "training/test_ranks.py::test_one_step_equals_the_plain_step[replicas]"),
    ("a sparse convolution's neighbours are not computed", "engine/sparsity.py",
     "reach + radius", "reach", "engine/test_sparse.py"),
    ("a resized map has its sides swapped", "models/onnx/resizing.py",
     "result[within[1]] = _DOWN, _ACROSS", "result[within[1]] = _ACROSS, _DOWN", "models/test_resizing.py"),
    ("the kernels' exponential is off by 0.1 %", f"{KERNELS}/activation.hpp",
     "power[i] * x[i] + 1.f;", "power[i] * x[i] + 1.001f;", "engine/test_kernels.py"),
    ("the pooling kernel misses its last row and column", f"{KERNELS}/max_pool.hpp",
     "axis.source(position, axis.size)", "axis.source(position, axis.size - 1)", "engine/test_kernels.py"),
]
# fmt: on


def failing_test(copy, tests):
    """Without site's path files, which would lead an editable install back to the checkout."""
    command = [
        sys.executable,
        "-S",
        "-m",
        "pytest",
        "-x",
        "-q",
        "-m",
        "not thorough",
        *(f"tests/{x}" for x in tests),
    ]
    variables = dict(
        PYTHONPATH=f"{copy}{os.pathsep}{LIBRARIES}", YOLOMETER_REFERENCE=str(copy / "none")
    )
    variables |= dict(PYTHONDONTWRITEBYTECODE="1")
    done = subprocess.run(
        command, cwd=copy, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode in (0, 1), done.stdout + done.stderr
    failure = re.search(r"^(?:FAILED|ERROR) (\S+)", done.stdout, re.MULTILINE)
    return failure and failure[1]


def rebuild(copy):
    target = copy / "built"
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--upgrade",
        "--target",
        target,
        copy,
    ]
    subprocess.run(pip, check=True, capture_output=True)
    for module in target.glob("detection/**/*.so"):
        shutil.copy(module, copy / module.relative_to(target))


def main():
    with tempfile.TemporaryDirectory() as name:
        copy, missed = Path(name), 0
        for folder in (
            *(ROOT / x for x in ("detection", "tests", "configs", "weights")),
            *LIBRARIES.glob("detection"),  # the compiled modules, unless the checkout has them
        ):
            shutil.copytree(
                folder,
                copy / folder.name,
                ignore=shutil.ignore_patterns("*.weights"),
                dirs_exist_ok=True,
            )
        for file in ("pyproject.toml", "CMakeLists.txt", "README.md", "LICENSE", ".gitignore"):
            shutil.copy(ROOT / file, copy)
        failure = failing_test(copy, sorted({fault[-1] for fault in FAULTS}))
        assert not failure, f"{failure} fails without any fault"
        for title, file, right, wrong, tests in FAULTS:
            text = (path := copy / "detection" / file).read_text()
            assert text.count(right) == 1, f"{file} no longer has {right!r} once"
            path.write_text(text.replace(right, wrong))
            if file.startswith(KERNELS):
                rebuild(copy)
            failure = failing_test(copy, [tests])
            path.write_text(text)
            missed += not failure
            print(f"{title}: {f'caught by {failure}' if failure else 'MISSED'}", flush=True)
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
