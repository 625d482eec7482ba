"""The folder that a run leaves. See docs/formats.md."""

import itertools
import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import datetime
from pathlib import Path

from detection.benchmark import journal
from detection.config.merging import Settings, settings_as_yaml
from detection.config.options import GENERATED
from detection.data.dataset import Dataset
from detection.data.formats.splits import split_to_name
from detection.errors import InputError, listing
from detection.files import atomic_path, write_text
from detection.locking import LOCK, locked_folder
from detection.runs.record import Record
from detection.training import history

RECORD, CONFIG, DETECTIONS = "result.json", "config.yaml", "detections.json"
MATCHES, ANALYSIS, REPORT, CLASSES = "matches.npz", "analysis.json", "report.html", "classes.csv"
REVIEW, IMAGES, SUSPECTS = "review.json", "images.csv", "suspected_labels.csv"
# In this order they are removed, so that no mixture of two runs ever looks finished.
RUN_FILES = (
    RECORD,
    CONFIG,
    DETECTIONS,
    MATCHES,
    ANALYSIS,
    REPORT,
    CLASSES,
    IMAGES,
    SUSPECTS,
    REVIEW,
)


def check_run_folder(
    path: Path | None,
    *,
    names: Iterable[str] = RUN_FILES,
    replace: bool = False,
    keeping: Path | None = None,
) -> None:
    """Fails now, not after hours of work, if the results could not be stored there.

    Args:
        names: The files that will be written.
        replace: Allow them to exist, if they are an earlier run's.
        keeping: A file that will be left as it is.
    """
    if path and names is RUN_FILES and _is_ours(path / history.NAME, "epochs"):
        raise InputError(f"{path} holds a training, which would be lost. Choose another --output.")
    if path and (taken := [name for name in names if (path / name).exists()]):
        _refuse_to_lose(path, taken, replace, keeping, is_run=names is RUN_FILES)
    target = (path or Path("runs")).absolute()
    nearest = next(place for place in (target, *target.parents) if place.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(
            f"Cannot write to {nearest}: {error.strerror}. Choose another place with --output."
        ) from None


def _refuse_to_lose(
    path: Path, taken: list[str], replace: bool, keeping: Path | None, *, is_run: bool
) -> None:
    has_record = _is_ours(path / RECORD, "protocol")
    has_begun = (path / journal.NAME).is_file() or _is_ours(path / history.NAME, "epochs")
    if not replace:
        fix = "Choose another --output"
        if is_run and (has_record or has_begun):
            fix += ", or replace that run with --force (force=True)"
            fix += "" if has_record else ", or resume it with --resume"
        raise InputError(f"{path} already holds {listing(taken, 3)}. {fix}.")
    lost = [x for x in taken if not (keeping and keeping.resolve() == (path / x).resolve())]
    if lost and not (has_record or has_begun):
        raise InputError(
            f"{path} holds {listing(lost, 4)}, but no run of yolometer's, and --force replaces "
            "only those. Choose another --output, or move these files away."
        )
    if REVIEW not in taken and (foreign := [x for x in (IMAGES, SUSPECTS) if x in lost]):
        raise InputError(
            f"{path} holds {listing(foreign)}, which its run did not write, and which the new "
            "run would replace. Choose another --output, or move that away."
        )


def _is_ours(file: Path, key: str) -> bool:
    """Other tools also write result.json and history.json."""
    try:
        text = file.read_bytes()
    except OSError:
        return False
    return b'"schema"' in text[:64] and f'"{key}"'.encode() in text


@contextmanager
def claimed_run_folder(
    path: Path,
    *,
    names: Iterable[str] = RUN_FILES,
    replace: bool = False,
    resume: bool = False,
    keeping: Path | None = None,
) -> Iterator[Path]:
    """Locks a folder for the block, and checks that writing `names` there would lose nothing."""
    with locked_folder(path):
        if not resume:
            check_run_folder(path, names=names, replace=replace, keeping=keeping)
        yield path


@contextmanager
def claimed_new_folder(name: str) -> Iterator[Path]:
    """Makes a folder under runs/ and locks it for the block. It is removed if it stays empty."""
    path = new_run_folder(name)
    try:
        with locked_folder(path):
            yield path
    finally:
        with suppress(OSError):
            path.rmdir()


def new_run_folder(name: str) -> Path:
    """Makes a folder under runs/, named after the time and `name`."""
    stem = f"{datetime.now():%Y%m%d-%H%M%S}-{name}"
    for attempt in itertools.count(1):
        path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise InputError(f"Cannot make {path}: {error.strerror}. Give --output.") from None
        break
    return path


def empty_run_folder(chosen: Path | None, name: str, keeping: Path | None = None) -> Path:
    """Removes an earlier run's files from `chosen`, except `keeping`. None makes a new folder."""
    if chosen is None:
        return new_run_folder(name)
    for file in (chosen / file_name for file_name in RUN_FILES):
        if file.is_file() and not (keeping and file.samefile(keeping)):
            file.unlink()
    return chosen


def stored_settings(settings: Settings, dataset: Dataset) -> Settings:
    """Makes settings name the data that was really used, and need no file of class names."""
    used = {
        "dataset.path": GENERATED if dataset.format == GENERATED else dataset.source,
        "dataset.split": split_to_name(dataset.source, dataset.split),
        "model.class_name_path": "",
    }
    return {key: used.get(key, value) for key, value in settings.items()}


def write_settings(folder: Path, settings: Settings, dataset: Dataset) -> None:
    """Writes the config.yaml that repeats a run."""
    write_text(folder / CONFIG, settings_as_yaml(stored_settings(settings, dataset)))


def copy_detections(source: Path, target: Path) -> None:
    """Copies a run's detections, and what was worked out from them."""
    _copy(source, target, map(Path, (DETECTIONS, MATCHES, ANALYSIS, REVIEW, IMAGES, SUSPECTS)))


def copy_run(source: Path, target: Path) -> None:
    """Copies everything in a run's folder, with the record last."""
    names = {path.relative_to(source) for path in source.rglob("*") if path.name != LOCK}
    _copy(source, target, [*sorted(names - {Path(RECORD)}), Path(RECORD)])


def _copy(source: Path, target: Path, names: Iterable[Path]) -> None:
    for name in names:
        if (source / name).is_file():
            with atomic_path(target / name) as partial:
                shutil.copyfile(source / name, partial)


def write_record(folder: Path, record: Record) -> None:
    """Writes result.json. It comes last, so a folder that has it holds a finished run."""
    write_text(folder / RECORD, json.dumps(asdict(record), indent=2, allow_nan=False) + "\n")
