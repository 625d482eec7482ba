"""From a resolved config to the parts of a detector."""

from dataclasses import dataclass

import torch
from yacs.config import CfgNode

from detection.builder.network import build_network, input_size
from detection.builder.setup import Setup
from detection.data.resizing import Resizer
from detection.models.network import Network
from detection.postprocess.nms import Thresholds
from detection.runtimes.protocol import Runtime
from detection.runtimes.selection import create_runtime
from detection.structures import Head


@dataclass(frozen=True)
class DetectorParts:
    resizer: Resizer
    runtime: Runtime
    heads: tuple[Head, ...]
    thresholds: Thresholds
    classes: int
    class_names: tuple[str, ...] | None  # None where the model does not name its classes


def build_parts(setup: Setup) -> DetectorParts:
    system, model = setup.config.system, setup.config.model
    if system.threads:
        torch.set_num_threads(system.threads)
    network = build_network(setup)
    return DetectorParts(
        resizer=build_resizer(setup.config, network),
        runtime=create_runtime(
            network, system.runtime, model.precision, system.device, system.instruction_set
        ),
        heads=network.heads,
        thresholds=build_thresholds(setup.config),
        classes=network.classes,
        class_names=tuple(model.class_names) or None,
    )


def build_resizer(config: CfgNode, network: Network) -> Resizer:
    size = input_size(config)
    return Resizer(config.inference.resize, size, network.coarsest_stride, network.input_channels)


def build_thresholds(config: CfgNode) -> Thresholds:
    inference = config.inference
    return Thresholds(
        objectness=inference.obj_threshold,
        score=inference.class_conf_threshold,
        iou=inference.iou_threshold,
        max_boxes=inference.pre_nms_topk_k or None,
        max_detections=inference.nms_max_detections,
    )
