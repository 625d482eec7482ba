"""Telling an ONNX file's family from its content, or saying why that cannot be done."""

from pathlib import Path

from detection.models.onnx.families import FAMILIES
from detection.models.onnx.family import Family, FamilyMatch
from detection.models.onnx.file import OnnxFile
from detection.models.onnx.inspection import GraphView, Signature
from detection.utils.errors import InputError, listing, suggestion

_TASKS_WITH_BOXES = ("detect", "segment", "pose")
_OWN_DECODER = (
    "To measure it anyway, write a function that runs it and decodes its outputs, and pass that "
    "to Detector.from_callable (docs/python.md)."
)


def recognise(path: Path, graph: GraphView, wanted: str = "auto") -> tuple[Family, FamilyMatch]:
    """Finds the family of an ONNX file, or checks that the file fits the `wanted` family."""
    if (wanted := wanted.lower()) not in ("auto", *FAMILIES):
        raise InputError(
            f"There is no family {wanted}.{suggestion(wanted, FAMILIES)} The families are "
            f"{', '.join(FAMILIES)}."
        )
    if any(operator.endswith("_TRT") for operator in graph.operators) or (
        "NonMaxSuppression" not in graph.operators
        and any(port.name == "num_dets" for port in graph.outputs)
    ):
        raise _refusal(
            path, graph, "ends in TensorRT's NMS plugin, which only TensorRT can run",
            "Export it without the plugin: for YOLOv7, use --grid alone, or add --max-wh 640.",
        )  # fmt: skip
    if (signature := Signature.of(graph.inputs)) is None:
        raise _refusal(path, graph, "has inputs that match no known family", _OWN_DECODER)
    file = OnnxFile(path, graph, signature)
    if file.task not in _TASKS_WITH_BOXES:
        why = f"is a model for the task {file.task}, which gives no axis-aligned boxes"
        raise _refusal(path, graph, why, "Export a detection, segmentation or pose model.")
    if wanted != "auto" and (fit := FAMILIES[wanted].fit(file)):
        return FAMILIES[wanted], fit

    # Fitting another family to a file of ours could take a trial run.
    possible = [x for x in FAMILIES.values() if not file.own or x.name.startswith("yolometer-")]
    fits = {family.name: fit for family in possible if (fit := family.fit(file))}
    if wanted != "auto":
        shapes = " and ".join(f"({', '.join(x.shape.split())})" for x in FAMILIES[wanted].outputs)
        why = f"does not fit --family {wanted}, whose outputs are {shapes}"
        raise _refusal(path, graph, why, f"Leave out --family.{_options(list(fits))}")
    shown = [name for name, fit in fits.items() if FAMILIES[name].evidence(fit)]
    if len(shown) > 1:
        options = " or ".join(f"--family {name}" for name in shown)
        fix = f"A wrong guess would give a plausible but wrong AP, so choose one: {options}."
        if signature.images.name == "pixel_values":
            fix += " Or put the model's config.json and preprocessor_config.json beside it."
        raise _refusal(path, graph, "fits more than one family", fix)
    # Rotated boxes have an angle among their scores, which could pass for another class.
    if not shown or (
        "Cos" in graph.operators and shown == ["ultralytics"] and not file.class_names
    ):
        raise _refusal(path, graph, "matches no known family", _OWN_DECODER + _options(list(fits)))
    return FAMILIES[shown[0]], fits[shown[0]]


def _options(families: list[str]) -> str:
    # Other files have the shapes of these, which cannot be read without their metadata.
    if not (names := [x for x in families if x not in ("yolometer-raw", "yolometer-anchor-free")]):
        return ""
    return (
        f" Its shapes alone would allow --family {', '.join(names)}. Use such a family only if the "
        "model's preprocessing and outputs match its description in docs/models.md."
    )


def _refusal(path: Path, graph: GraphView, why: str, fix: str) -> InputError:
    return InputError(
        f"{path} {why}. Its inputs: {listing(graph.inputs)}. "
        f"Its outputs: {listing(graph.outputs, 12)}. {fix}"
    )
