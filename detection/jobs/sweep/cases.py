"""A sweep's cases: what each is called, where it is kept, and which of them share an accuracy."""

import contextlib
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from detection._version import __version__
from detection.config.idle import Usage, refuse_idle
from detection.config.keywords import Typed
from detection.config.merging import ConfigValues
from detection.config.reading import paths_in
from detection.data.dataset import Dataset
from detection.jobs.fingerprint import Effect, Fingerprint
from detection.jobs.job import Subject
from detection.jobs.sweep.file import CORRUPTION, SweepFile
from detection.jobs.sweep.models import MODEL, with_model_opened
from detection.models.model import Model
from detection.models.naming import CONFIG, is_of_library
from detection.models.opening import open_model
from detection.runtimes.choice import runtimes_for
from detection.utils.errors import InputError, collected_notices, notify, without_credentials
from detection.utils.machine import processor_name, usable_cores

LABEL = "report.label"
# Every case is timed with care, and scored if it can be.
_DEFAULTS = {"model.mode": "test_inference", "benchmark.accuracy": True}
# Cases that differ only in these find the same objects, up to rounding.
_SPEED = Effect.BATCHING | Effect.THREADS | Effect.WORKERS | Effect.TIMING
_WORDS = {
    "model.image_size": "size", "model.micro_batch_size": "batch", "system.runtime": "",
    "model.precision": "", "model.weights": "", "inference.resize": "", "dataset.path": "",
    "benchmark.scenario": "", "model.source": "", "tiles.size": "tile",
    CORRUPTION: "", MODEL: "", CONFIG: "",
}  # fmt: skip


@dataclass(frozen=True)
class Case:
    label: str
    varied: dict[str, str]  # as text
    config: str | None
    overrides: ConfigValues
    name: str = ""  # of its folder. It changes with anything that could change a figure
    accuracy_key: str = ""  # the same for cases whose detections cannot differ
    fault: str | None = None  # why it cannot even start
    fingerprint: dict[str, Any] | None = None  # its entries when the sweep began
    notices: Sequence[str] = ()  # that were given while it was planned


def plan_cases(
    sweep: SweepFile, flags: ConfigValues, typed: Mapping[str, Typed], download: bool
) -> list[Case]:
    """Plans each case. `flags` overrule the file, and cases that they make equal are run once.

    A case that is listed twice is run twice, which shows how far timings differ by chance.
    """
    if fixed := sorted({key for case in sweep.cases for key in case} & flags.keys()):
        notify(f"Your flags override the sweep's values of {', '.join(fixed)}.")
    repeats = _occurrences([repr(sorted(case.items())) for case in sweep.cases])
    left = [{key: value for key, value in case.items() if key not in flags} for case in sweep.cases]
    distinct = list(
        {(repr(sorted(x.items())), n): x for x, n in zip(left, repeats, strict=True)}.values()
    )
    planner = Planner(download, typed, sweep.offered)
    planned = (
        planner.plan(label, case, sweep.common, flags)
        for label, case in zip(labels_of(distinct), distinct, strict=True)
    )
    cases = [case for case in planned if case]
    if len(planner.usages) == len(cases):  # a flag may be meant for a case that cannot start
        refuse_idle(*planner.usages)
    return [
        replace(case, name=f"{case.name}-{number}") if number > 1 else case
        for case, number in zip(cases, _occurrences([case.name for case in cases]), strict=True)
    ]


def _occurrences(items: Sequence[str]) -> list[int]:
    """Numbers each item among those that equal it, from 1."""
    counters: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))
    return [next(counters[item]) for item in items]


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ("x" if all(isinstance(item, int) for item in value) else ", ").join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else without_credentials(str(value))


def _label(case: ConfigValues, depth: int = 0) -> str:
    """Shows the stem of each path, or with a `depth` that many of its last parts."""
    files = {CONFIG, *(key for key, _ in paths_in(case))}
    files |= set() if is_of_library(case.get(MODEL, "")) else {MODEL}

    def shown(path: Path) -> str:
        return str(Path(*path.parts[-depth:])) if depth else path.stem

    words = {key: shown(Path(x)) if key in files else _text(x) for key, x in case.items()}
    if name := words.pop(LABEL, ""):  # a matrix may make several cases of it
        words = {MODEL: name} | {k: x for k, x in words.items() if depth and k not in files}
    parts = [f"{_WORDS.get(key, key.rpartition('.')[2])} {x}".strip() for key, x in words.items()]
    return ", ".join(dict.fromkeys(filter(None, parts))) or "as given"


def labels_of(cases: Sequence[ConfigValues]) -> list[str]:
    """Each shows as much of its paths as tells it from the others."""
    labels = [_label(case) for case in cases]
    deepest = max(len(Path(str(x)).parts) for case in cases for x in ("", *case.values()))
    for depth in range(1, deepest + 1):
        pairs = list(zip(cases, labels, strict=True))
        uses = Counter(label for _, label in {(repr(case), label) for case, label in pairs})
        labels = [_label(case, depth) if uses[label] > 1 else label for case, label in pairs]
    numbered = zip(labels, _occurrences(labels), strict=True)
    return [label if number == 1 else f"{label} ({number})" for label, number in numbered]


@dataclass
class Planner:
    """Reads each dataset once, however many cases share it."""

    download: bool
    typed: Mapping[str, Typed]
    offered: frozenset[str] = frozenset()
    usages: list[Usage] = field(default_factory=list)
    datasets: dict[str, Dataset] = field(default_factory=dict)
    calibrations: dict[str, Any] = field(default_factory=dict)

    def open(
        self, label: str, varied: ConfigValues, common: ConfigValues, flags: ConfigValues
    ) -> tuple[Model, str | None, ConfigValues]:
        """Opens a case's model. Also returns the config and the overrides that open it again."""
        settings: ConfigValues = _DEFAULTS | common | varied | flags
        settings = with_model_opened(settings, has_own_config=CONFIG in varied | flags)
        config, origin = settings.pop(CONFIG, None), f"In the case {label}"
        return open_model(config, settings, origin, download=self.download), config, settings

    def subject(self, model: Model) -> Subject:
        """Returns the model in the reading that its dataset bears out."""
        subject = Subject.of_model(model)
        return subject.read_on(self.dataset(subject))

    def plan(
        self, label: str, varied: ConfigValues, common: ConfigValues, flags: ConfigValues
    ) -> Case | None:
        """Returns None for one of the installed runtimes that is not for this kind of model."""
        settings = common | varied | flags
        texts = {key: _text(x) for key, x in varied.items() if key != LABEL}
        try:
            with collected_notices() as notices:
                model, config, settings = self.open(label, varied, common, flags)
                runtime = varied.get("system.runtime")
                if runtime in self.offered and runtime not in runtimes_for(model):
                    return None
                self.usages.append(model.usage("sweep", self.typed))
                subject = self.subject(model)
                fingerprint = subject.fingerprint(self.dataset(subject), self._calibration(subject))
        except InputError as error:
            return Case(label, texts, None, settings, fault=without_credentials(str(error)))
        # Not the label, which grows when a model of the same stem joins the sweep.
        slug = (
            re.sub(r"[^a-z0-9.]+", "-", _label(varied | {LABEL: ""}).lower()).strip("-.")[:60]
            or "case"
        )
        machine = {"machine": [processor_name(), usable_cores(), __version__]}
        name = f"{slug}-{Fingerprint(fingerprint.entries | machine).digest()[:8]}"
        accuracy_key, entries = fingerprint.only(~_SPEED).digest(), fingerprint.entries
        return Case(label, texts, config, settings, name, accuracy_key, None, entries, notices)

    def dataset(self, subject: Subject) -> Dataset:
        data = _values(subject, "dataset.", "system.seed") + repr(
            (subject.info.captions, subject.max_images)
        )
        if data not in self.datasets:
            self.datasets[data] = subject.read_dataset(self.download)
        return self.datasets[data]

    def _calibration(self, subject: Subject) -> Any:
        key = _values(
            subject, "int8.", "model.", "preprocess.", "inference.resize", "dataset.", "system.seed"
        )
        if key not in self.calibrations:
            self.calibrations[key] = None
            with contextlib.suppress(InputError):  # the case will fail with it, and keep the reason
                self.calibrations[key] = subject.source.calibration
        return self.calibrations[key]


def _values(subject: Subject, *prefixes: str) -> str:
    return repr(
        [value for key, value in subject.settings.as_dict().items() if key.startswith(prefixes)]
    )
