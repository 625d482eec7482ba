"""A job under torchrun: joining the other ranks, and the work of the non-main ranks."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from detection.builder.parts import wants_cuda
from detection.builder.setup import Setup
from detection.distributed import World, joined, launched_ranks, world
from detection.errors import InputError
from detection.runner import resuming
from detection.runner.job import Job, options_of
from detection.runner.loading import load_detector

_PIPELINES_FROM = "2.10"  # torch compares its version by number


def joined_for(setup: Setup) -> AbstractContextManager[World]:
    """Meets the other ranks, if there are any, for the length of a block."""
    if launched_ranks() > 1 and setup.stages > 1 and torch.__version__ < _PIPELINES_FROM:
        raise InputError(
            f"A pipeline hangs or crashes on torch {torch.__version__}. Upgrade to torch 2.12 or "
            "later, or leave out model.pipeline_splits."
        )
    device = "cuda" if launched_ranks() > 1 and wants_cuda(setup.config) else "cpu"
    return joined(setup.stages, setup.settings["system.timeout_seconds"], device)


def check_with_ranks(setup: Setup, profile_dir: str | None) -> None:
    """Refuses what cannot be done on several ranks."""
    if launched_ranks() == 1:
        return
    if options_of(setup).scenario:
        raise InputError(
            "--scenario runs in one process. Start it without torchrun, and use --streams to run "
            "queries in parallel."
        )
    if profile_dir and setup.stages > 1:
        raise InputError(
            "A pipeline cannot be profiled. To use --profile-dir, run in a single process."
        )


def serve_pipeline(setup: Setup) -> None:
    """Runs a later stage of a pipeline, which needs no dataset, until it is dismissed."""
    from detection.runtimes.pipelined import PipelinedRuntime

    detector = load_detector(setup)
    assert isinstance(detector.runtime, PipelinedRuntime)
    with detector.running():
        detector.runtime.serve()


@contextmanager
def working_together(job: Job) -> Iterator[None]:
    """Checks that the replicas have the same job, and after the block dismisses later stages."""
    replicas = world().replicas
    if len(replicas) > 1:
        header = resuming.journal_header(job)
        shared = {key: x for key, x in header["facts"].items() if not resuming.is_of_machine(key)}
        replicas.require_agreement(shared | {"the images": header["images"]})
    yield
    if len(world().pipeline) > 1:
        job.detector.runtime.dismiss()  # type: ignore[attr-defined]
