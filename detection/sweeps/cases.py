"""A sweep's cases: what each is called, where it is kept, and which of them share an accuracy."""

import contextlib
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from detection._version import __version__
from detection.builder.parts import calibration_of, model_info
from detection.builder.setup import Setup, resolve_setup
from detection.config.merging import Settings
from detection.config.reading import paths_in
from detection.data.dataset import Dataset
from detection.errors import InputError, notify
from detection.machine import processor_name, usable_cores
from detection.runner.fingerprint import Effect, Fingerprint
from detection.runner.job import load_dataset, options_of
from detection.sweeps.sweep_file import CONFIG, SweepFile

# Every case is timed with care, and scored if it can be.
_DEFAULTS = {"model.mode": "test_inference", "benchmark.accuracy": True}
# Cases that differ only in these find the same objects, up to rounding.
_SPEED = Effect.BATCHING | Effect.THREADS | Effect.WORKERS | Effect.TIMING
_WORDS = {
    "model.image_size": "size", "model.micro_batch_size": "batch", "system.runtime": "",
    "model.precision": "", "model.weights": "", "inference.resize": "", "dataset.path": "",
    "benchmark.scenario": "", CONFIG: "",
}  # fmt: skip


@dataclass(frozen=True)
class Case:
    label: str
    varied: dict[str, str]  # as text
    config: str | None
    overrides: Settings
    name: str = ""  # of its folder. It changes with anything that could change a figure
    accuracy_key: str = ""  # the same for cases whose detections cannot differ
    fault: str | None = None  # why it cannot even start
    fingerprint: dict[str, Any] | None = None  # its entries when the sweep began


def plan_cases(sweep: SweepFile, flags: Settings, download: bool) -> list[Case]:
    """`flags` overrule the file. Cases that they make equal are run once."""
    if fixed := sorted({key for case in sweep.cases for key in case} & flags.keys()):
        notify(f"Your flags overrule the sweep's values of {', '.join(fixed)}.")
    own = [{key: value for key, value in case.items() if key not in flags} for case in sweep.cases]
    own = list({repr(sorted(case.items())): case for case in own}.values())
    planner = _Planner(download)
    return [
        planner.plan(label, case, _DEFAULTS | sweep.common | case | flags)
        for label, case in zip(_labels(own), own, strict=True)
    ]


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ("x" if all(isinstance(each, int) for each in value) else ", ").join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _labels(cases: Sequence[Settings]) -> list[str]:
    def label(case: Settings, whole_paths: bool) -> str:
        files = set() if whole_paths else {CONFIG, *(key for key, _ in paths_in(case))}
        words = {key: Path(x).stem if key in files else _text(x) for key, x in case.items()}
        parts = [
            f"{_WORDS.get(key, key.rpartition('.')[2])} {x}".strip() for key, x in words.items()
        ]
        return ", ".join(dict.fromkeys(parts)) or "as given"

    uses = Counter(label(case, False) for case in cases)
    return [label(case, uses[label(case, False)] > 1) for case in cases]


@dataclass
class _Planner:
    """Reads each weights file and each dataset once, however many cases share it."""

    download: bool
    weights: dict[Path, str] = field(default_factory=dict)
    datasets: dict[str, Dataset] = field(default_factory=dict)
    calibrations: dict[str, Any] = field(default_factory=dict)

    def plan(self, label: str, varied: Settings, settings: Settings) -> Case:
        config, texts = settings.pop(CONFIG, None), {key: _text(x) for key, x in varied.items()}
        try:
            setup = resolve_setup(config, settings, f"In the case {label}", download=self.download)
            fingerprint = self._fingerprint(setup)
        except InputError as error:
            return Case(label, texts, config, settings, fault=str(error))
        slug = re.sub(r"[^a-z0-9.]+", "-", label.lower()).strip("-.")[:60] or "case"
        machine = {"machine": [processor_name(), usable_cores(), __version__]}
        name = f"{slug}-{Fingerprint(fingerprint.entries | machine).digest()[:8]}"
        accuracy_key = fingerprint.only(~_SPEED).digest()
        return Case(label, texts, config, settings, name, accuracy_key, None, fingerprint.entries)

    def _fingerprint(self, setup: Setup) -> Fingerprint:
        model, options = model_info(replace(setup, checkpoint=None)), options_of(setup)
        if checkpoint := setup.checkpoint:
            if checkpoint.path not in self.weights:
                self.weights[checkpoint.path] = checkpoint.sha256
            model = replace(model, weights_sha256=self.weights[checkpoint.path])
        data = _values(setup, "dataset.", "system.seed") + repr(
            (model.captions, options.images_needed)
        )
        if data not in self.datasets:
            self.datasets[data] = load_dataset(options, model, self.download)
        return Fingerprint.of(
            options.settings, model, self.datasets[data], self._calibration(setup)
        )

    def _calibration(self, setup: Setup) -> Any:
        key = _values(setup, "int8.", "model.", "inference.resize", "dataset.", "system.seed")
        if key not in self.calibrations:
            self.calibrations[key] = None
            with contextlib.suppress(InputError):  # the case will fail with it, and keep the reason
                self.calibrations[key] = calibration_of(setup)
        return self.calibrations[key]


def _values(setup: Setup, *prefixes: str) -> str:
    return repr([value for key, value in setup.settings.items() if key.startswith(prefixes)])
