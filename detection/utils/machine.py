"""What this machine's processor is, and how much of it the process may use."""

import ctypes
import math
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_free_memory() -> None:
    """Returns freed heap memory to the system, since glibc keeps that of tensors under 32 MB."""
    if _malloc_trim:
        _malloc_trim(0)


def proc_field(file: str, name: str) -> str | None:
    try:
        match = re.search(rf"^{name}\s*:\s*(.+)$", Path("/proc", file).read_text(), re.MULTILINE)
    except OSError:
        return None
    return match[1] if match else None


def has_loaded(library: str) -> bool:
    """Tells whether a shared library with this in its name is loaded. False except on Linux."""
    maps = Path("/proc/self/maps")
    return maps.exists() and library.encode() in maps.read_bytes()


def peak_memory_mb() -> float | None:
    """The process's peak resident size in units of 2^20 bytes."""
    # Linux's getrusage would report the peak of the parent process if that was higher.
    if kilobytes := proc_field("self/status", "VmHWM"):
        return int(kilobytes.split()[0]) / 1024
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return None


def processor_name() -> str:
    return proc_field("cpuinfo", "model name") or platform.processor() or platform.machine()


def instruction_sets() -> list[str]:
    """Lists the CPU's instruction sets that affect inference speed. Empty except on Linux."""
    flags = (proc_field("cpuinfo", "flags") or proc_field("cpuinfo", "Features") or "").split()
    telling = (
        r"avx2?|fma|f16c|avx512(f|_vnni|_bf16|_fp16)|avx_vnni|amx_.*|asimd(dp|hp)?|sve2?|i8mm|bf16"
    )
    return [flag for flag in flags if re.fullmatch(telling, flag)]


def has_bfloat16() -> bool:
    """Tells whether the CPU multiplies in BF16."""
    return any(name.endswith("bf16") for name in instruction_sets())


def usable_cores(root: Path = Path("/")) -> int:
    """Counts the logical cores that the process may use, within a container's CPU limit."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Rounded down: threads that use up a quota are all stopped until its next period.
    return max(int(min([cores or 1, *_cgroup_limits(root)])), 1)


def physical_cores(root: Path = Path("/")) -> int:
    """Counts the usable physical cores. The hyper-threads of one core count once."""
    return min(usable_cores(root), distinct_cores(root))


def distinct_cores(root: Path = Path("/")) -> int:
    """Counts the physical cores behind the process's affinity mask, whatever its CPU limit.

    Apple's efficiency cores do not count, since the other threads would wait for them.
    """
    if sys.platform == "darwin" and (fast := _sysctl("hw.perflevel0.physicalcpu")):
        return fast
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    folder = root / "sys/devices/system/cpu"
    cores = {_text(folder / f"cpu{number}/topology/thread_siblings_list") for number in allowed}
    if cores and all(cores):
        return len(cores)
    import psutil  # --help does without it

    logical = len(allowed) or os.cpu_count() or 1
    return min(logical, psutil.cpu_count(logical=False) or logical)


def _sysctl(name: str) -> int:
    """Reads an integer from macOS's kernel. It is 0 if there is none of that name."""
    value = ctypes.c_int(0)
    size = ctypes.c_size_t(ctypes.sizeof(value))
    arguments = ctypes.pointer(value), ctypes.pointer(size), None, ctypes.c_size_t(0)
    ctypes.CDLL(None).sysctlbyname(name.encode(), *arguments)
    return value.value


def cuda_is_available() -> bool:
    """Tells whether torch can use CUDA. This imports torch, so call it only where needed."""
    try:
        import torch
    except ImportError:
        return False
    return torch.cuda.is_available()


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that the process can still take, within a container's limit and `ulimit -v`."""
    import psutil

    rooms = [psutil.virtual_memory().available + psutil.swap_memory().free]
    for mount, group in _cgroups(root):
        for folder, limit, used in (
            (mount / group, "memory.max", "anon|shmem"),
            (mount / "memory" / group, "memory.limit_in_bytes", "total_rss|total_shmem"),
        ):
            if (most := _text(folder / limit).strip()).isdecimal():
                # The system gives up cached files, but not the shared memory among them.
                taken = re.findall(rf"(?m)^(?:{used}) (\d+)", _text(folder / "memory.stat"))
                rooms.append(int(most) - sum(map(int, taken)))
    if space := re.search(r"Max address space +(\d+)", _text(root / "proc/self/limits")):
        rooms.append(int(space[1]) - psutil.Process().memory_info().vms)
    return max(min(rooms), 0)


def _cgroups(root: Path) -> Iterator[tuple[Path, Path]]:
    """The process's control groups and all those above them, each with where they are mounted."""
    for line in _text(root / "proc/self/cgroup").splitlines() or ["0::/"]:
        group = Path(line.split(":", 2)[-1].lstrip("/"))
        yield from ((root / "sys/fs/cgroup", above) for above in (group, *group.parents))


def _cgroup_limits(root: Path) -> list[float]:
    """In cores, in both versions of control groups."""
    limits = []
    for mount, group in _cgroups(root):
        old = mount / "cpu" / group
        for text in (
            _text(mount / group / "cpu.max"),
            f"{_text(old / 'cpu.cfs_quota_us')} {_text(old / 'cpu.cfs_period_us')}",
        ):
            quota = re.fullmatch(r"(\d+)\s+([1-9]\d*)\s*", text)
            limits.append(int(quota[1]) / int(quota[2]) if quota else math.inf)
    return limits


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
