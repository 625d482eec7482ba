"""Activation checkpointing: activations are recomputed in the backward pass instead of kept."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from detection.utils.errors import InputError, suggestion
from detection.utils.machine import release_free_memory


def recompute_in_backward(network: nn.Module, names: Iterable[str]) -> None:
    """Checkpoints the named modules in place. Outputs, gradients and state dict are unchanged."""
    for module in named_modules(network, names):
        module.forward = partial(_checkpointed_forward, module)


def named_modules(
    network: nn.Module, names: Iterable[str], key: str = "model.recomputation_ckpts"
) -> list[nn.Module]:
    """Returns the modules that match the names.

    In a name, * matches any text without a dot, and a last part such as 3-7 matches those numbers.

    Named modules may lie within each other. `key` says in messages where the names are from.
    """
    modules = {name: module for name, module in network.named_modules() if name}
    found: list[nn.Module] = []
    for name in names:
        matches = [module for known, module in modules.items() if _is_named(known, name)]
        if not matches:
            hint = suggestion(name, modules, count=3) or " --print-summary lists the names."
            raise InputError(f"{key}: the network has no module {name}.{hint}")
        for module in matches:
            # A list or a dict of modules is never called itself, only its members are.
            is_container = isinstance(module, nn.ModuleList | nn.ModuleDict)
            found += module.children() if is_container else [module]
    return found


def _is_named(known: str, name: str) -> bool:
    if span := re.fullmatch(r"(.+)\.([0-9]+)-([0-9]+)", name):
        parent, _, number = known.rpartition(".")
        is_within = number.isdecimal() and int(span[2]) <= int(number) <= int(span[3])
        return is_within and _is_named(parent, span[1])
    return bool(re.fullmatch("[^.]*".join(map(re.escape, re.split(r"\*+", name))), known))


def _checkpointed_forward(module: nn.Module, *inputs: Any) -> Any:
    forward = partial(type(module).forward, module)
    if not torch.is_grad_enabled():
        return forward(*inputs)
    if torch.compiler.is_compiling():  # a compiled graph moves the statistics once by itself
        return checkpoint(forward, *inputs, use_reentrant=False)
    return checkpoint(
        forward,
        *inputs,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), _second_pass(module)),
    )


@contextmanager
def _second_pass(module: nn.Module) -> Iterator[None]:
    """Lets the second forward pass update copies, so running statistics move once per step."""
    if any(parameter.is_cpu for parameter in module.parameters()):
        release_free_memory()  # or much of what recomputation saves would stay resident
    originals = [
        (owner, name, buffer)
        for owner in module.modules()
        for name, buffer in owner.named_buffers(recurse=False)
    ]
    for owner, name, buffer in originals:
        setattr(owner, name, buffer.clone())
    try:
        yield
    finally:
        for owner, name, buffer in originals:
            setattr(owner, name, buffer)
