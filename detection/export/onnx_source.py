"""What an ONNX export needs of a model: a graph that gives raw maps, and a reference for it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from detection.models.exported.own_export import OwnExport
from detection.models.model import Form, Model
from detection.models.onnx.builder import INPUT
from detection.models.onnx.graph import OnnxGraph
from detection.models.onnx.sessions import open_session
from detection.models.ultralytics.model import UltralyticsModel
from detection.processing.anchor_heads import YoloDecoder
from detection.processing.distance_heads import DistanceDecoder
from detection.processing.nms import Thresholds
from detection.structures import Size
from detection.utils.arrays import Array
from detection.utils.errors import InputError


@dataclass(frozen=True)
class OnnxSource:
    """A model that is being exported.

    Attributes:
        description: That of the graph, with the user's settings.
        grids: Gives each level's columns and rows, for an input size.
        maps: Computes the raw maps in FP32, from float (batch, channels, height, width).
    """

    graph: OnnxGraph
    description: OwnExport
    channels: int
    grids: Callable[[Size], list[Size]]
    maps: Callable[[Array], list[Array]]

    def candidates(self, maps: list[Array], size: Size) -> Array:
        """Decodes every box as a detector does: (batch, boxes, 5 + classes)."""
        if heads := self.description.distance_heads:
            return DistanceDecoder(heads, True, Thresholds()).candidates(maps, size)
        return YoloDecoder(self.description.heads, Thresholds()).candidates(maps, size)


def require_exportable(model: Model) -> None:
    if not (Form.NETWORK in model.forms or isinstance(model, UltralyticsModel)):
        raise InputError(
            f"{model.info.name} can be measured and run, but not exported. That needs a checkpoint "
            "of Ultralytics' or of the YOLOv4 family, or Darknet weights with their cfg."
        )


def onnx_source(model: Model) -> OnnxSource:
    return _of_ultralytics(model) if isinstance(model, UltralyticsModel) else _of_yolov4(model)


def _of_ultralytics(model: UltralyticsModel) -> OnnxSource:
    graph, settings = model.graph("single"), model.settings
    description = replace(
        model.description,
        class_names=settings.model.class_names,
        resize=settings.inference.resize,
        image_size=settings.model.input_size,
        preprocessing=model.preprocessor.preprocessing,
    )
    strides = [head.stride for head in description.heads or description.distance_heads]
    session = open_session(graph.load().SerializeToString())
    return OnnxSource(
        graph,
        description,
        settings.model.input_channels,
        lambda size: [Size(size.width // stride, size.height // stride) for stride in strides],
        lambda images: session.run(graph.outputs, {INPUT: images}),
    )


def _of_yolov4(model: Model) -> OnnxSource:
    import torch

    from detection.models.yolov4.model import as_yolov4
    from detection.models.yolov4.summary import head_sizes

    graph, settings = as_yolov4(model).graph("single"), model.settings
    network = graph.network

    @torch.no_grad()
    def maps(images: Array) -> list[Array]:
        return [raw.numpy() for raw in network(torch.from_numpy(images))]

    description = OwnExport(
        outputs="raw",
        class_names=settings.model.class_names,
        resize=settings.inference.resize,
        image_size=settings.model.input_size,
        coarsest_stride=network.coarsest_stride,
        heads=network.heads,
    )
    return OnnxSource(
        graph, description, network.input_channels, lambda x: list(head_sizes(network, x)), maps
    )
