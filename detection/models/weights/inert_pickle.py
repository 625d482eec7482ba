"""Reading a pickle without running it.

No name in a pickle is ever imported or called. Each becomes a stand-in that only remembers its
arguments and state, and a name that has no business in a checkpoint ends the reading.
"""

import io
import pickle
import pickletools
from collections.abc import Callable
from typing import Any, ClassVar

# Packages of the YOLO programs, and the plain data that their training loops store.
_EXPECTED_PACKAGES = (
    "models", "utils", "mish_cuda", "mish_mish", "mc", "ultralytics", "yolov5", "omegaconf",
)  # fmt: skip
_EXPECTED_MODULES = (
    "torch.nn.modules.",
    "torch.nn.parallel.",
    "torch.optim.",
    "torchvision.transforms.",
    "clearml.utilities.proxy_object",
)
_EXPECTED_NAMES = {
    "builtins": {
        "set", "frozenset", "slice", "range", "complex", "bytes", "list", "dict", "int", "long",
        "getattr",  # how a method is stored, such as a fused layer's `forward`
    },
    "_codecs": {"encode"},
    "argparse": {"Namespace"},
    "collections": {"defaultdict", "Counter"},
    "copyreg": {"_reconstructor"},
    "dill._dill": {"_load_type", "_create_array"},
    "numpy": {"dtype", "ndarray"},
    "numpy.core.multiarray": {"_reconstruct", "scalar"},
    "pathlib": {"Path", "PosixPath", "WindowsPath"},
    "torch": {"Size", "Tensor", "device", "float16", "float32", "bfloat16"},
    "torch._utils": {"_rebuild_parameter", "_rebuild_parameter_with_state", "_rebuild_tensor_v2"},
    "torch.nn.backends.thnn": {"_get_thnn_function_backend"},
    "types": {"SimpleNamespace"},
    "typing": {"Any"},
}  # fmt: skip
_SPELLINGS = {
    "__builtin__": "builtins",
    "copy_reg": "copyreg",
    "numpy._core.multiarray": "numpy.core.multiarray",
    "pathlib._local": "pathlib",
}
_MOST_INSTRUCTIONS = 5_000_000  # a pickled P7 with its average and optimiser has 400,000


class UnexpectedCodeError(Exception):
    """The pickle names something that is not part of a checkpoint. The message is that name."""


class StandIn:
    """What a class would have built or a function returned."""

    origin: ClassVar[str]  # module and name
    arguments: tuple[Any, ...]
    state: dict[str, Any]

    def __new__(cls, *arguments: Any, **_: Any) -> "StandIn":
        self = super().__new__(cls)
        self.arguments, self.state = arguments, {}
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state if isinstance(state, dict) else {}

    def __setitem__(self, key: Any, value: Any) -> None:
        """The items of a dict's subclass are not needed."""

    def __call__(self, *arguments: Any) -> "StandIn":
        """dill stores a type as a call, whose result it then calls. Nothing else may."""
        if not self.origin.startswith("dill."):
            raise UnexpectedCodeError(f"the result of {self.origin}")
        return type(self)(*arguments)

    @property
    def name(self) -> str:
        return self.origin.rpartition(".")[2]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = _SPELLINGS.get(module, module)
        # Every class is made anew, since a pickle can set attributes on what it is given.
        if (module, name) == ("collections", "OrderedDict"):
            return type("OrderedDict", (dict,), {"__setstate__": lambda *_: None})
        if not (
            module.partition(".")[0] in _EXPECTED_PACKAGES
            or module.startswith(_EXPECTED_MODULES)
            or name in _EXPECTED_NAMES.get(module, ())
            or (module == "torch" and name.endswith("Storage"))
            or (module == "__main__" and name[:1].isupper())
        ):
            raise UnexpectedCodeError(f"{module}.{name}"[:100])
        return type("StandIn", (StandIn,), {"origin": f"{module}.{name}"})


def load_inert(stream: Any, persistent_load: Callable[[Any], Any]) -> Any:
    """Reads the next pickle in `stream` without running any of it.

    The stream's `read` must not allocate more than there is to read.
    """
    start = stream.tell()
    # A first pass finds the end, and the damaged lengths that would make pickle exhaust memory.
    for count, (instruction, argument, _) in enumerate(pickletools.genops(stream)):
        is_far_slot = instruction.name.endswith("PUT") and int(argument or 0) > count
        if is_far_slot or count > _MOST_INSTRUCTIONS or instruction.name.startswith("EXT"):
            raise pickle.UnpicklingError(f"instruction {count} is out of range")
    length = stream.tell() - start
    stream.seek(start)
    unpickler = _Unpickler(io.BytesIO(stream.read(length)), encoding="utf-8")
    unpickler.persistent_load = persistent_load  # type: ignore[method-assign]
    return unpickler.load()
