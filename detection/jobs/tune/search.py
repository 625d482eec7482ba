"""The search: prune by speed, drop clear losers on a few images, and run the rest as cases."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from detection.config.merging import ConfigValues
from detection.evaluation.bootstrap import FEWEST_IMAGES
from detection.evaluation.operating_points import Goal
from detection.jobs.sweep.job import Sweep
from detection.jobs.tune import space
from detection.jobs.tune.space import Line
from detection.jobs.tune.standings import Standings
from detection.jobs.tune.trials import Contender, Trial, Trials
from detection.results.leaderboard import Questions
from detection.results.recommendation import Recommendation, has_headroom
from detection.results.run import Run
from detection.utils.errors import notify

_FIRST_LOOK, _GROWTH = 32, 4  # images
_FINALISTS, _ON_FRONTIER, _RACED = 2, 6, 8
_MOST_CASES, _MOST_FAILURES = 10, 3
_NO_LOSS, _WORTH_IT, _WORTH_ROUNDING = 1.1, 0.97, 0.9  # of the time of the simpler choice
_PROCESS_SECONDS, _SLOWER_FOR_AP, _MS_PER_MEGAPIXEL = 4.0, 1.5, 12.0
_QUANTISING_SECONDS, _FOR_WALKING = 60.0, 0.75  # the second is a fraction of the spare time
_FOR_AS_GIVEN = 0.3  # of the time
_DISTURBED = 1.3  # how much longer other work can make a brief timing


@dataclass
class Search:
    """Adds cases to a sweep until it has the best for its questions, or the `deadline` is near.

    What an earlier search has stored costs no time, so it is replayed even after the deadline.
    """

    sweep: Sweep
    trials: Trials
    contenders: Sequence[Contender]
    deadline: float  # by `time.monotonic`
    show: Callable[[str], None]
    tried: dict[str, Trial] = field(default_factory=dict)  # by label
    runs: dict[Trial, Run | None] = field(default_factory=dict)
    was_cut_short: bool = False
    _reserved: int = 0
    _anchor: tuple[Trial, float] | None = None
    _places: dict[Trial, tuple[Line, int]] = field(default_factory=dict)  # with its long side

    @property
    def questions(self) -> Questions:
        return self.sweep.index.questions

    def run(self) -> None:
        given = [trial for x in self.contenders if (trial := self.as_given(x))]
        if not given:
            return
        # It is only a yardstick, so a slow one must not take the search's time.
        is_cheap = self._case_seconds(given[0]) < _FOR_AS_GIVEN * (self.deadline - time.monotonic())
        run = self._run_case(given[0]) if is_cheap or given[0].has_case else None
        if run and run.record.ap is not None:
            given[0].take_detections(run)
            self._anchor = given[0], run.record.ap
        self._explore(given, _FINALISTS + 1)
        if self.was_cut_short:  # the finalists may have left time for more
            self.was_cut_short = False
            self._explore(given, 1)
        for trial in self._working():
            if trial.has_case:  # of an earlier search, which may have had more time
                self._run_case(trial, is_optional=True)
        if (chosen := self.chosen()) and (own := self.as_given(chosen.contender)):
            self._run_case(own, is_optional=True)

    def slowdowns(self, chosen: Trial) -> dict[str, float]:
        """How many times as long a trial's model took in each runtime, at the model's own size."""
        alike = [x for x in self._working() if x.contender is chosen.contender]
        at_own_size = [
            x for x in alike if not x.changes.keys() & {space.SIZE, space.RESIZE, space.TILE}
        ]
        precision = chosen.changes.get(space.PRECISION)
        same = [x for x in at_own_size if x.changes.get(space.PRECISION) == precision]
        base = next((x.ms for x in same if x.runtime == chosen.runtime), None)
        plain = [x for x in at_own_size if space.PRECISION not in x.changes]
        return {x.runtime: x.ms / base for x in plain} if base else {}

    def _explore(self, given: Sequence[Trial], reserved: int) -> None:
        """Makes trials while that leaves the time for `reserved` cases, and then runs the best."""
        images, self._reserved = self._first_look(), reserved
        for place, trial in enumerate(given):
            until = time.monotonic() + _FOR_WALKING * self._spare() / (len(given) - place)
            if self._fits(trial) or "keep" in self.questions.limits:
                self.trials.score(trial, images)
            # Where tiles decide the accuracy, the choice of runtime must leave time for them.
            part = 0.2 if trial.contender.scoring.suggested_tile else 0.5
            for backend in self._backends(trial, part * until + (1 - part) * time.monotonic()):
                for line in space.lines_of(trial.contender, backend):
                    self._walk(line, trial, images, until)
        self._try_int8(images)
        self._run_finalists(self._race(images))

    def as_given(self, contender: Contender) -> Trial | None:
        trial = self._timed(contender, {}, [], math.inf)
        if trial and trial.fault:
            notify(f"{contender.label} is left out. {trial.fault}")
        return trial if trial and not trial.fault else None

    def chosen(self) -> Trial | None:
        point = Recommendation.of(self.sweep.leaderboard()).point
        return self.tried[point.entry.label] if point else None

    def seconds_for(self, trial: Trial, images: int) -> float:
        """Estimates the time to read and to detect."""
        samples = trial.contender.shuffled[:images]
        megapixels = sum(math.prod(sample.size) for sample in samples) / 1e6
        return (len(samples) * trial.ms * _SLOWER_FOR_AP + megapixels * _MS_PER_MEGAPIXEL) / 1000

    # Speed first.

    def _timed(
        self, contender: Contender, changes: ConfigValues, words: list[str], until: float
    ) -> Trial | None:
        """Returns None if there is no time left for it."""
        trial = self.trials.stored(contender, changes, words)
        if trial.label in self.tried:
            return self.tried[trial.label]
        if not trial.milliseconds and time.monotonic() > until:
            self.was_cut_short = True
            return None
        self.trials.time(trial)
        if not (trial.fault or self._fits(trial)) and self._fits(trial, _DISTURBED):
            self.trials.time(trial, 2)
        self.tried[trial.label] = trial
        if not trial.fault:
            self.show(
                f"{trial.label}: {trial.ms:.1f} ms{'' if self._fits(trial) else ', too slow'}"
            )
        return trial

    def _backends(self, given: Trial, until: float) -> list[ConfigValues]:
        """Returns the fastest exact way to run a model, and any that rounds and is much faster."""
        contender, best, rounding = given.contender, given, []
        side = max(space.own_size(contender))
        others = space.exact_backends(contender, given.runtime)
        timed = (self._timed(contender, *Line(contender, x).at(side), until) for x in others)
        trials = [given, *(trial for trial in timed if trial and not trial.fault)]
        close = [x for x in trials if x.ms < _DISTURBED * min(x.ms for x in trials)]
        for rival in close if len(close) > 1 and time.monotonic() < until else ():
            self.trials.time(rival, 2)  # all sizes depend on this choice
        for rival in trials:
            # Brief timings are noisy, so one that is known to gain must only not lose clearly.
            is_known = best.gains_from_int16 and rival.changes.get(space.PRECISION) == "int16"
            best = rival if rival.ms < (_NO_LOSS if is_known else _WORTH_IT) * best.ms else best
        for backend in space.rounding_backends(contender):
            trial = self._timed(contender, *Line(contender, backend).at(side), until)
            if trial and not trial.fault and trial.ms < _WORTH_ROUNDING * best.ms:
                rounding.append(backend)
        return [best.changes, *rounding]

    def _walk(self, line: Line, given: Trial, images: int, until: float) -> None:
        """Tries sizes up from a first guess until too slow, and down until too inaccurate."""
        sides, own, failures = line.sides(), max(space.own_size(line.contender)), 0
        has_limit = "under_ms" in self.questions.limits
        reach = own * math.sqrt(self.questions.under_ms / given.p90_ms) if has_limit else own
        start = max(sum(side <= min(reach, own) for side in sides) - 1, 0)
        walked: dict[int, Trial] = {}

        def visit(side: int) -> Trial | None:
            nonlocal failures
            if failures >= _MOST_FAILURES and not walked:  # it has one size
                return None
            trial = self._timed(line.contender, *line.at(side), until)
            if trial is None or trial.fault:
                failures += 1
                return None
            self._places[trial] = line, side
            if self._fits(trial):
                self.trials.score(trial, images)
            return None if trial.fault else walked.setdefault(side, trial)

        smaller = None
        for side in sides[start:]:
            if trial := visit(side):
                if not self._fits(trial) or (smaller and self._at(images).is_worse(trial, smaller)):
                    break
                smaller = trial
        for side in reversed(sides[:start]):
            if (trial := visit(side)) and self._fits(trial) and self._at(images).is_hopeless(trial):
                break
        if not walked:
            failures, line = 0, Line(line.contender, line.backend)
            visit(own)
        safe = [side for side, x in walked.items() if has_headroom(x.p90_ms, self.questions)]
        if has_limit and safe and (larger := [side for side in walked if side > max(safe)]):
            for side in space.between(max(safe), min(larger)):
                visit(side)

    def _try_int8(self, images: int) -> None:
        """Quantising takes long, so it starts from the leader, and goes on only if it is faster."""
        fastest = min(self._working(), key=lambda x: x.ms)
        leader = next(iter(self._at(images).survivors()), fastest)
        if not (backend := space.int8_backend(contender := leader.contender)):
            return
        own = Line(contender, {}), max(space.own_size(contender))
        line, first = self._places.get(leader, own)
        line, seconds = replace(line, backend=backend), _QUANTISING_SECONDS
        for side in [first, *(side for side in line.sides() if side > first)][:3]:
            until = time.monotonic() + self._spare() - 2 * seconds  # exporting quantises it again
            if (trial := self._timed(contender, *line.at(side), until)) is None:
                return
            if trial.fault:
                notify(f"int8 is not tried. {trial.fault}")
                return
            if not self._fits(trial) or (side == first and trial.ms > _WORTH_ROUNDING * leader.ms):
                return
            self.trials.score(trial, images)
            seconds = trial.start_seconds

    # Then accuracy.

    def _first_look(self) -> int:
        contender, images = self.contenders[0], _FIRST_LOOK
        while contender.labelled(images) < FEWEST_IMAGES and images < len(contender.shuffled):
            images += _FIRST_LOOK // 2
        return min(images, len(contender.shuffled))

    def _race(self, images: int) -> Standings:
        """Scores the survivors on more and more images, while that can change the finalists."""
        total, standings = len(self.contenders[0].shuffled), self._at(images)
        while images < total and len(left := standings.survivors()) > self._wanted():
            images = total if 2 * _GROWTH * images > total else _GROWTH * images
            needed = [standings.most_accurate] * ("keep" in self.questions.limits)
            spare, raced = self._spare(), []
            for trial in dict.fromkeys([*needed, *left[: self._wanted() + _RACED - _FINALISTS]]):
                spare -= self.seconds_for(trial, images) if trial.images < images else 0
                if spare < 0 and trial.images < images:
                    self.was_cut_short = True
                    break
                raced.append(trial)
            if len(raced) <= len(needed) + self._wanted() and spare < 0:
                break
            self.show(f"Comparing {len(raced)} candidates on {images} images")
            for trial in raced:
                self.trials.score(trial, images)
            standings = self._at(images)
        return standings

    def _run_finalists(self, standings: Standings) -> None:
        queue, is_for_speed = standings.survivors(), self.questions.maximises == "speed"
        early = self._at(self._first_look())
        # If the finalists prove too slow, those that they had beaten get their turn.
        beaten = sorted(filter(self._fits, early.trials), key=lambda x: -x.ap(early.images)[0])
        reserves = [
            *early.survivors(),
            *(beaten if self.questions.maximises in ("ap", "recall") else ()),
        ]
        reserves = [x for x in dict.fromkeys(reserves) if x not in queue]
        if "keep" in self.questions.limits:  # the others are held to its AP
            self._run_case(standings.most_accurate, is_optional=True)
        good, is_first = 0, self._reserved > 1
        for trial in (*queue, *reserves):
            chosen = self.chosen() if is_for_speed else None
            if chosen and (trial in reserves or trial.ms >= chosen.ms):
                continue
            if good and self.questions.maximises and trial in reserves:
                break
            if good >= self._wanted() or len(self.runs) >= _MOST_CASES:
                break
            run = self._run_case(trial, is_optional=not is_first)
            is_first = False
            if run and not is_for_speed:
                good += self._is_good(run)
        if not self.chosen() and (working := self._working()):  # so that the nearest can be named
            fastest = min(working, key=lambda x: x.p90_ms)
            fitting = [x for x in standings.trials if self._fits(x)]
            accurate = max(fitting, key=lambda x: x.ap(standings.images)[0], default=fastest)
            self._run_case(accurate, is_optional=bool(self.runs))

    def _is_good(self, run: Run) -> bool:
        accuracy, has_limit = run.record.scores, "under_ms" in self.questions.limits
        is_fast = not has_limit or has_headroom(run.p90_ms or math.inf, self.questions)
        return bool(is_fast and accuracy and accuracy.operating_point)

    def _run_case(self, trial: Trial, *, is_optional: bool = False) -> Run | None:
        if trial not in self.runs:
            self.trials.unload()
            case = trial.planned(self.trials.planner)
            is_late = time.monotonic() + self._case_seconds(trial) > self.deadline
            if is_optional and is_late and not self.sweep.finished(case):
                self.was_cut_short = True
                return None
            self.sweep.cases.append(case)
            self.show(f"Measuring {trial.label} on {len(trial.contender.shuffled):,} images")
            self.sweep.run_case(case)
            self.runs[trial] = self.sweep.finished(case)
            trial.has_case = self.runs[trial] is not None
            self.trials.store(trial)
        return self.runs[trial]

    def _wanted(self) -> int:
        return _FINALISTS if self.questions.maximises else _ON_FRONTIER

    def _at(self, images: int) -> Standings:
        scored = [trial for trial in self._working() if trial.images >= images]
        goal = Goal.of(self.contenders[0].subject.settings)
        return Standings(scored, images, self.questions, goal, self._anchor)

    def _working(self) -> list[Trial]:
        return [trial for trial in self.tried.values() if not trial.fault]

    def _fits(self, trial: Trial, slack: float = 1.0) -> bool:
        return trial.fits(self.questions, slack)

    def _case_seconds(self, trial: Trial) -> float:
        images = len(trial.contender.shuffled)
        return _PROCESS_SECONDS + trial.case_seconds + self.seconds_for(trial, images)

    def _spare(self) -> float:
        """The seconds that trials may still take, which leaves the finalists theirs."""
        typical = max(self._working(), key=lambda x: x.ms)
        if "under_ms" in self.questions.limits and typical.ms > self.questions.under_ms:
            typical = replace(typical, milliseconds=[self.questions.under_ms])
        return self.deadline - time.monotonic() - self._reserved * self._case_seconds(typical)
