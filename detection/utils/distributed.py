"""The processes that torchrun starts for one job, and the groups that they work in.

With S pipeline stages, ranks 0 to S - 1 are the first replica, the next S the second, and so on.
A process that is alone does not import torch here.
"""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from detection.utils.errors import InputError, listing, muted_notices

if TYPE_CHECKING:
    from torch import Tensor

_Value = TypeVar("_Value")
_LOST = re.compile(r"gloo|NCCL|Connection (reset|closed)|Timed out|Broken pipe")


@dataclass(frozen=True)
class Group:
    """A group of ranks. The default is a single process.

    All members must call the same methods in the same order.
    """

    ranks: tuple[int, ...] = (0,)
    place: int = 0  # of this process among them
    handle: Any = None

    def __len__(self) -> int:
        return len(self.ranks)

    @property
    def is_main(self) -> bool:
        return self.place == 0

    def gather(self, value: _Value) -> list[_Value]:
        """Returns every member's value to every member (all-gather)."""
        values = [value] * len(self)
        if len(self) > 1:
            import torch.distributed as dist

            dist.all_gather_object(values, value, self.handle)
        return values

    def broadcast(self, value: _Value) -> _Value:
        """Returns the main process's value to every member."""
        box = [value]
        if len(self) > 1:
            import torch
            import torch.distributed as dist

            dist.broadcast_object_list(box, self.ranks[0], self.handle, torch.device("cpu"))
        return box[0]

    def sum(self, tensor: "Tensor") -> "Tensor":
        """Sums a tensor over all members, in place (all-reduce)."""
        if len(self) > 1:
            import torch.distributed as dist

            dist.all_reduce(tensor, group=self.handle)
        return tensor

    def require_agreement(self, facts: dict[str, Any]) -> None:
        """Raises InputError if the members' fingerprints differ.

        Machines that hold different files would give a plausible but wrong result.
        """
        first, *others = self.gather(facts)
        for rank, fingerprint in zip(self.ranks[1:], others, strict=True):
            if differing := [name for name in first if first[name] != fingerprint.get(name)]:
                raise InputError(
                    f"Rank {rank} differs from rank {self.ranks[0]} in {listing(differing, 4)}. "
                    "Give every machine the same files and the same command."
                )


ALONE = Group()


@dataclass(frozen=True)
class World:
    everyone: Group = ALONE
    replicas: Group = ALONE  # the ranks that hold the same stage as this one
    pipeline: Group = ALONE  # the stages of this rank's replica
    local_rank: int = 0
    local_size: int = 1


_world = World()


def world() -> World:
    """Returns the current process groups.

    Outside `joined` that is a single process, so that a user's own torchrun job is left alone.
    """
    return _world


def launched_ranks() -> int:
    is_launched = all(os.environ.get(name) for name in ("RANK", "MASTER_ADDR", "MASTER_PORT"))
    return int(os.environ.get("WORLD_SIZE", "1")) if is_launched else 1


def is_main_process() -> bool:
    """Tells, even before the ranks have met, whether this is the one that writes the results."""
    return launched_ranks() == 1 or os.environ["RANK"] == "0"


@contextmanager
def muted_unless_leading() -> Iterator[None]:
    with nullcontext() if is_main_process() else muted_notices():
        yield


@contextmanager
def joined(stages: int, timeout_seconds: float, device: str) -> Iterator[World]:
    """Joins the other ranks, if any, for the block. Losing a rank raises InputError."""
    global _world
    if (size := launched_ranks()) == 1:
        yield _world
        return
    if size % stages:
        raise InputError(
            f"model.pipeline_splits makes {stages} stages, which cannot be divided evenly among "
            f"{size} ranks. The number of ranks must be a multiple of {stages}."
        )
    import torch.distributed as dist

    try:
        _world = _meet(size, stages, timedelta(seconds=timeout_seconds), device)
        yield _world
        _world.everyone.gather(None)  # rank 0 may hold the store that the others still use
    except RuntimeError as error:
        if not (isinstance(error, dist.DistError) or _LOST.search(str(error))):
            raise
        cause = re.sub(r"\[.*?\] ?", "", str(error)).strip().partition(". ")[0][:160]
        raise InputError(
            f"Rank {os.environ['RANK']} lost its connection to another rank ({cause}). The other "
            "rank has stopped, or did not respond within system.timeout_seconds "
            f"({timeout_seconds:g}): see its output. Then restart all ranks, with --resume if the "
            "run had begun."
        ) from None
    finally:
        _world = World()
    # Gloo's threads need the GIL to free the last tensors, and older torch holds it to join them.
    time.sleep(0.1)
    dist.destroy_process_group()


def _meet(size: int, stages: int, timeout: timedelta, device: str) -> World:
    import torch
    import torch.distributed as dist

    rank, local_rank = int(os.environ["RANK"]), int(os.environ.get("LOCAL_RANK", "0"))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    on_cuda = device in ("auto", "cuda") and torch.cuda.is_available()
    if on_cuda and local_size > torch.cuda.device_count():
        raise InputError(
            f"{local_size} ranks need a GPU each, and this machine has "
            f"{torch.cuda.device_count()}. Start fewer ranks, or use --cpu."
        )
    if on_cuda:
        torch.cuda.set_device(local_rank)
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_cuda else "gloo", timeout=timeout)

    def own_among(partition: list[range]) -> Group:
        """Makes a group for each part, and returns this rank's. All ranks must call it."""
        if len(partition[0]) == 1:
            return Group((rank,))
        made = {ranks: dist.new_group(list(ranks), timeout) for ranks in partition}
        members = next(ranks for ranks in partition if rank in ranks)
        return Group(tuple(members), members.index(rank), made[members])

    return World(
        everyone=Group(tuple(range(size)), rank),
        replicas=own_among([range(stage, size, stages) for stage in range(stages)]),
        pipeline=own_among([range(first, first + stages) for first in range(0, size, stages)]),
        local_rank=local_rank,
        local_size=local_size,
    )
