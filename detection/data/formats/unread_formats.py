"""Recognising label formats that are not read, so that an error can say what a file is."""

import re
from typing import Any

CONVERT = "Convert it to COCO JSON, YOLO text labels or Pascal VOC XML."

# By keys of the file's object, or of the first object in its list.
_JSON_KEYS = {
    "BDD100K's (Scalabel) labels": [{"name", "labels"}, {"frames"}],
    "Label Studio's own JSON, not its COCO export": [{"data", "annotations"}, {"image", "label"}],
    "Create ML's JSON": [{"image", "annotations"}, {"imagefilename"}],
    "LabelMe's JSON": [{"shapes"}],
    "a project of the VGG Image Annotator": [{"_via_img_metadata"}],
    "Supervisely's JSON": [{"objects", "size"}],
}
_NUMBER = r"-?[0-9.]+"
_LINES = {
    "VisDrone's `left,top,width,height,score,category,truncation,occlusion`": r"-?\d+(,-?\d+){7},?",
    "MOT's `frame,id,left,top,width,height,...`": rf"\d+,-?\d+(,{_NUMBER}){{7,8}}",
    "KITTI's `type truncated occluded alpha left top ...`": rf"[A-Za-z]\S*( {_NUMBER}){{14,15}}",
    "DOTA's four corners and a class name": rf"({_NUMBER} ){{8}}[A-Za-z].*|imagesource:.*",
}


def json_format(content: Any) -> str | None:
    """Names the format that the content of a JSON file looks like."""
    first = content[0] if isinstance(content, list) and content else content
    keys = set(first) if isinstance(first, dict) else set()
    return next((name for name, marks in _JSON_KEYS.items() if any(map(keys.__ge__, marks))), None)


def line_format(line: str) -> str | None:
    """Names the format that a line of a label file looks like."""
    line = " ".join(line.split()).replace(", ", ",")
    return next((name for name, pattern in _LINES.items() if re.fullmatch(pattern, line)), None)
