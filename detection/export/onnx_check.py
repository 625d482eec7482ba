"""Running an exported ONNX file in ONNX Runtime and OpenCV, and comparing it with its source."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np
import onnx

from detection.data.scenes import scene_images
from detection.export.agreement import EXACT, Agreement
from detection.export.onnx_model import CANDIDATES, CELLS, DETECTIONS, OnnxForm, wrap_tables
from detection.export.onnx_source import OnnxSource
from detection.export.table_source import TableSource
from detection.models.exported.own_export import OwnExport
from detection.models.onnx.builder import INPUT
from detection.models.onnx.graph import Int8Errors, relative_error
from detection.models.onnx.reading import copy_of
from detection.models.onnx.sessions import open_session, run_once
from detection.processing.layouts import LayoutDecoder
from detection.processing.nms import Thresholds, survivors
from detection.processing.preprocessing import FloatPreprocessor, Placement, sample_batch
from detection.structures import Detections, Size
from detection.utils.arrays import Array
from detection.utils.errors import InputError, counted
from detection.utils.extras import optional

onnxruntime = optional("onnxruntime")


def check_onnx(
    exported: onnx.ModelProto, source: OnnxSource, form: OnnxForm, quantized: bytes | None = None
) -> tuple[float, float]:
    """Returns the largest difference in a box (pixels) and in a probability, or raises InputError.

    The source of an int8 file is the `quantized` graph, whose own distance from the network is a
    matter of accuracy.
    """
    model, description = copy_of(exported), source.description
    onnx.checker.check_model(model)
    if form.outputs == "nms":  # compared apart, so that a score near a threshold cannot mislead
        model.graph.output.add(name=CELLS if description.distance_heads else CANDIDATES)
    session = open_session(model.SerializeToString())
    del model

    thresholds = replace(form.thresholds, iou=1) if description.is_one_to_one else form.thresholds
    differences = []
    for batch, size in _shapes(form, description):
        images = sample_batch(batch, size, source.channels)
        names = [output.name for output in session.get_outputs()]
        outputs = dict(zip(names, session.run(names, {INPUT: images}), strict=True))
        maps = (
            open_session(quantized).run(None, {INPUT: images}) if quantized else source.maps(images)
        )
        if form.outputs == "raw":
            actual = source.candidates(list(outputs.values()), size)
        elif CELLS in outputs:
            actual = np.insert(outputs[CELLS].transpose(0, 2, 1), 4, 1, axis=2)  # the objectness
        else:
            actual = outputs[CANDIDATES]
        differences.append(_compare_candidates(actual, source.candidates(maps, size)))
        if form.outputs == "nms":
            for image_outputs in zip(actual, *(outputs[name] for name in DETECTIONS), strict=True):
                _compare_nms(thresholds, *image_outputs)
    boxes, probabilities = np.max(differences, axis=0).tolist()
    return boxes, probabilities


def check_tables(source: TableSource, labels: Sequence[int], form: OnnxForm) -> None:
    """Compares an export's detections with our decoding of its source, or raises InputError.

    It is tried with the lowest thresholds too, because generated scenes may give no high score.
    """
    description = source.description
    assert description.preprocessing
    assert description.classes
    weak = replace(form.thresholds, score=0.0001, objectness=0.0001)
    for thresholds in dict.fromkeys([form.thresholds, weak]):
        model = wrap_tables(source, labels, replace(form, thresholds=thresholds))
        decoder = LayoutDecoder(source.layout, description.classes, thresholds, labels=(*labels,))
        agreement = Agreement(thresholds, EXACT)
        for batch, size in _shapes(form, description):
            how = replace(description.preprocessing, resize="stretch")
            prepare = FloatPreprocessor(how, size, channels=source.channels)
            images = np.stack([prepare(scene)[0] for scene in scene_images(batch, 0)])
            place = Placement(size, size, size)
            outputs = run_once("the exported model", model, {INPUT: images})
            found = zip(*(outputs[name] for name in DETECTIONS), strict=True)
            expected = decoder(source.tables(images), [place] * batch)
            for (boxes, scores, numbers, count), wanted in zip(found, expected, strict=True):
                actual = Detections(place.to_original(boxes), scores, np.array(labels)[numbers])
                agreement.add(wanted, actual[:count])
        if not agreement.holds:
            raise _disagreement(str(agreement))


def _shapes(form: OnnxForm, description: OwnExport) -> list[tuple[int, Size]]:
    """Returns batch sizes with input sizes. A dynamic axis gets a second length."""
    size, stride = form.size, max(description.coarsest_stride, 1 if description.map_names else 32)
    other = Size(max(size.width // 2 // stride, 1) * stride, size.height + stride)
    shapes = [(form.batch_size, size)]
    if form.dynamic_batch or form.dynamic_size:
        shapes.append((form.batch_size + form.dynamic_batch, other if form.dynamic_size else size))
    return shapes


def _compare_candidates(actual: Array, expected: Array) -> tuple[float, float]:
    if actual.shape != expected.shape:
        raise _disagreement(f"its output has the shape {actual.shape}, not {expected.shape}")
    errors = np.abs(actual - expected)
    boxes, probabilities = float(errors[..., :4].max()), float(errors[..., 4:].max())
    if not (
        np.allclose(actual[..., :4], expected[..., :4], rtol=1e-3, atol=0.05)
        and np.allclose(actual[..., 4:], expected[..., 4:], rtol=5e-3, atol=1e-5)
    ):
        raise _disagreement(
            f"boxes differ by {boxes:.3g} pixels, probabilities by {probabilities:.3g}"
        )
    return boxes, probabilities


def _compare_nms(
    thresholds: Thresholds,
    candidates: Array,
    boxes: Array,
    scores: Array,
    labels: Array,
    count: Array,
) -> None:
    expected = _selected(candidates, thresholds)
    if count != len(expected) or not np.allclose(scores[:count], expected.scores, rtol=1e-5):
        raise _disagreement(
            "its NMS output differs from the expected one in number or in scores "
            f"({counted(int(count), 'detection')}, expected {len(expected)})"
        )
    # Equal scores may come in either order, and at the limit either may be cut off.
    cut = expected.scores[-1] if count == thresholds.max_detections else 0
    for box, score, label in zip(expected.boxes, expected.scores, expected.labels, strict=True):
        same = np.isclose(boxes, box, atol=0.01).all(axis=1) & (labels == label)
        if score > cut and not same.any():
            raise _disagreement(f"its NMS lacks the box {box.round(1).tolist()} of class {label}")


def _selected(candidates: Array, thresholds: Thresholds) -> Detections:
    candidates = candidates[candidates[:, 4] > thresholds.objectness]
    by_class = candidates[:, 4:5] * candidates[:, 5:]
    rows, labels = np.nonzero(by_class > thresholds.score)
    centres, halves = candidates[rows, :2], candidates[rows, 2:4] / 2
    boxes, scores = np.hstack([centres - halves, centres + halves]), by_class[rows, labels]
    kept = survivors(boxes, scores, labels, thresholds.iou, thresholds.max_detections)
    return Detections(boxes.astype(np.float32), scores, labels)[kept]


def _disagreement(how: str) -> InputError:
    return InputError(
        "The exported model does not agree with the original model in ONNX Runtime "
        f"{onnxruntime.__version__}: {how}. The file was not kept. Check the weights, or try "
        "another release of onnxruntime."
    )


def int8_errors(
    maps: Sequence[Array], images: Array, source: OnnxSource, quantized: bytes
) -> Int8Errors:
    """Measures the head maps that a runtime computed from the `quantized` graph for `images`.

    The images are float32 (batch, channels, height, width), from 0 to 1.
    """
    exact = source.maps(images)
    reference = open_session(quantized).run(None, {INPUT: images})
    return Int8Errors(relative_error(maps, exact), relative_error(reference, exact))


def opencv_verdict(
    exported: onnx.ModelProto, images: Array, source: OnnxSource, quantized: bytes
) -> str:
    """Runs an int8 export in the installed OpenCV. Returns a sentence on whether it is correct."""
    name = f"OpenCV {cv2.__version__}"
    if int(cv2.__version__.partition(".")[0]) < 5:
        return (
            f"The model was NOT checked in OpenCV: the check needs OpenCV 5, but {name} is "
            "installed."
        )
    model, heads = copy_of(exported), source.graph.outputs
    others = [output.name for output in model.graph.output if output.name not in heads]
    if others:
        model.graph.output.extend(
            onnx.helper.make_tensor_value_info(head, onnx.TensorProto.FLOAT, None) for head in heads
        )
    try:
        reader = cv2.dnn.readNetFromONNX(np.frombuffer(model.SerializeToString(), np.uint8))
        reader.setInput(images)
        maps = reader.forward(heads + others)[: len(heads)]
    except cv2.error as error:
        cause = str(error).strip().rpartition("error: ")[2].partition("\n")[0][:120]
        return f"The model does NOT run in {name} ({cause}). For OpenCV, export in FP32."
    errors = int8_errors(maps, images, source, quantized)
    if not errors.is_acceptable:
        return f"The model gives WRONG results in {name}: {errors}. For OpenCV, export in FP32."
    return f"Checked in {name}: {errors}."
