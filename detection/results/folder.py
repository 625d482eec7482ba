"""The folder that a run leaves. See docs/formats.md."""

import itertools
import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import datetime
from pathlib import Path

from detection.benchmark import journal
from detection.config.merging import ConfigValues, settings_as_yaml, without_secrets
from detection.config.options import GENERATED
from detection.data.dataset import Dataset
from detection.data.formats.splits import split_to_name
from detection.results import history
from detection.results.record import Record
from detection.utils import manifest
from detection.utils.errors import InputError, listing
from detection.utils.files import atomic_path, write_text
from detection.utils.locking import LOCK, locked_folder
from detection.utils.signatures import has_signature

RECORD, CONFIG, DETECTIONS = "result.json", "config.yaml", "detections.json"
MATCHES, ANALYSIS, REPORT, CLASSES = "matches.npz", "analysis.json", "report.html", "classes.csv"
REVIEW, IMAGES, SUSPECTS = "review.json", "images.csv", "suspected_labels.csv"
SLICES, SLICE_TABLE, GALLERY = "slices.json", "slices.csv", "gallery.json"
PLOTS, SWEEP, CHOICE = "plots", "sweep.json", "choice"
SCORES = (MATCHES, REVIEW, IMAGES, SUSPECTS, SLICES, SLICE_TABLE)
_DATA_FILES = (RECORD, journal.NAME, CONFIG, DETECTIONS, *SCORES, ANALYSIS, GALLERY)
RUN_FILES = (*_DATA_FILES, REPORT, CLASSES)
DERIVED_FILE_FIX = "Delete it: it is worked out again from the dataset."


def run_files(*, report: bool) -> tuple[str, ...]:
    """Returns the files that a run writes, or that would be read as its own."""
    return RUN_FILES if report else _DATA_FILES


def kind_of(folder: Path) -> str | None:
    """Tells whether a folder holds a `training`, a `sweep` or a `run`, finished or not."""
    kinds = {history.NAME: "training", SWEEP: "sweep", RECORD: "run", journal.NAME: "run"}
    return next((kinds[name] for name in manifest.own_files(folder, kinds)), None)


def check_run_folder(
    path: Path | None,
    *,
    names: Iterable[str] = RUN_FILES,
    replace: bool = False,
    keeping: Path | None = None,
    kind: str = "run",
) -> None:
    """Fails now, not after hours of work, if the results could not be stored there.

    Args:
        names: The files that will be written.
        replace: Allow them to exist, if yolometer wrote them.
        keeping: A file that will be left as it is.
        kind: What will be written: `run`, `training` or `sweep`.
    """
    target = (path or Path("runs")).absolute()
    nearest = next(place for place in (target, *target.parents) if place.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(
            f"Cannot write to {nearest}: {error.strerror}. Choose another place with --output."
        ) from None
    if not (path and path.is_dir()):
        return
    names, held = list(names), kind_of(path)
    is_run = RECORD in names  # and not, say, detect's pictures
    is_lost = held not in (None, kind) and (held, kind) != ("run", "training")
    if is_lost and (is_run or kind == "sweep"):
        raise InputError(f"{path} holds a {held}, which would be lost. Choose another --output.")
    if not replace and (taken := [name for name in names if (path / name).exists()]):
        fix = "Choose another --output"
        if is_run and held:
            fix += ", or replace that run with --force (force=True)"
            fix += "" if (path / RECORD).exists() else ", or resume it with --resume"
        raise InputError(f"{path} already holds {listing(taken, 3)}. {fix}.")
    manifest.require_replaceable(path, _without(path, names, keeping))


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
        if resume:
            accept_edited_config(path, path / CONFIG)
            names = [name for name in names if name != journal.NAME]  # it is checked when read
        if not (resume and (path / RECORD).is_file()):  # nothing more is written to that
            check_run_folder(path, names=names, replace=replace or resume, keeping=keeping)
        yield path


def accept_edited_config(folder: Path, config: Path) -> None:
    """Lets a run replace the folder's config.yaml if it reads that file, and so keeps any edits."""
    is_own = config.resolve() == folder.resolve() / CONFIG
    if is_own and kind_of(folder) and has_signature(config):
        manifest.record(folder, [CONFIG])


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


def empty_run_folder(folder: Path, *keeping: Path | None) -> Path:
    """Removes all that an earlier run wrote in a folder, except the files `keeping`."""
    ours = manifest.own_files(folder)
    if {*ours} & {*_DATA_FILES, history.NAME}:  # or they are another run's plots or profile
        # The record goes first, so that no mixture of two runs ever looks finished.
        ours.sort(key=lambda name: name != RECORD)
        manifest.remove(folder, _without(folder, ours, *keeping))
    return folder


def _without(folder: Path, names: Iterable[str], *keeping: Path | None) -> list[str]:
    kept = {path.resolve() for path in keeping if path}
    return [name for name in names if (folder / name).resolve() not in kept]


def stored_settings(settings: ConfigValues, dataset: Dataset) -> ConfigValues:
    """Makes settings name the data that was really used, and need no file of class names."""
    used: ConfigValues = {
        "dataset.path": GENERATED if dataset.format == GENERATED else dataset.source,
        "dataset.split": split_to_name(dataset.source, dataset.split),
        "model.class_name_path": "",
    }
    if dataset.pixel_range:  # so that detect and export map deep images as this run did
        used["dataset.pixel_range"] = list(dataset.pixel_range)
    return without_secrets({key: used.get(key, value) for key, value in settings.items()})


def write_settings(folder: Path, settings: ConfigValues, dataset: Dataset) -> None:
    """Writes the config.yaml that repeats a run."""
    with manifest.writing(folder, CONFIG):
        write_text(folder / CONFIG, settings_as_yaml(stored_settings(settings, dataset)))


def copy_detections(source: Path, target: Path) -> None:
    """Copies a run's detections, and what was worked out from them."""
    copy_files(source, target, (DETECTIONS, ANALYSIS, GALLERY, *SCORES))


def copy_files(source: Path, target: Path, names: Sequence[str]) -> None:
    """Copies those of a run's files that exist, the record last."""
    with manifest.writing(target, *names):
        _copy(source, target, sorted(names, key=lambda name: name == RECORD))


def copy_run(source: Path, target: Path) -> None:
    """Replaces the run in `target` with all that is in the folder `source`, the record last."""
    files = (path for path in source.rglob("*") if path.name not in (LOCK, manifest.NAME))
    names = sorted(path.relative_to(source).as_posix() for path in files if path.is_file())
    manifest.require_replaceable(target, names, "choose another folder")
    empty_run_folder(target)
    with manifest.writing(target, *manifest.own_files(source)):
        _copy(source, target, sorted(names, key=lambda name: name == RECORD))


def _copy(source: Path, target: Path, names: Iterable[str]) -> None:
    for name in names:
        if (source / name).is_file():
            with atomic_path(target / name) as partial:
                shutil.copyfile(source / name, partial)


def write_record(folder: Path, record: Record) -> None:
    """Writes result.json. It comes last, so a folder that has it holds a finished run."""
    with manifest.writing(folder, RECORD):
        write_text(folder / RECORD, json.dumps(asdict(record), indent=2, allow_nan=False) + "\n")
