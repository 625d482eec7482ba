"""Which run of a leaderboard to deploy, and why."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from detection.benchmark.statistics import median_ratio
from detection.evaluation.bootstrap import FEWEST_IMAGES, Change, interval_of, resampled_ap
from detection.results.comparison import LEAST_AP_CHANGE
from detection.results.gates import GateResult, missed_minimums
from detection.results.leaderboard import Leaderboard, Point, Questions
from detection.results.timing_noise import NOISE_BETWEEN_RUNS, Doubt, p90_is_within
from detection.utils.arrays import Array
from detection.utils.errors import listing

# From simple to involved: int8 needs calibration, and a runtime may need a library or a compiler.
_PRECISIONS = ("single", "int16", "half", "mixed", "bfloat16", "int8")
_RUNTIMES = ("native", "eager", "onnxruntime", "openvino", "litert", "compile")
_MOST_NAMED = 3
_HEADROOM = 0.15  # a p90 varies more between runs than a median does


@dataclass
class Ties:
    """Tests differences as `compare` does. A run is resampled once, and only when that is needed.

    Where there are too few images or batches for a test, the measured figures decide. Otherwise
    the least accurate model would be tied with the best.
    """

    _resampled: dict[Point, Array | None] = field(default_factory=dict)

    def ap_change(self, a: Point, b: Point) -> Change:
        """Returns b's AP minus a's, with its confidence interval by the paired test."""
        change = (b.ap or 0) - (a.ap or 0)
        if abs(change) < LEAST_AP_CHANGE:
            return Change(change, None)
        before, after = self._aps(a), self._aps(b)
        return Change(
            change, None if before is None or after is None else interval_of(after - before)
        )

    def in_ap(self, a: Point, b: Point) -> bool:
        change = self.ap_change(a, b)
        return not change.is_significant if change.interval else abs(change.value) < LEAST_AP_CHANGE

    def in_time(self, a: Point, b: Point) -> bool:
        # A busy machine widens no tie: the faster case is still the better guess.
        value, interval = median_ratio(a.run.ms_per_image(), b.run.ms_per_image())
        low, high = interval or (value, value)
        return max(low, 1 / high) <= 1 + NOISE_BETWEEN_RUNS

    def groups(self, points: Sequence[Point]) -> list[list[Point]]:
        """Gathers the points that are tied in both with the first of their group."""
        groups: list[list[Point]] = []
        for point in points:
            tied = (x for x in groups if self.in_time(x[0], point) and self.in_ap(x[0], point))
            if group := next(tied, None):
                group.append(point)
            else:
                groups.append([point])
        return [group for group in groups if len(group) > 1]

    def _aps(self, point: Point) -> Array | None:
        """Returns None with too few images. Matches that cannot be had raise InputError."""
        if point not in self._resampled:
            run = point.run
            is_enough = (
                run.record.data.images >= FEWEST_IMAGES
                and len(np.unique(run.matches.objects[:, 0])) >= FEWEST_IMAGES
            )
            self._resampled[point] = resampled_ap(run.matches) if is_enough else None
        return self._resampled[point]


@dataclass(frozen=True)
class Recommendation:
    """One case to deploy, or why there is none.

    Attributes:
        reasons: Sentences on why it is this case, or on which limit no case meets.
        tied_in_ap: The other cases whose AP cannot be told from this one's.
        tied_in_time: Likewise for the median time per image.
        other_ties: Groups of the remaining cases that are tied in both.
        verdict: Set if no case is known to meet the user's limits.
    """

    point: Point | None
    reasons: list[str]
    tied_in_ap: list[Point] = field(default_factory=list)
    tied_in_time: list[Point] = field(default_factory=list)
    other_ties: list[list[Point]] = field(default_factory=list)
    verdict: GateResult | None = None

    @classmethod
    def of(cls, leaderboard: Leaderboard) -> "Recommendation":
        """Takes the fastest case that is accurate enough, and of tied cases the simplest."""
        points, questions, ties = leaderboard.points, leaderboard.questions, Ties()
        if not points:
            reason = "No case has figures that can be ranked."
            return cls(None, [reason], verdict=_unranked(leaderboard, reason))
        outcomes = {x: _meets(x, questions, points) for x in points}
        wanted = _limits_in_words(questions, points)
        allowed = [x for x, outcome in outcomes.items() if outcome is True]
        doubts = [
            f"{x.entry.label} cannot be held to the limits, because {doubt.cause}. {doubt.fix}"
            for x, doubt in outcomes.items()
            if isinstance(doubt, Doubt)
        ][:_MOST_NAMED]
        if not allowed:
            reasons = doubts or [f"No case has {wanted}.", *_nearest(points, questions)]
            verdict = GateResult(False, reasons[0], checked=not doubts)
            return cls(None, reasons, other_ties=ties.groups(points), verdict=verdict)

        best = max(allowed, key=_ap)
        if questions.maximises in ("ap", "recall"):
            allowed = _most_accurate(allowed, questions)
        elif not (questions.maximises or questions.limits & {"min_ap", "keep"}):
            least = questions.keep * _ap(best)
            allowed = [x for x in allowed if _ap(x) >= least or ties.in_ap(best, x)]
        as_fast = [x for x in allowed if ties.in_time(allowed[0], x)]
        equals = [x for x in as_fast if ties.in_ap(max(as_fast, key=_ap), x)]
        order = list(leaderboard.entries)
        chosen = min(equals, key=lambda x: (*_complexity(x).values(), order.index(x.entry)))

        others = [point for point in points if point is not chosen]
        in_ap = [x for x in others if chosen.ap is not None and ties.in_ap(chosen, x)]
        in_time = [x for x in others if ties.in_time(chosen, x)]
        cases = "cases" if len(points) == len(leaderboard.entries) else "ranked cases"
        among = f"Of the {cases} with {wanted}" if wanted else f"Of all {cases}"
        reasons = [
            _rule(questions, chosen, best, among),
            *_tie_break(chosen, [x for x in equals if x is not chosen]),
            *_price(chosen, max(points, key=_ap), ties),
            *doubts,
        ]
        rest = [x for x in others if x not in in_time or (x not in in_ap and x.ap is not None)]
        return cls(chosen, reasons, in_ap, in_time, ties.groups(rest))


def _ap(point: Point) -> float:
    return point.ap or 0.0


def has_headroom(p90_ms: float, questions: Questions) -> bool:
    """Tells that another run, which may be slower by the usual noise, also meets the limit."""
    return p90_ms * (1 + _HEADROOM) <= questions.under_ms


def _most_accurate(allowed: Sequence[Point], questions: Questions) -> list[Point]:
    """Returns those within 1 % of the best, leaving out any that only just meet the speed."""
    safe = [x for x in allowed if has_headroom(x.p90_ms, questions)] or allowed
    merits = {x: x.recall if questions.maximises == "recall" else _ap(x) for x in safe}
    return [x for x in safe if merits[x] >= Questions.keep * max(merits.values())]


def _meets(point: Point, questions: Questions, points: Sequence[Point]) -> bool | Doubt:
    """Holds a case to the user's own limits, as gates do."""
    limits = questions.limits
    if missed_minimums(point.run):
        return False
    if limits & {"min_ap", "keep"}:
        if point.ap is None:
            return Doubt("it has no AP", "Measure it with trained weights on labelled images.")
        kept = questions.keep * max(map(_ap, points)) if "keep" in limits else 0
        if point.ap < max(questions.min_ap or 0, kept):
            return False
    return "under_ms" not in limits or p90_is_within(point.run, questions.under_ms)


def _unranked(leaderboard: Leaderboard, reason: str) -> GateResult | None:
    """Returns the verdict where no case is ranked. One that missed its latency bound has failed."""
    records = [entry.run.record for entry in leaderboard.entries if entry.run]
    if records and all(x.scenario and x.scenario.holds is False for x in records):
        return GateResult(False, reason)
    return GateResult(False, reason, checked=False) if leaderboard.questions.limits else None


def _limits_in_words(questions: Questions, points: Sequence[Point]) -> str:
    words = {
        "under_ms": f"a p90 latency within {round(questions.under_ms, 2):g} ms",
        "min_ap": f"an AP of {questions.min_ap or 0:g} or more",
        "keep": f"{100 * questions.keep:g} % of the best AP or more",
    }
    limits = [text for name, text in words.items() if name in questions.limits]
    if any(missed_minimums(point.run) for point in points):
        limits.append("a confidence threshold for the minimum precision or recall")
    return " and ".join(limits)


def _nearest(points: Sequence[Point], questions: Questions) -> list[str]:
    reasons = []
    if "under_ms" in questions.limits:
        reasons.append(f"The lowest p90 is that of {min(points, key=lambda x: x.p90_ms)}.")
    missing = [point for point in points if missed_minimums(point.run)]
    if questions.limits - {"under_ms"} or missing:
        reasons.append(f"The best AP is that of {max(points, key=_ap)}.")
    return reasons


def _rule(questions: Questions, chosen: Point, best: Point, among: str) -> str:
    if chosen.ap is None:
        return f"{among}, none is significantly faster. Accuracy was not measured."
    if questions.maximises in ("ap", "recall"):
        figure = "AP" if questions.maximises == "ap" else "recall"
        has_room = has_headroom(chosen.p90_ms, questions)
        spare = f", and {100 * _HEADROOM:g} % of the time to spare" * has_room
        return f"{among}{spare}, it has the best {figure}, or is within 1 % of that and faster."
    if questions.maximises or questions.limits & {"min_ap", "keep"}:
        return f"{among}, none is significantly faster."
    if _ap(chosen) >= _ap(best):
        return f"{among}, it has the best AP. Any clearly faster case has a lower one."
    is_near = _ap(chosen) >= questions.keep * _ap(best)
    near = f"within {100 * (1 - questions.keep):g} % of" if is_near else "tied with"
    return f"{among}, its AP is {near} the best. No case with such an AP is clearly faster."


def _complexity(point: Point) -> dict[str, float]:
    """Lists what makes a case harder to deploy, the weightiest first, under the lesser's merit."""
    record = point.run.record
    runtime, model, size = record.runtime, record.model, record.protocol.image_size
    assert runtime is not None
    assert model is not None

    def rank(name: str, known: Sequence[str]) -> int:
        return known.index(name) if name in known else len(known)

    return {
        "it has the simpler precision": rank(runtime.precision, _PRECISIONS),
        "its runtime needs less installed": rank(runtime.name, _RUNTIMES),
        "it has the smaller batch": record.protocol.batch_size or 1,
        "it takes fewer threads": runtime.threads or 0,
        "it has fewer parameters": model.parameters or 0,
        "it has the smaller input": size.width * size.height if size else 0,
    }


def _tie_break(chosen: Point, equals: Sequence[Point]) -> list[str]:
    if not equals:
        return []
    winner, rival = (
        _complexity(chosen),
        _complexity(min(equals, key=lambda x: [*_complexity(x).values()])),
    )
    merit = next((name for name in winner if winner[name] < rival[name]), "it is listed first")
    return [f"It wins a tie with {listing([x.entry.label for x in equals], 4)}, because {merit}."]


def _price(chosen: Point, best: Point, ties: Ties) -> list[str]:
    """Says what is given up against the most accurate case."""
    if round(_ap(best) - _ap(chosen), 4) <= 0:
        return []
    change = ties.ap_change(chosen, best)
    doubt = "there are too few images to test that"
    if change.interval:
        doubt = "95 % confidence interval {:+.4f} to {:+.4f}".format(*change.interval)
    return [
        f"The best AP is that of {best.entry.label}: {change.value:+.4f} ({doubt}), in "
        f"{best.ms / chosen.ms:.2f}x the time."
    ]
