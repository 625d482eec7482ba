"""What an ONNX export needs of a model: a graph that gives raw maps, and a reference for it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from onnx.version_converter import convert_version

from detection.models.exported.outline import Signature
from detection.models.exported.own_export import OwnExport
from detection.models.model import Form, Model
from detection.models.onnx.builder import INPUT, OPSET
from detection.models.onnx.graph import OnnxGraph
from detection.models.onnx.inspection import opset_of
from detection.models.onnx.model import OnnxModel
from detection.models.onnx.reading import copy_of
from detection.models.onnx.resizing import at_one_size
from detection.models.onnx.sessions import open_session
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
    classes: int
    grids: Callable[[Size], list[Size]]
    maps: Callable[[Array], list[Array]]

    def candidates(self, maps: list[Array], size: Size) -> Array:
        """Decodes every box as a detector does: (batch, boxes, 5 + classes)."""
        if heads := self.description.distance_heads:
            return DistanceDecoder(heads, True, Thresholds()).candidates(maps, size)
        return YoloDecoder(self.description.heads, Thresholds()).candidates(maps, size)


def require_exportable(model: Model) -> None:
    if not (Form.NETWORK in model.forms or isinstance(model, OnnxModel)):
        raise InputError(
            f"{model.info.name} can be measured and run, but not exported. That needs a checkpoint "
            "of Ultralytics' or of the YOLOv4 family, Darknet weights with their cfg, or a YOLO's "
            "ONNX file."
        )


def onnx_source(model: Model, batch_size: int | None, size: Size | None) -> OnnxSource:
    """The batch size and the input size are those that the export must take. None is any."""
    return _of_graph(model, batch_size, size) if isinstance(model, OnnxModel) else _of_yolov4(model)


def _of_graph(model: OnnxModel, batch_size: int | None, size: Size | None) -> OnnxSource:
    model, settings = model.for_export(), model.settings
    graph, decoder = model.graph("single"), model.decoder(Thresholds())
    assert isinstance(decoder, YoloDecoder | DistanceDecoder)
    if (batch := graph.signature.axes[0]) and batch_size != batch:
        raise InputError(
            f"{graph.name} takes only batches of {batch}, and so does its export. Give "
            f"--batch-size {batch}, without --dynamic-batch."
        )
    graph = _in_our_terms(graph, size if model.is_resized else None)
    description = OwnExport(
        outputs="raw",
        class_names=settings.model.class_names,
        resize=settings.inference.resize,
        image_size=settings.model.input_size,
        coarsest_stride=model.preprocessor.stride,
        heads=decoder.heads if isinstance(decoder, YoloDecoder) else (),
        distance_heads=decoder.heads if isinstance(decoder, DistanceDecoder) else (),
        is_one_to_one=isinstance(decoder, DistanceDecoder) and not decoder.needs_nms,
        preprocessing=model.preprocessor.preprocessing,
    )
    strides = [head.stride for head in decoder.heads]
    session = open_session(graph.load().SerializeToString())
    return OnnxSource(
        graph,
        description,
        settings.model.input_channels,
        graph.classes,
        lambda size: [Size(size.width // stride, size.height // stride) for stride in strides],
        lambda images: session.run(graph.outputs, {INPUT: images}),
    )


def _in_our_terms(graph: OnnxGraph, size: Size | None) -> OnnxGraph:
    """Gives another exporter's graph our input's name, and an opset that our nodes can join."""
    images, model = graph.signature.images, graph.load()
    if images.dtype != "float32" or graph.signature.is_channels_last:
        raise InputError(
            f"{graph.name} cannot be exported again: its input, {images}, is not float with its "
            "channels first. Export the checkpoint that it was made from."
        )
    if "head" not in graph.source:  # we built it, and have not rewritten it since
        return graph
    if size and images.shape:
        model = at_one_size(model, (*filter(None, images.shape[:2]), size.height, size.width))
    with graph.explaining("ONNX's version converter"):
        model = convert_version(model, OPSET) if opset_of(model) < OPSET else copy_of(model)
    outputs = [f"head{number}" for number in range(len(graph.outputs))]
    names = {images.name: INPUT, "": ""} | dict(zip(graph.outputs, outputs, strict=True))
    for value in (*model.graph.input, *model.graph.output, *model.graph.initializer):
        value.name = names.get(value.name, f"network/{value.name}")
    for node in model.graph.node:  # so that no name clashes with those of our decoding
        node.name = node.name and f"network/{node.name}"
        for values in (node.input, node.output):
            values[:] = [names.get(name, f"network/{name}") for name in values]
    model.graph.ClearField("value_info")
    signature = Signature(replace(images, name=INPUT))
    source = {**graph.source, "exported at": size}
    return replace(graph, load=lambda: model, signature=signature, outputs=outputs, source=source)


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
        graph,
        description,
        network.input_channels,
        graph.classes,
        lambda x: list(head_sizes(network, x)),
        maps,
    )
