"""A weights file that has been recognised, whatever its format."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from detection.models.weights.state_dict import damaged_tensor
from detection.models.yolov4.network import Network
from detection.utils.errors import InputError, listing
from detection.utils.files import file_stamp, sha256_of


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    format: str
    load_into: Callable[[Network], None]
    # What the file says of itself, under config keys. It overrules a config file.
    settings: dict[str, Any] = field(default_factory=dict)
    # What a config file may overrule, such as the input size.
    defaults: dict[str, Any] = field(default_factory=dict)
    family_config: str | None = None  # the bundled config to start from when none is given
    darknet_cfg: str = ""  # the text of a cfg that the file holds
    stamp: tuple[int, ...] | None = None  # the file's `file_stamp` before it was first read

    @cached_property
    def sha256(self) -> str:
        """The digest of the file as it was opened."""
        digest = sha256_of(self.path)
        self.require_unchanged()
        return digest

    def require_unchanged(self) -> None:
        """Refuses a file that was replaced since it was opened: its digest would be another's."""
        if self.stamp is not None and file_stamp(self.path) != self.stamp:
            raise InputError(
                f"{self.path} changed while it was being read. Copy it to a file that nothing "
                "writes to, and give that."
            )


def check_tensors(
    path: Path, stored: Mapping[str, Tensor], needed: Mapping[str, tuple[int, ...]]
) -> None:
    """Raises an error that names any missing, unexpected, wrongly shaped or non-finite tensors."""
    shared = [name for name in needed if name in stored]
    problems = {
        "missing": [name for name in needed if name not in stored],
        "unexpected": [name for name in stored if name not in needed],
        "with the wrong shape": [
            f"{name} {tuple(stored[name].shape)} instead of {needed[name]}"
            for name in shared
            if stored[name].shape != needed[name]
        ],
    }
    if any(problems.values()):
        found = "; ".join(
            f"{kind}: {listing(names, 4)}" for kind, names in problems.items() if names
        )
        raise InputError(
            f"{path} does not fit its network. Tensors {found}. Use an intact copy of the file, "
            "and no flags or keys that change the architecture."
        )
    if damaged := [name for name in shared if not stored[name].isfinite().all()]:
        raise damaged_tensor(path, listing(damaged, 4))
