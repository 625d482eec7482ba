"""Telling an exported file's family from its content, or saying why that cannot be done."""

from detection.models.exported.families import FAMILIES, OTHER
from detection.models.exported.family import Family, FamilyMatch
from detection.models.exported.file import OWN_DECODER, ExportedFile
from detection.utils.errors import InputError, suggestion

_TASKS_WITH_BOXES = ("detect", "segment", "pose")


def recognise(file: ExportedFile, wanted: str) -> tuple[Family, FamilyMatch] | None:
    """Finds a file's family, if it has one, or checks that it fits the `wanted` one."""
    graph, names = file.graph, (*FAMILIES, OTHER)
    if wanted not in ("auto", *names):
        raise InputError(
            f"There is no family {wanted}.{suggestion(wanted, names)} The families are "
            f"{', '.join(names)}."
        )
    if any(operator.endswith("_TRT") for operator in graph.operators) or (
        not file.has("NonMaxSuppression") and file.has_outputs("num_dets")
    ):
        raise file.refusal(
            "ends in TensorRT's NMS plugin, which only TensorRT can run",
            "Export it without the plugin: for YOLOv7, use --grid alone, or add --max-wh 640.",
        )
    if file.task not in _TASKS_WITH_BOXES:
        why = f"is a model for the task {file.task}, which gives no axis-aligned boxes"
        raise file.refusal(why, "Export a detection, segmentation or pose model.")
    if wanted == OTHER:
        return None
    if wanted != "auto" and (fit := FAMILIES[wanted].fit(file)):
        return FAMILIES[wanted], fit

    fits = _fitting(file)
    if wanted != "auto":
        shapes = " and ".join(f"({', '.join(x.shape.split())})" for x in FAMILIES[wanted].outputs)
        why = f"does not fit --family {wanted}, whose outputs are {shapes}"
        raise file.refusal(why, f"Leave out --family.{_options(list(fits))}")
    shown = [name for name, fit in fits.items() if FAMILIES[name].evidence(fit)]
    if len(shown) > 1:
        options = " or ".join(f"--family {name}" for name in shown)
        fix = f"A wrong guess would give a plausible but wrong AP, so choose one: {options}."
        if file.signature.images.name == "pixel_values":
            fix += " Or put the model's config.json and preprocessor_config.json beside it."
        raise file.refusal("fits more than one family", fix)
    # Rotated boxes have an angle among their scores, which could pass for another class.
    if file.has("Cos") and shown in ([], ["ultralytics"]) and not (shown and file.class_names):
        raise no_family(file)
    return (FAMILIES[shown[0]], fits[shown[0]]) if shown else None


def no_family(file: ExportedFile) -> InputError:
    """The error for a file whose outputs cannot be read in any way."""
    return file.refusal("matches no known family", OWN_DECODER + _options(list(_fitting(file))))


def _fitting(file: ExportedFile) -> dict[str, FamilyMatch]:
    # Fitting another family to a file of ours could take a trial run.
    possible = [x for x in FAMILIES.values() if not file.own or x.name.startswith("yolometer-")]
    return {family.name: fit for family in possible if (fit := family.fit(file))}


def _options(families: list[str]) -> str:
    # Other files have the shapes of these, which cannot be read without their metadata.
    if not (names := [x for x in families if x not in ("yolometer-raw", "yolometer-anchor-free")]):
        return ""
    return (
        f" Its shapes alone would allow --family {', '.join(names)}. Use such a family only if the "
        "model's preprocessing and outputs match its description in docs/models.md."
    )
