"""Limits that a CI job sets on a run, alone or against a baseline."""

from collections.abc import Sequence
from dataclasses import dataclass

from detection.decisions.comparability import accuracy_obstacle, latency_obstacle
from detection.decisions.comparison import Ratio
from detection.errors import InputError, notify
from detection.runs.run import Run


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
class Verdict:
    passed: bool
    text: str
    checked: bool = True  # a gate that cannot be checked has not passed

    @property
    def word(self) -> str:
        return "PASS" if self.passed else "FAIL" if self.checked else "NOT CHECKED"

    def __str__(self) -> str:
        return f"{self.word}  {self.text}"


def check_gates(gates: Gates, run: Run, baseline: Run | None) -> list[Verdict]:
    """Returns a verdict for every gate that is set, also for those that cannot be checked.

    Gates check the measured figures, not their confidence intervals.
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
        verdicts.append(_slowdown(baseline, run, gates.max_slowdown))
    return verdicts


def require_checked(verdicts: Sequence[Verdict]) -> None:
    """Raises InputError if a gate could not be checked."""
    if reasons := [verdict.text for verdict in verdicts if not verdict.checked]:
        raise InputError(" ".join(reasons))


def _unchecked(reason: str) -> Verdict:
    return Verdict(False, reason, checked=False)


def _ap(run: Run, least: float) -> Verdict:
    if run.ap is None:
        reason = run.record.accuracy_note or "the images hold no object of the model's classes"
        return _unchecked(f"--min-ap cannot be checked, because {run.folder} has no AP: {reason}.")
    return Verdict(run.ap >= least, f"AP is {run.ap:.4f}. The minimum is {least:g} (--min-ap).")


def _p90(run: Run, most: float) -> Verdict:
    if run.p90_ms is None:
        return _unchecked(f"--max-p90-ms cannot be checked: {run.folder} was scored, not timed.")
    is_few = len(run.record.batch_sizes) < 10 and not run.record.scenario
    what = "The slowest batch (there are too few for p90)" if is_few else "The p90 latency"
    return Verdict(
        run.p90_ms <= most,
        f"{what} is {run.p90_ms:.2f} ms. The maximum is {most:g} ms (--max-p90-ms).",
    )


def _ap_drop(baseline: Run, run: Run, most: float) -> Verdict:
    if obstacle := accuracy_obstacle(baseline.record, run.record):
        return _unchecked(
            f"--max-ap-drop cannot be checked, because {obstacle}. Score both on the same data."
        )
    before, after = baseline.ap or 0.0, run.ap or 0.0
    if most >= before:
        notify(
            f"--max-ap-drop {most:g} can never fail, since the baseline's AP is {before:.4f}. "
            "One point of AP is 0.01."
        )
    text = (
        f"AP went from {before:.4f} to {after:.4f}. The minimum AP is {before - most:.4f} "
        f"(baseline {before:.4f} minus {most:g})."
    )
    return Verdict(before - after <= most, text)


def _slowdown(baseline: Run, run: Run, most: float) -> Verdict:
    if obstacle := latency_obstacle(baseline.record, run.record):
        return _unchecked(
            f"--max-slowdown cannot be checked, because {obstacle}. Measure the baseline on this "
            "machine in the same way: its config.yaml repeats it."
        )
    ratio = Ratio.of(baseline, run)
    conditions = (side.record.conditions for side in (baseline, run))
    is_noisy = any(condition and (condition.busy or condition.drifted) for condition in conditions)
    doubt = " The machine was busy or its speed drifted, so measure again." if is_noisy else ""
    return Verdict(
        ratio.value <= most,
        f"The median latency went from {ratio.before:.2f} to {ratio.after:.2f} ms per image, "
        f"{ratio.value:.2f}x. The maximum is {most:g}x (--max-slowdown).{doubt}",
    )
