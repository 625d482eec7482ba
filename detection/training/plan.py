"""Everything that a training needs, made ready and checked before its first step."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from detection.config.keys import DESCRIBING_KEYS, STAGE_TABLE_KEYS
from detection.config.merging import ConfigValues
from detection.data.dataset import Dataset
from detection.detector import Detector
from detection.evaluation.caps import fitted_caps
from detection.jobs.fingerprint import Effect, Fingerprint, dataset_digest
from detection.jobs.job import Job
from detection.jobs.scoring import Scoring, plan_scoring
from detection.models.yolov4.model import YoloV4Model, count_parameters
from detection.results.history import History
from detection.results.record import ModelRecord
from detection.runtimes.choice import own_device
from detection.runtimes.memory import require_training_memory
from detection.runtimes.protocol import describe_precision
from detection.runtimes.torch_network import torch_device
from detection.training import parts
from detection.training.anchors import checked_anchors
from detection.training.batches import Batching
from detection.training.data import TrainingData, build_training_data, classes_to_learn
from detection.training.examples import Examples
from detection.training.learner import Learner
from detection.training.loop import Schedule
from detection.training.progress import Tally
from detection.training.saving import LAST, TrainState, read_last
from detection.training.start import Start, as_first_stored, starting_network, with_classes
from detection.utils.distributed import world
from detection.utils.errors import InputError, counted, listing, notify

_SETTLING_IMAGES = 8
_FIXED = {"training.optimizer", "training.class_names", *DESCRIBING_KEYS, *STAGE_TABLE_KEYS}
# Checkpoints store these labels, so they must never change.
_STEPS, _VALIDATION = "the steps per epoch", "the validation images"
_SCORING = (_VALIDATION, "model.image_size", "inference.", "eval.max_detections")


@dataclass(frozen=True)
class TrainingPlan:
    """A training before its first step, or before the next one if it is resumed."""

    target: YoloV4Model  # the model that is trained
    validation: YoloV4Model
    stored_settings: ConfigValues  # they repeat the training
    start: Start
    data: TrainingData
    examples: Examples
    schedule: Schedule
    learner: Learner
    position: TrainState
    scoring: Scoring

    def job_for(self, weights: Mapping[str, Tensor]) -> Job:
        """Returns the job that validates some epoch's weights."""
        model = replace(self.validation, checkpoint=None, tensors=weights)
        detector = Detector(model.with_settings({"model.fuse_batch_norm": True}))
        record = ModelRecord.of(replace(detector.model, summarize=None), model.settings)
        # The network has learnt the dataset's own classes, however badly.
        settings = model.settings.changed({"eval.check_classes": False})
        return Job(settings, record, self.data.validation, self.scoring, detector).fitted()


def plan_training(start: YoloV4Model, resumed: Path | None, download: bool) -> TrainingPlan:
    """Reads the data, and builds the network and its optimiser, from `resumed` if given."""
    last = resumed / LAST if resumed and (resumed / LAST).is_file() else None
    parts.check_training(start)
    schedule = parts.build_schedule(start.settings)
    largest = max(schedule.image_sizes, key=math.prod)
    if torch_device(own_device(start.settings.system.device)).type == "cpu":
        batch_size = schedule.batching.micro_batch_size
        require_training_memory(start.layers(largest), start.settings, largest, batch_size)
    data = build_training_data(start.settings, download, is_resumed=last is not None)
    start = start.with_settings(data.settings)

    names = (
        start.settings.model.class_names
        if last
        else classes_to_learn(start.settings, data.training)
    )
    target = with_classes(start, len(names) or start.settings.model.n_classes, names)
    examples = parts.build_examples(target, data.training, schedule)
    if last:
        state, earlier = read_last(last)
        target = replace(target, name=earlier.name)
        begin = Start(target.blank_network(), f"from {last}")
    else:
        target = _with_checked_anchors(target, examples)
        begin = starting_network(start, target, lambda: _some_images(examples, schedule))
    validation = parts.for_validation(target)
    info = replace(validation, checkpoint=None, tensors={}).info
    scoring = plan_scoring(validation.settings, info, data.validation)

    train_state = TrainState(_fingerprint(target, data, schedule, examples), target.name)
    shared = {key: value for key, value in train_state.facts.items() if key != "system.device"}
    if len(world().everyone) > 1:  # on a resume, this also finds a stale copy of the folder
        weights = start.checkpoint and start.checkpoint.sha256
        world().everyone.require_agreement(shared | {"the weights": weights})
    learner = parts.build_learner(target.settings, begin.network, schedule, len(examples))
    stored = start.settings.as_dict()
    if last:
        train_state = _resumed(earlier, train_state.facts, last.parent)
        learner.restore(state)
        stored = as_first_stored(stored, last.parent)
    if len(train_state.history.epochs) < schedule.epochs:
        examples.keep_in_memory(start.settings.training.cache_mb)
    return TrainingPlan(
        target, validation, stored, begin, data, examples, schedule, learner, train_state, scoring
    )


def _with_checked_anchors(model: YoloV4Model, examples: Examples) -> YoloV4Model:
    settings = model.settings
    anchors = checked_anchors(
        examples.box_sizes(settings.model.input_size),
        model.skeleton.heads,
        settings.training.anchor_threshold,
        settings.training.auto_anchors,
        settings.system.seed,
    )
    return with_classes(model, settings.model.n_classes, settings.model.class_names, anchors)


def _some_images(examples: Examples, schedule: Schedule) -> torch.Tensor:
    few = replace(schedule, batching=Batching(_SETTLING_IMAGES))
    batch = next(few.epoch(0, examples).load(0, workers=0))[0]
    return batch.images.permute(0, 3, 1, 2) / 255


def _fingerprint(
    model: YoloV4Model, data: TrainingData, schedule: Schedule, examples: Examples
) -> dict[str, Any]:
    caps = fitted_caps(model.settings, data.validation)
    settings = Fingerprint.of_settings(model.settings.changed(caps))
    return settings.only(~(Effect.TIMING | Effect.WORKERS | Effect.PLOTS)).entries | {
        "the training images": dataset_digest(data.training),
        _VALIDATION: dataset_digest(data.validation),
        "the number of replicas": schedule.batching.replicas,
        _STEPS: schedule.batching.steps_for(len(examples)),
    }


def _resumed(earlier: TrainState, now: dict[str, Any], folder: Path) -> TrainState:
    changes = Fingerprint(now).changes_since(earlier.facts)
    if fixed := [changes[key] for key in changes if key in _FIXED]:
        raise InputError(
            f"{folder} cannot be resumed, because {listing(fixed, 4)}. Undo the changes, or start "
            f"a new training from --weights {folder / LAST}."
        )
    if (done := len(earlier.history.epochs)) > now["training.epochs"]:
        raise InputError(
            f"{folder} has already trained for {counted(done, 'epoch')}. Use --epochs {done} or "
            "more."
        )
    if done == now["training.epochs"]:
        notify(
            f"Training has already finished its {counted(done, 'epoch')}. To train for longer, "
            "raise --epochs."
        )
    if changes:
        notify(f"Settings differ from before: {'; '.join(changes.values())}.")
    train_state = replace(earlier, facts=now)
    if _STEPS in changes:  # its steps no longer mean the same images
        train_state.tally = Tally()
    if any(key.startswith(_SCORING) for key in changes):  # old and new scores cannot be compared
        unscored = [replace(record, ap=None, ap50=None) for record in train_state.history.epochs]
        train_state.history = History(epochs=unscored)
    return train_state


def describe_plan(plan: TrainingPlan) -> dict[str, str]:
    """Describes the training in a few labelled lines."""
    settings, learner, batching = plan.target.settings, plan.learner, plan.schedule.batching
    parameters = count_parameters(plan.target.skeleton) / 1e6
    factors = {"accumulation steps": batching.accumulation, "replicas": batching.replicas}
    split = f"batch size {batching.micro_batch_size}"
    split += "".join(f" x {count} {name}" for name, count in factors.items() if count > 1)
    stages, threads = len(world().pipeline), torch.get_num_threads()
    runtime = [
        "compiled" if settings.system.runtime == "compile" else "eager",
        *([f"{stages} stages"] if stages > 1 else []),
        describe_precision(parts.training_precision(plan.target.settings, learner.device)),
        str(learner.device),
        counted(threads, "thread"),
    ]
    return {
        "Model": f"{plan.target.name}, {parameters:.2f} M parameters, {plan.start.origin}",
        "Classes": listing(plan.target.settings.model.captions),
        "Train": _described(plan.data.training),
        "Validate": _described(plan.data.validation),
        "Steps": (
            f"{learner.recipe.total_steps:,}, each on {counted(batching.images_per_step, 'image')} "
            f"({split}); {settings.training.optimizer} with learning rate "
            f"{learner.recipe.initial_lr:g}"
        ),
        "Runtime": ", ".join(runtime),
    }


def _described(dataset: Dataset) -> str:
    source = "generated scenes" if dataset.format == "generated" else dataset.source
    split = f", split {dataset.split}" if dataset.split else ""
    return f"{counted(len(dataset.samples), 'image')} of {source}{split}"
