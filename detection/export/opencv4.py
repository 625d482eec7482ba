"""Where OpenCV 4 departs from Darknet when it runs a cfg, as observed in release 4.14."""

from collections.abc import Iterator, Sequence

from detection.models.yolov4.darknet.cfg import Section

NORM_EPSILON = 1e-6  # Darknet's is 1e-5

_SECTIONS = {
    "net", "avgpool", "convolutional", "dropout", "maxpool", "route", "sam", "scale_channels",
    "shortcut", "upsample", "yolo",
}  # fmt: skip


def unsupported_features(sections: Sequence[Section]) -> list[str]:
    """Names what OpenCV 4 would refuse in a cfg, or compute wrongly without an error."""
    return list(dict.fromkeys(name for section in sections for name in _unsupported(section)))


def _unsupported(section: Section) -> Iterator[str]:
    if section.kind not in _SECTIONS:
        yield f"[{section.kind}]"
    if section.values.get("activation") == "relu6":
        yield "activation=relu6"
    if section.kind in ("convolutional", "maxpool"):
        stride = section.integer("stride", 1)
        yield from (k for k in ("stride_x", "stride_y") if section.integer(k, stride) != stride)
    if section.kind == "convolutional":
        if min(section.integer("dilation", 1), section.integer("size", 1)) > 1:
            yield "dilation"
    elif section.kind == "shortcut" and len(section.numbers("from")) > 1:
        yield "a [shortcut] from several layers"
    elif section.kind == "scale_channels" and section.number("scale_wh", 0):
        yield "scale_wh"
    elif len(section.numbers("layers")) > 1 and section.integer("groups", 1) > 1:
        yield "a [route] with groups of several layers"
