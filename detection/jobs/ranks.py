"""A job under torchrun: joining the other ranks, and the work of all but the main one."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from detection.config.settings import Settings
from detection.jobs import resuming
from detection.jobs.job import Job, Subject
from detection.jobs.passes import take_part
from detection.runtimes.choice import wants_cuda
from detection.utils.distributed import World, joined, launched_ranks
from detection.utils.errors import InputError

_PIPELINES_FROM = "2.10"  # 2.6 to 2.9 fail, and 2.12 and 2.14 work. torch compares by number


def joined_for(settings: Settings) -> AbstractContextManager[World]:
    """Meets the other ranks, if there are any, for the length of a block."""
    stages, is_alone = len(settings.model.pipeline_splits) + 1, launched_ranks() == 1
    if stages > 1 and not is_alone:
        import torch

        if torch.__version__ < _PIPELINES_FROM:
            raise InputError(
                f"A pipeline hangs or crashes on torch {torch.__version__}. Upgrade to torch 2.12 "
                "or later, or leave out model.pipeline_splits."
            )
    device = "cuda" if not is_alone and wants_cuda(settings) else "cpu"
    return joined(stages, settings.system.timeout_seconds, device)


def check_with_ranks(settings: Settings, profile_dir: str | None) -> None:
    """Refuses what cannot be done on several ranks."""
    if launched_ranks() == 1:
        return
    if settings.scenario:
        raise InputError(
            "--scenario runs in one process. Start it without torchrun, and use --streams to run "
            "queries in parallel."
        )
    if profile_dir and settings.model.pipeline_splits:
        raise InputError(
            "A pipeline cannot be profiled. To use --profile-dir, run in a single process."
        )


@contextmanager
def prepared_together(subject: Subject, download: bool) -> Iterator[Job | None]:
    """Gives the main process its job to run. Any other rank does its part here, and gets None."""
    # A program that has loaded a detector keeps its own torchrun job to itself.
    with nullcontext(World()) if subject.is_loaded else joined_for(subject.settings) as ranks:
        ranks.pipeline.require_agreement({"the weights": subject.info.weights_sha256})
        if not ranks.pipeline.is_main:  # a later stage needs no dataset
            detector = subject.load()
            with detector.running():
                detector.runtime.serve()  # type: ignore[attr-defined]
            yield None
            return
        job = Job.prepare(subject, download)
        if len(ranks.replicas) > 1:
            header = resuming.journal_header(job)
            shared = {k: x for k, x in header["facts"].items() if not resuming.is_of_machine(k)}
            ranks.replicas.require_agreement(shared | {"the images": header["images"]})
        if not ranks.everyone.is_main:
            take_part(job)
        yield job if ranks.everyone.is_main else None
        if len(ranks.pipeline) > 1:
            job.detector.runtime.dismiss()  # type: ignore[attr-defined]
