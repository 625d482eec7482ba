"""Rewriting a cfg's text: for other classes, anchors or decoding, and for other readers.

The three readers differ in their syntax and their defaults. Only the lines on which they would
disagree are changed.
"""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise

from detection.models.yolov4.darknet.cfg import Section, parse_sections
from detection.models.yolov4.darknet.sections import BOX_CHANNELS
from detection.structures import Size

Anchors = Sequence[Sequence[tuple[float, float]]]
"""For each head, widths and heights in input pixels."""
# Without these, OpenCV sets scores below 0.2 to zero, and its early releases run an NMS of their
# own within each head. Darknet ignores both.
_OPENCV_OPTIONS = {"thresh": 0.001, "nms_threshold": 0}

Options = Mapping[str, object]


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


def portable_cfg(text: str, size: Size, has_norms: Sequence[bool], *, letterbox: bool) -> str:
    """Returns the cfg to deploy.

    Args:
        has_norms: For each [convolutional], whether the weights file holds a batch norm for it.
    """
    text = _with_plain_syntax(text)
    lines, sections = text.split("\n"), parse_sections(text, "cfg")

    def change(section: Section, options: Options) -> None:
        for key, value in options.items():
            if section.values.get(key) != str(value):
                put_option(lines, section, key, value)

    net = sections[0]
    change(net, size._asdict())
    if letterbox or "letter_box" in net.values:
        change(net, {"letter_box": int(letterbox)})
    convolutions = [section for section in sections if section.kind == "convolutional"]
    for section, has_norm in zip(convolutions, has_norms, strict=True):
        change(section, _norm_options(section, has_norm))
    for section in sections:
        change(section, {k: v for k, v in _defaults(section).items() if k not in section.values})
        if section.values.get("activation") == "silu":  # Darknet would fall back to ReLU
            change(section, {"activation": "swish"})
    for before, section in pairwise(sections):
        if section.kind not in BOX_CHANNELS:
            continue
        change(section, {"num": len(section.numbers("anchors")) // 2})
        is_squared = section.kind == "yolo" and section.number("new_coords", 0)
        if is_squared and before.values.get("activation") == "linear":
            change(before, {"activation": "logistic"})  # neither program adds the sigmoid itself
        counters = section.values.get("counters_per_class")
        if counters and counters.count(",") + 1 != section.number("classes", 20):  # Darknet exits
            row = section.lines["counters_per_class"] - 1
            lines[row] = f"# For other classes: {lines[row]}"
    return "\n".join(lines).rstrip("\n") + "\n"


def _norm_options(section: Section, has_norm: bool) -> Options:
    if has_norm:
        return {"batch_normalize": 1}  # OpenCV knows neither cbn=1 nor batch_normalize=2
    return {key: 0 for key in ("batch_normalize", "cbn") if key in section.values}


def _defaults(section: Section) -> Options:
    """The options that one of the programs needs, or for which it has another default."""
    if section.kind in BOX_CHANNELS:
        mask = ",".join(map(str, range(section.integer("num", 1))))
        return {"classes": 20, "mask": mask} | (_OPENCV_OPTIONS if section.kind == "yolo" else {})
    if section.kind == "maxpool":
        return {"stride": 1, "size": section.integer("stride", 1)}
    by_kind: dict[str, Options] = {
        "net": {"channels": 3},
        "convolutional": {"filters": 1, "size": 1, "activation": "logistic"},
        "upsample": {"stride": 2},
    }
    return by_kind.get(section.kind, {})


def _with_plain_syntax(text: str) -> str:
    """Removes aliases, repeated keys, trailing commas, and comments at the end of a line."""
    sections = parse_sections(text, "cfg")
    headings = {section.line: f"[{section.kind}]" for section in sections}
    options = {line for section in sections for line in section.lines.values()}
    lines = []
    for number, written in enumerate(text.split("\n"), start=1):
        code = re.split("[#;]", written, maxsplit=1)[0]
        comment = written[len(code) :]
        code = re.sub(r"[^\S \t]", " ", code)  # Darknet keeps, for one, a no-break space
        if not code.strip():
            lines.append(code + comment)
        elif number in headings or number in options:
            plain = headings.get(number) or re.sub(r"[\s,]+$", "", code)
            lines += [comment, plain] if comment else [plain]
        else:  # of two equal keys Darknet takes the first, and OpenCV the last
            lines.append(f"# Repeated: {written}")
    return "\n".join(lines)
