"""The rules for the detection heads. Each gives raw maps, and says how to decode them."""

from dataclasses import dataclass

import numpy as np

from detection.models.ultralytics.layers import kernel_of, run
from detection.models.ultralytics.maps import Map
from detection.models.ultralytics.tree import Module
from detection.structures import DistanceHead, Head
from detection.utils.errors import InputError

ONE_TO_ONE, ONE_TO_MANY = "one-to-one", "one-to-many"
# What each kind of head also predicts, which is not computed.
_FURTHER = {
    "Detect": None, "v10Detect": None, "Segment": "masks", "Segment26": "masks",
    "Pose": "keypoints", "Pose26": "keypoints",
}  # fmt: skip
_OF_MASKS_AND_KEYPOINTS = (
    "cv4", "one2one_cv4", "detect", "proto", "nm", "npr", "kpt_shape", "nk", "nk_sigma",
    "flow_model", "cv4_kpts", "cv4_sigma", "one2one_cv4_kpts", "one2one_cv4_sigma",
)  # fmt: skip
# Grids that the last call left, and switches that validation and export set.
_LEFT_BY_CALLS = (
    "shape", "strides", "grid", "anchor_grid", "export", "format", "dynamic", "onnx_dynamic",
    "end2end", "_end2end", "max_det", "agnostic_nms", "xyxy", "legacy",
)  # fmt: skip


@dataclass(frozen=True)
class HeadMaps:
    """A network's outputs, by name, with what a decoder must know of them."""

    maps: dict[str, Map]
    classes: int
    heads: tuple[Head, ...] = ()
    distance_heads: tuple[DistanceHead, ...] = ()
    is_one_to_one: bool = False
    left_out: str | None = None  # masks or keypoints


def head_maps(module: Module, levels: list[Map], wanted: str) -> HeadMaps:
    """Applies the last module of a network. `wanted` is the value of `model.head`."""
    module.expect(module.kind in _FURTHER, "is no detection head of a known class")
    with module.reading():
        module.skip(*_LEFT_BY_CALLS)
        module.require(nl=(len(levels),))
        strides, stated = [x.stride for x in levels], module.value("stride")
        module.expect(stated == strides, f"has the strides {stated}, but its layers give {strides}")
        if module.has("m"):
            _require_head(wanted, [ONE_TO_MANY])
            return _with_anchors(module, levels)
        return _anchor_free(module, levels, wanted)


def _with_anchors(module: Module, levels: list[Map]) -> HeadMaps:
    """YOLOv5's: one convolution gives each anchor's box, objectness, classes and mask."""
    classes, count, columns = module.count("nc"), module.count("na"), module.count("no")
    left_out = _FURTHER[module.kind]
    module.expect(
        columns == 5 + classes + (module.count("nm") if left_out else 0), "has more outputs"
    )
    module.skip(*_OF_MASKS_AND_KEYPOINTS if left_out else ())
    module.require_finite(in_cells := module.weight("anchors", len(levels), count, 2))
    maps, heads = {}, list[Head]()
    for conv, x, anchors in zip(module["m"].items(len(levels)), levels, in_cells, strict=True):
        kernel = kernel_of(conv)
        kept = np.arange(len(kernel.bias)).reshape(count, columns)[:, : 5 + classes]
        maps[f"head{len(heads)}"] = x.convolved(kernel.rows(kept.ravel()), conv.name)
        heads.append(Head(tuple(map(tuple, (anchors * x.stride).tolist())), x.stride))
    return HeadMaps(maps, classes, tuple(heads), left_out=left_out)


def _anchor_free(module: Module, levels: list[Map], wanted: str) -> HeadMaps:
    """YOLOv8's and later: one branch gives the box, and another the classes."""
    classes, bins = module.count("nc"), module.count("reg_max")
    module.require(no=(4 * bins + classes,))
    module.skip("anchors", *_OF_MASKS_AND_KEYPOINTS if _FURTHER[module.kind] else ())
    _check_bins(module["dfl"], bins)
    trained = {
        name: [module[prefix + branch].items(len(levels)) for branch in ("cv2", "cv3")]
        for name, prefix in ((ONE_TO_ONE, "one2one_"), (ONE_TO_MANY, ""))
        if module.has(f"{prefix}cv2")
    }
    # Fusing a model drops one head, or puts identities in its place.
    usable = {name: x for name, x in trained.items() if x[0][0].kind != "nn.Identity"}
    module.expect(usable, "has no box branch")
    chosen = _require_head(wanted, list(usable))
    maps: dict[str, Map] = {}
    for number, (x, *branches) in enumerate(zip(levels, *usable[chosen], strict=True)):
        boxes, logits = (run(branch, x) for branch in branches)
        fits = (boxes.channels, logits.channels, boxes.sides, logits.sides)
        module.expect(fits == (4 * bins, classes, x.sides, x.sides), "has other outputs")
        maps |= {f"boxes{number}": boxes, f"classes{number}": logits}
    heads = tuple(DistanceHead(x.stride, bins) for x in levels)
    return HeadMaps(maps, classes, (), heads, chosen == ONE_TO_ONE, _FURTHER[module.kind])


def _check_bins(module: Module, bins: int) -> None:
    """Checks that bin i stands for a distance of i cells, as the decoder takes it."""
    module.expect(module.kind == ("DFL" if bins > 1 else "nn.Identity"), "decodes in another way")
    with module.reading():
        if bins > 1:
            module.require(c1=(bins,))
            kernel = kernel_of(module["conv"])
            is_plain = np.array_equal(kernel.weights.ravel(), np.arange(bins))
            module.expect(is_plain and not kernel.bias.any(), "has trained distances for its bins")


def _require_head(wanted: str, present: list[str]) -> str:
    if wanted not in ("auto", *present):
        raise InputError(f"This checkpoint has only a {present[0]} head. Leave out --head.")
    return present[0] if wanted == "auto" else wanted
