"""The files that `tune` leaves beside its sweep: the chosen run, and what is deployed."""

import shutil
from pathlib import Path

from detection.config.merging import settings_as_yaml
from detection.export.job import run_export
from detection.export.onnx_file import OnnxOptions
from detection.export.script import as_program
from detection.jobs.artifacts import write_report
from detection.results import folder as run_folder
from detection.results.run import Run
from detection.utils import manifest
from detection.utils.errors import InputError, muted_notices
from detection.utils.files import atomic_path, write_text
from detection.utils.signatures import DEPLOYED

SCRIPT, SETTINGS = "deploy.py", "deploy.yaml"
FILES = (DEPLOYED, SCRIPT, SETTINGS, "deploy.tflite", "deploy.xml", "deploy.bin")
_KEPT_AS_IT_IS = {"tflite": (".tflite",), "openvino": (".xml", ".bin")}
_FOR_DEPLOYMENT = (
    "schema",
    "model.",
    "preprocess.",
    "decode.",
    "inference.",
    "tiles.",
    "dataset.pixel_range",
)


def check_folder(folder: Path, models: list[str]) -> None:
    """Fails now, not after the search, if shipping would lose a file."""
    manifest.require_replaceable(folder, FILES)
    run_folder.check_run_folder(folder / run_folder.CHOICE, replace=True)
    ours = {(folder / name).resolve() for name in FILES}
    if inside := [model for model in models if Path(model).resolve() in ours]:
        raise InputError(f"{inside[0]} would be replaced by the result. Choose another --output.")


def earlier_file(folder: Path) -> Path | None:
    """Returns what an earlier search has shipped from this folder."""
    return next((folder / name for name in manifest.own_files(folder, [DEPLOYED, SETTINGS])), None)


def ship(folder: Path, case: Run, *, has_report: bool) -> tuple[Run, Path]:
    """Returns the copy of the chosen case's run, and the file for `Detector.load`.

    An earlier search's file may be in use, so it goes only once the new one has been checked.
    """
    assert case.record.model is not None
    if suffixes := _KEPT_AS_IT_IS.get(case.record.model.weights_format):
        written = _keep(folder, case, suffixes)
    else:
        with muted_notices():  # the case has given them
            exported = run_export(
                case.stored_folder / run_folder.CONFIG, {}, "tune", folder / DEPLOYED,
                typed={}, onnx=OnnxOptions("nms"), run=case, force=True,
            )  # fmt: skip
        write_text(folder / SCRIPT, as_program(exported.script or "", folder / DEPLOYED))
        written = [DEPLOYED, SCRIPT]
    manifest.record(folder, written)
    manifest.remove(folder, [name for name in FILES if name not in written])
    (choice := folder / run_folder.CHOICE).mkdir(exist_ok=True)
    run_folder.empty_run_folder(choice)
    run_folder.copy_files(case.stored_folder, choice, run_folder.RUN_FILES)
    run = Run.open(choice)
    if has_report:
        write_report(run)
    return run, folder / written[0]


def _keep(folder: Path, run: Run, suffixes: tuple[str, ...]) -> list[str]:
    """Copies a file that cannot hold the settings, and writes them beside it. Names both."""
    accuracy, source = run.record.scores, Path(run.settings["model.weights"])
    assert accuracy is not None
    assert accuracy.operating_point is not None
    for suffix in suffixes:
        with atomic_path(folder / f"deploy{suffix}") as partial:
            shutil.copyfile(
                source if suffix == suffixes[0] else source.with_suffix(suffix), partial
            )
    settings = {key: x for key, x in run.settings.items() if key.startswith(_FOR_DEPLOYMENT)}
    settings |= {
        "model.weights": f"deploy{suffixes[0]}",
        "model.mode": "test",
        "inference.class_conf_threshold": accuracy.operating_point.threshold,
    }
    write_text(folder / SETTINGS, settings_as_yaml(settings))
    return [SETTINGS, *(f"deploy{suffix}" for suffix in suffixes)]
