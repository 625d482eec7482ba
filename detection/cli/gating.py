"""From the gates' flags to an exit status."""

import argparse
from collections.abc import Collection, Sequence
from dataclasses import fields
from pathlib import Path

from detection.cli.arguments import flag_value
from detection.config.settings import Settings
from detection.config.values import positive, share, slowdown
from detection.reporting.comparison import format_comparison
from detection.reporting.leaderboard import recommendation_of
from detection.results.gates import (
    GateResult,
    Gates,
    check_gates,
    check_latency_bound,
    check_minimums,
    require_able_to_fail,
    require_checked,
)
from detection.results.leaderboard import Leaderboard
from detection.results.run import Run
from detection.results.timing_noise import default_noise
from detection.utils.errors import GateError, InputError, printable

_PARSERS = {"min_ap": share, "max_p90_ms": positive, "max_ap_drop": share, "max_slowdown": slowdown}
_UNLIKELY_SLOWDOWN = 5.0


def gates_of(args: argparse.Namespace) -> Gates:
    gates = Gates(*(flag_value(args, gate.name, _PARSERS[gate.name]) for gate in fields(Gates)))
    if (gates.max_slowdown or 0) >= _UNLIKELY_SLOWDOWN and args.max_slowdown[-1:].isdigit():
        given = args.max_slowdown
        raise InputError(f"--max-slowdown {given} is ambiguous. Write {given}% or {given}x.")
    require_able_to_fail(gates)
    return gates


def baseline_of(args: argparse.Namespace) -> Run | None:
    if args.baseline is not None:
        baseline = Run.open(args.baseline)
        require_able_to_fail(gates_of(args), baseline)
        return baseline
    if args.max_ap_drop is not None or getattr(args, "max_slowdown", None) is not None:
        raise InputError(
            "--max-ap-drop and --max-slowdown need an earlier run: add --baseline RUN."
        )
    return None


def spare_baseline(baseline: Run | None, output: Path | None) -> None:
    if output and baseline and output.resolve() == baseline.stored_folder.resolve():
        raise InputError(f"{output} is the --baseline, and would be lost. Choose another --output.")


def check_beforehand(gates: Gates, settings: Settings, is_trained: bool) -> None:
    """Fails now, not after the run, where it is plain that there will be no AP to judge."""
    if not gates.needs_accuracy:
        return
    if not is_trained:
        fix = "give trained weights with --weights FILE"
    elif not settings.eval.metrics:
        fix = "leave out --no-eval"
    elif not settings.asks_for_ap:
        fix = "add --with-accuracy to --benchmark"
    else:
        return
    raise InputError(f"--min-ap and --max-ap-drop need an AP, and this run has none: {fix}.")


def enforce(gates: Gates, run: Run, baseline: Run | None, typed: Collection[str] = ()) -> None:
    """Prints the comparison and the verdicts, and ends with the exit status that they call for."""
    if baseline:
        print(f"\n{format_comparison(baseline, run, noise_for(gates))}")
    bound = check_latency_bound(run, "benchmark.latency_bound_ms" in typed)
    verdicts = [*check_minimums(run), *bound, *check_gates(gates, run, baseline)]
    if verdicts:
        print("", *(printable(str(verdict)) for verdict in verdicts), sep="\n")
    exit_unless_passed(verdicts)


def enforce_limits(*leaderboards: Leaderboard) -> None:
    """Ends with status 1 if no case meets the user's limits, or 2 if that cannot be told."""
    exit_unless_passed([verdict for x in leaderboards if (verdict := recommendation_of(x).verdict)])


def noise_for(gates: Gates) -> float:
    """Returns the noise between runs for a comparison, so that it agrees with the gate."""
    return default_noise(gates.max_slowdown or 1.0)


def exit_unless_passed(verdicts: Sequence[GateResult]) -> None:
    """A gate that fails settles the matter, whatever became of the others."""
    if any(verdict.checked and not verdict.passed for verdict in verdicts):
        raise GateError
    require_checked(verdicts)
