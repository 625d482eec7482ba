"""One entry of a COCO file's `annotations`, with the fields that tools add to it."""

import math
import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from detection.data.dataset import Annotation
from detection.data.formats import box_fields
from detection.data.formats.box_fields import pixels
from detection.data.formats.box_formats import IN_WORDS, Box, BoxFormat, to_xywh
from detection.data.formats.options import LabelOptions

_LARGEST_AREA = 1e10  # COCO's evaluation leaves out any larger object


class CocoObject(NamedTuple):
    numbers: Sequence[float]
    is_xywh: bool  # because it comes from an outline, or its `bbox_mode` was applied
    area: float  # some tools write 0 or -1 for an area that they have not measured
    crowd: bool
    difficult: bool
    rotation: float  # CVAT's, in degrees

    @classmethod
    def parse(cls, annotation: dict[str, Any], options: LabelOptions) -> "CocoObject":
        """Raises ValueError or TypeError for a value that cannot be used."""
        box, mode = annotation.get("bbox"), annotation.get("bbox_mode")
        numbers: Sequence[float] | None = None if box else _around_outlines(annotation)
        is_xywh = numbers is not None or mode is not None
        if numbers is None:
            if not isinstance(box, list) or len(box) != 4:
                raise ValueError(f"bbox must be [x, y, width, height], not {reprlib.repr(box)}")
            numbers = [pixels(value, "bbox") for value in box]
            numbers = numbers if mode is None else box_fields.as_xywh(numbers, mode)
        area = pixels(annotation.get("area") or 0, "area", _LARGEST_AREA)
        if area <= 0:
            pixels(numbers[2] * numbers[3], "the area of bbox", _LARGEST_AREA)
        if str(crowd := annotation.get("iscrowd") or 0).lower() not in ("true", "false"):
            pixels(crowd, "iscrowd")
        rotation = 0.0
        if not annotation.get("segmentation"):  # with an outline, the box encloses that
            rotation = box_fields.rotation(_nested(annotation, "attributes"))
            if options.box_format is None:
                box_fields.refuse_unknown_angle(annotation, "xywh")
        marks = box_fields.markers(all_fields(annotation), options.ignore_field)
        return cls(numbers, is_xywh, area, *marks, rotation)

    def confirmed_formats(self, annotation: dict[str, Any]) -> set[BoxFormat]:
        """Returns the box formats that agree with the object's outline, or else with its area."""
        try:
            around = _around_outlines(annotation)
        except ValueError:  # with a box, the outline is not needed
            around = None
        if around:
            slack = 1 + 0.02 * max(around[2:])
            return {x for x in IN_WORDS if math.dist(to_xywh(self.numbers, x), around) <= slack}
        # An area of width times height proves nothing: converters compute it from the same numbers.
        _, _, width, height = to_xywh(self.numbers, "xyxy")
        is_corners = min(width, height) > 0 and math.isclose(
            self.area, width * height, rel_tol=2e-3
        )
        return {"xyxy"} if is_corners and not self._has_area_of_numbers else set()

    def annotation(self, category: int, box_format: BoxFormat) -> Annotation:
        box = to_xywh(self.numbers, "xywh" if self.is_xywh else box_format)
        box = box_fields.enclosing_rotated(box, self.rotation) if self.rotation else box
        is_misread = box_format == "xyxy" and not self.is_xywh and self._has_area_of_numbers
        area = max(box[2], 0) * max(box[3], 0) if self.area <= 0 or is_misread else self.area
        return Annotation(box, category, area, self.crowd, self.difficult)

    @property
    def _has_area_of_numbers(self) -> bool:
        return math.isclose(self.area, self.numbers[2] * self.numbers[3], rel_tol=2e-3)


def all_fields(annotation: dict[str, Any]) -> dict[str, Any]:
    """Returns an object's fields, with CVAT's `attributes` and CrowdHuman's `extra`."""
    return _nested(annotation, "extra") | _nested(annotation, "attributes") | annotation


def _nested(annotation: dict[str, Any], key: str) -> dict[str, Any]:
    return fields if isinstance(fields := annotation.get(key), dict) else {}


def _around_outlines(annotation: dict[str, Any]) -> Box | None:
    outlines = annotation.get("segmentation")
    if not (isinstance(outlines, list) and all(isinstance(x, list) for x in outlines)):
        return None
    points = [pixels(value, "segmentation") for outline in outlines for value in outline]
    return Annotation.of_corners(points[::2], points[1::2], 0).box if len(points) > 1 else None
