"""Small TFLite files, written operator by operator. Their scores follow the image's mean colour."""

import io
import zipfile
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

SIDE = 64
_TYPES = {"float32": "FLOAT32", "int8": "INT8", "uint8": "UINT8", "int32": "INT32"}


class Graph:
    def __init__(self):
        self.model, self.graph = schema.ModelT(), schema.SubGraphT()
        self.model.version, self.model.subgraphs = 3, [self.graph]
        self.model.buffers, self.model.operatorCodes = [schema.BufferT()], []
        self.graph.tensors, self.graph.operators = [], []

    def tensor(self, shape, dtype="float32", levels=None, values=None):
        """`levels` are the step and the zero point."""
        tensor = schema.TensorT()
        tensor.shape, tensor.name = list(shape), f"tensor{len(self.graph.tensors)}"
        tensor.type = getattr(schema.TensorType, _TYPES[dtype])
        if levels:
            tensor.quantization = schema.QuantizationParametersT()
            tensor.quantization.scale, tensor.quantization.zeroPoint = [levels[0]], [levels[1]]
        if values is not None:
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(buffer := schema.BufferT())
            buffer.data = np.frombuffer(np.asarray(values, dtype).tobytes(), np.uint8)
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def constant(self, values, dtype="float32"):
        return self.tensor(np.shape(values), dtype, values=values)

    def apply(self, kind, inputs, *outputs, options=None):
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, "CUSTOM" if options else kind)
        code.deprecatedBuiltinCode, code.customCode = code.builtinCode, kind if options else None
        operator.opcodeIndex = len(self.model.operatorCodes)
        operator.inputs, operator.outputs = inputs, list(outputs)
        if kind == "FULLY_CONNECTED":
            operator.builtinOptionsType = schema.BuiltinOptions.FullyConnectedOptions
            operator.builtinOptions = schema.FullyConnectedOptionsT()
        if options:
            operator.customOptions = np.frombuffer(flexbuffers.Dumps(options), np.uint8)
        self.model.operatorCodes.append(code)
        self.graph.operators.append(operator)
        return outputs[0]

    def of_mean_colour(self, table, slopes, dtype="float32", levels=None):
        """Adds the input. Returns table + slopes @ the input's mean colour, with a batch axis."""
        self.graph.inputs = [x := self.tensor((1, SIDE, SIDE, 3), dtype, levels)]
        if levels:
            x = self.apply("DEQUANTIZE", [x], self.tensor((1, SIDE, SIDE, 3)))
        x = self.apply("MEAN", [x, self.constant([1, 2], "int32")], self.tensor((1, 3)))
        weights = [self.constant(slopes.reshape(-1, 3)), self.constant(table.ravel())]
        x = self.apply("FULLY_CONNECTED", [x, *weights], self.tensor((1, table.size)))
        shape = 1, *table.shape
        return self.apply("RESHAPE", [x, self.constant(shape, "int32")], self.tensor(shape))

    def save(self, path, outputs, members=()):
        self.graph.outputs = outputs
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        content = io.BytesIO(builder.Output())
        if members:
            with zipfile.ZipFile(content, "a") as archive:
                for name, text in members.items():
                    archive.writestr(name, text)
        Path(path).write_bytes(content.getvalue())
        return Path(path)


def ultralytics(path, dtype, members):
    """One box at 16, 24, 48, 40, in fractions. Its three scores are the mean red, green and blue."""
    graph, table, slopes = Graph(), np.zeros((7, 84)), np.zeros((7, 84, 3))
    table[:4, 5], slopes[4:, 5] = (0.5, 0.5, 0.5, 0.25), np.eye(3)
    zero = {"float32": None, "int8": -128, "uint8": 0}[dtype]
    x = graph.of_mean_colour(table, slopes, dtype, None if zero is None else (1 / 255, zero))
    if zero is not None:
        x = graph.apply("QUANTIZE", [x], graph.tensor((1, 7, 84), dtype, (1 / 256, zero)))
    return graph.save(path, [x], members)


def ssd(path, order=(0, 1, 2, 3), levels=None, members=()):
    """Two anchors. The first scores class 0 by the red, and the second class 1 by the blue.

    Its input is from -1 to 1. `order` is that of its outputs: boxes, classes, scores and count.
    """
    graph, table, slopes = Graph(), np.zeros((2, 3)), np.zeros((2, 3, 3))
    table[0, 1] = table[1, 2] = slopes[0, 1, 0] = slopes[1, 2, 2] = 0.5
    scores = graph.of_mean_colour(table, slopes, "uint8" if levels else "float32", levels)
    anchors = graph.constant([[0.25, 0.5, 0.25, 0.5], [0.75, 0.25, 0.5, 0.25]])  # y, x, h, w
    options = dict(max_detections=5, max_classes_per_detection=1, num_classes=2)
    options |= dict(nms_score_threshold=0.01, nms_iou_threshold=0.6)
    options |= dict.fromkeys(("x_scale", "y_scale", "h_scale", "w_scale"), 1.0)
    outputs = [graph.tensor(()) for _ in range(4)]
    inputs = [graph.constant(np.zeros((1, 2, 4))), scores, anchors]
    graph.apply("TFLite_Detection_PostProcess", inputs, *outputs, options=options)
    return graph.save(path, [outputs[index] for index in order], members)
