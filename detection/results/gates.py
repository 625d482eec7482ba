"""Limits that a CI job sets on a run, alone or against a baseline."""

from collections.abc import Sequence
from dataclasses import dataclass

from detection.config.settings import Settings
from detection.evaluation.operating_points import Goal
from detection.results.comparability import accuracy_obstacle, latency_obstacle
from detection.results.comparison import Ratio
from detection.results.run import Run
from detection.results.timing_noise import (
    FEWEST_FOR_P90,
    Doubt,
    default_noise,
    p90_is_within,
    slowdown_is_within,
)
from detection.utils.errors import InputError


@dataclass(frozen=True)
class Gates:
    min_ap: float | None = None
    max_p90_ms: float | None = None
    max_ap_drop: float | None = None
    max_slowdown: float | None = None  # a ratio: 1.1 allows a tenth more time

    @property
    def needs_accuracy(self) -> bool:
        return self.min_ap is not None or self.max_ap_drop is not None

    @property
    def needs_baseline(self) -> bool:
        return self.max_ap_drop is not None or self.max_slowdown is not None


@dataclass(frozen=True)
class GateResult:
    passed: bool
    text: str
    checked: bool = True  # a gate that cannot be checked has not passed

    @property
    def word(self) -> str:
        return "PASS" if self.passed else "FAIL" if self.checked else "NOT CHECKED"

    def __str__(self) -> str:
        return f"{self.word}  {self.text}"


def check_gates(
    gates: Gates, run: Run, baseline: Run | None, noise: float | None = None
) -> list[GateResult]:
    """Returns a verdict for every gate that is set, also for those that cannot be checked.

    AP is held to its limits as measured. A latency fails only if the timings leave no doubt.

    Args:
        noise: How much the latency varies between identical runs, if the user says.
    """
    verdicts = []
    if gates.min_ap is not None:
        verdicts.append(_ap(run, gates.min_ap))
    if gates.max_p90_ms is not None:
        verdicts.append(_p90(run, gates.max_p90_ms))
    if gates.needs_baseline and baseline is None:
        raise InputError("--max-ap-drop and --max-slowdown need a --baseline run.")
    if gates.max_ap_drop is not None and baseline:
        verdicts.append(_ap_drop(baseline, run, gates.max_ap_drop))
    if gates.max_slowdown is not None and baseline:
        verdicts.append(_slowdown(baseline, run, gates.max_slowdown, noise))
    return verdicts


def require_able_to_fail(gates: Gates, baseline: Run | None = None) -> None:
    """Refuses a gate that every run would pass, or that the baseline has no figure for."""
    if gates.min_ap == 0:
        raise InputError("--min-ap 0 can never fail. Give a limit above 0, or leave it out.")
    if (gates.max_ap_drop or 0) >= 1:
        raise InputError(
            "--max-ap-drop 1 can never fail, since AP is from 0 to 1. For one point of AP, write "
            "0.01 or 1%."
        )
    if (
        baseline
        and gates.max_ap_drop is not None
        and (fault := _drop_fault(baseline, gates.max_ap_drop))
    ):
        raise InputError(fault)
    if baseline and gates.max_slowdown is not None and baseline.p90_ms is None:
        raise InputError(
            f"--max-slowdown cannot be checked: {baseline.folder} was scored, not timed. Give a "
            "--baseline that was measured on this machine."
        )


def missed_minimums(run: Run) -> str | None:
    """Says why no threshold meets a scored run's --min-precision and --min-recall, if none does."""
    accuracy = run.record.scores
    if not accuracy or accuracy.operating_point or not accuracy.operating_point_note:
        return None
    return accuracy.operating_point_note if Goal.of(Settings.of(run.settings)).minimums else None


def check_latency_bound(run: Run, is_typed: bool) -> list[GateResult]:
    """Returns a verdict if a server scenario missed a bound that the user chose."""
    scenario, default = run.record.scenario, Settings.of().benchmark.latency_bound_ms
    if not scenario or scenario.holds is not False:
        return []
    if scenario.latency_bound_ms == default and not is_typed:
        return []
    missed = (
        f"The p99 latency at {scenario.rate:.3g} images per second is "
        f"{scenario.query_ms['p99']:.4g} ms, and the bound is {scenario.latency_bound_ms:g} ms."
    )
    return [GateResult(False, missed)]


def check_minimums(run: Run) -> list[GateResult]:
    """Returns a verdict if the run has no threshold for its --min-precision and --min-recall."""
    if missed := missed_minimums(run):
        return [GateResult(False, missed)]
    if run.record.scores:
        return []
    settings = Settings.of(run.settings)
    flags = " and ".join(f"--min-{name}" for name in Goal.of(settings).minimums)
    # A config's minimums do not concern a job that is asked only for times.
    is_timing = run.record.protocol.mode == "benchmark" and not settings.benchmark.accuracy
    if flags and settings.eval.metrics and not is_timing:
        return [_unchecked(f"{flags} cannot be checked, because {run.record.accuracy_note}.")]
    return []


def require_checked(verdicts: Sequence[GateResult]) -> None:
    """Raises InputError if a gate could not be checked."""
    if reasons := [verdict.text for verdict in verdicts if not verdict.checked]:
        raise InputError(" ".join(reasons))


def _unchecked(reason: str) -> GateResult:
    return GateResult(False, reason, checked=False)


def _ap(run: Run, least: float) -> GateResult:
    if run.record.ap is None:
        reason = run.record.accuracy_note or "the images hold no object of the model's classes"
        return _unchecked(f"--min-ap cannot be checked, because {run.folder} has no AP: {reason}.")
    text = f"{run.record.data.ap_name} is {run.record.ap:.4f}. The minimum is {least:g} (--min-ap)."
    return GateResult(run.record.ap >= least, text)


def _p90(run: Run, most: float) -> GateResult:
    if run.p90_ms is None:
        return _unchecked(f"--max-p90-ms cannot be checked: {run.folder} was scored, not timed.")
    is_few = len(run.record.batch_sizes) < FEWEST_FOR_P90 and not run.record.scenario
    what = "The slowest batch (there are too few for p90)" if is_few else "The p90 latency"
    text = f"{what} is {run.p90_ms:.2f} ms. The maximum is {most:g} ms (--max-p90-ms)."
    return _of_times(p90_is_within(run, most), text)


def _of_times(is_within: bool | Doubt, text: str) -> GateResult:
    if isinstance(is_within, Doubt):
        return _unchecked(
            f"{text} The timings cannot tell, because {is_within.cause}. {is_within.fix}"
        )
    return GateResult(is_within, text)


def _drop_fault(baseline: Run, most: float) -> str | None:
    if baseline.record.ap is None:
        reason = baseline.record.accuracy_note or "the images hold no object of the model's classes"
        return f"--max-ap-drop cannot be checked, because {baseline.folder} has no AP: {reason}."
    if most >= (ap := baseline.record.ap):
        return (
            f"--max-ap-drop {most:g} can never fail, since the baseline's AP is {ap:.4f}. "
            "Give a smaller drop: one point of AP is 0.01."
        )
    return None


def _ap_drop(baseline: Run, run: Run, most: float) -> GateResult:
    if obstacle := accuracy_obstacle(baseline.record, run.record):
        return _unchecked(
            f"--max-ap-drop cannot be checked, because {obstacle}. Score both on the same data."
        )
    if fault := _drop_fault(baseline, most):
        return _unchecked(fault)
    before, after = baseline.record.ap or 0.0, run.record.ap or 0.0
    text = (
        f"{run.record.data.ap_name} went from {before:.4f} to {after:.4f}. The minimum AP is "
        f"{before - most:.4f} (baseline {before:.4f} minus {most:g})."
    )
    return GateResult(before - after <= most, text)


def _slowdown(baseline: Run, run: Run, most: float, noise: float | None) -> GateResult:
    if obstacle := latency_obstacle(baseline.record, run.record):
        return _unchecked(
            f"--max-slowdown cannot be checked, because {obstacle}. Measure the baseline on this "
            "machine in the same way: its config.yaml repeats it."
        )
    ratio = Ratio.of(baseline, run)
    text = (
        f"The median latency went from {ratio.before:.2f} to {ratio.after:.2f} ms per image, "
        f"{ratio.value:.2f}x. The maximum is {most:g}x (--max-slowdown)."
    )
    noise = default_noise(most) if noise is None else noise
    return _of_times(slowdown_is_within(baseline, run, most, noise), text)
