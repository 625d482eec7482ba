"""Files written by torch.save, in the zip form or the older stream, read without torch.load.

torch.load cannot open the stream safely when it holds modules, and runs TorchScript archives.
"""

import io
import mmap
import struct
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from detection.models.weights.inert_pickle import StandIn, UnexpectedCodeError, load_inert
from detection.utils.errors import InputError

_STREAM_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_DTYPES = {
    "Float": torch.float32, "Half": torch.float16, "Double": torch.float64,
    "BFloat16": torch.bfloat16, "Long": torch.int64, "Int": torch.int32, "Short": torch.int16,
    "Char": torch.int8, "Byte": torch.uint8, "Bool": torch.bool,
}  # fmt: skip
_MOST_MODULES = 50_000  # P7 has 1,500


@dataclass
class StoredModel:
    """The model in a file. Names are dotted, as in a state dict."""

    tensors: dict[str, Tensor]
    modules: dict[str, StandIn] = field(default_factory=dict)  # none for a bare state dict
    class_names: Any = None


@dataclass
class _Storage:
    dtype: torch.dtype
    count: int
    read: Callable[[], bytes] = bytes


def is_torch_file(start: bytes) -> bool:
    return start.startswith(b"PK\x03\x04") or _STREAM_MAGIC in start[:32]


def read_model(path: Path) -> StoredModel:
    """Reads the model's tensors from a torch.save file, preferring its EMA weights."""
    try:
        with path.open("rb") as file:
            if file.read(2) == b"PK":
                with zipfile.ZipFile(file) as archive:
                    return _model(path, _read_zip(path, archive))
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as stream:
                return _model(path, _read_stream(stream))
    except InputError:
        raise
    except UnexpectedCodeError as error:
        raise InputError(
            f"{path} is refused: its pickle would call {error}, which is no part of a "
            "supported checkpoint. Nothing in it was run. If you trust the file, load it "
            "where it was made and save only its model's state_dict()."
        ) from None
    except Exception as error:  # a damaged pickle or archive can end in any error
        raise InputError(
            f"{path} is a PyTorch file that is cut short or damaged ({str(error)[:100]}). "
            "Download or copy it again."
        ) from None


def _persistent_load(storages: dict[str, _Storage]) -> Callable[[Any], Any]:
    def load(identity: Any) -> Any:
        if identity[0] == "module":  # the stream adds each class's source text
            return identity[1]
        _, kind, key, _, count, *view = identity
        if any(view):
            raise ValueError("views of storages are older than any YOLOv4")
        dtype = _DTYPES[kind.origin.removeprefix("torch.").removesuffix("Storage")]
        return storages.setdefault(str(key), _Storage(dtype, int(count)))

    return load


def _read_zip(path: Path, archive: zipfile.ZipFile) -> Any:
    names = archive.namelist()
    root = next(
        (name.removesuffix("data.pkl") for name in names if name.endswith("/data.pkl")), None
    )
    if root is None:
        raise InputError(f"{path} is a zip archive but not a checkpoint. Unpack it first.")
    if f"{root}constants.pkl" in names:
        raise InputError(f"{path} is a TorchScript program. Give the checkpoint it was made from.")
    if f"{root}byteorder" in names and archive.read(f"{root}byteorder") != b"little":
        raise InputError(f"{path} is big-endian. Save it again on a little-endian machine.")
    storages: dict[str, _Storage] = {}
    content = load_inert(io.BytesIO(archive.read(f"{root}data.pkl")), _persistent_load(storages))
    for key, storage in storages.items():
        storage.read = partial(archive.read, f"{root}data/{key}")
    return content


def _read_stream(stream: mmap.mmap) -> Any:
    """Five pickles (magic, version, system, content, keys), then each key's length and values."""
    storages: dict[str, _Storage] = {}
    *_, content, keys = (load_inert(stream, _persistent_load(storages)) for _ in range(5))
    for key in keys:
        storage = storages[key]
        (count,) = struct.unpack("<Q", stream.read(8))
        start = stream.tell()
        stream.seek(start + count * storage.dtype.itemsize)
        storage.read = partial(_stretch, stream, start, stream.tell())
    return content


def _stretch(stream: mmap.mmap, start: int, stop: int) -> bytes:
    return stream[start:stop]


def _model(path: Path, content: Any) -> StoredModel:
    held, outer = content, content if isinstance(content, dict) else {}
    for key in ("ema", "model", "state_dict", "model_state_dict"):
        if isinstance(outer.get(key), dict | StandIn) and outer[key] and not _is_tensor(outer[key]):
            held = outer[key]
            break
    if isinstance(held, StandIn) and "_modules" in held.state:
        model = _from_module(held)
    elif isinstance(held, dict) and any(map(_is_tensor, held.values())):
        model = StoredModel(
            {str(key): _tensor(value) for key, value in held.items() if _is_tensor(value)}
        )
    else:
        raise InputError(f"{path} is a PyTorch file that holds no model and no state dict.")
    # An EMA model is often stored without the class names that its model has.
    for owner in (held, outer.get("model"), outer):
        attributes = owner.state if isinstance(owner, StandIn) else owner
        if model.class_names is None and isinstance(attributes, dict):
            model.class_names = attributes.get("names")
    return model


def _from_module(root: StandIn) -> StoredModel:
    model = StoredModel({})
    waiting = [("", root)]
    while waiting:
        prefix, module = waiting.pop()
        if len(model.modules) > _MOST_MODULES or len(prefix) > 500:
            raise ValueError("its modules contain each other")
        model.modules[prefix.rstrip(".")] = module
        for name, value in (module.state["_parameters"] | module.state["_buffers"]).items():
            if value is not None:
                model.tensors[f"{prefix}{name}"] = _tensor(value)
        children = module.state["_modules"].items()
        waiting += [(f"{prefix}{name}.", child) for name, child in children if child is not None]
    wrapped = model.modules.get("module", root)  # by DataParallel
    model.class_names = wrapped.state.get("names")
    return model


def _is_tensor(value: Any) -> bool:
    return isinstance(value, StandIn) and value.origin.startswith("torch._utils._rebuild_")


def _tensor(value: StandIn) -> Tensor:
    if value.name.startswith("_rebuild_parameter"):
        value = value.arguments[0]
    storage, offset, shape, strides = value.arguments[:4]
    data = bytearray(storage.read())
    if len(data) != storage.count * storage.dtype.itemsize or prod(shape) > storage.count:
        raise ValueError("a tensor's values are missing")
    values = torch.frombuffer(data, dtype=storage.dtype) if data else torch.empty(0)
    return values.as_strided(shape, strides, offset)
