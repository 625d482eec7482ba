"""The main command: accuracy and latency, or with --benchmark latency alone."""

import argparse
from functools import partial

from detection.cli import gating
from detection.cli.arguments import COMMAND_LINE, model_and_overrides, output_and_resume
from detection.cli.presenting import show_artifacts, show_model, show_run
from detection.config.idle import Usage, refuse_idle
from detection.config.merging import checked
from detection.config.settings import Settings
from detection.jobs import resuming
from detection.jobs.artifacts import compile_ahead
from detection.jobs.job import Subject
from detection.jobs.measure import measure
from detection.jobs.processes import Request
from detection.models.opening import open_model
from detection.reporting.trackers import chosen_trackers, track_run
from detection.results.folder import CONFIG
from detection.utils.distributed import muted_unless_leading
from detection.utils.locations import cache_folder


def run(args: argparse.Namespace) -> None:
    with muted_unless_leading():
        _run(args)


def _run(args: argparse.Namespace) -> None:
    gates, baseline = gating.gates_of(args), gating.baseline_of(args)
    trackers = chosen_trackers(vars(args))
    output, resumed = output_and_resume(args)
    named, overrides = model_and_overrides(args)
    overrides = checked(overrides, COMMAND_LINE)
    config = named or (str(resumed / CONFIG) if resumed else None)
    if resumed and not (args.show_config or args.print_summary) and resuming.is_finished(resumed):
        refuse_idle(Usage("reopen", args.typed, Settings.of()))
        earlier = resuming.open_finished(
            resumed,
            lambda: Subject.of_model(open_model(config, overrides, COMMAND_LINE)),
            overrides,
            has_config=bool(named),
        )
        print(f"That run has finished.\nResults are in {resumed}")
        track_run(trackers, earlier)
        gating.enforce(gates, earlier, baseline, args.typed)
        return
    model = open_model(config, overrides, COMMAND_LINE, download=bool(args.download))
    refuse_idle(model.usage("measure", args.typed))
    subject = Subject.of_model(model)
    if show_model(subject.info, subject.settings, args):
        return
    if args.compile_only:
        compile_only(subject)
        return

    gating.spare_baseline(baseline, output)
    gating.check_beforehand(gates, subject.settings, subject.info.is_trained)
    request = Request(
        config=config,
        overrides=overrides,
        output=str(output or ""),
        download=bool(args.download),
        resume=bool(resumed),
        profile_dir=args.profile_dir,
        force=bool(args.force),
    )
    show = partial(show_run, per_class=subject.settings.eval.verbose)
    if finished := measure(subject, request, args.notices, show):
        show_artifacts(subject.settings, finished, args.profile_dir)
        track_run(trackers, finished)
        gating.enforce(gates, finished, baseline, args.typed)


def compile_only(subject: Subject) -> None:
    """Fills the cache, and says where it is."""
    detector = subject.load()
    seconds = compile_ahead(detector, subject.settings)
    print(f"Ready in {seconds:.2f} s: {detector.runtime.info}")
    if detector.runtime.info.name in ("native", "eager"):
        print("This runtime compiles nothing ahead.")
    else:
        print(f"The cache is in {cache_folder()}")
