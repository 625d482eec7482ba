"""yolometer-lite is yolometer without torch. tests/check_installs.py installs it."""

import tomllib

from tests.conftest import ROOT
from tests.support.small_yolos import Yolo
from tests.test_without_torch import run_without_torch


def test_it_differs_only_in_torch():
    full, lite = (tomllib.loads((ROOT / x / "pyproject.toml").read_text()) for x in (".", "lite"))
    needed = [x for x in full["project"]["dependencies"] if not x.startswith("torch")]
    assert lite["project"]["dependencies"] == needed
    assert (
        lite["project"]["optional-dependencies"].items()
        <= full["project"]["optional-dependencies"].items()
    )
    assert lite["build-system"] == full["build-system"]
    for key in ("scripts", "requires-python", "license"):
        assert lite["project"][key] == full["project"][key]


def test_a_yolo_with_anchors_exports_without_torch(built_engine):
    script = "from detection.cli.main import main; sys.exit(main())"
    assert "Wrote" in run_without_torch(
        script, "export", Yolo("anchors").write(), "--output", "out.onnx"
    )


def test_a_job_that_needs_torch_names_the_command_that_adds_it():
    script = """
sys.modules["torch"] = None
from detection.cli.main import main
sys.stderr = sys.stdout
for words in (["--config", "demo.yaml"], ["train", "--config", "demo.yaml"], ["torchvision:ssd300_vgg16"], ["typo.pt"]):
    assert main(words) == 2
"""
    *needing, missing = run_without_torch(
        script.replace("None", "None; sys.meta_path.pop(0)")
    ).splitlines()
    assert ["pip install torch torchvision" in line for line in needing] == [True] * 3
    assert "typo.pt" in missing
