"""A job's optional outputs: a report, annotated images, a profile and a filled cache."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from detection.config.settings import Settings
from detection.data.images import size_of
from detection.detector import Detector
from detection.jobs.job import Job
from detection.processing.preprocessing import make_batch
from detection.processing.tiles import tiles_of
from detection.reporting.profile import PROFILE_FILES, write_profile
from detection.reporting.tables import class_table
from detection.results import folder as run_folder
from detection.results.analysis import write_analysis
from detection.results.drawing import draw_detections, write_picture
from detection.results.run import Run
from detection.utils import manifest
from detection.utils.files import user_path
from detection.utils.signatures import PLOT

_PROFILED_RUNS = 3


@dataclass(frozen=True)
class Artifacts:
    """Where each artifact goes, or None if it was not asked for."""

    report: Path | None = None
    plots: Path | None = None
    profile: Path | None = None

    @classmethod
    def of(cls, settings: Settings, folder: Path, profile_dir: str | None = None) -> "Artifacts":
        wanted = settings.inference
        return cls(
            report=folder / run_folder.REPORT if settings.report.html else None,
            plots=user_path(wanted.plot_dir or folder / run_folder.PLOTS)
            if wanted.plot_output
            else None,
            profile=user_path(profile_dir) if profile_dir else None,
        )


def write_artifacts(job: Job, run: Run, profile_dir: str | None = None) -> Artifacts:
    """Writes the artifacts that the job asks for. Call it after the record is written."""
    artifacts = Artifacts.of(job.settings, run.stored_folder, profile_dir)
    if artifacts.report:
        write_report(run)
    if artifacts.plots and run.contents:
        found = run.contents.found
        names = {x: _plot_name(job, x) for x in sorted(found)[:: job.settings.inference.plot_step]}
        with _replacing(artifacts.plots, names.values(), PLOT, run.stored_folder, "--plot-dir"):
            for index, name in names.items():
                confident = found[index].above(job.settings.inference.plot_threshold)
                image, captions = job.dataset.samples[index].read(), job.scoring.captions
                image = draw_detections(image, confident, captions, job.detector.tiling)
                write_picture(artifacts.plots / name, image)
    if artifacts.profile:
        with _replacing(artifacts.profile, PROFILE_FILES, "", run.stored_folder, "--profile-dir"):
            _write_layer_profile(job, artifacts.profile)
    return artifacts


def check_profile_folder(folder: Path, run: Path | None) -> None:
    """Fails now, not after the run, if a profile would replace a file of the user's."""
    owner, prefix = _listed_in(folder, run)
    names = [prefix + name for name in PROFILE_FILES]
    manifest.require_replaceable(owner, names, "choose another --profile-dir")


def _listed_in(folder: Path, run: Path | None) -> tuple[Path, str]:
    """Returns the folder whose manifest lists the files of `folder`, and their prefix there."""
    if run and run.resolve() in folder.resolve().parents and not (folder / manifest.NAME).exists():
        return run, f"{folder.resolve().relative_to(run.resolve()).as_posix()}/"
    return folder, ""


@contextmanager
def _replacing(
    folder: Path, names: Iterable[str], earlier: str, run: Path, flag: str
) -> Iterator[None]:
    """Lets a block write files in place of those of ours that match the pattern `earlier`."""
    owner, prefix = _listed_in(folder, run)
    names = [prefix + name for name in names]
    manifest.require_replaceable(owner, names, f"choose another {flag}")
    if earlier:
        manifest.remove(owner, [prefix + path.name for path in folder.glob(earlier)])
    with manifest.writing(owner, *names):
        yield


def write_report(run: Run) -> None:
    """Writes report.html, and the files that it is made from, into the run's folder."""
    from detection.reporting.page import write_run_report  # Matplotlib is slow to import

    folder = run.stored_folder
    names = run_folder.ANALYSIS, run_folder.GALLERY, run_folder.CLASSES, run_folder.REPORT
    with manifest.writing(folder, *names):
        if run.record.scores:
            if run.contents:
                write_analysis(folder / run_folder.ANALYSIS, run.analysis)
                run.gallery.write(folder)
            class_table(run.record.scores).write_csv(folder / run_folder.CLASSES)
        write_run_report(folder / run_folder.REPORT, run)


def _plot_name(job: Job, index: int) -> str:
    """The index keeps apart images of one name from different folders."""
    return f"{index:05}_{PurePosixPath(job.dataset.samples[index].name).stem}.jpg"


def _write_layer_profile(job: Job, folder: Path) -> None:
    """Times each layer on one batch, and writes a trace and a table."""
    detector, count = job.detector, job.settings.model.micro_batch_size
    image = next(sample for sample in job.dataset.samples if not sample.fault).read()
    if detector.tiling:
        image = tiles_of(size_of(image), detector.tiling)[0].of(image)
    batch = make_batch([image] * count, range(count), detector.preprocessor)
    summarize = detector.model.summarize
    layers = summarize(batch.placements[0].canvas) if summarize else []
    with detector.being_timed(count):
        runs = detector.runtime.profile(batch.images, _PROFILED_RUNS)
    write_profile(folder, runs, layers, count)


def compile_ahead(detector: Detector, settings: Settings) -> float:
    """Compiles for full batches at the input size, into the cache. Returns the seconds taken."""
    (width, height), batch_size = settings.model.input_size, settings.model.micro_batch_size
    blank, _ = detector.preprocessor(np.zeros((height, width, 3), np.uint8))
    start = time.perf_counter()
    with detector.running(batch_size):
        detector.runtime.prepare((batch_size, *blank.shape))
    return time.perf_counter() - start
