"""What makes two jobs the same: their settings, and the content of their files.

Resuming, sweeps and training all use this one table. Its labels are stored in journals, records
and checkpoints, so they must never change.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Flag, auto
from typing import TYPE_CHECKING, Any

from detection.config.keys import OPTIONS
from detection.config.settings import Settings
from detection.data.dataset import Dataset
from detection.evaluation.caps import STANDARD_CAPS, fitted_caps
from detection.models.model import ModelInfo

if TYPE_CHECKING:  # it is slow to import
    from detection.models.calibration import Calibration


class Effect(Flag):
    """What an entry of a fingerprint can change."""

    DETECTIONS = auto()
    IMAGES = auto()  # apart, since a journal compares them one by one
    RUNTIME = auto()  # what is asked for, where `auto` may stand for the same thing
    BATCHING = auto()  # the times, and the detections by rounding at most
    THREADS = auto()  # likewise, and what is asked for
    WORKERS = auto()  # only what competes for the cores
    SCORING = auto()
    TIMING = auto()
    PLOTS = auto()
    TRAINING = auto()


# All that a finished run's figures depend on.
FIGURES = ~(Effect.WORKERS | Effect.PLOTS | Effect.TRAINING)

_LONGEST_VALUE = 32  # that a message quotes
WEIGHTS, CFG, CALIBRATION = "the weights' SHA-256", "the cfg's SHA-256", "the calibration"
ANNOTATIONS, IMAGES = "the annotations' SHA-256", "the images' SHA-256"
SLICES = "the slices' SHA-256"

# By label, or by the start of a config key. The longest match counts.
_EFFECTS: dict[Effect | None, tuple[str, ...]] = {
    Effect.DETECTIONS: (
        WEIGHTS, CFG, CALIBRATION, ANNOTATIONS,
        "schema", "model.", "preprocess.", "decode.", "inference.", "tiles.", "int8.",
        "dataset.limit", "dataset.corruption", "system.seed",
    ),
    Effect.IMAGES: (IMAGES,),
    Effect.RUNTIME: ("system.", "model.precision", "model.pipeline_splits"),
    Effect.BATCHING: ("model.micro_batch_size", "system.hint"),
    Effect.THREADS: ("system.threads",),
    Effect.WORKERS: ("system.num_workers",),
    Effect.SCORING: (SLICES, "eval.", "dataset.class_map", "dataset.skip_bad"),
    Effect.TIMING: ("benchmark.",),
    Effect.PLOTS: ("inference.plot_",),
    Effect.TRAINING: ("training.",),
    # These change no figure, or only say where a file is: files count by content, and may move.
    None: (
        "dataset.", "download.", "report.", "eval.verbose", "system.timeout_seconds",
        "system.memory_mb",
        "int8.calibration", "model.weights", "model.default_weights", "model.darknet_cfg",
        "model.source", "model.class_name_path", "model.overruling_keys",
        "training.data", "training.split", "training.cache_mb", "training.save_steps",
    ),
}  # fmt: skip
_BY_PREFIX = {prefix: effect for effect, prefixes in _EFFECTS.items() for prefix in prefixes}


def effect_of(label: str) -> Effect | None:
    """Looks up what an entry can change. A key that the table does not cover is a bug."""
    return _BY_PREFIX[max(filter(label.startswith, _BY_PREFIX), key=len)]


@dataclass(frozen=True)
class Fingerprint:
    """Values by label, as JSON would give them back."""

    entries: dict[str, Any]

    @classmethod
    def of_settings(cls, settings: Settings) -> "Fingerprint":
        values = settings.as_dict()
        values |= {key: cap for key, cap in STANDARD_CAPS.items() if values[key] == "auto"}
        return cls(as_json({key: value for key, value in values.items() if effect_of(key)}))

    @classmethod
    def of_model(cls, settings: Settings, model: ModelInfo) -> "Fingerprint":
        """Fingerprints as much of a job as does not depend on any dataset."""
        entries = {
            k: x for k, x in cls.of_settings(settings).entries.items() if k not in STANDARD_CAPS
        }
        return cls(entries | {WEIGHTS: model.weights_sha256, CFG: model.cfg_sha256}).only(
            ~Effect.TRAINING
        )

    @classmethod
    def of(
        cls,
        settings: Settings,
        model: ModelInfo,
        dataset: Dataset,
        calibration: "Calibration | None",
    ) -> "Fingerprint":
        """Fingerprints a job that measures a model on a dataset."""
        contents = {
            CALIBRATION: calibration and calibration.fingerprint,
            ANNOTATIONS: dataset.annotations_digest(),
            IMAGES: dataset.images_digest(),
        }
        if settings.dataset.slices:
            fields = ascii([sample.fields for sample in dataset.samples])
            contents[SLICES] = hashlib.sha256(fields.encode()).hexdigest()
        entries = cls.of_model(settings, model).entries | fitted_caps(settings, dataset)
        return cls(entries | as_json(contents))

    @classmethod
    def of_compact(cls, entries: Mapping[str, Any]) -> "Fingerprint":
        """Reads back what `compact` gave."""
        return cls(_defaults() | dict(entries))

    def compact(self) -> dict[str, Any]:
        """The entries without the keys that have their defaults, which no release changes."""
        defaults = _defaults()
        return {key: x for key, x in self.entries.items() if defaults.get(key, ...) != x}

    def only(self, effects: Effect) -> "Fingerprint":
        """Keeps the entries that have one of these effects."""
        kept = [
            label for label in self.entries if (effect := effect_of(label)) and effect in effects
        ]
        return Fingerprint({label: self.entries[label] for label in kept})

    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.compact(), sort_keys=True).encode()).hexdigest()

    def changes_since(self, earlier: Mapping[str, Any]) -> dict[str, str]:
        """Describes each entry that differs, by label. One that only one side has is skipped."""
        return {
            label: _describe_change(label, before, now)
            for label, before in earlier.items()
            if (now := self.entries.get(label, before)) != before
        }


def dataset_digest(dataset: Dataset) -> str:
    """A short entry for a dataset's labels and images together, as a training stores it."""
    contents = dataset.annotations_digest() + "".join(sample.digest for sample in dataset.samples)
    return f"{len(dataset.samples)} ({hashlib.sha256(contents.encode()).hexdigest()[:8]})"


def as_json(value: Any) -> Any:
    """Turns tuples into lists and keys into text, so that a value equals its stored copy."""
    return json.loads(json.dumps(value))


def _defaults() -> dict[str, Any]:
    return {key: option.default for key, option in OPTIONS.items()} | STANDARD_CAPS


def _describe_change(label: str, before: Any, now: Any) -> str:
    if max(len(str(before)), len(str(now))) > _LONGEST_VALUE:
        return f"{label} changed"
    return f"{label} was {before} and is {now}"
