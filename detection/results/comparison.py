"""Compares a run with a baseline, and tests whether the differences are significant."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from detection.benchmark.statistics import median_ratio
from detection.evaluation.bootstrap import FEWEST_IMAGES, Change, Interval, paired_change
from detection.results.changes import ObjectChanges, SliceChange, slice_changes
from detection.results.comparability import (
    accuracy_obstacle,
    latency_obstacle,
    protocol_differences,
)
from detection.results.run import Run
from detection.results.timing_noise import NOISE_BETWEEN_RUNS as NOISE_BETWEEN_RUNS
from detection.results.timing_noise import TimingNoise
from detection.utils.errors import InputError, counted, printable

LEAST_AP_CHANGE = 5e-5  # below the last decimal that is shown


@dataclass(frozen=True)
class Ratio:
    """The ratio of two runs' median latencies per image: the candidate's over the baseline's.

    Attributes:
        before: The baseline's median latency per image, in milliseconds.
        after: The candidate's median latency per image, in milliseconds.
        interval: The 95 % confidence interval of the ratio, as (low, high). None if too few
            batches were timed.
    """

    before: float
    after: float
    interval: Interval | None
    _machine: TimingNoise = field(default_factory=TimingNoise, repr=False)

    @classmethod
    def of(cls, a: Run, b: Run, stage: str = "total") -> "Ratio":
        first, second = a.ms_per_image(stage), b.ms_per_image(stage)
        value, interval = median_ratio(first, second)
        machine = TimingNoise.of(*((a, b) if value >= 1 else (b, a)), stage)
        return cls(statistics.median(first), statistics.median(second), interval, machine)

    @property
    def value(self) -> float:
        """The ratio `after / before`. Above 1, the candidate is slower."""
        return self.after / self.before

    def is_significant(self, noise: float) -> bool:
        """Tests whether the latency has changed by more than the noise between runs.

        Args:
            noise: How much the latency varies between identical runs, as a fraction: 0.1 is 10 %.

        Returns:
            True if the whole confidence interval is above `1 + noise` or below `1 / (1 + noise)`.
            The margin is wider if the machine was busy, its speed changed, or a run was short.
        """
        (low, high), margin = self.interval or (1.0, 1.0), self._machine.ratio(noise)
        return low > margin or high < 1 / margin


@dataclass(frozen=True)
class ApChange:
    """The change in AP from the baseline to the candidate, for one class or for all classes.

    Attributes:
        name: The name of the class, or "all classes".
        objects: The number of ground-truth boxes.
        baseline: The baseline's AP, from 0 to 1.
        candidate: The candidate's AP, from 0 to 1.
        change: The candidate's AP minus the baseline's. Above 0, the candidate is more accurate.
        interval: The 95 % confidence interval of the change, as (low, high). None if fewer than
            20 images have objects.
        significant: True if the confidence interval excludes 0, and the change is at least
            0.00005.
    """

    name: str
    objects: int
    baseline: float | None
    candidate: float | None
    change: float
    interval: Interval | None
    significant: bool

    @classmethod
    def of(
        cls, name: str, objects: int, aps: tuple[float | None, float | None], change: Change
    ) -> "ApChange":
        is_significant = bool(change.is_significant and abs(change.value) >= LEAST_AP_CHANGE)
        return cls(name, objects, *aps, float(change.value), change.interval, is_significant)


@dataclass(frozen=True, repr=False)
class Comparison:
    """The differences in accuracy and latency between two runs, as returned by `compare`.

    Print it for a summary, in which A is the baseline and B is the candidate.

    Attributes:
        baseline: Run A.
        candidate: Run B.
        noise: The `noise` that was passed to `compare`.
        protocol_differences: The evaluation settings that differ, such as the input size or a
            threshold. They do not prevent the comparison, since they may be what you are testing.
        accuracy_obstacle: Why the accuracy cannot be compared (for example, the images differ),
            or None if it can.
        ap: The change in AP over all classes, or None if the accuracy cannot be compared.
        per_class: The change in AP of each class.
        latency_obstacle: Why the latency cannot be compared (for example, the machines differ),
            or None if it can.
        latency: The latency ratio of each stage that both runs timed: "preprocess", "network",
            "postprocess" and "total". Empty if the latency cannot be compared.
    """

    baseline: Run
    candidate: Run
    noise: float
    protocol_differences: list[str]
    accuracy_obstacle: str | None
    ap: ApChange | None
    per_class: list[ApChange]
    latency_obstacle: str | None
    latency: dict[str, Ratio]

    @classmethod
    def of(cls, a: Run, b: Run, noise: float = NOISE_BETWEEN_RUNS) -> "Comparison":
        no_accuracy = accuracy_obstacle(a.record, b.record)
        no_latency = latency_obstacle(a.record, b.record)
        overall, *per_class = [None] if no_accuracy else _ap_changes(a, b)
        stages = [] if no_latency else [x for x in a.record.latency_ms or () if b.ms_per_image(x)]
        return cls(
            baseline=a,
            candidate=b,
            noise=noise,
            protocol_differences=protocol_differences(a.record, b.record),
            accuracy_obstacle=no_accuracy,
            ap=overall,
            per_class=list(filter(None, per_class)),
            latency_obstacle=no_latency,
            latency={stage: Ratio.of(a, b, stage) for stage in stages},
        )

    @property
    def objects(self) -> ObjectChanges | None:
        """The boxes in `lost`, `gained` and `new_false_positives`, each run at its own threshold.

        None if the accuracy cannot be compared, or `details_obstacle` is set. A box has
        `image_id`, `file_name`, `class_name`, `box` (x1, y1, x2, y2), `baseline_score` and
        `candidate_score`.
        """
        return self._details[0]

    @property
    def slices(self) -> list[SliceChange]:
        """The change in AP on each slice of the images. Empty where `objects` is None."""
        return self._details[1]

    @property
    def details_obstacle(self) -> str | None:
        """Why `objects` and `slices` are missing: a run of an earlier release lacks its dataset."""
        return self._details[2]

    @cached_property
    def _details(self) -> tuple[ObjectChanges | None, list[SliceChange], str | None]:
        runs = self.baseline, self.candidate
        try:
            return (
                (ObjectChanges.of(*runs), slice_changes(*runs), None)
                if self.ap
                else (None, [], None)
            )
        except InputError as error:
            return None, [], str(error)

    @property
    def accuracy_verdict(self) -> str:
        """One sentence that says whether B is significantly more or less accurate than A."""
        a, b = self.baseline.record.data, self.candidate.record.data
        if self.ap is None:
            return f"{a.measure} is not comparable: {printable(self.accuracy_obstacle or '')}."
        if abs(self.ap.change) < LEAST_AP_CHANGE:
            verdict = "no difference"
        elif self.ap.interval is None:
            verdict = (
                f"too few images for a significance test, which needs {FEWEST_IMAGES} with objects"
            )
        elif not self.ap.significant:
            verdict = "no significant difference"
        else:
            more = "more" if self.ap.interval[0] > 0 else "less"
            verdict = f"B is significantly {more} accurate"
            verdict = f"B agrees significantly {more}" if a.reference else verdict
        images = counted(self.baseline.matches.images, "image")
        images += " of the training split" * (a.training_split or b.training_split)
        if a.corruption == b.corruption:
            images += a.under_corruption
        else:
            images += f", A{a.under_corruption or ' clean'} and B{b.under_corruption or ' clean'}"
        return f"{a.measure} on {images}: {verdict}."

    @property
    def latency_verdict(self) -> str:
        """One sentence that says whether B is significantly faster or slower than A."""
        if (total := self.latency.get("total")) is None:
            return f"Latency is not comparable: {printable(self.latency_obstacle or '')}."
        if total.interval is None:
            return "Latency: too few batches for a significance test."
        if not total.is_significant(self.noise):
            if Ratio(total.before, total.after, total.interval).is_significant(self.noise):
                return (
                    "Latency: no significant difference. The times differ, but short runs or an "
                    "unsteady machine could explain it. Measure for longer, on an idle machine."
                )
            return "Latency: no significant difference."
        if total.value > 1:
            return f"Latency: B is significantly slower: it takes {total.value:.2f}x as long."
        return f"Latency: B is significantly faster: {1 / total.value:.2f}x as fast."

    @property
    def timing_warnings(self) -> list[str]:
        """Warnings that a run's timing may be unreliable, for example because the CPU was busy."""
        return [
            f"In {name}: {text}"
            for name, run in (("A", self.baseline), ("B", self.candidate))
            for text in (run.record.conditions.warnings() if run.record.conditions else ())
        ]

    def to_dict(self) -> dict[str, Any]:
        """Returns the comparison as a JSON-serialisable dict.

        Returns:
            The fields that are listed under "A comparison" in docs/formats.md.
        """
        stages = {
            stage: {
                "baseline_ms": ratio.before,
                "candidate_ms": ratio.after,
                "ratio": ratio.value,
                "interval": ratio.interval,
                "significant": ratio.is_significant(self.noise),
            }
            for stage, ratio in self.latency.items()
        }
        content = {
            "schema": 1,
            "baseline": _described(self.baseline),
            "candidate": _described(self.candidate),
            "protocol_differences": self.protocol_differences,
            "accuracy": None,
            self.baseline.record.data.measure.lower(): {
                "comparable": self.ap is not None,
                "verdict": self.accuracy_verdict,
                "ap": self.ap and asdict(self.ap),
                "per_class": [asdict(change) for change in self.per_class],
            },
            "objects": self.objects and self.objects.to_dict(),
            "slices": [asdict(change) for change in self.slices],
            "latency": {
                "comparable": bool(stages),
                "verdict": self.latency_verdict,
                "noise": self.noise,
                "stages": stages,
                "warnings": self.timing_warnings,
            },
        }
        return json.loads(json.dumps(content))

    def __repr__(self) -> str:
        lines = [
            printable(f"{name}  {run.record.title}")
            for name, run in (("A", self.baseline), ("B", self.candidate))
        ]
        if self.protocol_differences:
            lines.append(f"The protocols differ: {'; '.join(self.protocol_differences)}.")
        lines.append(self.accuracy_verdict)
        if self.ap:
            lines.append(f"  AP {self.ap.baseline:.4f} to {self.ap.candidate:.4f}")
        lines.append(self.latency_verdict)
        if total := self.latency.get("total"):
            lines.append(f"  Median {total.before:.2f} to {total.after:.2f} ms per image")
            lines += self.timing_warnings
        return "\n".join(lines)


def _described(run: Run) -> dict[str, Any]:
    point = run.record.scores and run.record.scores.operating_point
    return {
        "label": run.label,
        "subject": run.record.subject,
        "training_split": run.record.data.training_split,
        "corruption": run.record.data.corruption,
        "folder": run.folder and str(run.folder),
        "operating_point": point and asdict(point),
    }


def _ap_changes(a: Run, b: Run) -> list[ApChange]:
    """Returns the change in AP over all classes, followed by that of each class."""
    overall, by_category = paired_change(a.matches, b.matches)
    before, after = (
        dict(zip(run.matches.categories.tolist(), accuracy.per_class, strict=True))
        for run in (a, b)
        if (accuracy := run.record.scores)
    )
    return [
        ApChange.of("all classes", len(a.matches.objects), (a.record.ap, b.record.ap), overall),
        *(
            ApChange.of(before[i].name, before[i].objects, (before[i].ap, after[i].ap), change)
            for i, change in by_category.items()
        ),
    ]
