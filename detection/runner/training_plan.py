"""Everything that a training needs, made ready and checked before its first step."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from detection.builder import training as builder
from detection.builder.memory import require_training_memory
from detection.builder.network import blank_network, build_skeleton, count_parameters
from detection.builder.parts import model_info
from detection.builder.setup import Setup
from detection.builder.training_data import TrainingData, build_training_data, classes_to_learn
from detection.builder.training_setup import as_first_stored
from detection.builder.training_start import Start, starting_network, with_classes
from detection.config.merging import Settings
from detection.config.options import DESCRIBING_KEYS, STAGE_TABLE_KEYS
from detection.data.dataset import Dataset
from detection.detector import Detector
from detection.distributed import world
from detection.errors import InputError, counted, listing, notify
from detection.evaluation.caps import fitted_caps
from detection.runner.dense_scenes import fitted_options, with_limit_of
from detection.runner.fingerprint import Effect, Fingerprint, dataset_digest
from detection.runner.job import Job, options_of
from detection.runner.scoring import Scoring, plan_scoring
from detection.runs.record import ModelRecord
from detection.runtimes.protocol import describe_precision
from detection.structures import as_size
from detection.training.anchors import checked_anchors
from detection.training.batches import Batching
from detection.training.examples import Examples
from detection.training.history import History
from detection.training.learner import Learner
from detection.training.loop import Schedule
from detection.training.progress import Tally
from detection.training.saving import LAST, TrainState, read_last

_SETTLING_IMAGES = 8
_FIXED = {"training.optimizer", "training.class_names", *DESCRIBING_KEYS, *STAGE_TABLE_KEYS}
# Checkpoints store these labels, so they must never change.
_STEPS, _VALIDATION = "the steps per epoch", "the validation images"
_SCORING = (_VALIDATION, "model.image_size", "inference.", "eval.max_detections")


@dataclass(frozen=True)
class Plan:
    """A training before its first step, or before the next one if it is resumed."""

    target: Setup  # the model that is trained
    validation: Setup
    stored_settings: Settings  # they repeat the training
    start: Start
    data: TrainingData
    examples: Examples
    course: Schedule
    learner: Learner
    position: TrainState
    scoring: Scoring

    def job_for(self, detector: Detector) -> Job:
        """The job that validates a detector with some epoch's weights."""
        model = ModelRecord.of(replace(detector.model, summarize=None))
        dataset = self.data.validation
        options = fitted_options(options_of(self.validation), dataset)
        # The network has learnt the dataset's own classes, however badly.
        options = replace(options, settings=options.settings | {"eval.check_classes": False})
        return Job(options, model, dataset, self.scoring, with_limit_of(options, detector))


def plan_training(start: Setup, resumed: Path | None, download: bool) -> Plan:
    """Reads the data, and builds the network and its optimiser, from `resumed` if given."""
    last = resumed / LAST if resumed and (resumed / LAST).is_file() else None
    builder.check_training(start)
    schedule = builder.build_course(start.config)
    largest = max(schedule.image_sizes, key=math.prod)
    untrained = model_info(replace(start, checkpoint=None))
    require_training_memory(untrained, largest, schedule.batching.micro_batch_size)
    data = build_training_data(start.config, download, is_resumed=last is not None)
    start = start.with_settings(data.settings)

    names = (
        start.settings["model.class_names"]
        if last
        else classes_to_learn(start.config, data.training)
    )
    target = with_classes(start, len(names) or start.settings["model.n_classes"], names)
    examples = builder.build_examples(target, data.training, schedule)
    if last:
        state, earlier = read_last(last)
        target = replace(target, name=earlier.name)
        begin = Start(blank_network(target), f"from {last}")
    else:
        target = _with_checked_anchors(target, examples)
        begin = starting_network(start, target, lambda: _some_images(examples, schedule))
    validation = builder.for_validation(target)
    model = replace(model_info(replace(validation, checkpoint=None)), is_trained=True)
    scoring = plan_scoring(options_of(validation), model, data.validation)

    train_state = TrainState(_fingerprint(target, data, schedule, examples), target.name)
    shared = {key: value for key, value in train_state.facts.items() if key != "system.device"}
    if len(world().everyone) > 1:  # on a resume, this also finds a stale copy of the folder
        weights = start.checkpoint and start.checkpoint.sha256
        world().everyone.require_agreement(shared | {"the weights": weights})
    learner = builder.build_learner(target.config, begin.network, schedule, len(examples))
    stored = start.settings
    if last:
        train_state = _resumed(earlier, train_state.facts, last.parent)
        learner.restore(state)
        stored = as_first_stored(start.settings, last.parent)
    if len(train_state.history.epochs) < schedule.epochs:
        examples.keep_in_memory(start.settings["training.cache_mb"])
    return Plan(
        target, validation, stored, begin, data, examples, schedule, learner, train_state, scoring
    )


def _with_checked_anchors(setup: Setup, examples: Examples) -> Setup:
    settings = setup.settings
    anchors = checked_anchors(
        examples.box_sizes(as_size(settings["model.image_size"])),
        build_skeleton(setup).heads,
        settings["training.anchor_threshold"],
        settings["training.auto_anchors"],
        settings["system.seed"],
    )
    return with_classes(setup, settings["model.n_classes"], settings["model.class_names"], anchors)


def _some_images(examples: Examples, schedule: Schedule) -> torch.Tensor:
    few = replace(schedule, batching=Batching(_SETTLING_IMAGES))
    batch = next(few.epoch(0, examples).load(0, workers=0))[0]
    return batch.images.permute(0, 3, 1, 2) / 255


def _fingerprint(
    setup: Setup, data: TrainingData, schedule: Schedule, examples: Examples
) -> dict[str, Any]:
    caps = fitted_caps(setup.settings, data.validation)
    settings = Fingerprint.of_settings(setup.settings | caps)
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


def describe_plan(plan: Plan) -> dict[str, str]:
    """Describes the training in a few labelled lines."""
    settings, learner, batching = plan.target.settings, plan.learner, plan.course.batching
    parameters = count_parameters(build_skeleton(plan.target)) / 1e6
    factors = {"accumulation steps": batching.accumulation, "replicas": batching.replicas}
    split = f"batch size {batching.micro_batch_size}"
    split += "".join(f" x {count} {name}" for name, count in factors.items() if count > 1)
    stages, threads = len(world().pipeline), torch.get_num_threads()
    runtime = [
        "compiled" if settings["system.runtime"] == "compile" else "eager",
        *([f"{stages} stages"] if stages > 1 else []),
        describe_precision(builder.training_precision(plan.target.config, learner.device)),
        str(learner.device),
        counted(threads, "thread"),
    ]
    return {
        "Model": f"{plan.target.name}, {parameters:.2f} M parameters, {plan.start.origin}",
        "Classes": listing(plan.target.captions),
        "Train": _described(plan.data.training),
        "Validate": _described(plan.data.validation),
        "Steps": (
            f"{learner.recipe.total_steps:,}, each on {counted(batching.images_per_step, 'image')} "
            f"({split}); {settings['training.optimizer']} with learning rate "
            f"{learner.recipe.initial_lr:g}"
        ),
        "Runtime": ", ".join(runtime),
    }


def _described(dataset: Dataset) -> str:
    source = "generated scenes" if dataset.format == "generated" else dataset.source
    split = f", split {dataset.split}" if dataset.split else ""
    return f"{counted(len(dataset.samples), 'image')} of {source}{split}"
