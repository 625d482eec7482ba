"""Writing a network as Darknet's three files: weights, cfg and class names."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torch import nn

from detection.checkpoints.darknet import write_darknet_weights
from detection.class_names import assuming_coco, display_names
from detection.data.resizing import Resizer
from detection.errors import listing, notify
from detection.models.darknet.from_stage_table import spell_out
from detection.models.darknet.portable import portable_cfg
from detection.models.fusion import fuse_batch_norms
from detection.models.network import Network
from detection.models.scaled_yolov4 import ScaledYOLOv4

_NOT_IN_A_LINE = re.compile(r"[\x00-\x1f\x7f\x85\u2028\u2029\ufeff\ud800-\udfff]+")


class DarknetFiles(NamedTuple):
    weights: Path
    cfg: Path
    names: Path

    @classmethod
    def beside(cls, weights: Path) -> "DarknetFiles":
        return cls(weights, weights.with_suffix(".cfg"), weights.with_suffix(".names"))


def write_darknet_files(
    files: DarknetFiles,
    network: Network,
    cfg: str,
    resizer: Resizer,
    names: Sequence[str],
    *,
    fold: bool = False,
) -> None:
    """Writes the three files.

    Args:
        cfg: The text that the network was built from. A stage table has none, and gets one.
        names: One line for each class, as `name_lines` gives them.
        fold: Folds every batch norm into its convolution, in `network` too.
    """
    if isinstance(network, ScaledYOLOv4):
        cfg, units = spell_out(network, resizer.size)
    else:
        units = network.darknet_order()
    if fold:
        fuse_batch_norms(nn.ModuleList(units))
    has_norms = [isinstance(unit.norm, nn.BatchNorm2d) for unit in units]
    cfg = portable_cfg(cfg, resizer.size, has_norms, letterbox=resizer.mode != "stretch")
    write_darknet_weights(files.weights, units)
    files.cfg.write_bytes(cfg.encode(errors="replace"))
    files.names.write_bytes("".join(f"{name}\n" for name in names).encode())


def name_lines(names: Sequence[str], classes: int) -> list[str]:
    """Returns one line for each class, and warns of any that is not the model's own name."""
    if not names:
        assumed = display_names(None, classes)
        notify(
            assuming_coco(classes)
            if assumed
            else "The model does not name its classes, so the names file lists "
            '"class 0", "class 1" and so on. To name them, give --class-name-path.'
        )
        return list(assumed or (f"class {number}" for number in range(classes)))
    lines = [
        _NOT_IN_A_LINE.sub(" ", name).strip() or f"class {number}"
        for number, name in enumerate(names)
    ]
    if changed := [f"{a!r} as {b!r}" for a, b in zip(names, lines, strict=True) if a.strip() != b]:
        notify(
            "A names file needs exactly one line for each class, so it lists "
            f"{listing(changed, 3)}."
        )
    return lines
