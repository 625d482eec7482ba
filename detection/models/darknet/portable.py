"""Rewriting a cfg so that Darknet and OpenCV 4 read it as we do.

The three readers differ in their syntax and their defaults. Only the lines on which they would
disagree are changed.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

from detection.models.darknet.cfg import Section, parse_sections
from detection.models.darknet.rewriting import put_option
from detection.models.darknet.sections import BOX_CHANNELS
from detection.structures import Size

# Without these, OpenCV sets scores below 0.2 to zero, and its early releases run an NMS of their
# own within each head. Darknet ignores both.
_OPENCV_OPTIONS = {"thresh": 0.001, "nms_threshold": 0}

Options = Mapping[str, object]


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
