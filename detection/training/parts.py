"""Making the parts of a training from its settings."""

from dataclasses import asdict, fields, replace
from typing import Any

import torch

from detection.config.merging import ConfigValues
from detection.config.settings import Settings
from detection.config.training_options import TrainingSettings
from detection.config.values import pairs_as_map
from detection.data.dataset import Dataset
from detection.evaluation.class_matching import match_classes
from detection.models.yolov4.model import YoloV4Model
from detection.models.yolov4.network import Network
from detection.models.yolov4.recomputation import named_modules, recompute_in_backward
from detection.models.yolov4.summary import summarize
from detection.processing.preprocessing import check_input_size
from detection.runtimes.choice import own_device
from detection.runtimes.pipeline_stage import NetworkStage
from detection.runtimes.torch_network import torch_device
from detection.structures import as_size
from detection.training.augmentation import Augmentation
from detection.training.backward import Backward, PipelinedBackward, WholeBackward
from detection.training.batches import Batching
from detection.training.examples import Examples
from detection.training.learner import Learner, freeze
from detection.training.loop import Schedule
from detection.training.loss import Loss
from detection.training.optimizing import Recipe
from detection.utils.distributed import world
from detection.utils.errors import InputError, listing, notify

_LEARNING_RATES = {"sgd": 0.01, "adamw": 0.001}


def _by_name(kind: Any, settings: TrainingSettings, **others: Any) -> Any:
    """Makes a dataclass whose fields are named as config keys are."""
    values = asdict(settings)
    return kind(**{x.name: values[x.name] for x in fields(kind) if x.name in values} | others)


def check_training(model: YoloV4Model) -> None:
    settings, wanted = model.settings, model.settings.training
    skeleton, precision = model.skeleton, settings.model.precision
    named_modules(skeleton, wanted.frozen, "training.frozen")
    for size in map(as_size, wanted.image_sizes):
        check_input_size(size, skeleton.coarsest_stride)
    smallest = min(map(as_size, wanted.image_sizes), default=settings.model.input_size)
    has_lone_values = any(
        "BatchNorm" in layer.kind and layer.shape[1:] == (1, 1)
        for layer in (summarize(skeleton, smallest) if wanted.micro_batch_size == 1 else ())
    )
    problems = {
        "A batch norm would see a single value per channel. Give --batch-size 2 or more.":
            has_lone_values and not wanted.frozen_norms,
        "Training runs on torch: give --runtime eager or compile, or leave it out.":
            settings.system.runtime not in ("auto", "eager", "compile"),
        f"Training cannot run in {precision}. Train first, then measure with --precision "
        f"{precision}.": precision in ("int8", "int16"),
        "training.hsv needs three numbers: hue, saturation and value.": len(wanted.hsv) != 3,
        "training.anchor_threshold must be above 1.": wanted.anchor_threshold <= 1,
        "training.momentum and training.scale must be below 1.":
            max(wanted.momentum, wanted.scale) >= 1,
        "A pipeline needs one fixed shape. Leave out training.image_sizes.":
            len(world().pipeline) > 1 and len(wanted.image_sizes) > 1,
        "A pipeline runs on the eager runtime. Leave out --runtime.":
            len(world().pipeline) > 1 and settings.system.runtime == "compile",
    }  # fmt: skip
    for message, is_so in problems.items():
        if is_so:
            raise InputError(message)


def build_schedule(settings: Settings) -> Schedule:
    wanted = settings.training
    return _by_name(
        Schedule,
        wanted,
        image_sizes=[as_size(size) for size in wanted.image_sizes] or [settings.model.input_size],
        augmentation=_by_name(Augmentation, wanted, hsv=tuple(wanted.hsv)),
        batching=Batching.among(
            world().replicas, wanted.micro_batch_size, wanted.gradient_accumulation
        ),
        workers=settings.system.num_workers,
        seed=settings.system.seed,
    )


def build_examples(model: YoloV4Model, dataset: Dataset, schedule: Schedule) -> Examples:
    wanted, class_map = model.settings.model, pairs_as_map(model.settings.dataset.class_map)
    match = match_classes(wanted.class_names or None, wanted.n_classes, dataset, class_map)
    largest = max(schedule.image_sizes, key=lambda size: size.width * size.height)
    resizer = replace(model.preprocessor, size=largest)
    labels = {category: label for label, category in match.categories.items()}
    seen = {labels.get(category) for category in dataset.used_categories}
    if unseen := [
        name for label, name in enumerate(model.settings.model.captions) if label not in seen
    ]:
        notify(
            f"The training data has no object of {len(unseen)} of the {wanted.n_classes} classes "
            f"({listing(unseen, 3)}). To choose the classes, set training.class_names or "
            "--class-name-path."
        )
    return Examples(dataset.samples, labels, resizer)


def training_precision(settings: Settings, device: torch.device) -> str:
    """Returns the precision to train in. FP16 becomes mixed, since weights are kept in FP32."""
    automatic = "mixed" if device.type == "cuda" else "single"
    return {"auto": automatic, "half": "mixed"}.get(
        settings.model.precision, settings.model.precision
    )


def build_learner(settings: Settings, network: Network, schedule: Schedule, images: int) -> Learner:
    wanted, batching = settings.training, schedule.batching
    device = torch_device(own_device(settings.system.device))
    precision = training_precision(settings, device)
    recompute_in_backward(network, settings.model.recomputation_ckpts)
    frozen = named_modules(network, wanted.frozen, "training.frozen")
    freeze(network, frozen, norms=wanted.frozen_norms)

    backward: Backward
    if len(world().pipeline) > 1:
        shape = batching.micro_batch_size, network.input_channels, *schedule.image_sizes[0][::-1]
        splits = settings.model.pipeline_splits
        stage = NetworkStage(network, splits, shape, world().pipeline, precision, device)
        backward = PipelinedBackward(stage, world(), batching.accumulation)
    else:
        is_compiled = settings.system.runtime == "compile"
        backward = WholeBackward(network, world().replicas, precision, device, is_compiled)

    steps = batching.steps_for(images)
    recipe = _by_name(
        Recipe,
        wanted,
        initial_lr=wanted.initial_lr or _LEARNING_RATES[wanted.optimizer],
        warmup_steps=round(min(wanted.warmup_epochs, wanted.epochs / 2) * steps),
        total_steps=wanted.epochs * steps,
        images_per_step=batching.images_per_step,
    )
    return Learner(
        network,
        backward,
        _by_name(Loss, wanted, heads=network.heads, most_mismatch=wanted.anchor_threshold),
        recipe,
        world(),
        device=device,
        scales_loss=precision == "mixed",
        max_gradient_norm=wanted.max_gradient_norm,
        average_decay=wanted.average_decay,
    )


def for_validation(model: YoloV4Model) -> YoloV4Model:
    """Returns the model for validation: the whole network on each rank, in FP32, not compiled."""
    is_on_cpu = torch_device(own_device(model.settings.system.device)).type == "cpu"
    values: ConfigValues = {
        "system.runtime": "auto" if is_on_cpu else "eager",
        "model.precision": "single",
        "model.pipeline_splits": [],
    }
    return model.with_settings(values)
