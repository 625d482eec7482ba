"""Building the ONNX graph of a checkpoint, layer by layer, with the metadata that describes it."""

import math
from pathlib import Path
from typing import Any

import onnx

from detection.config.values import image_size
from detection.data.class_names import names_in_order
from detection.models.exported.families import FAMILIES
from detection.models.exported.own_export import OwnExport
from detection.models.onnx.builder import INPUT, GraphBuilder
from detection.models.ultralytics import blocks  # noqa: F401, since it fills the table of rules
from detection.models.ultralytics.heads import HeadMaps, head_maps
from detection.models.ultralytics.layers import run
from detection.models.ultralytics.maps import Map
from detection.models.ultralytics.tree import Module
from detection.models.weights.inert_pickle import StandIn
from detection.models.weights.torch_file import StoredModel, read_model
from detection.structures import Size
from detection.utils.errors import InputError

_USUAL_SIDE = 640
_NETWORKS = ("Model", "DetectionModel", "SegmentationModel", "PoseModel", "YOLOv10DetectionModel")
_WRAPPERS = {  # and the child that holds the network
    "YOLO": "model", "AutoShape": "model", "DetectMultiBackend": "model", "AutoBackend": "model",
    "DataParallel": "module", "DistributedDataParallel": "module",
    "DistillationModel": "student_model",
}  # fmt: skip
_NO_BOXES = "which gives no axis-aligned boxes. Give a detection, segmentation or pose model"
_EXPORT = "which is not built from its checkpoint. Export it to ONNX, and give that file"
_OTHER_HEADS = {  # by the start of their class's name
    "Classify": f"a classifier, {_NO_BOXES}",
    "OBB": f"a model for oriented boxes (OBB), {_NO_BOXES}",
    "Semantic": f"a model for semantic segmentation, {_NO_BOXES}",
    "Depth": f"a model for depth, {_NO_BOXES}",
    "RTDETR": f"an RT-DETR, {_EXPORT}",
    "World": f"a YOLO-World, {_EXPORT}",
    "YOLOE": f"a YOLOE, {_EXPORT}",
}


def build_graph(path: Path, content: bytes, head: str) -> onnx.ModelProto:
    """Translates a checkpoint. The graph takes any batch and size, and gives the heads' maps."""
    stored = read_model(path, content)
    if not stored.modules:
        raise InputError(f"{path} holds only weights, without the network. Give its best.pt.")
    network = Module(path, stored)
    while network.class_name in _WRAPPERS:
        network = network[_WRAPPERS[network.class_name]]
    layers = network["model"].items()
    network.expect(layers, "has no layers")
    for start, what in _OTHER_HEADS.items():
        if layers[-1].class_name.startswith(start):
            raise InputError(f"{path} is {what}.")
    network.expect(network.kind in _NETWORKS, "is of an unknown class")
    network.skip_attributes()
    with network.reading():
        graph, channels = GraphBuilder(), _input_channels(path, stored, network)
        outputs = _outputs(layers, Map(graph, INPUT, channels), head)

    graph.declare_input(INPUT, ["batch", channels, "height", "width"])
    for name, x in outputs.maps.items():
        graph.node("Identity", x.name, name=name)
        graph.declare_output(name, ["batch", x.channels, f"rows{x.stride}", f"columns{x.stride}"])
    stride = max(x.coarsest for x in outputs.maps.values())
    preprocessing = FAMILIES["yolov5" if outputs.heads else "ultralytics"].preprocessing
    description = OwnExport(
        outputs="raw",
        class_names=_class_names(network.value("names", stored.class_names), outputs.classes),
        resize=preprocessing.resize,
        image_size=_training_size(stored, network, stride),
        coarsest_stride=stride,
        heads=outputs.heads,
        distance_heads=outputs.distance_heads,
        is_one_to_one=outputs.is_one_to_one,
        preprocessing=preprocessing,
    )
    return graph.model(description.as_metadata() | {"left_out": outputs.left_out or ""})


def _outputs(layers: list[Module], images: Map, head: str) -> HeadMaps:
    """Each layer's `f` names its inputs: -1 is the layer before it, and a list gives several."""
    results: list[Any] = []

    def inputs_of(layer: Module) -> Any:
        sources, earlier = layer.value("f"), results or [images]
        listed = sources if isinstance(sources, list) else [sources]
        are_earlier = all(type(x) is int and -len(earlier) <= x < len(earlier) for x in listed)
        layer.expect(are_earlier, f"reads the layers {sources!r:.40}")
        return [earlier[x] for x in listed] if listed is sources else earlier[sources]

    for layer in layers[:-1]:
        results.append(run(layer, inputs_of(layer)))
    return head_maps(layers[-1], inputs_of(layers[-1]), head)


def _input_channels(path: Path, stored: StoredModel, network: Module) -> int:
    """Reads them off the first convolution. Focus stacks four pixels before it."""
    layers = f"{network.name}.model.".lstrip(".")
    for number in range(2):  # YOLOv9e begins with an identity
        for conv, pixels in (("conv", 1), ("conv.conv", 4), ("cv1.conv", 1), ("conv1.conv", 1)):
            if (weights := stored.tensors.get(f"{layers}{number}.{conv}.weight")) is None:
                continue
            if (channels := weights.shape[1] // pixels) not in (1, 3):
                raise InputError(
                    f"{path} takes images with {channels} channels. yolometer reads only RGB and "
                    "grey images."
                )
            return channels
    return 3


def _class_names(stored: Any, classes: int) -> list[str]:
    names = names_in_order(stored) or []
    fit = len(names) == classes and all(type(name) in (str, int, float, bool) for name in names)
    return list(map(str, names)) if fit else []


def _training_size(stored: StoredModel, network: Module, stride: int) -> Size:
    """Training uses a square of the longer side, rounded up to the stride."""
    side = _USUAL_SIDE
    entries = stored.entries
    for arguments in (entries.get("train_args"), entries.get("opt"), network.value("args", None)):
        try:
            sides = image_size(_argument(arguments, "imgsz"))
        except ValueError:
            continue
        side = sides if isinstance(sides, int) else max(sides)
        break
    return Size(*[math.ceil(side / stride) * stride] * 2)


def _argument(arguments: Any, name: str) -> Any:
    """Looks into a dict, a namespace, or the OmegaConf tree of the first releases of YOLOv8."""
    if isinstance(arguments, StandIn):
        arguments = arguments.state.get("_content", arguments.state)
    value = arguments.get(name) if isinstance(arguments, dict) else None
    return value.state.get("_val") if isinstance(value, StandIn) else value
