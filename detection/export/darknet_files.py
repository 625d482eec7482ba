"""Writing a network as Darknet's three files: weights, cfg and class names."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from torch import nn

from detection.data.class_names import assuming_coco, display_names
from detection.models.yolov4.checkpoints.darknet import write_darknet_weights
from detection.models.yolov4.darknet.from_stage_table import spell_out
from detection.models.yolov4.darknet.rewriting import portable_cfg
from detection.models.yolov4.fusion import fuse_batch_norms
from detection.models.yolov4.network import Network
from detection.models.yolov4.scaled_yolov4 import ScaledYOLOv4
from detection.processing.preprocessing import Resizer
from detection.utils.errors import InputError, listing, notify

_NOT_IN_A_LINE = re.compile(r"[\x00-\x1f\x7f\x85\u2028\u2029\ufeff\ud800-\udfff]+")


@contextmanager
def atomic_paths(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """Yields a path to write to for each of `paths`, which they replace if the block succeeds."""
    partials = [_beside(path, "partial") for path in paths]
    try:
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True)
        yield partials
        for partial in partials:
            with partial.open(
                "r+b"
            ) as written:  # or a power cut could leave a name without content
                os.fsync(written.fileno())
        _replace_all(partials, paths)
    except OSError as error:
        raise InputError(
            f"Cannot write {paths[0]}: {error.strerror}. Free some disk space, or choose another "
            "--output."
        ) from None
    finally:
        for partial in partials:
            with suppress(OSError):
                partial.unlink()


def _replace_all(partials: Sequence[Path], paths: Sequence[Path]) -> None:
    backups = [_beside(path, "old") for path in paths]
    try:
        for path, backup in zip(paths, backups, strict=True):
            if os.path.lexists(path):
                path.replace(backup)
        for partial, path in zip(partials, paths, strict=True):
            partial.replace(path)
    except BaseException:  # Ctrl-C too
        for partial, path, backup in zip(partials, paths, backups, strict=True):
            if os.path.lexists(backup):
                backup.replace(path)
            elif not partial.exists():
                path.unlink()
        raise
    for backup in backups:
        backup.unlink(missing_ok=True)


def _beside(path: Path, role: str) -> Path:
    return path.with_name(f".{path.stem}.{os.getpid()}.{role}{path.suffix}")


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
