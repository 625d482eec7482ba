"""Our own format: a safetensors file whose metadata describes its network. See docs/formats.md."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from detection.models.weights.torch_file import StoredModel
from detection.models.yolov4.checkpoints.checkpoint import Checkpoint, check_tensors
from detection.models.yolov4.checkpoints.scaled_yolov4 import scaled_yolov4_checkpoint
from detection.models.yolov4.fusion import fuse_batch_norms
from detection.models.yolov4.network import Network
from detection.utils.arrays import as_array
from detection.utils.errors import InputError

VERSION = 1
TRAINING_PREFIX = "training."  # of the tensors that only a resumed training reads
_KEY = "yolometer"


@dataclass(frozen=True)
class Description:
    """The metadata that describes a file's network. The fields are as in `Checkpoint`."""

    fused: bool
    settings: dict[str, Any]
    defaults: dict[str, Any]
    darknet_cfg: str


def write_tensors(
    path: Path,
    tensors: Mapping[str, Tensor],
    description: Description,
    metadata: Mapping[str, str] | None = None,
) -> None:
    header = {"format": "pt", _KEY: json.dumps({"version": VERSION, **asdict(description)})}
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    path.touch()
    mode = path.stat().st_mode  # the library would leave it readable by its owner alone
    try:
        save_file(contiguous, path, {**header, **(metadata or {})})
        path.chmod(mode)
    except SafetensorError as error:  # as which it reports a full disk
        raise OSError(0, str(error)) from None


def open_safetensors(path: Path) -> Checkpoint:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        if _KEY not in metadata:  # a state dict that its owner converted
            return scaled_yolov4_checkpoint(
                path, StoredModel({x: as_array(y) for x, y in load_file(path).items()})
            )
        description = json.loads(metadata[_KEY])
        if description["version"] > VERSION:
            raise InputError(
                f"{path} has format version {description['version']}, and this release reads up "
                f"to {VERSION}. Upgrade yolometer."
            )
        fused = bool(description["fused"])
        return Checkpoint(
            path,
            "safetensors",
            partial(_load, path=path, fused=fused),
            settings=dict(description["settings"])
            | ({"model.fuse_batch_norm": True} if fused else {}),
            defaults=dict(description["defaults"]),
            darknet_cfg=str(description["darknet_cfg"]),
        )
    except (SafetensorError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(
            f"{path} is a safetensors file that is cut short or damaged ({str(error)[:100]}). "
            "Download or copy it again."
        ) from None


def _load(network: Network, path: Path, fused: bool) -> None:
    if fused:
        fuse_batch_norms(network)  # for its structure: the values are replaced
    with safe_open(path, "pt") as file:
        names = [name for name in file.keys() if not name.startswith(TRAINING_PREFIX)]  # noqa: SIM118
        stored = {name: file.get_tensor(name) for name in names}
    check_tensors(
        path, stored, {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}
    )
    network.load_state_dict(stored)
