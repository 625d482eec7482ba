"""What an ONNX export needs of a model without a YOLO's head: its graph, and its `Layout`."""

import io
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from detection.export.foreign_graph import with_our_input
from detection.export.onnx_source import require_batch_size
from detection.models.exported.outline import Port, Signature
from detection.models.exported.own_export import OwnExport
from detection.models.model import Model
from detection.models.onnx.builder import OPSET
from detection.models.onnx.model import OnnxModel
from detection.models.onnx.reading import widened
from detection.models.onnx.sessions import open_session
from detection.processing.layouts import Layout, LayoutDecoder
from detection.processing.nms import Thresholds
from detection.processing.preprocessing import ZERO_PADDING, sample_batch
from detection.structures import Size
from detection.utils.arrays import Array, as_array
from detection.utils.errors import InputError
from detection.utils.process_state import attribute_set, without_warnings

_YOLOS_PATCH = 16


@dataclass(frozen=True)
class TableSource:
    """A model that is being exported.

    Attributes:
        graph: It has our input, and its outputs are named `table0`, `table1` and so on.
        tables: Computes those by the original model, from float (batch, channels, height, width).
    """

    graph: onnx.ModelProto
    description: OwnExport
    channels: int
    layout: Layout
    tables: Callable[[Array], list[Array]]


def table_source(model: Model, batch_size: int | None, is_any_size: bool) -> TableSource:
    """Wraps an ONNX file's graph, or traces a library's model. A `batch_size` of None is any."""
    model = model.for_export() if isinstance(model, OnnxModel) else model
    decoder, info = model.decoder(Thresholds()), model.info
    if not isinstance(decoder, LayoutDecoder):
        raise InputError(
            f"{info.name} gives raw maps in a form that cannot be exported again. Export it with "
            "its decoding, or export the checkpoint that it was made from."
        )
    layout, how = decoder.layout, info.preprocessing
    assert how is not None
    is_batched = layout.has_batch_axis and isinstance(model, OnnxModel)
    require_batch_size(info.name, info.batch_size or (None if is_batched else 1), batch_size)
    if isinstance(model, OnnxModel):
        if is_any_size and any(model.file.signature.axes[2:]):
            raise InputError(
                f"{info.name} takes only {model.file.trial_size}, and so does its export. Leave "
                "out --dynamic-size."
            )
        (graph, tables), stride = _of_file(model), model.preprocessor.stride
    else:
        stride = _YOLOS_PATCH if info.family == "yolos" else 1
        has_mask = how.resize == "letterbox"  # the processor pads after it normalises
        how = replace(how, padding=ZERO_PADDING) if has_mask else how
        graph, tables = _traced(model, has_mask, is_any_size)
    description = OwnExport(
        outputs="nms",
        class_names=list(info.class_names or ()),
        resize=how.resize,
        coarsest_stride=stride,
        heads=(),
        image_size=model.preprocessor.size,
        is_one_to_one=layout.nms != "yolometer",
        preprocessing=how,
        classes=info.classes,
    )
    return TableSource(graph, description, model.settings.model.input_channels, layout, tables)


def _of_file(model: OnnxModel) -> tuple[onnx.ModelProto, Callable[[Array], list[Array]]]:
    source = model.graph("single")
    proto, signature = source.model(), source.signature
    if model.stored_precision == "half":
        proto = widened(proto)
        signature = replace(signature, images=replace(signature.images, dtype="float32"))
    session = open_session(proto.SerializeToString())

    def tables(images: Array) -> list[Array]:
        images = images.transpose(0, 2, 3, 1) if signature.is_channels_last else images
        return session.run(source.outputs, signature.feed(images.astype(signature.images.dtype)))

    names = {name: f"table{number}" for number, name in enumerate(source.outputs)}
    return with_our_input(source.name, proto, signature, names), tables


def _traced(
    model: Model, has_mask: bool, is_any_size: bool
) -> tuple[onnx.ModelProto, Callable[[Array], list[Array]]]:
    import torch

    class WithMask(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = model.module()

        def forward(self, images: torch.Tensor) -> Any:
            if has_mask:
                mask = images.abs().sum(1, keepdim=True) > 0
                images = torch.cat([images, mask.float()], dim=1)
            return tuple(self.network(images))

    module, stream = WithMask().eval(), io.BytesIO()

    @torch.no_grad()
    def tables(images: Array) -> list[Array]:
        return [as_array(table) for table in module(torch.from_numpy(images))]

    example = sample_batch(1, model.preprocessor.size or Size(640, 480), 3).astype(np.float32)
    names = [f"table{number}" for number in range(len(tables(example)))]
    axes = {"pixels": {2: "height", 3: "width"}} if is_any_size else {}
    try:
        # After a failure, torch would print its whole graph.
        with without_warnings(), attribute_set(torch._C, "_jit_onnx_log", lambda *_: None):
            # The tracing exporter: the newer one cannot follow torchvision's NMS and RoI heads.
            torch.onnx.export(
                module, (torch.from_numpy(example),), stream,  # type: ignore[arg-type]
                input_names=["pixels"], output_names=names, dynamic_axes=axes,
                opset_version=OPSET, dynamo=False,
            )  # fmt: skip
    except Exception as error:  # an operator without an ONNX form can end in any error
        cause = " ".join(str(error).split())[:200]
        raise InputError(
            f"torch {torch.__version__} cannot export {model.info.name} ({cause}). Export it with "
            "its library's own tools, and give that ONNX file."
        ) from None
    signature = Signature(Port("pixels", "float32", (1, 3, None, None)))
    graph = onnx.load_model_from_string(stream.getvalue())
    return with_our_input(model.info.name, graph, signature, {x: x for x in names}), tables
