"""A checkpoint's tree of modules, which keeps account of what has been read from it.

Forks keep the names of classes and change what they do. The traces are a child, a weight or an
attribute that the original lacks, or the lack of one. So a rule must read or skip all that its
module holds, and anything left over refuses the file.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from detection.models.weights.inert_pickle import StandIn
from detection.models.weights.torch_file import StoredModel, array_of, holds_tensor
from detection.utils.arrays import Array
from detection.utils.errors import InputError, listing

# Where the makers have defined their classes. The same name in another place is another class.
_HOMES = re.compile(
    r"(ultralytics\.nn\.(modules(\.(conv|block|head|transformer))?|tasks)"
    r"|(yolov5\.)?(models\.(common|experimental|yolo)|utils\.activations))\.\w+"
)
# The attributes that torch and the makers' builder (i, f, type, np) put on any module.
_BOOKKEEPING = re.compile(
    r"training|i|f|type|np|inplace|_(parameters|buffers|modules|backend"
    r"|non_persistent_buffers_set|is_full_backward_hook|compiled_call_impl|\w*hooks\w*)"
)
_PLAIN_FORWARDS = ("forward", "forward_fuse", "fuseforward", "forward_split")
_REQUIRED: Any = object()


class Module:
    """One module in a checkpoint.

    Attributes:
        name: Its place in the tree, such as `model.2.cv1`.
        kind: Its class, such as `C2f` or `nn.Conv2d`. A foreign class has its full path.
    """

    def __init__(self, path: Path, stored: StoredModel, name: str = "") -> None:
        self._path, self._stored, self.name = path, stored, name
        self._prefix, self._state = f"{name}." if name else "", stored.modules[name].state
        origin = stored.modules[name].origin
        self.class_name = origin.rpartition(".")[2]
        self.kind = self.class_name if _HOMES.fullmatch(origin) else origin
        if origin.startswith("torch.nn.modules."):
            self.kind = f"nn.{self.class_name}"
        self._children = [key for key, x in self._state["_modules"].items() if x is not None]
        tensors = self._state["_parameters"] | self._state["_buffers"]
        self._tensors = [key for key, x in tensors.items() if x is not None]
        self._unread = dict.fromkeys([*self._children, *self._tensors])
        self.skip("total_ops", "total_params")  # which the makers' FLOP counter leaves
        attributes = (str(key) for key, x in self._state.items() if x is not None)
        self._unread |= dict.fromkeys(x for x in attributes if not _BOOKKEEPING.fullmatch(x))

    def has(self, name: str) -> bool:
        """Tells whether it has this child or weight."""
        return name in self._children or name in self._tensors

    def __getitem__(self, name: str) -> "Module":
        """Takes a child. Each can be taken once."""
        self._take(name, self._children)
        return Module(self._path, self._stored, self._prefix + name)

    def items(self, count: int | None = None) -> list["Module"]:
        """Takes all children of a list of modules."""
        self.expect(self.kind in ("nn.Sequential", "nn.ModuleList"), "is no list of modules")
        self.expect(count in (None, len(self._children)), f"does not hold {count} modules")
        with self.reading():
            return [self[name] for name in self._children]

    def weight(self, name: str, *shape: int) -> Array:
        """Takes a weight, in FP32. Each can be taken once. -1 in its `shape` is any length."""
        self._take(name, self._tensors)
        values = self._stored.tensors[self._prefix + name]
        fits = values.ndim == len(shape) and values.size > 0
        fits = fits and all(x in (-1, y) for x, y in zip(shape, values.shape, strict=True))
        wanted = " x ".join("N" if x < 0 else str(x) for x in shape)
        self.expect(fits, f"has a {name} of the shape {values.shape}, where {wanted} is needed")
        return values.astype(np.float32)

    def value(self, name: str, default: Any = _REQUIRED) -> Any:
        """Reads an attribute. A tensor gives a list."""
        self._unread.pop(name, None)
        if (value := self._state.get(name)) is None:
            self.expect(default is not _REQUIRED, f"has no attribute {name}")
            return default
        return array_of(value).tolist() if holds_tensor(value) else value

    def count(self, name: str, default: int = _REQUIRED) -> int:
        """Reads an attribute that is a positive whole number."""
        value = self.value(name, default)
        self.expect(type(value) is int and value > 0, f"has {name} = {value!r:.40}")
        return value

    def require(self, **allowed: tuple[Any, ...]) -> None:
        """Checks that each of these attributes is absent, or has one of the given values."""
        for name, values in allowed.items():
            value = self.value(name, None)
            self.expect(value is None or value in values, f"has {name} = {value!r:.40}")

    def skip(self, *names: str) -> None:
        """Passes over children, weights or attributes that are known not to affect the boxes."""
        for name in names:
            self._unread.pop(name, None)

    def skip_attributes(self) -> None:
        """Passes over all attributes, for a module on which training leaves its records."""
        self.skip(*(name for name in self._state if name != "forward"))

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Refuses the file unless the block reads or skips all that the module holds."""
        try:
            yield
        except (ValueError, TypeError, IndexError, AttributeError, ArithmeticError) as error:
            raise self.refusal(f"has values that do not fit together ({error!s:.80})") from None
        if method := self.value("forward", None):
            self.expect(_name_of(method) in _PLAIN_FORWARDS, "has its own forward method")
        hooks = self._state.get("_forward_hooks") or self._state.get("_forward_pre_hooks")
        self.expect(not hooks, "has a hook that may change its result")
        others = listing(list(self._unread), 4)
        self.expect(not others, f"has {others}, which the original lacks")

    def expect(self, condition: object, otherwise: str) -> None:
        if not condition:
            raise self.refusal(otherwise)

    def refusal(self, fault: str) -> InputError:
        """The error for a module that is not what its rule knows."""
        return InputError(
            f"{self._path} cannot be opened: its module {self.name or 'at the top'} ({self.kind}) "
            f"{fault}. It is from a fork or a version that yolometer does not know. Export it to "
            "ONNX with the code that trained it, and give that file."
        )

    def require_finite(self, *weights: Array) -> None:
        if not all(np.isfinite(values).all() for values in weights):
            raise InputError(
                f"{self._path}: {self.name} holds values that are not finite. The file is damaged, "
                "or its training diverged: use an earlier or a fresh copy."
            )

    def _take(self, name: str, among: list[str]) -> None:
        held = listing([*self._children, *self._tensors], 8) or "nothing"
        self.expect(name in among, f"has no {name}, but {held}")
        assert name in self._unread, f"{self._prefix}{name} is used twice"
        del self._unread[name]


def _name_of(method: Any) -> Any:
    """pickle stores a method as getattr(module, name). dill wraps getattr(class, name)."""
    if isinstance(method, StandIn) and method.origin.startswith("dill.") and method.arguments:
        method = method.arguments[0]
    return method.arguments[-1] if isinstance(method, StandIn) and method.arguments else None
