"""The main command: accuracy and latency, or with --benchmark latency alone."""

import argparse
from functools import partial

from detection.builder.idle import refuse_idle
from detection.builder.setup import Setup, resolve_setup
from detection.cli import gating
from detection.cli.arguments import COMMAND_LINE, key_value_pairs, output_and_resume
from detection.cli.presenting import show_artifacts, show_model, show_run
from detection.config.merging import checked
from detection.distributed import muted_unless_leading
from detection.locations import cache_folder
from detection.reporting.trackers import chosen_trackers, track_run
from detection.runner import resuming
from detection.runner.artifacts import compile_ahead
from detection.runner.children import Request
from detection.runner.job import options_of
from detection.runner.loading import load_detector
from detection.runner.measuring import measure
from detection.runs.folder import CONFIG


def run(args: argparse.Namespace) -> None:
    with muted_unless_leading():
        _run(args)


def _run(args: argparse.Namespace) -> None:
    gates, baseline = gating.gates_of(args), gating.baseline_of(args)
    trackers = chosen_trackers(vars(args))
    output, resumed = output_and_resume(args)
    overrides = checked(args.overrides | key_value_pairs(args.words), COMMAND_LINE)
    if resumed and not (args.show_config or args.print_summary) and resuming.is_finished(resumed):
        refuse_idle("reopen", args.typed)
        earlier = resuming.open_finished(resumed, args.config, overrides, COMMAND_LINE)
        print(f"That run has finished.\nResults are in {resumed}")
        track_run(trackers, earlier)
        gating.enforce(gates, earlier, baseline)
        return
    config = args.config or (str(resumed / CONFIG) if resumed else None)
    setup = resolve_setup(config, overrides, COMMAND_LINE, download=bool(args.download))
    refuse_idle("measure", args.typed, setup)
    if show_model(setup, args):
        return
    if args.compile_only:
        compile_only(setup)
        return

    gating.spare_baseline(baseline, output)
    gating.check_beforehand(gates, setup)
    request = Request(
        config=config,
        overrides=overrides,
        output=str(output or ""),
        download=bool(args.download),
        resume=bool(resumed),
        profile_dir=args.profile_dir,
        force=bool(args.force),
    )
    show = partial(show_run, per_class=setup.settings["eval.verbose"])
    if finished := measure(setup, request, args.notices, show):
        show_artifacts(setup, finished, args.profile_dir)
        track_run(trackers, finished)
        gating.enforce(gates, finished, baseline)


def compile_only(setup: Setup) -> None:
    """Fills the cache, and says where it is."""
    detector = load_detector(setup)
    seconds = compile_ahead(detector, options_of(setup).batch_size)
    print(f"Ready in {seconds:.2f} s: {detector.runtime.info}")
    if detector.runtime.info.name in ("native", "eager"):
        print("This runtime compiles nothing ahead.")
    else:
        print(f"The cache is in {cache_folder()}")
