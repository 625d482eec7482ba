"""The main command: accuracy and latency, or with --benchmark latency alone."""

import argparse
from functools import partial

from detection.builder.setup import Setup, resolve_setup, warn_of_starting_weights
from detection.cli import gating
from detection.cli.arguments import COMMAND_LINE, key_value_pairs, output_and_resume
from detection.cli.presenting import show_artifacts, show_model, show_run
from detection.config.merging import Settings, checked
from detection.distributed import muted_unless_leading
from detection.errors import InputError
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
    if resumed and resuming.is_finished(resumed):
        earlier = resuming.open_finished(resumed, args.config, overrides, COMMAND_LINE)
        print(f"That run has finished.\nResults are in {resumed}")
        gating.enforce(gates, earlier, baseline)
        return
    config = args.config or (str(resumed / CONFIG) if resumed else None)
    setup = resolve_setup(config, overrides, COMMAND_LINE, download=bool(args.download))
    _check_benchmark_flags(setup, overrides)
    if setup.settings["model.mode"] != "train":  # which is refused
        warn_of_starting_weights(config, overrides)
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


def _check_benchmark_flags(setup: Setup, overrides: Settings) -> None:
    if options_of(setup).is_benchmark:
        return
    if "benchmark.iterations" in overrides:
        raise InputError("--iterations counts a benchmark's batches: add --benchmark.")
    if overrides.get("benchmark.scenario", "none") != "none":
        raise InputError("--scenario is a way to run the benchmark: add --benchmark.")
