"""From a resolved config to the parts of a training."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor
from yacs.config import CfgNode

from detection.builder.network import blank_network, build_skeleton
from detection.builder.parts import build_components, build_resizer, own_device
from detection.builder.setup import Setup, input_size
from detection.config.merging import Settings
from detection.config.values import pairs_as_map
from detection.data.dataset import Dataset
from detection.data.resizing import check_input_size
from detection.distributed import world
from detection.errors import InputError, listing, muted_notices, notify
from detection.evaluation.class_matching import match_classes
from detection.models.fusion import fuse_batch_norms
from detection.models.network import Network
from detection.models.recomputation import named_modules, recompute_in_backward
from detection.models.summary import summarize
from detection.runtimes.network_selection import torch_device
from detection.runtimes.pipeline_stage import Stage
from detection.sources.components import Components
from detection.structures import as_size
from detection.training.augmentation import Augmentation
from detection.training.backward import Backward, PipelinedBackward, WholeBackward
from detection.training.batches import Batching
from detection.training.examples import Examples
from detection.training.learner import Learner, freeze
from detection.training.loop import Schedule
from detection.training.loss import Loss
from detection.training.optimizing import Recipe

_LEARNING_RATES = {"sgd": 0.01, "adamw": 0.001}


def _by_name(kind: Any, settings: CfgNode, **others: Any) -> Any:
    """A dataclass whose fields are named as config keys are."""
    named = {field.name: settings[field.name] for field in fields(kind) if field.name in settings}
    return kind(**named | others)


def check_training(setup: Setup) -> None:
    config, wanted = setup.config, setup.config.training
    skeleton, precision = build_skeleton(setup), config.model.precision
    named_modules(skeleton, wanted.frozen, "training.frozen")
    for size in map(as_size, wanted.image_sizes):
        check_input_size(size, skeleton.coarsest_stride)
    smallest = min(map(as_size, wanted.image_sizes), default=input_size(config))
    has_lone_values = any(
        "BatchNorm" in layer.kind and layer.shape[1:] == (1, 1)
        for layer in (summarize(skeleton, smallest) if wanted.micro_batch_size == 1 else ())
    )
    problems = {
        "A batch norm would see a single value per channel. Give --batch-size 2 or more.":
            has_lone_values and not wanted.frozen_norms,
        "Training runs on torch: give --runtime eager or compile, or leave it out.":
            config.system.runtime not in ("auto", "eager", "compile"),
        f"Training cannot run in {precision}. Train first, then measure with --precision "
        f"{precision}.": precision in ("int8", "int16"),
        "training.hsv needs three numbers: hue, saturation and value.": len(wanted.hsv) != 3,
        "training.anchor_threshold must be above 1.": wanted.anchor_threshold <= 1,
        "training.momentum and training.scale must be below 1.":
            max(wanted.momentum, wanted.scale) >= 1,
        "A pipeline needs one fixed shape. Leave out training.image_sizes.":
            len(world().pipeline) > 1 and len(wanted.image_sizes) > 1,
        "A pipeline runs on the eager runtime. Leave out --runtime.":
            len(world().pipeline) > 1 and config.system.runtime == "compile",
    }  # fmt: skip
    for message, is_so in problems.items():
        if is_so:
            raise InputError(message)


def build_course(config: CfgNode) -> Schedule:
    wanted = config.training
    return _by_name(
        Schedule,
        wanted,
        image_sizes=[as_size(size) for size in wanted.image_sizes] or [input_size(config)],
        augmentation=_by_name(Augmentation, wanted, hsv=tuple(wanted.hsv)),
        batching=Batching.among(
            world().replicas, wanted.micro_batch_size, wanted.gradient_accumulation
        ),
        workers=config.system.num_workers,
        seed=config.system.seed,
    )


def build_examples(setup: Setup, dataset: Dataset, course: Schedule) -> Examples:
    model, class_map = setup.config.model, pairs_as_map(setup.config.dataset.class_map)
    match = match_classes(model.class_names or None, model.n_classes, dataset, class_map)
    largest = max(course.image_sizes, key=lambda size: size.width * size.height)
    resizer = replace(build_resizer(setup.config, build_skeleton(setup)), size=largest)
    labels = {category: label for label, category in match.categories.items()}
    seen = {labels.get(category) for category in dataset.used_categories}
    if unseen := [name for label, name in enumerate(setup.captions) if label not in seen]:
        notify(
            f"The training data has no object of {len(unseen)} of the {model.n_classes} classes "
            f"({listing(unseen, 3)}). To choose the classes, set training.class_names or "
            "--class-name-path."
        )
    return Examples(dataset.samples, labels, resizer)


def training_precision(config: CfgNode, device: torch.device) -> str:
    """Returns the precision to train in. FP16 becomes mixed, since weights are kept in FP32."""
    automatic = "mixed" if device.type == "cuda" else "single"
    return {"auto": automatic, "half": "mixed"}.get(config.model.precision, config.model.precision)


def build_learner(config: CfgNode, network: Network, course: Schedule, images: int) -> Learner:
    wanted, batching = config.training, course.batching
    device = torch_device(own_device(config.system.device))
    precision = training_precision(config, device)
    recompute_in_backward(network, config.model.recomputation_ckpts)
    frozen = named_modules(network, wanted.frozen, "training.frozen")
    freeze(network, frozen, norms=wanted.frozen_norms)

    backward: Backward
    if len(world().pipeline) > 1:
        shape = batching.micro_batch_size, network.input_channels, *course.image_sizes[0][::-1]
        splits = config.model.pipeline_splits
        stage = Stage(network, splits, shape, world().pipeline, precision, device)
        backward = PipelinedBackward(stage, world(), batching.accumulation)
    else:
        is_compiled = config.system.runtime == "compile"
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


def for_validation(setup: Setup) -> Setup:
    """Returns the setup for validation: the whole network on each rank, in FP32, not compiled."""
    is_on_cpu = torch_device(own_device(setup.config.system.device)).type == "cpu"
    settings: Settings = {
        "system.runtime": "auto" if is_on_cpu else "eager",
        "model.precision": "single",
        "model.pipeline_splits": [],
    }
    return setup.with_settings(settings)


def components_with_weights(setup: Setup, weights: Mapping[str, Tensor]) -> Components:
    """Builds a detector's components around weights that are in memory."""
    with muted_notices():
        network = blank_network(setup)
    network.load_state_dict(weights)
    fuse_batch_norms(network)
    return build_components(replace(setup, checkpoint=None), network)
