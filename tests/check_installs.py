"""Installs the project as its users do, outside the checkout, and runs it there.

The environment is new, and has no extras. Its dependencies are
installed once, with the wheel, except for torch, which is linked from this environment.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from importlib.metadata import distribution
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def run(*words, folder, status=0, **variables):
    environment = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")} | variables
    done = subprocess.run(
        list(map(str, words)), cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == status, (
        f"{words} ended with {done.returncode}\n{done.stdout}{done.stderr}"
    )
    return done


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def check_onnx(folder, runtime):
    """Exports the demo, and measures that file."""
    yolometer = folder / "env/bin/yolometer"
    run(
        yolometer,
        "export",
        "--config",
        "demo.yaml",
        "--output",
        "demo.onnx",
        "--force",
        folder=folder,
    )
    words = "--data", "generated", "--min-ap", 0.55, "--no-report", "--output", "onnx", "--force"
    run(yolometer, "--weights", "demo.onnx", *words, folder=folder)
    record = json.loads((folder / "onnx/result.json").read_text())
    assert record["runtime"]["name"] == ("native" if runtime == "native" else "onnxruntime")
    return record["runtime"]["name"]


def check(title, source, folder, runtime="native", **variables):
    pip, yolometer = folder / "env/bin/pip", folder / "env/bin/yolometer"
    run(pip, "uninstall", "--yes", "yolometer", "onnx", "onnxruntime", folder=folder)
    run(pip, "install", source, folder=folder, **variables)
    (package,) = folder.glob("env/lib/*/site-packages/detection")
    assert (package / "py.typed").exists()
    assert {path.name for path in (package / "weights").iterdir()} == {
        "README.md",
        "demo.safetensors",
    }
    before = files_in(package.parent)

    def measure(*words):
        shutil.rmtree(folder / "run", ignore_errors=True)
        run(yolometer, *words, "--output", "run", folder=folder)
        record = json.loads((folder / "run/result.json").read_text())
        assert record["runtime"]["name"] == runtime
        assert (folder / "run/report.html").exists()
        return record

    version = run(yolometer, "--version", folder=folder).stdout.strip()
    ap = measure("--config", "demo.yaml", "--min-ap", 0.6)["accuracy"]["ap"]
    brief = "--iterations", 2, "benchmark.settle_seconds", 0
    p5 = measure("--config", "yolov4_p5.yaml", "--benchmark", *brief)["latency_ms"]["total"]["p50"]
    measure("train", "--config", "demo.yaml", "--limit", 8, "--epochs", 1, "--image-size", 64)
    refused = run(
        yolometer, "--config", "demo.yaml", "--runtime", "openvino", folder=folder, status=2
    )
    assert "pip install" in refused.stderr
    assert files_in(package.parent) == before, "the runs wrote into site-packages"
    print(
        f"{title}: {version} on {runtime}; the demo's AP {ap:.4f}; P5 {p5:.0f} ms; an ONNX file "
        f"on {check_onnx(folder, runtime)}",
        flush=True,
    )


def check_lite(source, folder):
    """Evaluates, tunes and exports without torch. The model is the demo's export from `check`."""
    venv.create(folder / "lite", with_pip=True)
    run(folder / "lite/bin/pip", "install", source, folder=folder)
    megabytes = sum(x.stat().st_size for x in (folder / "lite").rglob("*") if x.is_file()) / 1e6
    assert megabytes < 600, megabytes
    run(folder / "lite/bin/python", "-c", "import torch", folder=folder, status=1)
    yolometer, data = folder / "lite/bin/yolometer", ["--data", "generated"]
    run(yolometer, "demo.onnx", *data, "--min-ap", 0.55, "--output", "lite-run", folder=folder)
    run(yolometer, "export", "lite-run", "--output", "lite.onnx", folder=folder)
    goal = "--keep-ap", 0.9, "--minutes", 0.5, "--output", "tuned"
    tuned = run(yolometer, "tune", "demo.onnx", "demo.yaml", *data, *goal, folder=folder)
    assert "pip install openvino" in tuned.stderr
    assert "demo.yaml is left out" in tuned.stderr
    run(yolometer, "tuned/deploy.onnx", *data, "--min-ap", 0.4, "--no-report", folder=folder)
    for words in (["--config", "yolov4_p5.yaml"], ["align", "demo.onnx", *data]):
        refused = run(yolometer, *words, folder=folder, status=2)
        assert "pip install torch torchvision" in refused.stderr, refused.stderr
    print(f"yolometer-lite: {megabytes:.0f} MB", flush=True)


def link_torch(folder):
    """It takes longer to install than all the other dependencies together."""
    torch, (libraries,) = distribution("torch"), folder.glob("env/lib/*/site-packages")
    for name in {file.parts[0] for file in torch.files} - {".."}:
        (libraries / name).symlink_to(torch.locate_file(name))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheel", type=Path, help="Check only this wheel.")
    given = parser.parse_args().wheel
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        venv.create(folder / "env", with_pip=True)
        link_torch(folder)
        if given:
            check("The wheel", given.absolute(), folder)
            return
        run(sys.executable, "-m", "build", "--outdir", "dist", ROOT, folder=folder)
        (wheel,), (sources,) = folder.glob("dist/*.whl"), folder.glob("dist/*.tar.gz")
        check("The wheel, built from the source distribution", wheel, folder)
        check("The source distribution", sources, folder)
        check("The last commit", f"git+{ROOT.as_uri()}", folder)
        check_lite(f"git+{ROOT.as_uri()}#subdirectory=lite", folder)
        check("Without a compiler", sources, folder, "eager", CXX="false", PIP_NO_CACHE_DIR="1")


if __name__ == "__main__":
    main()
