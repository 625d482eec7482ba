"""A cfg's text with other classes, anchors or decoding, and every other line as it was."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from detection.models.darknet.cfg import Section, parse_sections
from detection.models.darknet.sections import BOX_CHANNELS

Anchors = Sequence[Sequence[tuple[float, float]]]
"""For each head, widths and heights in input pixels."""


def with_decoding(text: str, *, squared: bool) -> str:
    """Makes every [yolo] decode boxes as Scaled-YOLOv4 does, or else as YOLOv3 does."""
    lines = text.split("\n")
    for before, section in pairwise(parse_sections(text, "cfg")):
        if section.kind == "yolo":
            had_sigmoid = before.word("activation", "logistic") == "logistic"
            if had_sigmoid and section.number("new_coords", 0) and not squared:
                put_option(lines, before, "activation", "linear")  # or it would be applied twice
            put_option(lines, section, "new_coords", int(squared))
            put_option(lines, section, "scale_x_y", 2 if squared else 1)
    return "\n".join(lines)


def with_heads(text: str, classes: int, anchors: Anchors) -> str:
    lines = text.split("\n")
    put = partial(put_option, lines)
    flat = [anchor for head_anchors in anchors for anchor in head_anchors]
    pairs = [pair for pair in pairwise(parse_sections(text, "cfg")) if pair[1].kind in BOX_CHANNELS]
    first = 0
    for (convolution, yolo), head_anchors in zip(pairs, anchors, strict=True):
        put(convolution, "filters", len(head_anchors) * (BOX_CHANNELS[yolo.kind] + classes))
        put(yolo, "classes", classes)
        put(yolo, "anchors", ", ".join(f"{width:g},{height:g}" for width, height in flat))
        put(yolo, "num", len(flat))
        put(yolo, "mask", ",".join(map(str, range(first, first + len(head_anchors)))))
        first += len(head_anchors)
    return "\n".join(lines)


def put_option(lines: list[str], section: Section, key: str, value: object) -> None:
    """Replaces an option's line, or adds one below the heading. No entry of `lines` moves."""
    if key in section.lines:
        lines[section.lines[key] - 1] = f"{key}={value}"
    else:
        lines[section.line - 1] += f"\n{key}={value}"
