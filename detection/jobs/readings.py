"""Settling an exported file's reading on the user's labelled images, before anything is timed.

Three kinds of choice are raced in turn, each against the reading that has won so far. A rival
replaces it only by clearly winning, so that this cannot become tuning on the test set.
"""

from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property

from detection._version import __version__
from detection.config.keys import OPTIONS
from detection.config.merging import ConfigValues
from detection.config.values import pairs_as_map
from detection.data.dataset import Dataset, Sample, seeded_sample
from detection.detector import Detector
from detection.evaluation.class_matching import match_classes
from detection.evaluation.reading_scores import ReadingScore
from detection.jobs.fingerprint import dataset_digest
from detection.models.exported.model import ExportedModel
from detection.models.exported.reading import COLOURS, RESIZE, Finding
from detection.models.model import Decoder, wanted_labels
from detection.processing.nms import Thresholds
from detection.processing.preprocessing import make_batch
from detection.processing.small_objects import in_crops, tiny_fraction
from detection.runtimes.choice import settled
from detection.utils.cache import recall, remember
from detection.utils.errors import InputError, counted, muted_notices, notify

# The numbers of images after which losing rivals are dropped. Only one that leads goes beyond 64.
_LOOKS, _USUAL_MOST = (4, 8, 16, 32, 64, 128, 256), 64
# By how much a rival must raise AP. Stretching gives small objects more pixels, right or wrong.
_LEAST_GAINS = {"encoding": 0.03, "colours": 0.015, "resizing": 0.08}
_GIVE_UP_AFTER, _ENOUGH_TO_CHOOSE, _ENOUGH_TO_KEEP = 16, 32, 8  # images
_BEYOND_DOUBT = 4  # a t statistic that more images would not overturn
_THRESHOLDS = Thresholds(objectness=0, score=0.02, max_detections=100)
_PLAIN_KEYS = (
    "system.runtime", "system.provider", "system.hint", "system.instruction_set", "system.device",
    "model.precision",
)  # fmt: skip


@dataclass(frozen=True)
class _Verdict:
    learned: Finding
    finds_objects: bool


@dataclass(eq=False)
class Contestant:
    values: ConfigValues  # all that differs from what the file alone shows
    model: ExportedModel
    decoder: Decoder
    categories: dict[int, int]
    score: ReadingScore = field(default_factory=ReadingScore)


def read_on_labels(model: ExportedModel, dataset: Dataset) -> ExportedModel:
    """Returns the model in the reading that the labelled images bear out."""
    if not (_labelled(dataset) and any(map(model.rivals, _LEAST_GAINS))):
        return model
    # No reading finds objects that are shrunk away, so the race is on crops.
    if tiling := model.settings.tiling:
        dataset = in_crops(dataset, tiling.size)
    elif (size := model.preprocessor.size) and tiny_fraction(
        dataset, model.preprocessor, set(dataset.used_categories)
    ):
        dataset = in_crops(dataset, size)
    # The same images give the same verdict, so a repeated run need not race again.
    job = {
        "race": [model.info.weights_sha256, __version__, model.evidence.given],
        "data": [dataset_digest(dataset), model.settings.dataset.class_map],
        "model": [model.info.class_names, model.settings.model.image_size],
        "classes": model.settings.inference.classes,
    }
    if (verdict := recall(job | {"from": model.learned.values}, _Verdict)) is None:
        verdict = Race(model, dataset).run()
        for start in (model.learned, verdict.learned):
            remember(job | {"from": start.values}, asdict(verdict))
    elif verdict.learned.values != model.learned.values:
        source = f"the cache: {verdict.learned.source} showed it"
        verdict = replace(verdict, learned=replace(verdict.learned, source=source))
    if not verdict.finds_objects:
        notify(
            f"{model.file.path.name} finds hardly any of these objects, however it is fed and "
            "read. So its low AP is real: it is untrained or damaged, or is a model for other data."
        )
    is_new = verdict.learned.values != model.learned.values
    changed = model.reread(verdict.learned) if is_new or not model.learned.values else model
    if is_new:
        changed.announce()
    return changed


def _labelled(dataset: Dataset) -> list[Sample]:
    return [x for x in dataset.samples if not x.fault and any(y.counts for y in x.annotations)]


class Race:
    """Runs the rival readings on one runtime, which does not depend on the user's choice of one."""

    def __init__(self, model: ExportedModel, dataset: Dataset) -> None:
        self._asked, self._dataset, usable = model, dataset, _labelled(dataset)
        # In an order in which any first few are a random sample too.
        self.samples: list[Sample] = []
        for count in _LOOKS:
            taken = {x.id for x in self.samples}
            others = [x for x in usable if x.id not in taken]
            self.samples += seeded_sample(others, count - len(taken), seed=0)
        with muted_notices():
            plain = model.with_settings({key: OPTIONS[key].default for key in _PLAIN_KEYS})
            plain = plain.as_stored()
            plain = plain.reread(Finding(self._with_open_keys(model, model.learned.values)))
            self._model = settled(plain)
        self._images_seen = 0

    @cached_property
    def _detector(self) -> Detector:
        with muted_notices():
            return Detector(self._model)

    def run(self) -> _Verdict:
        model, best = self._asked, self._first()
        best = self._winner(best, "encoding", best.model.rivals("encoding"))
        if best.score.losses and not best.score.finds_objects:  # its objects may differ by colour
            for swap in best.model.rivals("colours"):
                others = self._model.reread(Finding(best.values | swap)).rivals("encoding")
                best = self._winner(best, "encoding", [swap | x for x in ({}, *others)])
        if best.score.finds_objects or not best.score.losses:
            for kind in ("colours", "resizing"):
                best = self._winner(best, kind, best.model.rivals(kind))
        source = counted(self._images_seen, "labelled image")
        if not best.score.finds_objects:
            if model.open_keys:
                raise model.file.refusal(
                    f"finds hardly any object in {source}, however it is fed and read",
                    "Check that it is a model for these classes. Otherwise set the preprocess and "
                    "decode keys yourself, or decode it with Detector.from_callable.",
                )
            return _Verdict(model.learned if model.learned.values else Finding({}, source), False)
        learned = Finding(self._with_open_keys(best.model, best.values), source)
        if learned.values == model.learned.values != {}:
            return _Verdict(model.learned, True)
        needed = _ENOUGH_TO_CHOOSE if model.open_keys else _ENOUGH_TO_KEEP
        if learned.values and len(self.samples) >= needed and not model.evidence.given:
            model.reread(learned).remember()
        return _Verdict(learned, True)

    def _with_open_keys(self, model: ExportedModel, values: ConfigValues) -> ConfigValues:
        present = model.reading_values
        return {key: present[key] for key in self._asked.evidence.open_keys} | values

    def _first(self) -> Contestant:
        """The present reading. If its classes do not fit the dataset, one whose classes do."""
        values = self._asked.learned.values
        try:
            return self._contestant(values)
        except InputError:
            for changes in self._model.rivals("encoding") if self._asked.open_keys else ():
                with suppress(InputError):
                    return self._contestant(values | changes)
            raise

    def _contestant(self, values: ConfigValues) -> Contestant:
        model = self._model.reread(Finding(values))
        class_map = pairs_as_map(model.settings.dataset.class_map)
        with muted_notices():
            match = match_classes(
                model.info.class_names,
                model.info.classes,
                self._dataset,
                class_map,
                wanted_labels(model.settings, model.info),
            )
        return Contestant(values, model, model.decoder(_THRESHOLDS), match.categories)

    def _winner(self, present: Contestant, kind: str, others: list[ConfigValues]) -> Contestant:
        """`others` are the rivals, as changes to the present reading."""
        rivals, least_gain = [], _LEAST_GAINS[kind]
        for changes in others:
            with suppress(InputError):  # its classes do not fit the names
                rivals.append(self._contestant(present.values | changes))
        leader, is_clear = present, False
        for count in sorted({min(look, len(self.samples)) for look in _LOOKS}) if rivals else ():
            self.score_up_to([present, *rivals], count)
            self._images_seen = max(self._images_seen, count)
            scores = {x: x.score.first(count) for x in (present, *rivals)}
            leader = max(scores, key=lambda x: scores[x].ap)
            best, usual = scores[leader], scores[present]
            if not best.finds_objects:
                leader, is_clear = present, False
                if count >= _GIVE_UP_AFTER:
                    break
                continue
            rivals = [x for x in rivals if not _is_beaten(scores[x], best, usual)]
            is_clear = best.clearly_beats(usual, least_gain)
            is_sure = is_clear and (best.crushes(usual) or best.lead_over(usual) > _BEYOND_DOUBT)
            may_yet_win = best.ap > (1 + least_gain) * usual.ap and not is_clear
            if not rivals or (rivals == [leader] and is_sure and count >= _ENOUGH_TO_KEEP):
                break
            if count >= _USUAL_MOST and not may_yet_win:
                break
        if not self._is_open(kind) or leader is present:
            return self._unless_in_doubt(leader if is_clear else present, rivals, kind)
        # With no usual reading to keep, the better one is taken.
        is_better = best.ap > (1 + min(least_gain, _LEAST_GAINS["encoding"])) * usual.ap
        return self._unless_in_doubt(leader if is_better else present, [present, *rivals], kind)

    def _is_open(self, kind: str) -> bool:
        keys = set(self._asked.open_keys)
        return bool(
            {"colours": keys & {COLOURS}, "resizing": keys & {RESIZE}}.get(
                kind, keys - {COLOURS, RESIZE}
            )
        )

    def _unless_in_doubt(
        self, winner: Contestant, others: list[Contestant], kind: str
    ) -> Contestant:
        """Refuses where no usual reading decides, and too few images leave two that differ."""
        if len(self.samples) >= _ENOUGH_TO_CHOOSE or not (
            self._is_open(kind) and winner.score.finds_objects
        ):
            return winner
        for other in others:
            ours, theirs = (x.score.first(len(other.score.losses)) for x in (winner, other))
            differs = abs(ours.ap - theirs.ap) > _LEAST_GAINS[kind] * ours.ap
            if differs and not ours.clearly_beats(theirs, 0):
                values = winner.model.reading_values
                keys = [k for k, x in other.model.reading_values.items() if x != values[k]]
                raise InputError(
                    f"{counted(len(self.samples), 'labelled image')} cannot tell the "
                    f"{' and '.join(keys) or 'decode.class_offset'} of {self._asked.file.path}. "
                    f"Give at least {_ENOUGH_TO_CHOOSE}, or set that yourself."
                )
        return winner

    def score_up_to(self, contestants: list[Contestant], count: int) -> None:
        """Brings each up to this many images. Those that are fed alike share the network's run."""
        for index, sample in enumerate(self.samples[:count]):
            if not (waiting := [x for x in contestants if len(x.score.losses) == index]):
                continue
            image = sample.read()
            for how in dict.fromkeys(x.model.preprocessor.preprocessing for x in waiting):
                alike = [x for x in waiting if x.model.preprocessor.preprocessing == how]
                batch = make_batch([image], [index], alike[0].model.preprocessor)
                with self._detector.running(1):
                    outputs = self._detector.runtime(batch.images)
                for x in alike:
                    found = None
                    with suppress(InputError):
                        (found,) = x.decoder(outputs, batch.placements)
                    x.score.add(sample, found, x.categories)


def _is_beaten(rival: ReadingScore, leader: ReadingScore, present: ReadingScore) -> bool:
    """Tells that a rival has no real chance left. The more images, the less it may lag."""
    count = len(rival.losses)
    if rival.losses == present.losses and count >= _ENOUGH_TO_KEEP:  # it makes no difference
        return True
    lag = 0 if count >= _ENOUGH_TO_CHOOSE else 1 if count >= _ENOUGH_TO_KEEP else float("inf")
    return leader.ap > 2 * rival.ap or (leader.lead_over(rival) > lag and leader.ap >= rival.ap)
