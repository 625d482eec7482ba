"""What an ONNX export needs of a model: a graph that gives raw maps, and a reference for it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from detection.export.foreign_graph import with_our_input
from detection.models.exported.outline import Port, Signature
from detection.models.exported.own_export import OwnExport
from detection.models.model import Form, Model
from detection.models.onnx.builder import INPUT
from detection.models.onnx.graph import OnnxGraph
from detection.models.onnx.model import OnnxModel
from detection.models.onnx.resizing import at_one_size
from detection.models.onnx.sessions import open_session
from detection.processing.anchor_heads import YoloDecoder
from detection.processing.distance_heads import DistanceDecoder
from detection.processing.nms import Thresholds
from detection.processing.preprocessing import FloatPreprocessor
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


def onnx_source(model: Model, batch_size: int | None, size: Size | None) -> OnnxSource | None:
    """Returns None for a model without a YOLO's head.

    The batch size and the input size are those that the export must take. None is any.
    """
    if Form.NETWORK in model.forms:
        return _of_yolov4(model)
    if not isinstance(model, OnnxModel):
        return None
    model = model.for_export()
    decoder = model.decoder(Thresholds())
    if type(decoder) not in (YoloDecoder, DistanceDecoder):
        return None
    return _of_graph(model, batch_size, size)


def require_batch_size(name: str, fixed: int | None, wanted: int | None) -> None:
    if fixed and wanted != fixed:
        raise InputError(
            f"{name} takes only batches of {fixed}, and so does its export. Give --batch-size "
            f"{fixed}, without --dynamic-batch."
        )


def _of_graph(model: OnnxModel, batch_size: int | None, size: Size | None) -> OnnxSource:
    graph, decoder, settings = model.graph("single"), model.decoder(Thresholds()), model.settings
    assert isinstance(decoder, YoloDecoder | DistanceDecoder)
    require_batch_size(graph.name, graph.signature.axes[0], batch_size)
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
    graph = _in_our_terms(graph, description, size if model.is_resized else None)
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


def _in_our_terms(graph: OnnxGraph, description: OwnExport, size: Size | None) -> OnnxGraph:
    """Gives another exporter's graph our input and our names for the maps."""
    if "head" not in graph.source:  # we built it, and have not rewritten it since
        return graph
    signature, model, outputs = graph.signature, graph.load(), description.map_names
    batch, channels, _, _ = signature.axes
    if size:
        model = at_one_size(model, signature.batch_shape(batch or 1, channels or 3, size))
    names = dict(zip(graph.outputs, outputs, strict=True))
    model = with_our_input(graph.name, model, signature, names)
    ours = Signature(Port(INPUT, "float32", (batch, channels, None, None)))
    calibration = graph.calibration
    if calibration and isinstance(resizer := calibration.resizer, FloatPreprocessor):
        resizer = replace(resizer, dtype="float32", is_channels_last=False)
        calibration = replace(calibration, resizer=resizer)
    return replace(
        graph,
        load=lambda: model,
        signature=ours,
        outputs=outputs,
        source={**graph.source, "exported at": size},
        calibration=calibration,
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
        graph,
        description,
        network.input_channels,
        graph.classes,
        lambda x: list(head_sizes(network, x)),
        maps,
    )
