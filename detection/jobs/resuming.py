"""Resuming a run, provided that nothing that matters has changed."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from detection.benchmark import journal
from detection.config.merging import ConfigValues
from detection.config.reading import with_absolute_paths
from detection.config.settings import Settings
from detection.data.dataset import Dataset
from detection.jobs import fingerprint
from detection.jobs.fingerprint import FIGURES, Effect, Fingerprint, as_json
from detection.jobs.job import Job, Subject
from detection.models.opening import open_model
from detection.results import history
from detection.results.folder import CONFIG, RECORD
from detection.results.run import Run
from detection.utils.distributed import world
from detection.utils.errors import InputError, listing, muted_notices, notify, shell_command

_DIGEST_LENGTH = 16
_IDLE_KEYS = "report.", "download.", "eval.verbose", "system.timeout_seconds", "system.memory_mb"


def journal_header(job: Job) -> dict[str, Any]:
    """Returns the journal's header: the job's fingerprint, and the runtime actually used."""
    entries = job.fingerprint.only(Effect.DETECTIONS | Effect.BATCHING).entries
    runtime = asdict(job.detector.runtime_as_loaded)
    header = {
        "name": job.model.name,
        "facts": entries | {f"the runtime's {key}": value for key, value in runtime.items()},
        "images": [sample.digest[:_DIGEST_LENGTH] for sample in job.dataset.samples],
        "ranks": len(world().everyone),
    }
    return as_json(header)


def is_of_machine(fact: str) -> bool:
    """Tells whether the ranks of one job may differ in the entry with this label."""
    return fact in ("the runtime's threads", "the runtime's device", "the runtime's details")


def require_same_run(
    folder: Path, earlier: journal.Journal, now: dict[str, Any], dataset: Dataset
) -> None:
    """Refuses a journal whose header differs from `now`. An unreadable image may be replaced."""
    has_other_ranks = earlier.identity.get("ranks", 1) != now["ranks"]
    changes = [
        change
        for label, change in Fingerprint(now["facts"])
        .changes_since(earlier.identity["facts"])
        .items()
        if not (has_other_ranks and is_of_machine(label))
    ]
    if not changes:
        pairs = zip(dataset.samples, earlier.identity["images"], now["images"], strict=True)
        changes = [
            f"the image {sample.name} is different"
            for index, (sample, before, after) in enumerate(pairs)
            if before != after and index not in earlier.unreadable
        ]
    if changes:
        raise InputError(
            f"{folder} cannot be resumed, because its settings or files have changed: "
            f"{listing(changes, 4)}. Undo the changes, or start a new run."
        )


def is_finished(folder: Path) -> bool:
    """Tells a finished run from a stopped one. Raises InputError if the folder holds neither."""
    if (folder / RECORD).is_file():
        return True
    if (folder / history.NAME).is_file():
        raise InputError(f"{folder} is a training run. Resume it with `train --resume {folder}`.")
    if not all((folder / name).is_file() for name in (journal.NAME, CONFIG)):
        raise InputError(
            f"{folder} holds no run that can be resumed: it lacks {journal.NAME} or config.yaml. "
            "Check the path, or start the run again."
        )
    return False


def open_finished(
    folder: Path,
    subject: Callable[[], Subject],
    overrides: ConfigValues,
    *,
    has_config: bool = False,
) -> Run:
    """Opens a finished run, unless the settings or the files now describe another.

    Args:
        subject: Opens what would be measured now.
        overrides: The settings that the user gave. `has_config` says that there is a file of more.
    """
    run = Run.open(folder)
    stored, given = run.settings, with_absolute_paths(overrides)
    is_overridden = has_config or any(
        _can_change_figures(key) and value != stored[key] for key, value in given.items()
    )
    if run.history or run.record.results or run.record.is_of_callable:
        if is_overridden:
            raise InputError(
                f"{folder} has finished, and this kind of run cannot be repeated with other "
                "settings. Leave out the settings, or start a new run."
            )
        return run
    now = None
    try:
        with muted_notices():  # the run has given them
            now = Fingerprint.of_model((opened := subject()).settings, opened.info)
            now = _fingerprint_of(opened)
    except InputError as error:
        if is_overridden:
            raise
        notify(
            "Cannot check whether the run's input files have changed since it was measured. "
            f"{error}"
        )
    if now:
        _require_same_figures(run, now)
    return run


def _require_same_figures(run: Run, now: Fingerprint) -> None:
    """Raises InputError if a finished run was measured with a different fingerprint."""
    stored, runtime = run.record.fingerprint, run.record.runtime
    earlier = _derived_fingerprint(run) if stored is None else Fingerprint.of_compact(stored)
    changes = now.only(FIGURES).changes_since(earlier.entries)
    really_ran = runtime and {  # asking for what `auto` chose is no change
        "system.runtime": runtime.name, "system.device": runtime.device,
        "system.threads": runtime.threads, "model.precision": runtime.precision,
    }  # fmt: skip
    for key, value in (really_ran or {}).items():
        if now.entries[key] == value:
            changes.pop(key, None)
    if changes:
        raise InputError(
            f"{run.folder} has finished, but it was measured with different settings or files: "
            f"{listing(list(changes.values()), 4)}. Undo the changes, or start a new run."
        )


@contextmanager
def offering_to_resume(folder: Path) -> Iterator[None]:
    """Adds to an error or an interruption how the run can be resumed."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as stop:
        if (folder / journal.NAME).is_file():
            command = shell_command(["yolometer", "--resume", str(folder)])
            stop.add_note(f"The work so far is kept. To resume: {command}")
        raise


def _can_change_figures(key: str) -> bool:
    """Returns whether a key can change the results, either itself or by naming other files."""
    is_idle = key.startswith(_IDLE_KEYS)
    effect = fingerprint.effect_of(key)
    return effect in FIGURES if effect else not is_idle


def _fingerprint_of(subject: Subject) -> Fingerprint:
    return subject.fingerprint(subject.read_dataset(), subject.source.calibration)


def _derived_fingerprint(run: Run) -> Fingerprint:
    """Derives the fingerprint of an older record that stores none.

    Its cfg and calibration are assumed to be unchanged.
    """
    entries = Fingerprint.of_settings(Settings.of(run.settings)).entries
    with contextlib.suppress(InputError), muted_notices():
        model = open_model(run.stored_folder / CONFIG, {}, CONFIG)
        entries = _fingerprint_of(Subject.of_model(model)).entries
    recorded = {
        fingerprint.WEIGHTS: run.record.model and run.record.model.weights_sha256,
        fingerprint.ANNOTATIONS: run.record.data.annotations_sha256,
        fingerprint.IMAGES: run.record.data.images_sha256,
    }
    return Fingerprint(entries | recorded)
