"""Static INT8 by NNCF. The one quantised graph serves OpenVINO, ONNX Runtime and exports."""

import contextlib
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import onnx

from detection.data.dataset import Annotation, Category, Dataset, Sample
from detection.evaluation.metrics import evaluate
from detection.evaluation.results import Results, tabulate_results
from detection.models.calibration import Calibration
from detection.models.onnx.portable_int8 import make_portable
from detection.models.onnx.sessions import open_session
from detection.processing.preprocessing import Placement
from detection.structures import Detections
from detection.utils.arrays import Array
from detection.utils.errors import InputError, LimitError, counted, notify, quiet_logger
from detection.utils.extras import optional
from detection.utils.process_state import attribute_set, without_warnings

_CONFIDENT = 0.25  # the score from which the float model's detections stand in for labels
_RANKING_IMAGES = 8  # on which NNCF measures each layer's sensitivity


@dataclass(frozen=True)
class GraphInterface:
    """What quantisation must know of a detector's graph."""

    classes: int
    feed: Callable[[Array], dict[str, Array]]  # from one preprocessed image to the inputs
    outputs: Sequence[str]  # those that `decode` reads
    decode: Callable[[Sequence[Any], Sequence[Placement]], list[Detections]]
    in_float: Sequence[str]  # the names of the heads' nodes

    def inputs(self, calibration: Calibration, sample: Sample) -> dict[str, Array]:
        return self.feed(calibration.resizer(sample.read())[0])


class QuantizationEvaluator:
    """Measures a graph's accuracy on the calibration images.

    That is AP against their labels, or without any, AP50 against the float graph's own detections.
    """

    def __init__(
        self, source: onnx.ModelProto, interface: GraphInterface, calibration: Calibration
    ) -> None:
        self._interface = interface
        self._calibration = calibration
        self._dataset = replace(calibration.dataset, samples=tuple(calibration.samples))
        self._categories = calibration.categories or {n: n for n in range(interface.classes)}
        self.measure = (
            "AP" if calibration.categories else "AP50 against the original model's detections"
        )
        if calibration.categories is None:
            self._dataset = self._model_labelled(self._detect(source, self._dataset.samples))

    @property
    def samples(self) -> Sequence[Sample]:
        return self._dataset.samples

    @property
    def has_objects(self) -> bool:
        return any(sample.annotations for sample in self.samples)

    def __call__(self, model: onnx.ModelProto, samples: Iterable[Sample]) -> float:
        dataset = replace(self._dataset, samples=tuple(samples))
        accuracy = evaluate(
            dataset, self._detect(model, dataset.samples), self._categories.values()
        )
        return (accuracy.ap if self._calibration.categories else accuracy.ap50) or 0.0

    def _detect(self, model: onnx.ModelProto, samples: Sequence[Sample]) -> Results:
        session, found = open_session(model.SerializeToString()), {}
        for index, sample in enumerate(samples):
            outputs = session.run(
                self._interface.outputs, self._interface.inputs(self._calibration, sample)
            )
            placement = self._calibration.resizer.place(sample.size)
            (found[index],) = self._interface.decode(outputs, [placement])
        return tabulate_results(found, self._categories)

    def _model_labelled(self, results: Results) -> Dataset:
        objects: list[list[Annotation]] = [[] for _ in self.samples]
        for image, x, y, width, height, _, label in results[results[:, 5] >= _CONFIDENT].tolist():
            objects[int(image)].append(
                Annotation((x, y, width, height), int(label), width * height)
            )
        pairs = zip(self.samples, objects, strict=True)
        return replace(
            self._dataset,
            samples=tuple(replace(sample, annotations=tuple(boxes)) for sample, boxes in pairs),
            categories=tuple(Category(label, str(label)) for label in self._categories),
        )


def quantize(
    model: onnx.ModelProto, interface: GraphInterface, calibration: Calibration
) -> onnx.ModelProto:
    """Quantises a graph to int8 with NNCF, and returns the quantised graph.

    Weights are quantised per channel. Activations are asymmetric, since symmetric ones lose a fifth
    of the AP.

    The heads stay in floating point, where 256 levels would wipe out the small scores. Weights get
    7 bits: without VNNI, an x86 processor adds two products in 16 bits, which 8 would overflow.
    """
    nncf, samples = optional("nncf"), calibration.samples
    notify(
        f"Quantising to int8, calibrating on {counted(len(samples), 'image')} of "
        f"{calibration.dataset.source}."
    )
    feed = partial(interface.inputs, calibration)
    settings = {
        "calibration_dataset": nncf.Dataset(samples, feed),
        "preset": nncf.QuantizationPreset.MIXED,
        "subset_size": len(samples),
        "ignored_scope": nncf.IgnoredScope(names=list(interface.in_float), validate=False),
    }
    seven_bits = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE)
    with _quiet():
        if calibration.max_loss is None:
            return make_portable(nncf.quantize(model, advanced_parameters=seven_bits, **settings))
        evaluator = QuantizationEvaluator(model, interface, calibration)
        if not evaluator.has_objects:
            raise InputError(
                "The model detects nothing in the calibration images, so the accuracy loss cannot "
                "be measured. Pass --calibration with images like those that the model is meant "
                "for."
            )
        quantized = nncf.quantize_with_accuracy_control(
            model,
            validation_dataset=nncf.Dataset(evaluator.samples, feed),
            validation_fn=lambda candidate, subset: (evaluator(candidate, subset), None),
            max_drop=calibration.max_loss,
            drop_type=nncf.DropType.RELATIVE,
            advanced_quantization_parameters=seven_bits,
            advanced_accuracy_restorer_parameters=nncf.AdvancedAccuracyRestorerParameters(
                ranking_subset_size=_RANKING_IMAGES, num_ranking_workers=1
            ),
            **settings,
        )
    make_portable(quantized)
    before, after = (evaluator(graph, evaluator.samples) for graph in (model, quantized))
    result = (
        f"On the calibration images, {evaluator.measure} is {after:.4f} in int8 and {before:.4f} "
        "in FP32."
    )
    if after < before * (1 - calibration.max_loss):
        raise LimitError(
            f"{result} That is more than the allowed loss of {calibration.max_loss:.1%}. Raise "
            "--int8-max-loss, or use another --precision."
        )
    notify(f"{result} That is within the allowed loss of {calibration.max_loss:.1%}.")
    return quantized


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """NNCF draws its progress on standard output, which is for results."""
    with (
        # Redirecting standard output would also swallow what other threads print.
        attribute_set(optional("rich").get_console(), "_file", io.StringIO()),
        without_warnings(),
        quiet_logger("nncf"),
        quiet_logger("torch"),
    ):
        yield
