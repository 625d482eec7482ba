"""Files written by torch.save, in the zip form or the older stream, read without torch.load.

torch.load cannot open the stream safely when it holds modules, and runs TorchScript archives.
"""

import io
import mmap
import struct
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from detection.models.weights.first_bytes import start_of
from detection.models.weights.inert_pickle import StandIn, UnexpectedCodeError, load_inert
from detection.utils.arrays import Array
from detection.utils.errors import InputError

_ZIP_MAGIC, _STREAM_MAGIC = b"PK\x03\x04", (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_BFLOAT16 = np.dtype("<u2")  # which NumPy lacks: the upper half of an FP32 number
_DTYPES: dict[str, Any] = {
    "Float": "<f4", "Half": "<f2", "Double": "<f8", "BFloat16": _BFLOAT16, "Long": "<i8",
    "Int": "<i4", "Short": "<i2", "Char": "i1", "Byte": "u1", "Bool": "?",
}  # fmt: skip
_MOST_MODULES = 50_000  # P7 has 1,500
_PICKLE_BYTES = 1 << 24  # of a stream, in which its pickles come first


@dataclass
class StoredModel:
    """The model in a file. Names are dotted, as in a state dict."""

    tensors: dict[str, Array]
    modules: dict[str, StandIn] = field(default_factory=dict)  # none for a bare state dict
    class_names: Any = None
    entries: dict[Any, Any] = field(default_factory=dict)  # all that the file's dict holds


@dataclass
class _Storage:
    dtype: np.dtype[Any]
    count: int
    read: Callable[[], bytes] = bytes


def is_torch_file(start: bytes) -> bool:
    return start.startswith(_ZIP_MAGIC) or _STREAM_MAGIC in start[:32]


def read_model(path: Path, content: bytes | None = None) -> StoredModel:
    """Reads the model's tensors from a torch.save file, preferring its EMA weights.

    Args:
        content: The file's, if it has been read. `array_of` then works on any tensor in the result.
    """
    with _explaining(path):
        if content is not None:
            return _read(path, io.BytesIO(content))
        with path.open("rb") as file:
            if file.peek().startswith(_ZIP_MAGIC):
                return _read(path, file)
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as stream:
                return _read(path, stream)


def is_ultralytics(path: Path) -> bool:
    """Tells whether a file holds pickled modules of Ultralytics' or of a fork, by their names.

    Scaled-YOLOv4 is such a fork too, and is told by a block that only it has.
    """
    if not is_torch_file(start_of(path)):
        return False
    with _explaining(path), path.open("rb") as file:
        if file.peek().startswith(_ZIP_MAGIC):
            archive = zipfile.ZipFile(file)
            pickled = archive.read(f"{_root_of(path, archive)}data.pkl")
        else:
            pickled = file.read(_PICKLE_BYTES)
    has_modules = b"ultralytics.nn." in pickled or b"models.yolo" in pickled
    return has_modules and b"BottleneckCSP2" not in pickled


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except UnexpectedCodeError as error:
        raise InputError(
            f"{path} is refused: its pickle would call {error}, which is no part of a "
            "supported checkpoint. Nothing in it was run. If you trust the file, load it "
            "where it was made, and export it to ONNX or save only its model's state_dict()."
        ) from None
    except Exception as error:  # a damaged pickle or archive can end in any error
        raise InputError(
            f"{path} is a PyTorch file that is cut short or damaged ({str(error)[:100]}). "
            "Download or copy it again."
        ) from None


def _read(path: Path, stream: Any) -> StoredModel:
    is_zip = stream.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
    stream.seek(0)
    content = _read_zip(path, zipfile.ZipFile(stream)) if is_zip else _read_stream(stream)
    return _model(path, content)


def _persistent_load(storages: dict[str, _Storage]) -> Callable[[Any], Any]:
    def load(identity: Any) -> Any:
        if identity[0] == "module":  # the stream adds each class's source text
            return identity[1]
        _, kind, key, _, count, *view = identity
        if any(view):
            raise ValueError("views of storages are older than any YOLOv4")
        dtype = _DTYPES[kind.origin.removeprefix("torch.").removesuffix("Storage")]
        return storages.setdefault(str(key), _Storage(np.dtype(dtype), int(count)))

    return load


def _root_of(path: Path, archive: zipfile.ZipFile) -> str:
    pickles = (name for name in archive.namelist() if name.rpartition("/")[2] == "data.pkl")
    if (name := next(pickles, None)) is None:
        raise InputError(f"{path} is a zip archive but not a checkpoint. Unpack it first.")
    return name.removesuffix("data.pkl")


def _read_zip(path: Path, archive: zipfile.ZipFile) -> Any:
    names, root = archive.namelist(), _root_of(path, archive)
    if f"{root}constants.pkl" in names:
        raise InputError(f"{path} is a TorchScript program. Give the checkpoint it was made from.")
    if f"{root}byteorder" in names and archive.read(f"{root}byteorder") != b"little":
        raise InputError(f"{path} is big-endian. Save it again on a little-endian machine.")
    storages: dict[str, _Storage] = {}
    content = load_inert(io.BytesIO(archive.read(f"{root}data.pkl")), _persistent_load(storages))
    for key, storage in storages.items():
        storage.read = partial(archive.read, f"{root}data/{key}")
    return content


def _read_stream(stream: Any) -> Any:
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


def _stretch(stream: Any, start: int, stop: int) -> bytes:
    stream.seek(start)
    return stream.read(stop - start)


def _model(path: Path, content: Any) -> StoredModel:
    held, outer = content, content if isinstance(content, dict) else {}
    for key in ("ema", "model", "state_dict", "model_state_dict"):
        if (
            isinstance(outer.get(key), dict | StandIn)
            and outer[key]
            and not holds_tensor(outer[key])
        ):
            held = outer[key]
            break
    if isinstance(held, StandIn) and "_modules" in held.state:
        model = _from_module(held)
    elif isinstance(held, dict) and any(map(holds_tensor, held.values())):
        model = StoredModel(
            {str(key): array_of(value) for key, value in held.items() if holds_tensor(value)}
        )
    else:
        raise InputError(f"{path} is a PyTorch file that holds no model and no state dict.")
    model.entries = outer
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
                model.tensors[f"{prefix}{name}"] = array_of(value)
        children = module.state["_modules"].items()
        waiting += [(f"{prefix}{name}.", child) for name, child in children if child is not None]
    wrapped = model.modules.get("module", root)  # by DataParallel
    model.class_names = wrapped.state.get("names")
    return model


def holds_tensor(value: Any) -> bool:
    return isinstance(value, StandIn) and value.origin.startswith("torch._utils._rebuild_")


def array_of(tensor: StandIn) -> Array:
    """Reads a tensor's values. BF16 gives FP32."""
    if tensor.name.startswith("_rebuild_parameter"):
        tensor = tensor.arguments[0]
    storage, offset, shape, strides = tensor.arguments[:4]
    values = np.frombuffer(bytearray(storage.read()), storage.dtype)
    if len(values) != storage.count or prod(shape) > storage.count or min(strides, default=0) < 0:
        raise ValueError("a tensor's values are missing")
    if storage.dtype == _BFLOAT16:
        values = (values.astype(np.uint32) << 16).view(np.float32)
    size = values.itemsize
    return np.ndarray(shape, values.dtype, values, offset * size, [x * size for x in strides])
