"""The families of exported files. Each is a row of data; docs/models.md says how to add one."""

from dataclasses import replace

from detection.models.exported.family import Family, FamilyMatch, Output
from detection.models.exported.grids import PYRAMIDS, distances_from_cells, follows_cells
from detection.models.exported.outputs import shows_objectness
from detection.processing.layouts import (
    GRID_STRIDES,
    Field,
    Layout,
    are_fractions,
    are_probabilities,
    are_whole,
    cell_count,
)
from detection.processing.preprocessing import IMAGENET, Preprocessing

OTHER = "other"  # the family of a file whose reading is put together from single choices
_LARGEST_LOG_SIZE = 12  # in cells, far beyond any image


def _exported_as(fit: FamilyMatch) -> str | None:
    if own := fit.file.own:
        return "anchor-free" if own.outputs == "decoded" and own.distance_heads else own.outputs
    return None


def _is_unsigned(fit: FamilyMatch) -> bool:
    """Returns whether the metadata names no exporter, so only shapes and operators can tell."""
    return not (fit.file.own or fit.file.is_by_ultralytics)


def _has_rows(
    fit: FamilyMatch,
    axis: int,
    per_cell: int = 1,
    pyramids: tuple[tuple[int, ...], ...] = PYRAMIDS,
) -> bool:
    rows, size = fit.file.length(fit.outputs[0], axis), fit.file.trial_size
    return any(rows == per_cell * cell_count(size, strides) for strides in pyramids)


def _fits_names(fit: FamilyMatch) -> bool:
    return fit.classes == len(fit.file.class_names or ())


def _has_probabilities(fit: FamilyMatch, count: int, axis: int = 2) -> bool:
    """Tells that the columns after the box are no logits, keypoints or bins of distances."""
    scores = fit.file.values(fit.outputs[0]).take(range(4, 4 + count), axis)
    return are_probabilities(scores)


def _ultralytics_head(fit: FamilyMatch) -> str:
    """The kind of head that the metadata or the operators show, in this order."""
    file = fit.file
    if head := file.graph.metadata.get("head"):
        is_rtdetr = head == "RTDETRDecoder"
    else:  # some YOLOs upsample with that operator, but their boxes are in pixels
        is_rtdetr = file.has("GridSample") and not _has_rows(fit, axis=2)
        is_rtdetr = is_rtdetr and are_fractions(file.values(fit.outputs[0])[..., :4])
    if is_rtdetr:
        return "rtdetr"
    if _has_rows(fit, axis=2):  # a YOLO26 may say end2end of its training, whatever was exported
        return "raw"
    arguments = file.literal("args")
    if file.has("NonMaxSuppression"):
        return "nms"
    if file.literal("end2end") is True or file.has("TopK"):
        return "end2end"
    return "nms" if isinstance(arguments, dict) and arguments.get("nms") is True else "raw"


def _is_ultralytics(fit: FamilyMatch, head: str) -> bool:
    """Recognises an Ultralytics head by the metadata, or by the output's name without it."""
    has_its_name = fit.file.has_outputs("output0") and not fit.file.is_by_libreyolo
    is_from_ultralytics = fit.file.is_by_ultralytics or has_its_name
    return is_from_ultralytics and _ultralytics_head(fit) == head


def _is_ultralytics_raw(fit: FamilyMatch) -> bool:
    if fit.file.own or fit.file.is_by_libreyolo:
        return False
    if _fits_names(fit) and _has_rows(fit, axis=2):
        return True
    if _has_rows(fit, axis=1) and not _has_rows(fit, axis=2):  # a converter has transposed it
        return False
    is_named = fit.file.is_by_ultralytics or _fits_names(fit)
    is_like = is_named or (_has_rows(fit, axis=2) and _has_probabilities(fit, fit.classes or 0, 1))
    if is_like and not is_named and shows_objectness(fit.file.values(fit.outputs[0])[0].T):
        return False
    return is_like and _ultralytics_head(fit) == "raw"


def _ends_in_labels(fit: FamilyMatch) -> bool:
    """Tells a last column of class numbers from one of probabilities, which may all be 1."""
    table = fit.file.values(fit.outputs[0])
    return table.shape[-1] == 6 and are_whole(table[..., 5]) and not (table[..., 5] == 1).all()


def _is_older_rtdetr(fit: FamilyMatch) -> bool:
    """Recognises the older RT-DETR export. With two classes, it has the newer one's shape."""
    fits_names = _fits_names(fit) or not fit.file.class_names
    return _is_ultralytics(fit, "rtdetr") and fits_names and not _ends_in_labels(fit)


def _is_newer_rtdetr(fit: FamilyMatch) -> bool:
    may_be_older = len(fit.file.class_names or "ab") == 2
    return _is_ultralytics(fit, "rtdetr") and (not may_be_older or _ends_in_labels(fit))


def _is_libreyolo9(fit: FamilyMatch) -> bool:
    family = fit.file.graph.metadata.get("model_family")
    return fit.file.is_by_libreyolo and family in ("yolo9", "yolo9_p2") and _has_rows(fit, axis=2)


def _is_signed_by_yolov5(fit: FamilyMatch) -> bool:
    """Recognises YOLOv5's metadata. Names are not enough: users add them to any family."""
    return _fits_names(fit) and "stride" in fit.file.graph.metadata


def _is_yolov5(fit: FamilyMatch) -> bool:
    if not (_is_unsigned(fit) and _ultralytics_head(fit) == "raw"):
        return False
    return _is_signed_by_yolov5(fit) or (
        _has_rows(fit, axis=1, per_cell=3)
        and _has_probabilities(fit, 1 + (fit.classes or 0))
        and not _ends_in_labels(fit)
    )


def _is_yolov7_with_nms(fit: FamilyMatch) -> bool:
    """Others have seven columns too, but name them, or put the class before the box."""
    table, name = fit.file.values(fit.outputs[0]), fit.file.graph.outputs[fit.outputs[0]].name
    is_alike = "classid" not in name and not (
        len(table)
        and are_whole(table[:, 1])
        and are_probabilities(table[:, 2])
        and table[:, 2].any()
    )
    return fit.file.has("NonMaxSuppression") and is_alike


def _is_yolox(fit: FamilyMatch, is_decoded: bool) -> bool:
    """Recognises YOLOX by its output values, since YOLOv6 has the same shape.

    YOLOv6 has boxes in pixels and an objectness of 1.
    """
    if not (_is_unsigned(fit) and _has_rows(fit, axis=1, pyramids=(GRID_STRIDES,))):
        return False
    if fit.file.has("Exp") != is_decoded or not _has_probabilities(fit, 1 + (fit.classes or 0)):
        return False
    rows, size = fit.file.values(fit.outputs[0])[0], fit.file.trial_size
    if _ends_in_labels(fit) or (rows[:, 4] == 1).all():
        return False
    if is_decoded:
        return True
    is_in_fractions = follows_cells(distances_from_cells(rows[:, :4] * (*size, *size), size))
    return bool(rows[:, 2:4].max() < _LARGEST_LOG_SIZE) and not is_in_fractions


def _is_yolov6(fit: FamilyMatch) -> bool:
    if not (_is_unsigned(fit) and _has_rows(fit, axis=1)):
        return False
    return bool((fit.file.values(fit.outputs[0])[..., 4] == 1).all())


def _is_torchvision(fit: FamilyMatch) -> bool:
    """Recognises a torchvision export.

    The ONNX Model Zoo's R-CNNs have the same outputs, but do not normalise the image themselves.
    """
    if fit.outputs == (2, 0, 1):  # yolort's scores, labels and boxes, which have no background
        return False
    return fit.file.graph.normalises_first or not fit.file.has("RoiAlign")


def _is_hugging_face(
    fit: FamilyMatch, model_types: tuple[str, ...], coco_columns: int | None
) -> bool:
    """Recognises a Hugging Face export of one of these model types.

    Without config.json, COCO's number of columns decides. Any other number fits every type.
    """
    file = fit.file
    if not (
        file.signature.images.name == "pixel_values" and file.has_outputs("logits", "pred_boxes")
    ):
        return False
    if file.sidecars.model_type:
        return file.sidecars.model_type in model_types
    columns = file.length(fit.outputs[0], 2)
    return coco_columns is not None and (columns == coco_columns or columns not in (80, 91, 92))


_ULTRALYTICS = Preprocessing(rounding="up")
_YOLOV5 = Preprocessing(rounding="up", filter="area")
_YOLOV4 = Preprocessing.of_yolov4("letterbox")
_YOLOX = Preprocessing(channel_order="bgr", scale=1, alignment="top-left", rounding="down")
_STRETCHED = Preprocessing("stretch")
_RTDETR = Preprocessing("stretch", filter="pillow-bilinear")
_DETR = Preprocessing("short-side", filter="pillow-bilinear", long_side=1333, **IMAGENET)

_WITH_OBJECTNESS = Layout(Field(0, 0), Field(0, 5), objectness=Field(0, 4), box_format="cxcywh")
_CELLS_LAST = Layout(Field(0, 0), Field(0, 4), box_format="cxcywh", is_transposed=True)
_LISTED = Layout(Field(0, 0), Field(0, 4), labels=Field(0, 5), nms="none")
_LISTED_APART = Layout(Field(0), Field(1), labels=Field(2), nms="model")
_QUERIES = Layout(
    Field(1), Field(0), box_format="cxcywh", in_fractions=True, activation="sigmoid", nms="none"
)
_LOGITS = (Output("B N C", "logits"), Output("B N 4", "pred_boxes"))

# fmt: off
_YOLOX_ROW = Family(
    "yolox", (Output("B N 5+C"),), replace(_WITH_OBJECTNESS, box_format="grid"), _YOLOX,
    lambda fit: _is_yolox(fit, is_decoded=False))
_YOLOX_DECODED_ROW = replace(
    _YOLOX_ROW, name="yolox-decoded", layout=_WITH_OBJECTNESS,
    evidence=lambda fit: _is_yolox(fit, is_decoded=True))
_YOLOX_LEGACY = replace(_YOLOX, channel_order="rgb", scale=1 / 255, **IMAGENET)
_RTDETR_ROW = Family(
    "rtdetr",
    (Output("B N 4", "boxes"), Output("B N", "scores"), Output("B N", "labels", is_integer=True)),
    replace(_LISTED_APART, nms="none"), _RTDETR,
    lambda fit: "orig_target_sizes" in (port.name for port in fit.file.graph.inputs),
    takes_sizes=True)
_DETR_ROW = Family(
    "hf-detr", (Output("B N 1+C", "logits"), _LOGITS[1]), replace(_QUERIES, activation="softmax"),
    _DETR, lambda fit: _is_hugging_face(fit, ("detr", "table-transformer"), 92),
    size=800, stride=1, other_ranks=(3, 4))


def _variant(row: Family, name: str, preprocessing: Preprocessing) -> Family:
    """A family that no file can show, so only `--family` chooses it."""
    return replace(
        row, name=name, preprocessing=preprocessing, evidence=Family.evidence
    )


_ROWS = (
    Family("yolometer-raw", (Output("B K H W", repeats=True),), None, _YOLOV4,
        lambda fit: _exported_as(fit) == "raw"),
    Family("yolometer-decoded", (Output("B N 5+C"),), _WITH_OBJECTNESS, _YOLOV4,
        lambda fit: _exported_as(fit) == "decoded" or fit.file.has_outputs("candidates")),
    Family("yolometer-anchor-free", (Output("B 4+C N"),), _CELLS_LAST, _ULTRALYTICS,
        lambda fit: _exported_as(fit) == "anchor-free"),
    Family("yolometer-nms", _RTDETR_ROW.outputs, _LISTED_APART, _YOLOV4,
        lambda fit: fit.file.has_outputs("boxes", "scores", "labels", "count"), other_ranks=(1,),
        class_operator="NonMaxSuppression"),

    Family("ultralytics", (Output("B 4+C+X N"),), _CELLS_LAST, _ULTRALYTICS,
        _is_ultralytics_raw, other_ranks=(4,)),
    Family("ultralytics-end2end", (Output("B N 6+X"),), _LISTED, _ULTRALYTICS,
        lambda fit: _is_ultralytics(fit, "end2end"), other_ranks=(4,)),
    Family("ultralytics-nms", (Output("B N 6+X"),), replace(_LISTED, nms="model"), _ULTRALYTICS,
        lambda fit: _is_ultralytics(fit, "nms"), other_ranks=(4,), is_traced_for_batch=True,
        class_operator="ArgMax"),
    Family("ultralytics-rtdetr", (Output("B N 4+C"),),
        Layout(Field(0, 0), Field(0, 4), box_format="cxcywh", in_fractions=True, nms="none"),
        _STRETCHED, _is_older_rtdetr),
    Family("ultralytics-rtdetr-end2end", (Output("B N 6"),),
        replace(_LISTED, box_format="cxcywh", in_fractions=True), _STRETCHED,
        _is_newer_rtdetr),

    Family("yolov5", (Output("B N 5+C+X"),), _WITH_OBJECTNESS, _YOLOV5, _is_yolov5,
        other_ranks=(4, 5)),
    Family("yolov7-heads", (Output("B A H W 5+C", repeats=True),), None, _YOLOV5,
        lambda fit: len(fit.outputs) in (3, 4) and bool(fit.file.values(0).min() < 0)),  # logits
    Family("yolov7-end2end", (Output("N 7"),),
        Layout(Field(0, 1), Field(0, 6), labels=Field(0, 5), image=Field(0, 0),
            has_batch_axis=False, nms="model"),
        _YOLOV5, _is_yolov7_with_nms, class_operator="ArgMax"),

    Family("yolov6", (Output("B N 5+C"),), _WITH_OBJECTNESS, Preprocessing(), _is_yolov6),
    Family("libreyolo", (Output("B 4+C N"),), replace(_CELLS_LAST, box_format="xyxy"),
        Preprocessing(alignment="top-left", rounding="down"), _is_libreyolo9),

    _YOLOX_ROW,
    _YOLOX_DECODED_ROW,
    _variant(_YOLOX_ROW, "yolox-legacy", _YOLOX_LEGACY),
    _variant(_YOLOX_DECODED_ROW, "yolox-legacy-decoded", _YOLOX_LEGACY),

    _RTDETR_ROW,
    _variant(_RTDETR_ROW, "deimv2-large", replace(_RTDETR, **IMAGENET)),

    _DETR_ROW,
    replace(_DETR_ROW, name="hf-yolos", stride=16,
        evidence=lambda fit: _is_hugging_face(fit, ("yolos",), None)),
    Family("hf-deformable-detr", _LOGITS, replace(_QUERIES, best=100), _DETR,
        lambda fit: _is_hugging_face(fit, ("conditional_detr", "deformable_detr"), 91),
        size=800, stride=1, other_ranks=(3, 4)),
    Family("hf-rtdetr", _LOGITS, _QUERIES, _RTDETR,
        lambda fit: _is_hugging_face(fit, ("rt_detr", "rt_detr_v2", "d_fine", "deimv2"), 80),
        other_ranks=(3, 4), keeps_one_per_row=True),

    Family("rfdetr", (Output("B N C", "labels"), Output("B N 4", "dets")),
        replace(_QUERIES, best=300), replace(_RTDETR, **IMAGENET),
        lambda fit: fit.file.has_outputs("dets", "labels"),
        size=560, stride=1, other_ranks=(3, 4), background="last"),
    Family("torchvision", (Output("N 4"), Output("N"), Output("N", is_integer=True)),
        replace(_LISTED_APART, has_batch_axis=False),
        Preprocessing("none", padding=0, alignment="top-left"),
        _is_torchvision, stride=1, other_ranks=(2, 3, 4), class_operator="Softmax",
        background="first", includes_stem=True),
    Family("pytorch-yolov4", (Output("B N 1 4", "boxes"), Output("B N C", "confs")),
        Layout(Field(0), Field(1), in_fractions=True), _STRETCHED,
        lambda fit: fit.file.has_outputs("boxes", "confs")),

    # Its labels leave out the background, which most label files list first.
    Family("tflite-postprocess",
        (Output("B N 4", "boxes"), Output("B N", "scores"), Output("B N", "classes"),
            Output("B", "count")),
        replace(_LISTED_APART, count=Field(3), box_format="yxyx", in_fractions=True,
            class_offset=-1),
        replace(_STRETCHED, mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5)),
        lambda fit: fit.file.has("TFLite_Detection_PostProcess"), stride=1, background="first"),
    Family("detection-output", (Output("1 1 N 7"),),
        Layout(Field(0, 3), Field(0, 2), labels=Field(0, 1), image=Field(0, 0), in_fractions=True,
            has_batch_axis=False, nms="model"),
        replace(_STRETCHED, channel_order="bgr", scale=1),
        lambda fit: fit.file.has("DetectionOutput"), stride=1, background="first",
        includes_stem=True),
)
# fmt: on
FAMILIES = {family.name: family for family in _ROWS}
