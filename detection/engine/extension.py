"""Loading the build of the kernels that suits this processor."""

import functools
import importlib
import importlib.util
import os
from types import ModuleType

FP32 = "fp32"  # the micro-kernel that every build has


class EngineUnavailableError(Exception):
    """The native engine cannot be used. The message gives the cause and the fix."""


def usable_instruction_sets() -> list[str]:
    """Lists the instruction sets that were built and that this processor has, best first."""
    try:
        of_x86 = importlib.import_module(_module_name("portable")).x86_instruction_sets()
    except ImportError:  # load_engine says why
        of_x86 = []
    # The switch that holds torch to older instructions holds the engine too.
    limit = os.environ.get("ATEN_CPU_CAPABILITY", "")
    barred = {"avx2": ["avx512"], "default": of_x86}.get(limit, [])
    names = [*(name for name in of_x86 if name not in barred), "neon", "portable"]
    return [name for name in names if importlib.util.find_spec(_module_name(name))]


def choose_instruction_set(wanted: str) -> str:
    usable = usable_instruction_sets()
    if not usable:
        raise EngineUnavailableError(
            "it was not built. Install a C++ compiler (GCC 11 or Clang 14, or later), "
            "then install yolometer again (in a checkout: pip install -e .)"
        )
    if wanted not in ("auto", *usable):
        raise EngineUnavailableError(
            f"{wanted} cannot run on this machine. Set system.instruction_set to one of "
            f"{', '.join(usable)}"
        )
    return usable[0] if wanted == "auto" else wanted


@functools.cache
def load_engine(instruction_set: str) -> ModuleType:
    """Imports the extension module, and checks its kernels against reference code."""
    try:
        engine = importlib.import_module(_module_name(instruction_set))
    except ImportError as error:
        raise EngineUnavailableError(f"it does not load ({error}). Reinstall yolometer") from None
    _require_correct(engine, instruction_set, FP32)
    return engine


@functools.cache
def int16_kernel(instruction_set: str) -> str:
    """Returns the name of the fastest int16 micro-kernel, checked against reference code."""
    engine = load_engine(instruction_set)
    _require_correct(engine, instruction_set, kernel := engine.int16_kernels()[0])
    return kernel


def _require_correct(engine: ModuleType, instruction_set: str, kernel: str) -> None:
    if failure := engine.self_check(rounds=2, threads=1, kernel=kernel):
        raise EngineUnavailableError(
            f"its {instruction_set} build fails its self-check ({failure}). "
            "Build it with another compiler, or set another system.instruction_set"
        )


def _module_name(instruction_set: str) -> str:
    return f"{__package__}._engine_{instruction_set}"
